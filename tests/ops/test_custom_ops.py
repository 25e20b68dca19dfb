"""Custom operators inside regions, in graphs and in wrappers alike."""

import copy
import itertools
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import recut
from tests.ops.doubles import flash_attention_double, permute_double, rotating_dispatch_double
from tests.runtime import paths
from tests.support import Residual, Stack, compiled, worst_error
from tests.test_faults import batch

PER_BLOCK = {"policy": "per_block"}
WAYS = {
    "graph": lambda model: compiled(model, PER_BLOCK),
    "inductor": lambda model: compiled(model, PER_BLOCK, "inductor"),
    "wrapper": lambda model: paths.set_up(model, "eager"),
    "reentrant": lambda model: paths.set_up(model, "reentrant"),
    "wrapped graphs": lambda model: paths.set_up(model, "breaks"),
}
every_way = pytest.mark.parametrize("way", WAYS)
state = {}
names = (f"custom_ops::op{number}" for number in itertools.count())


def stack(function, count=2):
    class Block(Residual):
        def forward(self, x):
            return x + self.down(function(self.up(x).tanh()).sin())

    return Stack(Block, count)


def assert_right(model, way):
    """Gradients and generators are as with no recompute. Returns the calls that each step counted in `state`."""
    reference, seen = copy.deepcopy(model), []
    for call in (reference, WAYS[way](model)):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(7)
        state.update(calls=0, generator=torch.Generator().manual_seed(7))
        call(batch()).backward()
        seen.append((state["calls"], torch.rand(()).item(), random.random(), numpy.random.rand()))
    assert worst_error(model, reference) < 1e-4
    assert seen[0][1:] == seen[1][1:]
    return seen[0][0], seen[1][0]


def like_its_input(body, name=None, dtype=None):
    @torch.library.custom_op(name or next(names), mutates_args=())
    def op(x: Tensor) -> Tensor:
        state["calls"] += 1
        return body(x)

    op.register_fake(lambda x: torch.empty_like(x, dtype=dtype))
    return op


DRAWS = {
    "pytorch": like_its_input(torch.rand_like),
    "python": like_its_input(lambda x: torch.full_like(x, random.random())),
    "numpy": like_its_input(lambda x: torch.from_numpy(numpy.random.rand(*x.shape)).float()),
}


@every_way
@pytest.mark.parametrize("source", DRAWS)
def test_an_untagged_draw_is_replayed_with_the_same_numbers(source, way):
    plain, ours = assert_right(stack(lambda x: x * DRAWS[source](x.detach())), way)
    assert ours == 2 * plain


@every_way
def test_a_draw_from_a_private_generator_can_be_declared(way):
    noise = like_its_input(lambda x: torch.rand(x.shape, generator=state["generator"]))
    recut.declare_op(noise, results="random")
    assert_right(stack(lambda x: x * noise(x.detach())), way)


@every_way
def test_a_draw_from_registered_state_is_kept_or_rewound(way):
    noise = like_its_input(lambda x: torch.rand(x.shape, generator=state["generator"]))
    with recut.register_replay_state(
        lambda: state["generator"].get_state(), lambda it: state["generator"].set_state(it)
    ):
        assert_right(stack(lambda x: x * noise(x.detach())), way)


@every_way
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_flash_attention(dropout_p, way):
    def attend(x):
        q, k, v = (x.view(4, 64, 2, 32) * scale for scale in (1, 0.5, 2))
        return flash_attention_double(q, k, v, dropout_p, False)[0].view_as(x)

    assert_right(model := stack(attend), way)
    for plan in recut.plans(model) if way == "graph" else ():  # its output is replayed or saved, and never both
        kept, replayed = ({it.bytes for it in some if "flash" in it.op} for some in (plan.saved, plan.replayed))
        assert (4 * 256 * 64 in kept, 4 * 256 * 64 in replayed) == (dropout_p > 0, dropout_p == 0)


ROUTERS = {
    name: like_its_input(
        lambda x: (torch.arange(x.numel()).view_as(x) + state["calls"]) % 2, f"routers::{name}", torch.long
    )
    for name in ("choose", "pick_from_pool", "attention_router", "batch_norm_gate")
}


@every_way
@pytest.mark.parametrize("name", ROUTERS)
def test_integers_stay_forwards_whatever_the_operators_name(name, way):
    assert_right(stack(lambda x: x * ROUTERS[name](x.detach()), count=3), way)


@every_way
def test_float_results_can_be_declared_as_routes(way):
    gate = like_its_input(lambda x: torch.full_like(x, state["calls"]))
    recut.declare_op(gate, results="route")
    assert_right(stack(lambda x: x * gate(x.detach())), way)


@every_way
def test_a_declared_effect_runs_once(way):
    counted = like_its_input(torch.clone)
    recut.declare_op(counted, results="effect")
    plain, ours = assert_right(stack(lambda x: x * counted(x.detach())), way)
    assert ours == plain


def routing(permute):
    def layer(x):
        rows, order = permute(x, x[:, :16].topk(8).indices)
        return torch.zeros_like(x).index_add(0, order // 8, rows.sin() * torch.linspace(0, 1, len(rows))[:, None])

    return stack(layer)


PERMUTES = {"listed": permute_double("te_moe::permute_index_map"), "unknown": permute_double(next(names))}
shuffling = permute_double(next(names), lambda routes: torch.arange(routes.numel()).roll(next(turns)))
turns = itertools.count()


@every_way
@pytest.mark.parametrize("kind", PERMUTES)
def test_permuted_rows_are_replayed_and_only_their_map_is_kept(kind, way):
    assert_right(routing(PERMUTES[kind]), way)
    call, x = WAYS[way](routing(PERMUTES[kind])), batch()
    call(x).backward()
    rows_bytes = 8 * 256 * 64 * 4
    assert paths.held_bytes(lambda: call(x))[0] < rows_bytes


@every_way
def test_an_unknown_operator_that_maps_rows_otherwise_in_its_replay_is_refused(way):
    with pytest.raises(recut.ReplayError, match=r"custom_ops::op\d+.*declare_op"):
        WAYS[way](routing(shuffling))(batch()).backward()


@torch.library.custom_op("custom_ops::silu_into", mutates_args=["out"])
def silu_into(out: Tensor, x: Tensor) -> None:
    state["calls"] += 1
    out.copy_(F.silu(x))


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        silu_into(out := torch.empty_like(x), x)
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx, grad):
        return torch.ops.aten.silu_backward(grad, *ctx.saved_tensors)


@pytest.mark.parametrize("way", ["graph", "inductor", "wrapper", "reentrant"])
def test_a_kernel_that_fills_a_fresh_tensor_is_replayed(way):
    plain, ours = assert_right(stack(Silu.apply), way)
    assert ours == 2 * plain


ROTATING = {name: rotating_dispatch_double(f"{name}::dispatch") for name in ("minimal_async_ep", "hybridep", "my_ep")}


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize("name", ROTATING)
def test_a_transports_buffer_is_copied_before_it_is_saved(name, compiler):
    recut.declare_op(ROTATING["my_ep"], results="transport")
    model, reference = stack(ROTATING[name], count=4), stack(nn.Identity(), count=4)
    reference.load_state_dict(model.state_dict())
    reference(batch()).backward()
    compiled(model, {}, compiler)(batch()).backward()
    assert worst_error(model, reference) < 1e-4


def test_a_budget_replays_only_an_operator_of_known_cost_and_counts_its_scratch():
    square = like_its_input(torch.square)

    def plan():
        torch.compiler.reset()
        state["calls"] = 0
        compiled(model := stack(lambda x: x * square(x.detach()), count=4), {"budget": "min"})(batch()).backward()
        return recut.plans(model)[-1], state["calls"]

    assert plan()[1] == 4
    recut.declare_op(square, results="value", flops=lambda x: x.numel())
    priced, calls = plan()
    assert calls > 4 and priced.overhead_bytes == 0
    recut.declare_op(square, results="value", flops=1, scratch_bytes=lambda x: 1000 * x.numel())
    assert plan()[0].peak_bytes > 1000 * 256 * 64 > priced.peak_bytes
