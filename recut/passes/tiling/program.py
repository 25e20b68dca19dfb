"""A loop over tiles as text, which is an argument of its operator.

Compiled code is cached on disk, and another process may run it, so the operator cannot look its body up by name.
"""

from __future__ import annotations

import enum
import functools
import json
import operator
from typing import Any

import msgspec
import torch
from torch import fx

from recut.passes.drafts import NotApplicable

_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)


class InputKind(enum.Enum):
    """What a tile takes of one of the loop's inputs."""

    ROWS = "rows"
    WHOLE = "whole"


class OutputKind(enum.Enum):
    """How the tiles make one of the loop's results."""

    ROWS = "rows"  # each gives its rows
    SUM = "sum"  # each gives a term
    PRODUCT = "product"  # each gives two matrices, and the term is the first's transpose times the second


class LoopInput(msgspec.Struct, frozen=True):
    kind: InputKind
    shape: tuple[int, ...]  # without its rows
    dtype: str


class LoopOutput(msgspec.Struct, frozen=True):
    kind: OutputKind
    shape: tuple[int, ...]  # without its rows
    dtype: str  # a sum's is at least FP32


class TileCost(msgspec.Struct, frozen=True):
    """What one tile takes."""

    row_flops: int = 0  # of products, for each row
    row_bytes: int = 0  # held at its peak
    rounded_buffers: int = 0  # how many wide buffers hold those, if CUDA's allocator rounds each up
    fixed_bytes: int = 0
    row_moved_bytes: int = 0  # read and written, other than by products
    fixed_moved_bytes: int = 0
    streamed_bytes: int = 0  # the weights and sums that its products read and write, whatever its rows
    kernels: int = 0


class Program(msgspec.Struct, frozen=True):
    """A loop. Its body takes a tile's number of rows and then the inputs, and returns the parts of the outputs."""

    inputs: tuple[LoopInput, ...]
    outputs: tuple[LoopOutput, ...]
    body: str
    is_compiled: bool  # Inductor generates the body's kernels
    skips_rows: bool = False  # the loop has one more argument, true for each row that it runs; the rest give zeros
    cost: TileCost = TileCost()


def encode_program(program: Program) -> str:
    return msgspec.json.encode(program).decode()


@functools.lru_cache(maxsize=256)
def decode_program(text: str) -> Program:
    return msgspec.json.decode(text, type=Program)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
    steps = [("" if it.target is operator.getitem else str(it.target), it.args, it.kwargs) for it in calls]
    return json.dumps([steps, graph.output_node().args[0]], default=encode)


def decode_body(text: str, input_count: int) -> fx.GraphModule:
    """The body as a module. It takes the size of its tile, and then that many inputs."""
    graph = fx.Graph()
    nodes = [graph.placeholder("rows"), *(graph.placeholder(f"input{at}") for at in range(input_count))]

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

    steps, results = json.loads(text)
    for name, args, kwargs in steps:
        op = operator.attrgetter(name)(torch.ops) if name else operator.getitem
        nodes.append(graph.call_function(op, tuple(decode(args)), {key: decode(it) for key, it in kwargs.items()}))
    graph.output(tuple(decode(results)))
    return fx.GraphModule({}, graph)
