"""Like nodes are described once, and nodes that differ in anything that lowering reads are told apart."""

import itertools
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.checkpoint import CheckpointPolicy

from recut.compat.meta import CHECKPOINT_POLICY
from recut.compat.nodes import tensor_signature
from recut.compat.operators import fake_mode_of
from recut.ir.graph import Owner, Pin
from recut.options import Options
from recut.passes import builder
from recut.passes.fake_results import FakeResults
from recut.passes.origins import Origins
from recut.passes.signatures import CallSignature, Signatures

aten = torch.ops.aten


class NeverAlike:
    def of_layout(self, node):
        return node

    def of_call(self, node):
        return CallSignature(node)


def trace(function, device="cpu"):
    with FakeTensorMode(shape_env=ShapeEnv()):
        x = torch.empty(64, 64, device=device)
        return make_fx(function, tracing_mode="fake")(x).graph


def built(graph):
    lowering = builder.GraphBuilder(Origins((), (), frozenset()), Options())
    for node in graph.nodes:
        if node.op == "placeholder":
            lowering.add_value(node, Owner.INPUT)
        elif node.op != "output":
            lowering.add(node, backward=False)
    return lowering.values, lowering.ops


def random_mask(x):
    noise = torch.ops.prims.inductor_random([64, 64], aten.empty([], dtype=torch.long, device=x.device), "rand")
    return aten.gt(noise, 0.5), aten.gt(aten.sin(x), 0.5)


def routed_rows(x):
    return aten.index.Tensor(x, [aten.select(aten.nonzero(aten.cos(x)), 1, 0)])


NEAR_MISSES = {
    "constants": lambda x: [aten.mul(x, factor) for factor in (1, 1.0, True, 0.0, -0.0)],
    "dtypes": lambda x: [aten.sin(aten._to_copy(x, dtype=dtype)) for dtype in (torch.half, torch.double)],
    "sizes": lambda x: [aten.mm(aten.slice(x, 1, 0, size), aten.slice(x, 0, 0, size)) for size in (8, 16)],
    "strides": lambda x: [aten.sin(aten.permute(x, order)) for order in ([0, 1], [1, 0])],
    "symbols": lambda x: [aten.sin(aten.nonzero(aten.cos(x))) for _ in range(2)],
    "pairs of symbols": lambda x: [
        aten.mm(left, aten.t(right)) for left, right in itertools.product([routed_rows(x), routed_rows(x)], repeat=2)
    ],
    "unread results": lambda x: [aten.sin(aten.max.dim(x, 0)[at]) for at in (0, 1)],
    "random sources": random_mask,
    "readers": lambda x: [read(aten.cat([aten.sin(x), aten.cos(x)])) for read in (aten.sin, lambda y: aten.mm(y, x))],
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("function", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_each_node_is_lowered_as_it_would_be_alone(function, device):
    graph = trace(function, device)
    with mock.patch.object(builder, "Signatures", NeverAlike):
        expected = built(graph)
    assert repr(built(graph)) == repr(expected)


def test_a_checkpoint_policy_pins_only_its_own_node():
    graph = trace(lambda x: [aten.sin(x) for _ in range(3)])
    _, middle, _ = graph.find_nodes(op="call_function", target=aten.sin.default)
    middle.meta[CHECKPOINT_POLICY] = CheckpointPolicy.MUST_SAVE
    assert [op.pin for op in built(graph)[1]] == [None, Pin.USER, None]


def test_more_equal_blocks_take_no_more_descriptions():
    def descriptions(blocks):
        def stack(x):
            for _ in range(blocks):
                x = aten.add(x, aten.mm(aten.tanh(x), x))
            return x

        with mock.patch.object(builder, "call_of", wraps=builder.call_of) as call_of:
            assert len(built(trace(stack))[1]) == 3 * blocks
        return call_of.call_count

    assert descriptions(10) == descriptions(2)


def test_blocks_with_symbols_of_their_own_are_described_once():
    def descriptions(blocks):
        graph = trace(lambda x: [aten.tanh(aten.mm(routed_rows(x), x)) for _ in range(blocks)])
        with mock.patch.object(builder, "call_of", wraps=builder.call_of) as call_of:
            built(graph)
        return sum(call.args[0].target in (aten.mm.default, aten.tanh.default) for call in call_of.call_args_list)

    assert descriptions(6) == 2


def test_a_remembered_fake_result_is_what_the_operator_gives():
    graph = trace(lambda x: [routed_rows(x) for _ in range(3)])
    rows, mode = graph.output_node().all_input_nodes, fake_mode_of(graph.output_node())
    calls = [
        lambda a, b: (aten.mul.Tensor, (a, 2)),
        lambda a, b: (aten.sum.dim_IntList, (a, [-1], True)),
        lambda a, b: (aten.permute.default, (a, [1, 0])),
        lambda a, b: (aten.slice.Tensor, (a, 1, 8, 16)),
        lambda a, b: (aten.cat.default, ([a, b],)),
        lambda a, b: (aten.gt.Scalar, (b, 0)),
    ]
    results = FakeResults(mode, Signatures())
    for call, pair in itertools.product(calls, itertools.product(rows, repeat=2)):
        op, args = call(*pair)
        with mode:
            expected = op(*torch.fx.map_arg(args, lambda node: node.meta["val"]))
        found = results.described(op, args, {})
        assert (tensor_signature(found), found.storage_offset()) == (
            tensor_signature(expected),
            expected.storage_offset(),
        )
