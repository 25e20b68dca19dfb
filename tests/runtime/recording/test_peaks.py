"""A budget holds, or says that it does not, however the model is called. Peaks are the allocator's own count."""

import copy
import dataclasses
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import recut
from benchmarks import meter
from examples.stacks.common import SHAPE
from recut.compat.modes import dispatch_mode_count
from tests.distributed.ranks import assert_passes
from tests.passes.rewrites import heads
from tests.runtime.paths import breaks, compile_blocks
from tests.support import Residual, Stack, compiled, routed, worst_error

MIB = 2**20
WIDTH = 64


class Language(Stack):
    def __init__(self, vocabulary=4096):
        super().__init__(lambda: Residual(WIDTH), count=6)
        self.head = nn.Linear(WIDTH, vocabulary, bias=False)

    def hidden(self, x):
        return functools.reduce(lambda x, block: block(x), self.blocks, x)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.hidden(x)[labels >= 0]), labels[labels >= 0])


def stack():
    return Stack(lambda: Residual(WIDTH), count=6)


def rows(count):
    """An input that needs a gradient, so that the first block shares the trace of the others."""
    x = torch.randn(count, WIDTH, requires_grad=True)
    x.register_post_accumulate_grad_hook(lambda x: setattr(x, "grad", None))
    return x


def peak(model, step):
    model.zero_grad()
    return meter.peak_of(lambda: step().backward())


def outcomes(model, budget, steps):
    """For each step: whether it fits, is over with a warning, or is refused. Over in silence fails."""
    results = []
    for step in steps:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                used = peak(model, step)
            except recut.BudgetError:
                results.append("refused")
                continue
        assert used <= budget or recut.BudgetWarning in [warning.category for warning in caught], (
            used,
            budget,
            results,
        )
        results.append("fits" if used <= budget else "warned")
    return results


def entered_through(way, capture):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = stack()

        def forward(self, x):
            return self.model(x)

        def training_step(self, x):
            return self.model(x) + x.repeat(4, 1).square().mean()

    model, x = Outer(), rows(1024)
    step = {"backbone": lambda: model.model(x), "training_step": lambda: model.training_step(x)}[way]
    budget = int(0.75 * peak(model, step))
    recut.apply(model, budget=budget, capture=capture)
    assert outcomes(model, budget, [step] * 3) == ["fits"] * 3
    assert 0 < recut.plans(model)[-1].replay_flops < 6 * 2 * 1024 * WIDTH * 4 * WIDTH  # some of the first products
    recut.apply(model, budget=MIB, capture=capture)
    assert outcomes(model, MIB, [step]) == ["refused"]


def a_loss_after_the_backbone_is_counted():
    class Backbone(Stack):
        forward = Language.hidden

    model = nn.ModuleDict({"model": Backbone(lambda: Residual(WIDTH), count=6), "head": nn.Linear(WIDTH, 1024)})
    x, labels = rows(1024), torch.randint(1024, (1024,))

    def step():
        return F.cross_entropy(model.head(model.model(x)), labels)

    budget = int(0.95 * peak(model, step))
    recut.apply(model, budget=budget)
    assert outcomes(model, budget, [step] * 3) == ["fits"] * 3


def two_forwards_before_one_backward(way):
    model, x = stack(), rows(1024)
    budget = int(1.05 * peak(model, lambda: model(x)))
    options = {"budget": budget}
    call = compiled(model, options) if way == "graph" else recut.apply(model, **options, capture=way == "captured")
    assert outcomes(model, budget, [lambda: call(x) + call(-x)] * 4)[1:] == ["fits"] * 3


def more_positions_have_labels():
    model, x, labels = Language(), rows(1024), torch.randint(4096, (1024,))
    few, many = (functools.partial(model, x, labels.masked_fill(torch.rand(1024) > at, -100)) for at in (0.1, 0.2))
    budget = int(0.85 * peak(model, many))
    recut.apply(model, budget=budget, rewrites="none", capture=False)
    assert outcomes(model, budget, [few, few, many, many, many, few]) == ["fits"] * 2 + ["warned"] + ["fits"] * 3
    recut.apply(model, budget=budget)  # tiled logits hardly grow
    assert outcomes(model, budget, [few, few, many, many, many, few]) == ["fits"] * 6


def a_head_that_had_room_goes_back_to_tiles(growth):
    """The logits grow with the labels, or with an input that `largest` has announced."""
    model, x, labels = Language(), rows(1024), torch.randint(4096, (1024,))
    if growth == "labels":
        few, options = functools.partial(model, x, labels.masked_fill(torch.arange(1024) >= 48, -100)), {}
    else:
        few, options = functools.partial(model, rows(128), labels[:128]), {"largest": {"batch": 1024}}
    recut.apply(model, budget=(budget := 40 * MIB), **options)
    assert outcomes(model, budget, [few, few]) == ["fits"] * 2 and not recut.plans(model)[-1].rewrites
    assert outcomes(model, budget, [lambda: model(x, labels)] * 2 + [few]) == ["fits"] * 3


def other_growth_is_seen_while_the_head_is_whole():
    class Penalised(Language):
        def forward(self, x, labels, copies):
            return super().forward(x, labels) + self.head.weight.repeat(int(copies), 1).square().mean()

    model, x, labels = Penalised(), rows(64), torch.randint(4096, (64,))
    small, large = (functools.partial(model, x, labels, torch.tensor(copies)) for copies in (1, 16))
    recut.apply(model, budget=(budget := 24 * MIB))
    assert outcomes(model, budget, [small, small]) == ["fits"] * 2 and not recut.plans(model)[-1].rewrites
    assert outcomes(model, budget, [large, large, large])[::2] == ["warned", "refused"]


def the_lowest_peak_holds_as_a_budget(loss, peak_in, capture):
    model, inputs = heads.Language(heads.LOSSES[loss][0], "biased"), heads.batch(512)
    if peak_in == "a block":
        model.blocks[1] = nn.Sequential(*(Residual(heads.WIDTH) for _ in range(4)))
    steps = [functools.partial(model, *inputs)] * 2
    recut.apply(model, budget="min", capture=capture)
    used, budget = max(peak(model, step) for step in steps), recut.plans(model)[-1].peak_bytes
    assert used <= budget
    recut.apply(model, budget=budget, capture=capture)
    assert outcomes(model, budget, steps) == ["fits"] * 2


def a_tiled_loss_outside_the_model_is_counted(head):
    model, (tokens, labels) = heads.Language(lambda logits, labels: logits, head), heads.batch(512)
    recut.apply(model, budget="min", capture=False)
    used = [peak(model, lambda: heads.cross_entropy(model(tokens, labels), labels)) for _ in range(3)]
    assert used[-1] <= recut.plans(model)[-1].peak_bytes < 4 * tokens.numel() * heads.VOCAB


def longer_documents_are_packed_into_the_same_rows(capture):
    class Attends(Residual):
        def forward(self, x, length):
            documents = x.view(-1, length, WIDTH)
            return super().forward(((documents @ documents.mT / WIDTH).softmax(-1) @ documents).view_as(x))

    class Packed(Stack):
        def forward(self, x, length):
            return functools.reduce(lambda x, block: block(x, int(length)), self.blocks, x).square().mean()

    model, x = Packed(lambda: Attends(WIDTH), count=6), rows(1024)
    short, long = (functools.partial(model, x, torch.tensor(length)) for length in (16, 512))
    budget = int(0.7 * peak(model, long))
    recut.apply(model, budget=budget, capture=capture)
    grown = "fits" if capture else "warned"  # a captured block sees its sizes before it runs
    assert outcomes(model, budget, [short, short, long, long, long]) == ["fits"] * 2 + [grown] + ["fits"] * 2


class Dropping(Residual):
    def forward(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(x)), 0.1))


class Stashing(Residual):
    def forward(self, x):
        self.latest = self.up(x.detach()).detach()
        return x + self.down((self.up(x) + self.latest).tanh())


def a_replay_makes_a_second_copy_of_what_forward_left(capture):
    model, x = Stack(lambda: Stashing(WIDTH), count=6), rows(1024)
    budget = int(1.3 * peak(recut.apply(model, policy="per_block", capture=False), lambda: model(x)))
    recut.apply(model, budget=budget, capture=capture)
    assert outcomes(model, budget, [lambda: model(x)] * 3) == ["fits"] * 3


def the_generator_states_of_many_draws_are_counted(capture):
    def block():
        return nn.Sequential(Residual(WIDTH), *(nn.Dropout(0.1) for _ in range(16)))

    model, x = Stack(block, count=6), rows(128)
    recut.apply(model, budget="min", capture=capture)
    assert peak(model, lambda: model(x)) <= recut.plans(model)[-1].peak_bytes


def a_replay_holds_a_copy_of_each_route(choice):
    class Choosing(Residual):
        def forward(self, x):
            chosen = x.topk(WIDTH // 2).indices if choice == "topk" else x.argsort()
            return super().forward(x.scatter(1, chosen, 0.5 * x.gather(1, chosen)))

    model, x = Stack(lambda: Choosing(WIDTH), count=4), rows(1024)
    recut.apply(model, budget="min", capture=False)
    assert max(peak(model, lambda: model(x)) for _ in range(2)) <= recut.plans(model)[-1].peak_bytes


def an_unusual_backward(kind, capture):
    model, x = Stack(lambda: Dropping(WIDTH), count=6), rows(1024)
    last, detaches = model.blocks[-1].down.weight, [kind == "detached_at_first"]
    model.blocks[2].register_forward_hook(lambda _, args, result: result.detach() if detaches[0] else None)

    def step(at):
        detaches[0] &= at < 2
        loss = model(x)
        if kind == "partial_at_first" and at == 0:
            return loss.backward(inputs=[last])
        if kind == "partial_then_whole":
            torch.autograd.grad(loss, last, retain_graph=True)
        return loss.backward(retain_graph=kind == "retained")

    budget = int(0.6 * meter.peak_of(lambda: step(2)))
    detaches[0] = kind == "detached_at_first"
    recut.apply(model, budget=budget, capture=capture)
    for at in range(4):
        model.zero_grad()
        assert meter.peak_of(functools.partial(step, at)) <= budget, at


def a_returned_cache_is_counted_until_the_caller_drops_it(capture):
    class Caching(Stack):
        def forward(self, x):
            cache = []
            for block in self.blocks:
                cache.append(torch.cat([x := block(x), x]))
                x = x * cache[0][: len(x)].tanh()
            return x.square().mean(), cache

    model, x = Caching(lambda: Residual(WIDTH), count=6), rows(1024)
    budget = int(1.1 * peak(recut.apply(model, policy="per_block", capture=False), lambda: model(x)[0]))
    recut.apply(model, budget=budget, capture=capture)
    assert outcomes(model, budget, [lambda: model(x)[0]] * 3) == ["fits"] * 3


def a_step_is_accepted_at_a_little_over_its_peak(reference):
    """The logits are most of the peak, so an estimate of their backward must not refuse the step."""
    model, x, labels = Language(32768), rows(256), torch.randint(32768, (256,))
    step = functools.partial(model, x, labels)
    budget = int(1.05 * peak(recut.apply(model, policy=reference, capture=False), step))
    recut.apply(model, budget=budget)
    assert outcomes(model, budget, [step] * 3) == ["fits"] * 3


def the_prediction_is_close_at_every_budget(capture):
    model, x = stack(), rows(2048)
    reference = copy.deepcopy(model)
    ceiling, times = peak(reference, lambda: reference(x)), []
    for share in (0.55, 0.7, 0.9):
        recut.apply(model, budget=int(share * ceiling), capture=capture)
        assert outcomes(model, share * ceiling, [lambda: model(x)] * 2) == ["fits"] * 2
        plan = recut.plans(model)[-1]
        assert 0.9 * plan.peak_bytes < peak(model, lambda: model(x)) <= plan.peak_bytes
        assert worst_error(model, reference) < 1e-5
        times.append(plan.replay_ns)
    assert times[0] > times[1] > times[2], times


def a_routed_block_runs_the_graphs_that_were_recorded(way):
    """The record is made inside wrappers. A block that then has none must save what its graphs saved there."""
    model, inputs = routed(dataclasses.replace(SHAPE, blocks=4, width=160, batch=8, seq=128))
    reference, step = copy.deepcopy(model), functools.partial(model, *inputs)
    ceiling = peak(reference, lambda: reference(*inputs))
    for block in model.blocks[1:] if way == "several graphs" else ():
        block.ffn.shared.register_forward_hook(breaks)  # so the experts are in a graph that ends at a break
    compile_blocks(model, broken=False)
    for share in (0.6, 0.8, 1.1) if way == "several graphs" else [0.4]:  # each set-up captures its blocks again
        recut.apply(model, budget=int(share * ceiling))
        assert outcomes(model, share * ceiling, [step] * 2) == ["fits"] * 2
        *graphs, plan = recut.plans(model)
        assert peak(model, step) <= plan.peak_bytes
        assert worst_error(model, reference) < 1e-4
    assert not plan.regions
    assert "expert_gradient" in {name for graph in graphs or [plan] for name, _, _ in graph.rewrites}


def tensors_and_tiles_are_chosen_along_the_whole_step():
    model, x = stack(), rows(2048)
    reference = copy.deepcopy(model)
    peak(reference, lambda: reference(x))
    floor = peak(recut.apply(model, budget="min", capture=False), lambda: model(x))
    recut.apply(model, budget=(budget := int(0.75 * floor)))
    assert outcomes(model, budget, [lambda: model(x)] * 2) == ["fits"] * 2
    plan = recut.plans(model)[-1]
    assert not plan.regions and {name for name, _, _ in plan.rewrites} == {"tile_rows"}
    assert worst_error(model, reference) < 1e-5


def some_blocks_are_captured_and_some_wrapped():
    class Breaking(Residual):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    model, x = stack(), rows(1024)
    for block in model.blocks[:3]:
        block.__class__ = Breaking
    reference = copy.deepcopy(model)
    recut.apply(model, budget=(budget := int(0.6 * peak(reference, lambda: reference(x)))))
    assert outcomes(model, budget, [lambda: model(x)] * 3) == ["fits"] * 3
    (plan,) = recut.plans(model)
    (note,) = plan.notes
    assert note.startswith("blocks.0, blocks.1, blocks.2 could not be captured, because it does not trace as one graph")
    assert {path for _, path in plan.regions} <= {"blocks.0", "blocks.1", "blocks.2"}
    assert worst_error(model, reference) < 1e-5


class Attending(Residual):
    def forward(self, x, mask):
        scores = x @ x.mT / WIDTH
        return super().forward((scores if mask is None else scores.masked_fill(mask, -1e4)).softmax(-1) @ x)


class Padded(Stack):
    """Like transformers' models, it makes a mask only for a batch that has padding."""

    def __init__(self):
        super().__init__(lambda: Attending(WIDTH), count=4)
        self.recorded = []

    def forward(self, x, is_padding):
        self.recorded.append(dispatch_mode_count() > 0)
        mask = is_padding.expand(len(x), -1).clone() if is_padding.any() else None
        return functools.reduce(lambda x, block: block(x, mask), self.blocks, x).square().mean()

    def step(self, length, padding=0):
        return functools.partial(self, rows(length), torch.arange(length) < padding)


def batches_alternate_with_and_without_a_mask():
    reference = copy.deepcopy(model := Padded())
    steps = [model.step(512), model.step(512, padding=9)]
    recut.apply(model, budget=(budget := int(0.7 * peak(reference, functools.partial(reference, *steps[1].args)))))
    assert outcomes(model, budget, steps * 5)[4:] == ["fits"] * 6
    assert model.recorded[0] and not any(model.recorded[4:])  # so a steady step has no dispatch mode
    assert worst_error(model, reference) < 1e-5


def lengths_keep_rising():
    model, before = Padded(), counters["stats"]["unique_graphs"]
    recut.apply(model, budget=(budget := int(0.6 * peak(model, model.step(400)))))
    model.recorded.clear()
    assert outcomes(model, budget, map(model.step, range(20, 400, 5))) == ["fits"] * 76
    assert sum(model.recorded) <= 20 and counters["stats"]["unique_graphs"] - before <= 3


BOTH = (True, False)  # the values of `capture`
CASES = [
    ("entered_through", "backbone", True),
    ("entered_through", "training_step", False),
    *(("two_forwards_before_one_backward", way) for way in ("captured", "wrappers", "graph")),
    ("a_loss_after_the_backbone_is_counted",),
    *(
        ("an_unusual_backward", kind, capture)
        for kind in ("partial_at_first", "partial_then_whole", "detached_at_first", "retained")
        for capture in BOTH
    ),
    *(("a_returned_cache_is_counted_until_the_caller_drops_it", capture) for capture in BOTH),
    *(("a_replay_makes_a_second_copy_of_what_forward_left", capture) for capture in BOTH),
    *(("the_generator_states_of_many_draws_are_counted", capture) for capture in BOTH),
    *(("a_replay_holds_a_copy_of_each_route", choice) for choice in ("topk", "argsort")),
    ("more_positions_have_labels",),
    *(("a_head_that_had_room_goes_back_to_tiles", growth) for growth in ("labels", "largest")),
    ("other_growth_is_seen_while_the_head_is_whole",),
    *(("a_tiled_loss_outside_the_model_is_counted", head) for head in ("biased", "frozen")),
    *(
        ("the_lowest_peak_holds_as_a_budget", loss, peak_in, loss == "plain")
        for loss in ("plain", "z-loss", "preference")
        for peak_in in ("the head", "a block")
    ),
    *(("longer_documents_are_packed_into_the_same_rows", capture) for capture in BOTH),
    *(("a_step_is_accepted_at_a_little_over_its_peak", policy) for policy in ("none", "per_block")),
    *(("the_prediction_is_close_at_every_budget", capture) for capture in BOTH),
    *(("a_routed_block_runs_the_graphs_that_were_recorded", way) for way in ("one graph", "several graphs")),
    ("tensors_and_tiles_are_chosen_along_the_whole_step",),
    ("some_blocks_are_captured_and_some_wrapped",),
    ("batches_alternate_with_and_without_a_mask",),
    ("lengths_keep_rising",),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_measured(case):
    assert_passes(__name__, CASES, case, ranks=1)
