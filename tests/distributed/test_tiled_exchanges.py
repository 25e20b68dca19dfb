"""`tile_rows` across ranks: each tile of tokens has exchanges of its own, and all ranks run as many tiles."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch.utils.flop_counter import FlopCounterMode

import recut
from benchmarks import meter
from benchmarks.model import grouped_mm
from tests.distributed.exchanges import LAYERS, WIDTH, ExpertParallel, by_counts
from tests.distributed.ranks import assert_passes
from tests.runtime.capture.support import assert_captured
from tests.support import TINY, Residual, Stack, assert_matches, compiled, one_step, routed, worst_error

TILED = {"rewrites": ["tile_rows"], "replay_transport": "if_cheaper"}


def layers(layer=by_counts, count=1):
    torch.manual_seed(dist.get_rank())
    return Stack(lambda: ExpertParallel(layer), count)


def tokens(length=50, batch=2):
    return torch.randn(batch, length, WIDTH, requires_grad=True)


def has_own_exchanges(model):
    return any("with its exchanges" in text for _, _, text in recut.plans(model)[-1].rewrites)


def a_layer_matches(name):
    layer, is_tiled = LAYERS[name]
    assert_matches(model := layers(layer), one_step(tokens(50 + 7 * dist.get_rank())), TILED, tolerance=1e-4)
    assert has_own_exchanges(model) == is_tiled


def groups_of_tokens_keep_their_ends():
    """Each packed sequence has an adapter of its own, beside the routed layer."""

    def with_adapters(layer, x, *routing):
        ends = torch.tensor([70, 130]).cumsum(0).int()
        return by_counts(layer, x + grouped_mm(x, layer.up[..., :WIDTH].contiguous(), ends), *routing)

    assert_matches(layers(with_adapters), one_step(tokens(200, batch=1)), TILED, tolerance=1e-4)


def a_graph_that_one_rank_replays_meets_no_rank():
    """Each block is two graphs, and only the rank with the lower budget puts a wrapper around them."""

    class Broken(Residual):
        def forward(self, x):
            x = super().forward(collectives.all_to_all_single_autograd(x, None, None, dist.group.WORLD).sin())
            torch._dynamo.graph_break()
            return super().forward(x)

    reference, given = copy.deepcopy(model := Stack(Broken, count=2)), torch.randn(512, WIDTH, requires_grad=True)
    recut.apply(model, budget=("min", "1GiB")[dist.get_rank()], replay_transport="if_cheaper")
    call = compiled(model, fullgraph=False)
    for run in (call, reference) * 2:
        run(given).backward()
    assert worst_error(model, reference) <= 1e-4


def every_length_matches(way):
    """A rank with fewer tokens than tiles runs empty ones, and so do experts that a tile sends nothing."""
    reference = copy.deepcopy(model := layers(count=2))
    call = (
        recut.apply(model, policy="per_block", **TILED) if way == "apply" else compiled(model, TILED, way, dynamic=True)
    )
    for length in (40, (3, 61, 17, 96)[dist.get_rank()], (33, 2, 80, 5)[dist.get_rank()]):
        given = tokens(length, batch=3)
        torch.testing.assert_close(*(losses := [run(given) for run in (call, reference)]))
        for loss in losses:
            loss.backward()
    assert has_own_exchanges(model) and worst_error(model, reference) <= 1e-4
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))


def bf16_is_as_close_to_fp32_as_it_was():
    """The routers agree on their routes in either precision, since they read only their bias and two features."""
    exact, given = layers(), tokens(512).detach().bfloat16()
    exact.bfloat16().float().blocks[0].router.weight.data.zero_()
    exact.blocks[0].router.bias.data.copy_(torch.tensor([2.0, 0.0, 1.0, 0.5]))
    plain, model = (copy.deepcopy(exact).bfloat16() for _ in range(2))
    exact(given.float()).backward()
    for call in (plain, compiled(model, TILED)):
        call(given).backward()
    assert has_own_exchanges(model) and worst_error(model, exact) <= 1.1 * worst_error(plain, exact)


def autocast_matches():
    def step(call, _):
        with torch.autocast("cpu", torch.bfloat16):
            loss = call(given)
        loss.backward()

    given = tokens(256)
    assert_matches(model := layers(), step, TILED, tolerance=3e-2)
    assert has_own_exchanges(model)


def the_plan_counts_what_the_tiles_repeat(name, length):
    def flops_of(call):
        loss = call(given)
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return sum(meter.across_ranks(counter.get_total_flops()))

    model, given = layers(LAYERS[name][0]), tokens(length)
    plain, call = flops_of(copy.deepcopy(model)), compiled(model, TILED | {"imbalance": 1})
    flops, (plan,) = flops_of(call), recut.plans(model)
    assert has_own_exchanges(model) and flops == plain + 2 * plan.replay_flops
    # The counts, the rows, and what goes with them. Rows that were weighted before their return need not return again.
    assert plan.replayed_transport == (4 if name == "routes sent along" else 3)


def it_is_not_taken_unless_collectives_may_be_repeated():
    for options in ({"rewrites": ["tile_rows"]}, {"budget": "min", "replay_transport": "never"}):
        torch.compiler.reset()
        assert_matches(model := layers(), one_step(tokens(1024)), options, tolerance=1e-4)
        assert not has_own_exchanges(model) and not recut.plans(model)[-1].replayed_transport


def it_is_not_taken_unless_every_rank_offers_it():
    options = TILED | {"rewrites": "expert_gradient"} if dist.get_rank() else TILED
    assert_matches(model := layers(), one_step(tokens()), options, tolerance=1e-4)
    assert not has_own_exchanges(model)


def a_budget_that_needs_it_holds():
    """Only the rank with more tokens needs tiles. The last tokens are padding, which all goes to the same experts."""
    shape = dataclasses.replace(TINY, blocks=2, batch=2, seq=256 << dist.get_rank(), top_k=4)
    reference, inputs = routed(shape, dist.group.WORLD, seed=dist.get_rank())
    inputs[0][:, -shape.seq // 8 :] = 0
    model, lowest = routed(shape, dist.group.WORLD)[0], routed(shape, dist.group.WORLD)[0]
    recut.apply(lowest, budget="min", replay_transport="never")(*inputs).backward()
    budget = int(0.8 * max(meter.across_ranks(recut.plans(lowest)[-1].peak_bytes)))
    recut.apply(model, budget=budget)
    for _ in range(3):
        model.zero_grad()
        assert meter.peak_of(lambda: model(*inputs).backward()) <= budget
    reference(*inputs).backward()
    assert_captured(model)
    assert worst_error(model, reference) <= 1e-4
    assert any(meter.across_ranks(has_own_exchanges(model)))


CASES = [
    *(("a_layer_matches", name) for name in LAYERS),
    *(("every_length_matches", way) for way in ("apply", "eager", "inductor")),
    ("groups_of_tokens_keep_their_ends",),
    ("a_graph_that_one_rank_replays_meets_no_rank",),
    ("bf16_is_as_close_to_fp32_as_it_was",),
    ("autocast_matches",),
    ("the_plan_counts_what_the_tiles_repeat", "by counts", 50),
    *(("the_plan_counts_what_the_tiles_repeat", "weights sent along", length) for length in (50, 64)),
    ("the_plan_counts_what_the_tiles_repeat", "routes sent along", 64),
    ("it_is_not_taken_unless_collectives_may_be_repeated",),
    ("it_is_not_taken_unless_every_rank_offers_it",),
    ("a_budget_that_needs_it_holds",),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)


# Here a rank has fewer experts than there are ranks, so the two cannot be taken for each other.
ON_FOUR = [("a_layer_matches", name) for name, (_, is_tiled) in LAYERS.items() if is_tiled]
ON_FOUR += [("a_layer_matches", "keys that the counts do not count"), ("every_length_matches", "apply")]


@pytest.mark.parametrize("case", ON_FOUR, ids=lambda case: "-".join(map(str, case)))
def test_on_four_ranks(case):
    assert_passes(__name__, ON_FOUR, case, ranks=4)
