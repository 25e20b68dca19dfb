"""Opaque transport on two ranks, against the double in deepep_double.py."""

import copy
import functools
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import recut
from tests.backend.test_faults import batch, calls
from tests.distributed.ranks import assert_passes
from tests.integrations import deepep_double as double
from tests.runtime.paths import assert_same, compile_blocks, held_bytes
from tests.support import Residual, Stack, compiled, worst_error


def build(style):
    torch.manual_seed(0)
    return Stack(double.STYLES[style], count=2)


def train(model, call=None):
    """Two microbatches in flight, on an input that needs no gradient."""
    calls["jitter"], losses = 100 * dist.get_rank(), []
    for seed in (0, 1):
        loss = (model if call is None else call)(batch(12, seed + 2 * dist.get_rank()))
        losses.append(loss + sum(block.auxiliary for block in model.blocks))
        assert [block.load.sum() for block in model.blocks] == [(seed + 1) * 12 * double.TOP_K] * 2
    for loss in losses:
        loss.backward()
    return model


def matches_no_recompute(style, how):
    reference, model = train(build(style)), build(style)
    options = {"budget": {"budget": "min"}, "experts": {"policy": "moe_expert"}}.get(how, {"policy": "per_block"})
    recut.apply(model, **options)
    if how == "compiled":
        compile_blocks(model, broken=False)
    before = double.counts.copy()
    train(model, compiled(model, fullgraph=False) if how == "whole" else None)
    assert_same(model, reference, 1e-4)
    assert double.counts["fresh"] - before["fresh"] == (4 if how == "experts" else 8)
    assert double.counts["buffers"] - before["buffers"] == (2 if style == "private_graph" else 0)


def stock_checkpointing_fails(style):
    reference, model = train(build(style)), build(style)
    for block in model.blocks:
        block.router.weight.data.copy_(torch.randn(4, 16))  # no ties, so that only the row order is at fault
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    reference.zero_grad()
    for ours, theirs in zip(model.blocks, reference.blocks, strict=True):
        theirs.router.weight.data.copy_(ours.router.weight)
    x = batch(12, dist.get_rank())
    reference(x).backward()
    if style == "private_graph":
        with pytest.raises(RuntimeError, match="leaves received no gradient"):
            model(x).backward()
    else:
        model(x).backward()
        assert worst_error(model, reference) > 0.1


def keeps_only_its_inputs(style):
    model, x = build(style), batch(64)
    plain = held_bytes(lambda: model(x))[0]
    recut.apply(model, policy="per_block")
    assert held_bytes(lambda: model(x))[0] < plain / 4


def a_roomy_budget_replays_nothing():
    model, x = recut.apply(build("two_functions"), budget="1GiB"), batch(12)
    model(x).backward()
    before = double.counts["fresh"]
    model(x).backward()
    assert double.counts["fresh"] - before == 2


def what_cannot_work_is_refused(style):
    for options, message in (
        ({"policy": "chunk"}, "chunk cannot"),
        ({"policy": "per_block", "reentrant": False}, "auto"),
    ):
        with pytest.raises(ValueError, match=message):
            recut.apply(build(style), **options)(batch(12))
    with pytest.raises(recut.GraphBreakError, match=r"recut\.apply"):
        compiled(build(style), {"policy": "per_block"}, fullgraph=False)(batch(12))


def a_draw_for_dispatched_rows_is_refused():
    reference, model = build("two_functions"), build("two_functions")
    for block in (*reference.blocks, *model.blocks):  # once combine has put the rows back in order, a draw is safe
        block.forward = lambda x, forward=block.forward: torch.nn.functional.dropout(forward(x), 0.5)
    for module in (reference, recut.apply(model, policy="per_block")):
        torch.manual_seed(0)
        train(module)
    assert_same(model, reference, 1e-4)
    model.blocks[0].experts.register_forward_hook(lambda _, args, rows: torch.nn.functional.dropout(rows, 0.5))
    with pytest.raises(recut.ReplayError, match="draws random numbers"):
        train(model)


def imbalance_warns_once_and_plans_again(style):
    model = recut.apply(build(style), budget="1GiB")

    def step(experts):
        """Half of the tokens go to each pair of experts."""
        scores = torch.zeros(2, double.EXPERTS).scatter_(1, torch.tensor(experts), 9).repeat(16, 1)
        hooks = [block.router.register_forward_hook(lambda _, args, out: out + scores) for block in model.blocks]
        model(batch(32)).backward()
        for hook in hooks:
            hook.remove()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            step([[0, 1], [2, 3]])
        assert not caught
        for _ in range(3):
            step([[0, 1], [0, 1]])
    rows = 128 if style == "private_graph" else 64  # one for each route, or for each token
    expected = f"blocks.0 received {rows} rows, but the plan assumed {int(1.25 * rows / 2)}."
    assert [expected in str(warning.message) for warning in caught] == ([] if dist.get_rank() else [True])


CASES = [
    *(("matches_no_recompute", style, how) for style in double.STYLES for how in ("eager", "compiled", "experts")),
    ("matches_no_recompute", "private_graph", "budget"),
    ("matches_no_recompute", "two_functions", "whole"),
    *(("stock_checkpointing_fails", style) for style in ("private_graph", "two_functions")),
    *(("keeps_only_its_inputs", style) for style in double.STYLES),
    ("a_roomy_budget_replays_nothing",),
    *(("what_cannot_work_is_refused", style) for style in ("private_graph", "two_functions")),
    ("a_draw_for_dispatched_rows_is_refused",),
    *(("imbalance_warns_once_and_plans_again", style) for style in double.STYLES),
]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)


class Holder(Residual):
    def __init__(self, held):
        super().__init__()
        vars(self).update(held)


@pytest.mark.parametrize(
    "held",
    [
        {"buffer": double.ElasticBuffer(None)},
        {"buffers": [type("EPBuffer", (), {})()]},
        {"buffer": type("Buffer", (), {"dispatch": None, "combine": None})()},
        {"buffer": type("HybridEPBuffer", (), {})()},
        {"buffer": type("EpBuffer", (), {"__slots__": ("handle_mem",)})()},
        *({"it": type(f"{name}TokenDispatcher", (), {})()} for name in ("DeepEP", "HybridEP", "MinimalAsyncEP")),
        *({"it": {"": type(f"_{name}Manager", (), {})()}} for name in ("Deepep", "DeepepV2", "HybridEP", "NCCLEP")),
        {"ep_enabled": True, "ep": type("ExpertParallelConfig", (), {"is_deepep": True})()},
    ],
)
def test_each_stack_is_recognised_before_it_runs(held):
    model = Stack(lambda: Holder(held))
    with pytest.raises(ValueError, match=r"chunk cannot hold blocks\.0"):
        recut.apply(model, policy="chunk")
    with pytest.raises(recut.GraphBreakError, match=r"DeepEP.*recut\.apply"):
        compiled(model, {"policy": "per_block"})(batch())


class Shuffle(torch.autograd.Function):
    """A test double for a user's own transport, which reorders rows anew at each call."""

    @staticmethod
    def forward(ctx, x, order):
        ctx.order = order
        return x[order]

    @staticmethod
    def backward(ctx, grad):
        return grad[ctx.order.argsort()], None


@torch.compiler.disable  # as an extension's call is
def arrival_order(count):
    """No replay can rewind it."""
    calls["log"] += 1
    return random.Random(calls["log"]).sample(range(count), count)


def exchange(x):
    order = torch.tensor(arrival_order(len(x)))
    return Shuffle.apply(x, order), order


@torch.library.custom_op("doubles::shuffle", mutates_args=())
def shuffle(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The same double, as an operator that a graph can hold."""
    return exchange(x)


def keep_order(ctx, inputs, output):
    ctx.save_for_backward(output[1])


shuffle.register_fake(lambda x: (torch.empty_like(x), x.new_empty(len(x), dtype=torch.long)))
shuffle.register_autograd(lambda ctx, grad, _: grad[ctx.saved_tensors[0].argsort()], setup_context=keep_order)


def test_a_declared_operator_inside_a_blocks_graph():
    class Block(nn.Linear):
        def forward(self, x):
            rows, order = shuffle(super().forward(x))
            return (rows.tanh() * (rows > 0))[order.argsort()]

    model = Stack(lambda: Block(16, 16))
    reference = copy.deepcopy(model)
    recut.apply(compile_blocks(model, broken=False), policy="per_block", structure={"transport": "doubles::shuffle"})
    for module in (reference, model):
        module(batch()).backward()
    assert_same(model, reference)


def test_another_transport_can_be_declared():
    class Block(nn.Linear):
        def forward(self, x):
            rows, order = exchange(super().forward(x))
            return (rows.tanh() * (rows > 0))[order.argsort()]

    model = Stack(lambda: Block(16, 16))
    reference = copy.deepcopy(model)
    for module in (reference, recut.apply(model, policy="per_block", structure={"transport": "exchange"})):
        module(batch()).backward()
    assert worst_error(model, reference) < 1e-5
    with pytest.raises(recut.ReplayError, match="differs from its forward"):
        recut.apply(model, policy="per_block")(batch()).backward()


def shuffled(x):
    order = torch.empty(len(x), dtype=torch.long)  # a buffer allocates before anything else
    order.copy_(torch.tensor(arrival_order(len(x))))
    return Shuffle.apply(x, order), order


def passing_through(method):
    def wrapper(self, x):
        return shuffled(x) if self.shuffles else method(self, x)

    return wrapper


class Local:
    shuffles = False

    def dispatch(self, x):
        return shuffled(x) if self.shuffles else (x, torch.empty(len(x), dtype=torch.long).copy_(torch.arange(len(x))))

    dispatch_decorated = passing_through(dispatch)


class Remote(Local):
    shuffles = True


class Unrelated:
    shuffles = True
    dispatch = dispatch_decorated = passing_through(None)


class HybridEPBuffer:
    def get_dispatch_layout(self, x):
        return torch.empty(4).zero_()

    def get_combine_config(self):
        return torch.empty(1)

    def dispatch_with_permute(self, x):
        return shuffled(x)

    def combine_with_unpermute(self, rows, order):
        return torch.empty(()).zero_() + rows[order.argsort()]


class Sending(nn.Linear):
    def __init__(self, send):
        super().__init__(16, 16)
        self.send = send

    def forward(self, x):
        rows, order = self.send(super().forward(x))
        return (rows.tanh() * (rows > 0))[order.argsort()]


def is_reentrant(send, **options):
    """Also holds its gradients to those of no recompute."""
    model = Stack(lambda: Sending(send), count=1)
    reference = copy.deepcopy(model)
    reference(batch()).backward()
    output = recut.apply(model, policy="per_block", **options).blocks[0](batch())
    output.square().mean().backward()
    assert_same(model, reference)
    return "Reenter" in output.grad_fn.name()


@pytest.mark.parametrize("method", ["dispatch", "dispatch_decorated"])
@pytest.mark.parametrize("kinds", [(Local, Remote, Unrelated), (Unrelated, Remote, Local)])
def test_a_method_that_classes_share_is_judged_by_its_instance(method, kinds):
    declared = {"transport": [Remote, Unrelated, f"for {method} and {kinds[0].__name__}"]}
    for kind in kinds:
        assert is_reentrant(getattr(kind(), method), structure=declared) == kind.shuffles


def test_a_buffers_queries_are_neither_dispatch_nor_combine():
    def asking(x):
        return x + HybridEPBuffer().get_dispatch_layout(x).sum(), torch.arange(len(x))

    def drawing(x):
        rows, order = HybridEPBuffer().dispatch_with_permute(x)
        HybridEPBuffer().get_combine_config()
        return torch.nn.functional.dropout(rows, 0.5), order

    def exchanging(x):
        rows, order = HybridEPBuffer().dispatch_with_permute(x)
        return HybridEPBuffer().combine_with_unpermute(rows * (rows > 0), order), torch.arange(len(x))

    assert not is_reentrant(asking)
    assert is_reentrant(exchanging)
    with pytest.raises(recut.ReplayError, match="draws random numbers"):
        is_reentrant(drawing)
