"""A loop over tiles as text, which is an argument of its operator.

Compiled code is cached on disk, and another process may run it, so the operator cannot look its body up by name.
"""

from __future__ import annotations

import enum
import functools
import json
import operator
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import fx

from recut.compat.modes import schema_of
from recut.passes.drafts import NotApplicable

ROW_MULTIPLE = 16  # of a tile, so that each begins at an address, and each group at a row, that kernels accept
_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)


class Part(enum.Enum):
    """What one tile has of a tensor."""

    TILE = enum.auto()
    WHOLE = enum.auto()
    TERM = enum.auto()  # the tensor is the sum of every tile's
    PRODUCT = enum.auto()  # a term as its two factors, the first transposed
    SUM = enum.auto()  # the sum so far, which the body takes after the inputs, and adds to by itself
    ENDS = enum.auto()  # the ends of groups of rows, which a tile takes relative to its own first row


class Number(msgspec.Struct, frozen=True):
    """A size, by its position among the loop's numbers."""

    at: int


class LoopTensor(msgspec.Struct, frozen=True):
    """An input or a result of a loop. Dimension `dim` is a block of `outer` by the axis by whatever is left."""

    part: Part
    shape: tuple[int | Number, ...]  # an input's is that of a tile
    dim: int = 0
    outer: int | Number = 1
    is_dense: bool = True  # an input's tile must have no gaps in memory
    dtype: str = ""  # of a result
    order: tuple[int, ...] = ()  # of a result's dimensions in memory, unless it is the usual one
    is_on_host: bool = False


class TileCost(msgspec.Struct, frozen=True):
    """What one tile of a head takes."""

    row_bytes: int = 0  # held at its peak, for each row
    rounded_buffers: int = 0  # how many wide buffers hold those, if CUDA's allocator rounds each up
    fixed_bytes: int = 0
    row_moved_bytes: int = 0  # read and written, other than by products
    fixed_moved_bytes: int = 0
    streamed_bytes: int = 0  # the weights and sums that its products read and write, whatever its rows
    kernels: int = 0


class Program(msgspec.Struct, frozen=True):
    """A loop along an axis of `length` steps. Its body takes numbers and inputs, and gives a part of each result."""

    inputs: tuple[LoopTensor, ...]
    results: tuple[LoopTensor, ...]
    scaled: tuple[bool, ...]  # by number that the body takes: it is for one step, and the body gets it for a whole tile
    length: int | Number
    body: str
    is_compiled: bool  # Inductor generates the body's kernels
    multiple: int = ROW_MULTIPLE  # of the length of every tile but the last
    step_flops: int | Number = 0
    skips_rows: bool = False  # the loop has one more input, true for each step that it runs; the rest give zeros
    has_exchanges: bool = False  # its body calls collectives, so every rank must run it as many times
    cost: TileCost = TileCost()

    @property
    def tensors(self) -> list[LoopTensor]:
        """Those that the body takes."""
        return [*self.inputs, *(result for result in self.results if result.part is Part.SUM)]


def value_of(size: int | Number, numbers: Sequence[Any]) -> Any:
    return size if isinstance(size, int) else numbers[size.at]


def encode_program(program: Program) -> str:
    return msgspec.json.encode(program).decode()


@functools.lru_cache(maxsize=256)
def decode_program(text: str) -> Program:
    return msgspec.json.decode(text, type=Program)


def encode_body(graph: fx.Graph) -> str:
    """Each call's operator and arguments, and then the results. A node is its position."""
    position = {node: at for at, node in enumerate(graph.nodes)}

    def encode(value: object) -> dict[str, Any]:
        if isinstance(value, fx.Node):
            return {"node": position[value]}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, _CONSTANT_TYPES):
            return {"torch": str(value).removeprefix("torch.")}
        raise NotApplicable(f"an operator takes a {type(value).__name__}")

    calls = [node for node in graph.nodes if node.op == "call_function"]
    steps = [("" if call.target is operator.getitem else str(call.target), call.args, call.kwargs) for call in calls]
    return json.dumps([steps, graph.output_node().args[0]], default=encode)


def decode_body(program: Program) -> fx.GraphModule:
    """A program's body as a module."""
    graph = fx.Graph()
    nodes = [graph.placeholder(f"given{at}") for at in range(len(program.scaled) + len(program.tensors))]

    def decode(value: Any) -> Any:
        match value:
            case {"node": at}:
                return nodes[at]
            case {"device": str(name)}:
                return torch.device(name)
            case {"torch": name}:
                return getattr(torch, name)
            case list():
                return list(map(decode, value))
        return value

    steps, results = json.loads(program.body)
    for name, args, kwargs in steps:
        op = operator.attrgetter(name)(torch.ops) if name else operator.getitem
        nodes.append(
            graph.call_function(op, tuple(decode(args)), {key: decode(value) for key, value in kwargs.items()})
        )
    graph.output(tuple(decode(results)))
    return fx.GraphModule({}, graph)


def positional_arguments(op: Any, named: dict[str, Any]) -> list[Any]:
    """Takes the arguments that an operator accepts by position out of `named`."""
    return [named.pop(formal.name) for formal in schema_of(op).arguments if not formal.kwarg_only]
