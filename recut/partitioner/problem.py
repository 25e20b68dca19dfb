"""The graph at concrete sizes and costs, which is what the search works on.

Everything is an integer in an ordered container, so the same graph gives the same plan in every process.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recut.ir.graph import PRODUCTS, Graph, Kernel, Op, Owner, Work
from recut.ir.hardware import Hardware, arithmetic_dtype
from recut.ir.sizes import Size, evaluate
from recut.save_methods.base import SaveMethod


@dataclass(frozen=True)
class Costs:
    """A graph's ops and values as flat tuples, for speed. Each is indexed by op, or by value."""

    inputs: tuple[tuple[int, ...], ...]
    outputs: tuple[tuple[int, ...], ...]
    extern: tuple[bool, ...]
    fused: tuple[bool, ...]
    lingers: tuple[bool, ...]  # by op; see `Graph.lingers`
    time_ns: tuple[int, ...]  # a whole kernel for an extern op; arithmetic alone for any other
    scratch_bytes: tuple[int, ...]
    bytes: tuple[int, ...]  # by value; a resident one takes none
    producer: tuple[int, ...]  # by value; -1 if no op writes it
    hides_ns: tuple[int, ...]  # by op: the replay that can run under it. Empty if none can under any.
    bytes_per_us: int
    splits_runs: bool
    aligned_inputs: tuple[tuple[int, ...], ...]
    storage_kind: tuple[int, ...]  # a result may overwrite a value of the same kind; 0 rules that out

    @functools.cached_property
    def touched(self) -> list[tuple[int, ...]]:
        """The values that each op reads or writes."""
        return list(map(operator.add, self.inputs, self.outputs))

    def touched_by(self, ops: Iterable[int]) -> set[int]:
        """The values that any of some ops reads or writes."""
        return set().union(*map(self.touched.__getitem__, ops))

    def bytes_of(self, values: Iterable[int]) -> int:
        return sum([self.bytes[value] for value in values])

    def move_ns(self, count: int) -> int:
        """The time to read or write that many bytes."""
        return count * 1000 // self.bytes_per_us


class BackwardKernel(NamedTuple):
    """The backward ops of one extern kernel, or of one run of fused ops. Replays go between these."""

    ops: tuple[int, ...]
    needs: tuple[int, ...]  # the forward values that they read
    segment: int = 0  # the segment whose backward they belong to


class StandIn(NamedTuple):
    """One way to save a value as something smaller, by positions among the values and ops."""

    value: int
    stand_in: int  # the value that is saved in its place
    after: int  # the forward op that the store op follows
    store: int
    load: int
    method: SaveMethod


class Wrapper(NamedTuple):
    """What a wrapper around one block of a recorded step would do."""

    marker: int  # a value of no bytes, which the block's first backward kernel needs; it also names the wrapper
    ops: tuple[int, ...]  # what its replay runs, unless their results are kept
    later_ops: tuple[int, ...]  # the rest of the block
    collective_count: int  # how many of those a replay needs in order to repeat every collective
    saves: frozenset[int]  # what the replay leaves for backward
    keepable: frozenset[int]
    unwrapped_saves: frozenset[int]
    must_wrap: bool


@dataclass(frozen=True)
class Problem:
    """A step, or one segment of it, in the form that the search works on."""

    costs: Costs
    forward: tuple[int, ...]
    backward: tuple[BackwardKernel, ...]
    kept: frozenset[int]  # values that are never replayed, the resident ones included
    dropped: frozenset[int]  # values that are never saved
    forward_results: frozenset[int]  # live when forward ends
    backward_results: frozenset[int]  # live when backward ends
    home: tuple[int, ...]  # for each value, its segment if no other segment reads it, and otherwise -1
    inlined: frozenset[int] = frozenset()  # cheap values whose inputs stay live, so each reader derives them afresh
    once: frozenset[int] = frozenset()  # the results of collectives, which are not dropped once replayed
    copy_bytes: Mapping[int, int] = field(default_factory=dict, hash=False)  # state, which is saved as a copy
    stand_ins: tuple[StandIn, ...] = ()
    exact: frozenset[int] = frozenset()  # values that must not derive from a lossy stand-in
    donates_saves: bool = False  # backward may overwrite its saves, and so cannot run twice
    pinned: frozenset[int] = frozenset()  # of the kept values, those that no choice of the ranks could change
    wrappers: tuple[Wrapper, ...] | None = None  # None unless the step was recorded

    @functools.cached_property
    def stand_in_at(self) -> dict[int, StandIn]:
        """The stand-ins by their own positions among the values."""
        return {way.stand_in: way for way in self.stand_ins}

    @functools.cached_property
    def stand_ins_of(self) -> dict[int, list[StandIn]]:
        """The stand-ins of each value that has any."""
        by_value: dict[int, list[StandIn]] = {}
        for way in self.stand_ins:
            by_value.setdefault(way.value, []).append(way)
        return by_value

    def stored_values(self, stored: Iterable[int]) -> dict[int, StandIn]:
        """Some stand-ins, by the values that they stand for."""
        return {way.value: way for way in map(self.stand_in_at.__getitem__, stored)}


class Choice(NamedTuple):
    """The decisions that make a plan.

    A replayed or loaded value lives until its last reader, unless it is inlined, loaded, or away from its home segment.
    Each reader then derives it again.
    """

    saved: frozenset[int]  # the values that backward may take from forward; it replays the rest
    held: frozenset[int] = frozenset()  # values that live until their last reader even so
    evicted: frozenset[tuple[int, int]] = frozenset()  # a backward kernel, and a value that is freed just before it
    stored: frozenset[int] = frozenset()  # the stand-ins that are saved in place of their values, one at most for each
    wrapped: frozenset[int] = frozenset()  # the markers of the wrappers that are used
    chained: bool = False  # the first of them to be needed replays them all


def costs_of(graph: Graph, symbols: Mapping[str, int], hardware: Hardware, known: Costs | None = None) -> Costs:
    """Sizes every value and times every op. `known` are the costs of a graph with which this one begins."""
    ops = graph.ops[len(known.inputs) :] if known else graph.ops
    evaluated = functools.cache(lambda size: evaluate(size, symbols))
    block_bytes = functools.cache(lambda size: graph.block_bytes(evaluated(size)))
    storage, allocated = [evaluated(value.bytes) for value in graph.values], (Owner.STEP, Owner.TANGENT)
    by_op: dict[str, Any] = {
        "inputs": [op.inputs for op in ops],
        "outputs": [op.outputs for op in ops],
        "extern": [op.kernel is Kernel.EXTERN for op in ops],
        "fused": [op.kernel is Kernel.FUSED for op in ops],
        "lingers": map(graph.lingers, ops),
        "time_ns": _times_ns(graph, ops, storage, evaluated, hardware),
        "scratch_bytes": [block_bytes(op.scratch_bytes) for op in ops],
        "aligned_inputs": [op.aligned_inputs for op in ops],
    }
    by_op = {name: (*getattr(known, name, ()), *added) for name, added in by_op.items()}
    hiding = {at for at in graph.waitable_collectives() if graph.ops[at].backward} if hardware.overlap_share else ()
    hidden = (int(ns * hardware.overlap_share) if at in hiding else 0 for at, ns in enumerate(by_op["time_ns"]))
    return Costs(
        **by_op,
        hides_ns=tuple(hidden) if hiding else (),
        bytes=tuple([block_bytes(value.bytes) if value.owner in allocated else 0 for value in graph.values]),
        producer=tuple(graph.producers()),
        bytes_per_us=max(1, int(hardware.memory_bytes_per_s / 1e6)),
        splits_runs=graph.splits_runs,
        storage_kind=_storage_kinds(graph) if graph.splits_runs else (0,) * len(graph.values),
    )


def _times_ns(
    graph: Graph, ops: Iterable[Op], storage: list[int], evaluated: Callable[[Size], int], hardware: Hardware
) -> list[int]:
    times, compute_ns, kernel_ns = [], functools.cache(hardware.compute_ns), functools.cache(hardware.kernel_ns)
    for op in ops:
        dtype = graph.values[op.outputs[0]].dtype if op.outputs else ""
        if op.work in PRODUCTS:
            dtype = arithmetic_dtype(op.work, [graph.values[value].dtype for value in op.inputs], dtype)
        if op.kernel is not Kernel.EXTERN:
            times.append(compute_ns(op.work, evaluated(op.flops), dtype))
            continue
        read, written = sum([storage[value] for value in op.inputs]), sum([storage[value] for value in op.outputs])
        read += evaluated(op.streamed_bytes)
        own_ns = kernel_ns(op.target, op.work, evaluated(op.flops), dtype, read, written) if op.outputs else 0
        if op.inner_kernels:
            own_ns += hardware.loop_ns(op.inner_kernels, evaluated(op.inner_bytes), evaluated(op.exchanged_bytes))
        times.append(own_ns)
    return times


def _storage_kinds(graph: Graph) -> tuple[int, ...]:
    """Inductor reuses only a buffer that it has laid out itself, and that no kernel but PyTorch's has seen."""
    is_plain = [op.target.startswith(("aten::", "prims::")) for op in graph.ops]
    makers = (op for op in graph.ops if op.kernel is Kernel.FUSED or op.work is Work.MATMUL)
    own = {value for op in makers for value in op.outputs}.difference(graph.outputs, graph.gradients)
    own.difference_update(*(op.inputs + op.outputs for op, plain in zip(graph.ops, is_plain, strict=True) if not plain))
    return number_kinds([(value.dtype, value.bytes) if at in own else 0 for at, value in enumerate(graph.values)])


def number_kinds(kinds: Iterable[Hashable]) -> tuple[int, ...]:
    """Numbers storage kinds in order of appearance, so that blocks which differ only in their symbols are equal."""
    numbers: dict[Hashable, int] = {0: 0}
    return tuple([numbers.setdefault(kind, len(numbers)) for kind in kinds])
