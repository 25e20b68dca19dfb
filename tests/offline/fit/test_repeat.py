"""A trace that leaves equal layers out gives the graph that tracing every layer does."""

import types

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.model import Shape
from recut.dumps.load import load
from recut.dumps.write import save
from recut.ir.sizes import evaluate
from recut.offline import trace as tracing
from recut.offline.fit.layers import find_repeats
from recut.options import parse_options
from tests.support import Residual, Stack, routed


def canonical(graph):
    """A graph with no names, and with its values numbered in the order that its ops meet them."""
    numbers, sizes = {}, graph.bind(1.25)

    def value(index):
        it = graph.values[index]
        return numbers.setdefault(index, len(numbers)), evaluate(it.bytes, sizes), it.dtype, it.owner

    ops = [
        (op.target, op.backward, op.pin, graph.path(op), evaluate(op.flops, sizes), *map(value, op.inputs + op.outputs))
        for op in graph.ops
    ]
    return ops, sorted(map(value, graph.outputs)), sorted(map(value, graph.gradients)), sorted(graph.applied)


def both_ways(monkeypatch, build, options, machine=None, symbolic=False):
    """The dump, the dump with every layer traced, and the ops of each graph that the former had to trace."""
    capture, traced_ops = tracing.Tracer._capture, []

    def counting(*arguments):
        traced_ops.append(len((traced := capture(*arguments)).graph.ops))
        return traced

    arguments = build, parse_options({"compiler": "eager", **options}), machine or tracing.Machine(), symbolic, print
    monkeypatch.setattr(tracing.Tracer, "_capture", counting)
    short = tracing.trace(*arguments)
    monkeypatch.setattr(tracing, "find_repeats", lambda model: [])
    return short, tracing.trace(*arguments), traced_ops[:-1]


def assert_same(short, whole):
    assert canonical(short.graph) == canonical(whole.graph)
    assert canonical(short.planned_graph) == canonical(whole.planned_graph)
    assert sorted(short.graph.declined) == sorted(whole.graph.declined)
    assert sorted(call.path for call in short.graph.calls) == sorted(call.path for call in whole.graph.calls)
    for figure in ("peak_bytes", "saved_bytes", "replay_ns", "regions"):
        assert getattr(short.plan, figure) == getattr(whole.plan, figure)


class Counting(Residual):
    """It writes to a buffer, and returns a tuple."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, scale):
        self.seen += x.detach().sum()
        return super().forward(x) * scale, None


class Sharing(Stack):
    def forward(self, x):
        scale = x.abs().sqrt()
        for block in self.blocks:
            x = block(x, scale)[0]
        return x.square().mean()


def alternating():
    makers = iter([Residual, lambda: nn.Sequential(Residual(), nn.Tanh())] * 5)
    return Stack(lambda: next(makers)(), 9)


def frozen():
    model = Stack(Residual, 6)
    for block in model.blocks:
        block.up.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: Stack(Residual, 6), {"budget": "min", "rewrites": "tile_rows", "accumulate": True}),
        (lambda: Stack(Residual, 6), {"policy": "per_block", "compiler": "inductor"}),
        (lambda: Sharing(Counting, 6), {"budget": "min"}),
        (alternating, {"policy": "per_block"}),
        (frozen, {}),
    ],
    ids=["rewrites", "inductor", "buffers", "two kinds", "frozen"],
)
def test_the_graph_and_the_plan_are_those_of_the_whole_model(monkeypatch, tmp_path, make, options):
    short, whole, traced_ops = both_ways(monkeypatch, lambda: (make(), torch.randn(4, 256, 16)), options)
    assert_same(short, whole)
    assert len(traced_ops) == 1 and traced_ops[0] < 0.7 * len(whole.graph.ops)
    assert load(save(short, tmp_path)) == short
    assert bool(short.plan.rewrites) or "rewrites" not in options


def test_each_routed_layer_gets_its_own_sizes(monkeypatch):
    shape = Shape(blocks=5, width=32, heads=2, experts=4, top_k=2, vocab=64, batch=2, seq=32)
    machine = tracing.Machine("cuda", world_size=2)
    short, whole, traced_ops = both_ways(
        monkeypatch, lambda: routed(shape, dist.group.WORLD), {"budget": "min"}, machine
    )
    assert_same(short, whole)
    assert len(short.graph.symbols) == len(whole.graph.symbols) > 0 and traced_ops[-1] < len(whole.graph.ops)


class Collecting(Stack):
    def forward(self, x):
        return torch.stack([x := block(x) for block in self.blocks]).square().mean()


class Between(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = x.sin() + block(x)
        return x.square().mean()


@pytest.mark.parametrize("kind", [Collecting, Between])
def test_a_loop_that_does_more_than_call_its_layers_is_traced_whole(monkeypatch, kind):
    short, whole, traced_ops = both_ways(monkeypatch, lambda: (kind(Residual, 5), torch.randn(4, 8, 16)), {})
    assert short == whole and traced_ops[-1] == len(whole.graph.ops)


def test_layers_differ_by_their_settings_and_by_the_lists_of_a_config_but_not_by_their_index():
    model = Stack(Residual, 8)
    for index, block in enumerate(model.blocks):
        block.layer_idx, block.rate = index, index / 10
    assert find_repeats(model)[0].skipped == [f"blocks.{index}" for index in range(2, 7)]
    model.blocks[6].window = 4
    assert find_repeats(model)[0].skipped == ["blocks.2", "blocks.3", "blocks.4"]
    model.config = types.SimpleNamespace(layer_types=list("aaababab"))
    assert find_repeats(model) == []
