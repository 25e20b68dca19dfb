"""The one account of a plan's peak: where it falls and what holds it. Plans, errors, commands and pages all read it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from recut.ir.graph import GATHERED, Graph, Owner, Work
from recut.ir.plan import Schedule
from recut.ir.sizes import Size, evaluate
from recut.partitioner.analysis.blocks import enclosing, find_blocks
from recut.partitioner.problem import Costs
from recut.partitioner.simulate import live_before, simulate
from recut.partitioner.stand_ins import AWAIT, LOAD, ExpandedSchedule

OTHER_MICROBATCHES = "other microbatches"
_KINDS = {
    "saved": "saved tensors",
    "replayed": "replayed tensors",
    "gradient": "weight gradients",
    "output": "outputs",
    "working": "temporaries",
}


class KernelMemory(NamedTuple):
    """The bytes that are held during one kernel."""

    ops: Sequence[int]
    start: int  # its position in its pass
    phase: Literal["forward", "replay", "backward"]  # a replay that is fused into backward's kernel is backward
    module: str  # or "the loss", or "the model"
    bytes: int

    @property
    def place(self) -> str:
        return f"the {self.phase} of {self.module}"


@dataclass(frozen=True, slots=True)
class HeldTensor:
    """A tensor at the peak. The gradient of an output has the op and the module of that output."""

    name: str
    op: str
    role: str  # saved, replayed, gradient, output or working
    kind: str  # the same in the model's terms, such as "logits" or "weight gradients"
    module: str
    module_class: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    source: str


@dataclass(frozen=True)
class PeakAccount:
    """A plan's memory. Its tensors and the rest add up to the peak."""

    kernels: list[KernelMemory]
    at: int  # the kernel that peaks
    tensors: dict[int, HeldTensor]  # by value, largest first
    rest: dict[str, int]  # by kind, the bytes that are no tensor of the graph

    @property
    def place(self) -> str:
        return self.kernels[self.at].place if self.kernels else "the forward of the model"

    @property
    def by_kind(self) -> tuple[tuple[str, int], ...]:
        """Largest first."""
        totals = Counter(self.rest)
        for tensor in self.tensors.values():
            totals[tensor.kind] += tensor.bytes
        return tuple(totals.most_common())


def explain_peak(
    expanded: ExpandedSchedule, schedule: Schedule, costs: Costs, symbols: Mapping[str, int], peak_bytes: int
) -> PeakAccount:
    """The account of a schedule whose peak, with all microbatches in flight, is `peak_bytes`."""
    graph, size_of = expanded.graph, functools.cache(lambda size: evaluate(size, symbols))
    if not (kernels := _kernels(expanded, schedule, costs)):
        return PeakAccount([], 0, {}, {"outputs": peak_bytes} if peak_bytes else {})
    at = max(range(len(kernels)), key=lambda index: (kernels[index].bytes, index))
    highest = kernels[at]
    tensors = _held_tensors(graph, _roles(expanded, schedule, costs, highest), size_of)
    states = (graph.values[value] for value in expanded.saves if graph.values[value].owner is Owner.STATE)
    copy_bytes = sum(graph.block_bytes(size_of(state.bytes)) for state in states)
    scratch_bytes = sum(size_of(graph.ops[op].scratch_bytes) for op in highest.ops)
    rest = {
        "a kernel's scratch memory": scratch_bytes,
        "copies of state": copy_bytes,
        OTHER_MICROBATCHES: peak_bytes - highest.bytes - copy_bytes,
        "rounding and other overheads": highest.bytes - scratch_bytes - sum(held.bytes for held in tensors.values()),
    }
    kernels = [kernel._replace(bytes=kernel.bytes + peak_bytes - highest.bytes) for kernel in kernels]
    return PeakAccount(kernels, at, tensors, {kind: size for kind, size in rest.items() if size > 0})


def _pass(expanded: ExpandedSchedule, is_backward: bool) -> tuple[list[int], list[int]]:
    """A pass's ops, and the values that outlive it."""
    if is_backward:
        return expanded.steps, list(expanded.graph.backward_results())
    return expanded.forward, [*expanded.saves, *expanded.graph.outputs]


def _kernels(expanded: ExpandedSchedule, schedule: Schedule, costs: Costs) -> list[KernelMemory]:
    graph, kernels, loss = expanded.graph, [], _loss_ops(expanded.graph)
    for is_backward in (False, True):
        steps, results = _pass(expanded, is_backward)
        held: list[tuple[int, int]] = []
        simulate(costs, steps, results, held)
        ends = [len(steps), *(start for start, _ in held)]
        for (start, size), end in reversed(list(zip(held, ends, strict=False))):
            ops = steps[start:end]
            reused = (value for at, value in schedule.overwrites if is_backward and start <= at < end)
            is_replay = not any(graph.ops[op].backward or graph.ops[op].target in (LOAD, AWAIT) for op in ops)
            paths = (graph.path(graph.ops[op]) or ("the loss" if op in loss else "") for op in steps[start : end + 8])
            phase: Literal["forward", "replay", "backward"] = "replay" if is_replay else "backward"
            module, size = next(filter(None, paths), "the model"), size - sum(costs.bytes[value] for value in reused)
            kernels.append(KernelMemory(ops, start, phase if is_backward else "forward", module, size))
    return kernels


def has_loss(graph: Graph) -> bool:
    """Whether forward returns a loss."""
    return any(graph.values[value].is_float and not graph.values[value].shape for value in graph.outputs)


def _loss_ops(graph: Graph) -> range:
    """What the root runs after its last module, on the way to a loss and back."""
    turn = next((index for index, op in enumerate(graph.ops) if op.backward), len(graph.ops))
    in_modules = [index for index, op in enumerate(graph.ops) if op.call >= 0]
    first = max((index + 1 for index in in_modules if index < turn), default=0)
    return range(first, min((index for index in in_modules if index >= turn), default=0) if has_loss(graph) else 0)


def _roles(expanded: ExpandedSchedule, schedule: Schedule, costs: Costs, kernel: KernelMemory) -> dict[int, str]:
    """The values that have storage of their own during a kernel, each with what it is there as."""
    graph, is_backward, end = expanded.graph, kernel.phase != "forward", kernel.start + len(kernel.ops)
    steps, results = _pass(expanded, is_backward)
    live = live_before(costs, steps[kernel.start :], results) | live_before(costs, steps[end:], results)
    live.update(value for op in kernel.ops if not costs.fused[op] for value in costs.outputs[op])
    live.difference_update(value for at, value in schedule.overwrites if is_backward and kernel.start <= at < end)
    roles = dict.fromkeys(expanded.saves, "saved")
    for op in (graph.ops[index] for index in steps[:end] if is_backward and not graph.ops[index].backward):
        roles |= dict.fromkeys(op.outputs, "saved" if op.target == LOAD else "replayed")
    roles |= dict.fromkeys(graph.outputs, "output") | dict.fromkeys(graph.gradients, "gradient")
    return {value: roles.get(value, "working") for value in sorted(live) if costs.bytes[value]}


def _held_tensors(graph: Graph, roles: Mapping[int, str], size_of: Callable[[Size], int]) -> dict[int, HeldTensor]:
    blocks, producers = enclosing(graph.calls, find_blocks(graph.calls)), graph.producers()
    origins, vocabulary = _outputs_of_tangents(graph, size_of), _vocabulary(graph, blocks, size_of)
    held = {}
    for index, role in roles.items():
        value, maker = graph.values[index], producers[origins.get(index, index)]
        op = graph.ops[maker] if maker >= 0 else None
        target, call, source = (op.target, op.call, op.source) if op else ("input", -1, "")
        shape, is_tangent = tuple(map(size_of, value.shape)), value.owner is Owner.TANGENT
        kind = "gradients of outputs" if is_tangent else _KINDS[role]
        if value.name == GATHERED:
            kind = GATHERED
        elif role != "gradient" and blocks[call] < 0 and len(shape) > 1 and shape[-1] == vocabulary:
            kind = "gradients of the logits" if is_tangent or (op and op.backward) else "logits"
        path, name = (graph.calls[call].path, graph.calls[call].kind.rpartition(".")[2]) if call >= 0 else ("", "")
        held[index] = HeldTensor(
            value.name, target, role, kind, path, name, value.dtype, shape, size_of(value.bytes), source
        )
    return dict(sorted(held.items(), key=lambda item: -item[1].bytes))


def _outputs_of_tangents(graph: Graph, size_of: Callable[[Size], int]) -> dict[int, int]:
    """The output whose gradient each tangent is. The graph does not pair them, but they have one order and one size."""
    waiting, paired = list(graph.outputs), {}
    for index, value in enumerate(graph.values):
        if value.owner is Owner.TANGENT:
            alike = (output for output in waiting if size_of(graph.values[output].bytes) == size_of(value.bytes))
            if (output := next(alike, None)) is not None:
                waiting.remove(output)
                paired[index] = output
    return paired


def _vocabulary(graph: Graph, blocks: Sequence[int], size_of: Callable[[Size], int]) -> int | None:
    """The width of a language model's logits: a matmul outside the blocks has a column for each row of an embedding."""
    forward = [op for op in graph.ops if not op.backward and op.inputs and op.outputs]
    tables = [graph.values[op.inputs[0]].shape for op in forward if op.target == "aten::embedding"]
    rows = {size_of(shape[0]) for shape in tables if len(shape) == 2 and shape[0] != shape[1]}
    results = [graph.values[op.outputs[0]].shape for op in forward if op.work is Work.MATMUL and blocks[op.call] < 0]
    return max(rows.intersection(size_of(shape[-1]) for shape in results if shape), default=None)
