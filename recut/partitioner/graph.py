"""The small graph: one training step as operations over storages.

A view costs nothing, so it is not here: an op that reads a view reads the value behind it.
Ops and values refer to each other by position. Forward ops come first, in the order that they run.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from recut.partitioner.allocator import allocated_bytes
from recut.partitioner.sizes import Size, evaluate


class Kernel(enum.Enum):
    """How the compiler runs an op. Neighbouring ops that are not EXTERN form one *run*."""

    FUSED = "fused"  # its result is written only if something outside its run reads it
    STORED = "stored"  # shares a run, but always writes its result: reductions, scatters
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


class Pin(enum.Enum):
    """Why an op never runs twice."""

    ROUTE = "route"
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


class Part(enum.Enum):
    """An op's place in a block."""

    OTHER = "other"
    ATTENTION = "attention"
    ROUTER = "router"
    DISPATCH = "dispatch"
    EXPERTS = "experts"
    COMBINE = "combine"
    UNPERMUTE = "unpermute"


@dataclass(frozen=True, slots=True)
class Value:
    """A storage. A number or an opaque object is a value of no bytes. `packable`: its type and layout suit MXFP8."""

    name: str
    bytes: Size
    dtype: str = "float32"
    shape: tuple[Size, ...] = ()
    owner: Owner = Owner.STEP
    packable: bool = False

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype


@dataclass(frozen=True, slots=True)
class Call:
    """One call of a module. `parent` is the call that made it, or -1."""

    path: str
    kind: str
    parent: int = -1


@dataclass(frozen=True, slots=True)
class Op:
    """An operation. `call` is its innermost module call, and `checkpoint` the user's own region; -1 is neither."""

    name: str
    target: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    backward: bool = False
    kernel: Kernel = Kernel.EXTERN
    work: Work = Work.ELEMENTWISE
    flops: Size = 0
    scratch_bytes: Size = 0
    pin: Pin | None = None
    widens: bool = False  # a cast to a wider float
    group: str = ""  # a collective's process group
    call: int = -1
    checkpoint: int = -1
    source: str = ""
    aligned_inputs: tuple[int, ...] = ()  # the inputs that it reads only at the offset that it writes

    @property
    def is_random(self) -> bool:
        """Whether it draws, or derives random numbers from a saved seed as Inductor does."""
        return self.pin is Pin.RANDOM or self.target in ("prims::inductor_random", "prims::inductor_randint")


@dataclass(frozen=True, slots=True)
class Symbol:
    """An unknown in sizes. An input size has a number; a data-dependent one has an estimate over earlier symbols."""

    name: str
    size: Size
    received: bool = False  # rows that arrive from other ranks, which `imbalance` scales


@dataclass(frozen=True)
class Graph:
    """`outputs` and `gradients` outlive the step."""

    values: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    gradients: tuple[int, ...]
    calls: tuple[Call, ...] = ()
    symbols: tuple[Symbol, ...] = ()
    device: str = "cpu"
    caching_allocator: bool = False  # storages come from CUDA's caching allocator, which rounds their sizes up
    splits_runs: bool = False  # the parts of a run that share no value are separate kernels, as on a GPU
    donates_saves: bool = False  # unless a plan recomputes, backward may overwrite its saves
    frees_tangents: bool = False  # backward holds the only reference to each output's gradient but the loss's

    def path(self, op: Op) -> str:
        """The path of the module that runs an op; empty for the root."""
        return self.calls[op.call].path if op.call >= 0 else ""

    def lingers(self, op: Op) -> bool:
        """Whether an op's inputs outlive the next kernel's start: gloo's thread lets go just after the wait returns."""
        return self.device == "cpu" and (op.work is Work.TRANSPORT or op.target.endswith("wait_tensor"))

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
        for index, op in reversed(list(enumerate(self.ops))):
            for value in op.outputs:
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
