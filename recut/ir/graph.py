"""The planner's graph: one training step as operations over storages.

A view costs nothing, so it is not here: an op that reads a view reads the value behind it. Ops and values refer to each
other by position. Forward ops come first, in the order that they run. Dumps hold these classes field by field.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from recut.ir.allocator import allocated_bytes
from recut.ir.sizes import Size, evaluate

Constant = int | float | bool | str | None  # a symbolic number, a dtype or a device is text
Argument = Constant | tuple[Constant, ...]
GATHERED = "gathered weights"  # the name of the value that stands for all that FSDP holds throughout a step


class Kernel(enum.Enum):
    """How the compiler runs an op. Neighbouring ops that are not EXTERN form one *run*."""

    FUSED = "fused"  # its result is written only if something outside its run reads it
    REALIZED = "stored"  # shares a run, but always writes its result: reductions, scatters
    EXTERN = "extern"  # a kernel of its own


class Work(enum.Enum):
    """What an op's time depends on."""

    ELEMENTWISE = "elementwise"
    MATMUL = "matmul"
    GROUPED_MATMUL = "grouped_matmul"
    ATTENTION = "attention"
    TRANSPORT = "transport"
    UNKNOWN = "unknown"


# The work that counts as FLOPs.
PRODUCTS = (Work.MATMUL, Work.GROUPED_MATMUL, Work.ATTENTION)

# The argument of a loop in backward that says how many of forward's all-to-alls it repeats.
REPLAYED_EXCHANGES = "replayed_exchanges"

# The work that may be a layer's product with its weight.
MAY_APPLY_WEIGHTS = (Work.MATMUL, Work.GROUPED_MATMUL, Work.UNKNOWN)


class Pin(enum.Enum):
    """Why an op never runs twice."""

    ROUTE = "route"  # a decision, a size that depends on data, or the order in which an opaque transport delivers rows
    RANDOM = "random"
    EFFECT = "effect"
    USER = "user"

    @property
    def reason(self) -> str:
        return {
            "route": "a route is never decided again",
            "random": "a random draw is never drawn again",
            "effect": "an effect runs once, in forward",
            "user": "its checkpoint policy says to save it",
        }[self.value]


class Owner(enum.Enum):
    """Who allocates a value."""

    STEP = "step"
    WEIGHT = "weight"  # a parameter
    INPUT = "input"  # anything else that is resident before the step
    STATE = "state"  # resident, and may be written before backward, which therefore reads a copy
    TANGENT = "tangent"  # the gradient of an output


class BlockPart(enum.Enum):
    """The part of a transformer block to which an op belongs."""

    OTHER = "other"
    ATTENTION = "attention"
    ROUTER = "router"
    DISPATCH = "dispatch"
    EXPERTS = "experts"
    COMBINE = "combine"
    UNPERMUTE = "unpermute"


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor's storage. A number or an opaque object is a value of no bytes."""

    name: str
    bytes: Size
    dtype: str = "float32"
    shape: tuple[Size, ...] = ()
    owner: Owner = Owner.STEP
    is_dense: bool = False  # the step makes it, and its elements fill its storage with no gap or overlap
    is_mask: bool = False  # an attention kernel reads it as a mask or a bias

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype


@dataclass(frozen=True, slots=True)
class ModuleCall:
    """One call of an `nn.Module`."""

    path: str
    kind: str  # the module's class, with its Python module
    parent: int = -1  # the call that made it, or -1

    @staticmethod
    def of(path: str, kind: type, parent: int = -1) -> ModuleCall:
        return ModuleCall(path, f"{kind.__module__}.{kind.__qualname__}", parent)


@dataclass(frozen=True, slots=True)
class Op:
    """One call of an operator that allocates memory or has an effect."""

    name: str  # its FX node's
    target: str  # the operator, such as "aten::mm"
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    backward: bool = False
    kernel: Kernel = Kernel.EXTERN
    work: Work = Work.ELEMENTWISE
    flops: Size = 0
    scratch_bytes: Size = 0  # allocated and freed within the kernel
    pin: Pin | None = None
    widens: bool = False  # a cast to a wider float
    group: str = ""  # the process group of a collective, or of a loop that has some
    call: int = -1  # its innermost module call, or -1
    checkpoint: int = -1  # the number of the checkpoint region around it, or -1
    source: str = ""  # the user's file and line
    aligned_inputs: tuple[int, ...] = ()  # the inputs that it reads only at the offset that it writes
    arguments: tuple[tuple[str, Argument], ...] = ()  # those that are no tensors, by their names in the schema
    inner_bytes: Size = 0  # for a loop over tiles: the memory traffic of its kernels other than products
    inner_kernels: int = 0  # the kernels that it launches
    streamed_bytes: Size = 0  # and the traffic of its products, which read their weights again for each tile
    exchanged_bytes: Size = 0  # and what its own all-to-alls send

    @property
    def communicates(self) -> bool:
        """Whether it moves data between ranks, by itself or in its tiles."""
        return self.work is Work.TRANSPORT or bool(self.group)

    @property
    def is_random(self) -> bool:
        """Whether it draws, or derives random numbers from a saved seed as Inductor does."""
        return self.pin is Pin.RANDOM or self.target in ("prims::inductor_random", "prims::inductor_randint")

    def renumbered(self, positions: Mapping[int, int]) -> Op:
        """The same op, with some of its values at other positions."""
        if positions.keys().isdisjoint(self.inputs + self.outputs):
            return self
        inputs, outputs, aligned = (
            tuple([positions.get(value, value) for value in some])
            for some in (self.inputs, self.outputs, self.aligned_inputs)
        )
        return dataclasses.replace(self, inputs=inputs, outputs=outputs, aligned_inputs=aligned)


@dataclass(frozen=True, slots=True)
class Symbol:
    """An unknown in sizes, such as the batch or the rows that a rank receives."""

    name: str
    size: Size  # an input size's traced value, or a data-dependent size's estimate over earlier symbols
    received: bool = False  # rows that arrive from other ranks, which `imbalance` scales


@dataclass(frozen=True, slots=True)
class Alternative:
    """Other ops that compute the results of a span of the graph. Under a budget, the planner may take them instead."""

    rewrite: str  # the name of the rewrite that offers it
    replacements: tuple[tuple[int, tuple[Op, ...]], ...]  # each op of the span, by position, and the ops in its place
    values: tuple[Value, ...] = ()  # those that only its own ops use, which number them from the end of the graph's
    path: str = ""  # the module that it rewrites
    form: str = ""  # what it does, as a phrase. A plan takes all alternatives of one rewrite, form and tile count.
    tiles: int = 1
    along: tuple[tuple[str, str], ...] = ()  # other rewrites that come with it: each one's name and description

    @property
    def span(self) -> list[int]:
        return [position for position, _ in self.replacements]

    @property
    def description(self) -> str:
        return f"{self.form}, in {self.tiles} tiles" if self.tiles > 1 else self.form

    @property
    def lines(self) -> list[tuple[str, str, str]]:
        """What a plan that takes it says of that: each rewrite's name, module path and description."""
        return [(name, self.path, text) for name, text in ((self.rewrite, self.description), *self.along)]


@dataclass(frozen=True, slots=True)
class RecordedBlock:
    """One call of a block in a recorded step. Unless it was captured as a graph, a plan may put a wrapper around it.

    A wrapper's replay is the block's Python code run again. So it runs every op up to its early stop, at once, except
    those whose results it has kept from forward.
    """

    path: str
    start: int  # its first forward op, whose one result is read by its first backward op
    stop: int  # the op after its last, which reads what its collectives returned
    replay_stop: int  # the op after its last save, where a replay ends unless it has collectives to repeat
    saves: tuple[int, ...]  # what autograd saves if there is no wrapper, and a replay gives if there is
    keepable: tuple[int, ...] = ()  # the results of matmuls, attention and collectives that a wrapper can keep
    held: tuple[int, ...] = ()  # values that something else holds until its backward ends
    is_compiled: bool = False  # it was captured: its ops are those of a graph, and a plan may replay any of them
    must_wrap: bool = False  # a policy or the user wraps it, and keeps nothing
    may_chain: bool = False  # it may take its inputs from the replay of the block before it
    must_chain: bool = False
    inputs: tuple[int, ...] = ()  # the values that it holds as its inputs, and could offload
    backward: tuple[int, int] = (0, 0)  # if it was captured: its graph's first backward op, and the op after its last

    def shifted(self, positions: Sequence[int]) -> RecordedBlock:
        """The same block in a graph whose ops have moved. `positions` gives each op's new place, and then the end."""
        start, stop, replay_stop, first, last = (
            positions[at] for at in (self.start, self.stop, self.replay_stop, *self.backward)
        )
        return dataclasses.replace(self, start=start, stop=stop, replay_stop=replay_stop, backward=(first, last))


def shift_blocks(
    blocks: Iterable[RecordedBlock], op_count: int, replaced: Mapping[int, Sequence[Op]]
) -> tuple[RecordedBlock, ...]:
    """A graph's blocks, once some of its ops have each been replaced by any number of others."""
    counts = (len(replaced[at]) if at in replaced else 1 for at in range(op_count))
    positions = list(itertools.accumulate(counts, initial=0))
    return tuple(block.shifted(positions) for block in blocks)


@dataclass(frozen=True)
class Graph:
    """One forward and backward pass, as ops over storages. It is the planner's input."""

    values: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[int, ...]  # what forward returns; these outlive the step
    gradients: tuple[int, ...]  # what backward returns; so do these
    calls: tuple[ModuleCall, ...] = ()
    symbols: tuple[Symbol, ...] = ()
    device: str = "cpu"  # the device's name, which chooses the default hardware profile
    caching_allocator: bool = False  # storages come from CUDA's caching allocator, which rounds their sizes up
    splits_runs: bool = False  # the parts of a run that share no value are separate kernels, as on a GPU
    donates_saves: bool = False  # unless a plan recomputes, backward may overwrite its saves
    frees_tangents: bool = False  # backward holds the only reference to each output's gradient but the loss's
    alternatives: tuple[Alternative, ...] = ()
    applied: tuple[tuple[str, str, str], ...] = ()  # the rewrites that are in its ops: name, module path, description
    declined: tuple[tuple[str, str, str], ...] = ()  # those that do not apply: name, module path, reason
    # For a step that was recorded as it ran, and not traced: its blocks. Nothing outside them can be replayed.
    blocks: tuple[RecordedBlock, ...] | None = None

    def with_alternatives(self, chosen: Sequence[int]) -> Graph:
        """The graph in which some alternatives, which must not overlap, have replaced their spans.

        Values keep their positions, and each alternative's own follow them. One that no op writes any more is unused.
        """
        if not chosen:
            return self
        values, replaced = list(self.values), dict[int, list[Op]]()
        for alternative in (self.alternatives[index] for index in chosen):
            renumber = {len(self.values) + own: len(values) + own for own in range(len(alternative.values))}
            values += alternative.values
            replaced |= {at: [op.renumbered(renumber) for op in ops] for at, ops in alternative.replacements}
        ops = (new for position, op in enumerate(self.ops) for new in replaced.get(position, [op]))
        applied = (*self.applied, *(line for index in chosen for line in self.alternatives[index].lines))
        blocks = self.blocks and shift_blocks(self.blocks, len(self.ops), replaced)
        return dataclasses.replace(
            self, values=tuple(values), ops=tuple(ops), alternatives=(), applied=applied, blocks=blocks
        )

    def alternatives_by_setting(self) -> dict[tuple[str, str, int], list[int]]:
        """The alternatives that a plan takes together, by their rewrite, form and tile count."""
        settings: dict[tuple[str, str, int], list[int]] = {}
        for index, offer in enumerate(self.alternatives):
            settings.setdefault((offer.rewrite, offer.form, offer.tiles), []).append(index)
        return settings

    def without_overlaps(self, wanted: Iterable[int]) -> tuple[int, ...]:
        """Some alternatives, in ascending order, less each whose span overlaps that of one listed before it."""
        taken, chosen = set[int](), set()
        for index in wanted:
            if taken.isdisjoint(span := self.alternatives[index].span):
                taken.update(span)
                chosen.add(index)
        return tuple(sorted(chosen))

    def changes_collectives(self, index: int) -> bool:
        """Whether an alternative removes or adds a collective. All ranks must then make the same choice about it."""
        replacements = self.alternatives[index].replacements
        return any(op.work is Work.TRANSPORT for at, ops in replacements for op in (self.ops[at], *ops))

    def repeats_collectives(self, index: int) -> bool:
        """Whether an alternative has a loop whose tiles have their own exchanges, which backward repeats."""
        return any(op.exchanged_bytes for _, ops in self.alternatives[index].replacements for op in ops)

    def waitable_collectives(self) -> set[int]:
        """The collectives whose wait a plan may place: functional ones with one result and an immediate wait."""
        waited_later = {op.inputs[0] for op in self.ops if op.target.endswith("wait_tensor") and op.inputs}
        functional = (
            (at, op)
            for at, op in enumerate(self.ops)
            if op.work is Work.TRANSPORT and op.target.startswith("_c10d_functional::")
        )
        plain = ((at, op) for at, op in functional if op.pin is None and len(op.outputs) == 1)
        waitable = {at for at, op in plain if op.outputs[0] not in waited_later and "coalesced" not in op.target}
        return waitable if self.blocks is None else waitable.intersection(self.captured_ops())

    def captured_ops(self) -> dict[int, int]:
        """For each op of a captured block, in either pass: that block's position."""
        captured = ((position, block) for position, block in enumerate(self.blocks or ()) if block.is_compiled)
        return {
            op: position
            for position, block in captured
            for op in (*range(block.start, block.stop), *range(*block.backward))
        }

    def missing_value(self) -> int | None:
        """A value that is read before any op writes it, as when one alternative removes what another reads."""
        present = {index for index, value in enumerate(self.values) if value.owner is not Owner.STEP}
        for op in self.ops:
            if not present.issuperset(op.inputs):
                return min(set(op.inputs) - present)
            present.update(op.outputs)
        return min({*self.outputs, *self.gradients} - present, default=None)

    def path(self, op: Op) -> str:
        """The path of the module that runs an op; empty for the root."""
        return self.calls[op.call].path if op.call >= 0 else ""

    def lingers(self, op: Op) -> bool:
        """Whether an op's inputs outlive the next kernel's start: gloo's thread lets go just after the wait returns."""
        return self.device == "cpu" and (op.work is Work.TRANSPORT or op.target.endswith(("wait_tensor", "await")))

    def backward_results(self) -> set[int]:
        """The values that are still live when backward ends."""
        tangents = {index for index, value in enumerate(self.values) if value.owner is Owner.TANGENT}
        read = {value for op in self.ops for value in op.inputs} if self.frees_tangents else set()
        freed = {value for value in tangents & read if self.values[value].shape}
        return {*self.outputs, *self.gradients, *(tangents - freed)}

    def block_bytes(self, requested: int) -> int:
        """The bytes that the device's allocator takes for a storage."""
        return allocated_bytes(requested) if self.caching_allocator else requested

    def bind(self, imbalance: float, sizes: Mapping[str, int] | None = None) -> dict[str, int]:
        """A value for every symbol: from `sizes` where given, and otherwise as traced or estimated."""
        bound = dict(sizes or {})
        for symbol in self.symbols:
            if symbol.name not in bound:
                bound[symbol.name] = math.ceil(evaluate(symbol.size, bound) * (imbalance if symbol.received else 1))
        return bound

    def producers(self) -> list[int]:
        """For each value, the op that first writes it, or -1."""
        producers = [-1] * len(self.values)
        for index in reversed(range(len(self.ops))):
            for value in self.ops[index].outputs:
                producers[value] = index
        return producers

    def weights(self) -> set[int]:
        """The parameters."""
        return {index for index, value in enumerate(self.values) if value.owner is Owner.WEIGHT}

    def downstream(self, sources: Iterable[int]) -> set[int]:
        """Some values, and all that forward computes from any of them."""
        reached = set(sources)
        for op in self.ops:
            if not op.backward and not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return reached

    def forward_readers(self) -> list[list[int]]:
        """For each value, the forward ops that compute something from it."""
        readers: list[list[int]] = [[] for _ in self.values]
        for index, op in enumerate(self.ops):
            if op.outputs and not op.backward:
                for value in op.inputs:
                    readers[value].append(index)
        return readers
