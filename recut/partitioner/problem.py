"""The small graph at concrete sizes and prices: what the search works on.

Everything is an integer in an ordered container, so the same graph gives the same plan in every process.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from recut.partitioner.graph import PRODUCTS, Graph, Kernel, Op, Owner, Work
from recut.partitioner.hardware import Hardware
from recut.partitioner.sizes import evaluate

_LOOKUPS = ("aten::embedding", "aten::_embedding_bag", "aten::embedding_dense_backward")


@dataclass(frozen=True)
class Costs:
    """Ops and values as flat tuples, for speed. Resident values take no bytes."""

    inputs: tuple[tuple[int, ...], ...]
    outputs: tuple[tuple[int, ...], ...]
    extern: tuple[bool, ...]
    fused: tuple[bool, ...]
    lingers: tuple[bool, ...]
    time_ns: tuple[int, ...]  # a whole kernel for an extern op; arithmetic alone for any other
    scratch_bytes: tuple[int, ...]
    bytes: tuple[int, ...]
    producer: tuple[int, ...]
    bytes_per_us: int
    splits_runs: bool
    aligned_inputs: tuple[tuple[int, ...], ...]
    storage_kind: tuple[object, ...]  # a result may overwrite a value of the same kind; None rules that out

    @functools.cached_property
    def touched(self) -> list[tuple[int, ...]]:
        """The values that each op reads or writes."""
        return list(map(operator.add, self.inputs, self.outputs))

    def move_ns(self, count: int) -> int:
        """The time to read or write that many bytes."""
        return count * 1000 // self.bytes_per_us


class Stop(NamedTuple):
    """Backward ops that run together, once the forward values in `needs` are there."""

    ops: tuple[int, ...]
    needs: tuple[int, ...]
    segment: int = 0


class Pack(NamedTuple):
    """A way to save `value` as the smaller `packed`. The op `pack` follows the forward op `after`."""

    value: int
    packed: int
    after: int
    pack: int
    unpack: int


@dataclass(frozen=True)
class Problem:
    """A step to plan.

    `kept` values are never replayed, and include the resident ones; `dropped` values are never saved.
    `forward_results` are live when forward ends, and `backward_results` when backward does.
    `home` gives the segment of each value that no other segment reads, and -1 for the rest.
    `inlined` values are cheap, and come from values that stay live, so each reader derives them afresh.
    `exact` values never derive from an unpack.
    """

    costs: Costs
    forward: tuple[int, ...]
    stops: tuple[Stop, ...]
    kept: frozenset[int]
    dropped: frozenset[int]
    forward_results: frozenset[int]
    backward_results: frozenset[int]
    home: tuple[int, ...]
    inlined: frozenset[int] = frozenset()
    once: frozenset[int] = frozenset()  # the results of collectives, which are not dropped once replayed
    copy_bytes: Mapping[int, int] = field(default_factory=dict, hash=False)  # state, which is saved as a copy
    packs: tuple[Pack, ...] = ()
    exact: frozenset[int] = frozenset()
    donates_saves: bool = False  # backward may overwrite its saves, and so cannot run twice

    @functools.cached_property
    def pack_of(self) -> dict[int, Pack]:
        return {pack.value: pack for pack in self.packs}


class Choice(NamedTuple):
    """The decisions that make a plan.

    Backward may take `saved` values from forward, and replays the rest. A replayed value lives until its last
    reader, unless it is inlined, `packed` or away from its home segment; `held` lifts those exceptions.
    Each (stop, value) in `evicted` frees a value before that stop, so that a later reader replays it.
    """

    saved: frozenset[int]
    held: frozenset[int] = frozenset()
    evicted: frozenset[tuple[int, int]] = frozenset()
    packed: frozenset[int] = frozenset()


def price(graph: Graph, symbols: Mapping[str, int], hardware: Hardware) -> Costs:
    """Sizes every value and times every op."""
    known = {size: evaluate(size, symbols) for size in {value.bytes for value in graph.values}}
    storage = [known[value.bytes] for value in graph.values]
    times = []
    for op in graph.ops:
        flops = evaluate(op.flops, symbols)
        dtype = _arithmetic_type(graph, op)
        if op.kernel is not Kernel.EXTERN:
            times.append(hardware.compute_ns(op.work, flops, dtype))
        else:
            written = sum(storage[value] for value in op.outputs)
            read = sum(storage[value] for value in op.inputs)
            if op.target in _LOOKUPS:
                read = written  # a lookup reads only the rows that it returns
            times.append(hardware.kernel_ns(op.work, flops, dtype, read + written) if op.outputs else 0)
    block_bytes = [graph.block_bytes(size) for size in storage]
    allocated = (Owner.STEP, Owner.TANGENT)
    return Costs(
        inputs=tuple(op.inputs for op in graph.ops),
        outputs=tuple(op.outputs for op in graph.ops),
        extern=tuple(op.kernel is Kernel.EXTERN for op in graph.ops),
        fused=tuple(op.kernel is Kernel.FUSED for op in graph.ops),
        lingers=tuple(map(graph.lingers, graph.ops)),
        time_ns=tuple(times),
        scratch_bytes=tuple(graph.block_bytes(evaluate(op.scratch_bytes, symbols)) for op in graph.ops),
        bytes=tuple(block_bytes[at] if value.owner in allocated else 0 for at, value in enumerate(graph.values)),
        producer=tuple(graph.producers()),
        bytes_per_us=max(1, int(hardware.memory_bytes_per_s / 1e6)),
        splits_runs=graph.splits_runs,
        aligned_inputs=tuple(op.aligned_inputs for op in graph.ops),
        storage_kind=_storage_kinds(graph),
    )


def _storage_kinds(graph: Graph) -> tuple[object, ...]:
    """Inductor reuses only a buffer that it has laid out itself, and that no kernel but PyTorch's has seen."""
    is_plain = [op.target.startswith(("aten::", "prims::")) for op in graph.ops]
    makers = (op for op in graph.ops if op.kernel is Kernel.FUSED or op.work is Work.MATMUL)
    own = {value for op in makers for value in op.outputs}.difference(graph.outputs, graph.gradients)
    own.difference_update(*(op.inputs + op.outputs for op, plain in zip(graph.ops, is_plain, strict=True) if not plain))
    return tuple((it.dtype, it.bytes) if at in own else None for at, it in enumerate(graph.values))


def _arithmetic_type(graph: Graph, op: Op) -> str:
    """The type in which an op computes. A product of FP8 operands gives a wider result."""
    operands = (graph.values[value].dtype for value in op.inputs if op.work in PRODUCTS)
    result = graph.values[op.outputs[0]].dtype if op.outputs else ""
    return next((dtype for dtype in operands if dtype.startswith("float8")), result)
