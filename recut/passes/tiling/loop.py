"""The operator `recut::tiled`, which runs a program on one tile of rows after another.

It is one operator because Inductor would fuse unrolled tiles together again, and would compile each of them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import register_flop_formula

from recut.compat.tensors import is_capturing
from recut.ir.allocator import most_rounding_bytes
from recut.ir.graph import Op, Pin
from recut.ir.sizes import product, total
from recut.ops import is_discrete
from recut.ops.declared import declare_op
from recut.passes.nodes import tensors
from recut.passes.symbols import size_of
from recut.passes.tiling.kernels import ROW_MULTIPLE, TileFunction, add_product
from recut.passes.tiling.program import InputKind, OutputKind, Program, decode_program

_INDEX_BYTES = 16  # for each row: its number, and as much again while `nonzero` finds it
_counting = threading.local()


def host_read_launches(is_cpu: bool) -> int:
    """The time to find the needed rows, in kernel launches. A GPU's queue runs dry, and the host must fill it again."""
    return 8 if is_cpu else 64


@contextlib.contextmanager
def counting_flops() -> Iterator[list[int]]:
    """Gives a list that gets the FLOPs of each loop that this thread runs, which depend on the rows that it skips."""
    flops = _counting.flops = list[int]()
    try:
        yield flops
    finally:
        del _counting.flops


def _empty_results(inputs: Sequence[Tensor], program: Program) -> list[Tensor]:
    """The first input always has rows."""
    rows = inputs[0].shape[0]
    return [
        inputs[0].new_empty(
            (rows, *output.shape) if output.kind is OutputKind.ROWS else output.shape,
            dtype=getattr(torch, output.dtype),
        )
        for output in program.outputs
    ]


def _rows_per_tile(rows: Any, tiles: int) -> Any:
    """The rows of each tile but the last."""
    return (rows + tiles * ROW_MULTIPLE - 1) // (tiles * ROW_MULTIPLE) * ROW_MULTIPLE


@functools.lru_cache(maxsize=256)
def _function_of(text: str) -> TileFunction:
    return TileFunction(decode_program(text))


@torch.library.custom_op("recut::tiled", mutates_args=())
def _tiled(inputs: list[Tensor], program: str, tiles: int) -> list[Tensor]:
    loop, count = decode_program(program), len(inputs[0])
    results, needed = _empty_results(inputs, loop), _needed_rows(inputs[-1]) if loop.skips_rows else None
    for result, output in zip(results, loop.outputs, strict=True):
        if output.kind is not OutputKind.ROWS or needed is not None:
            result.zero_()
    step, stop = max(1, _rows_per_tile(count, tiles)), count if needed is None else len(needed)
    getattr(_counting, "flops", []).append(stop * loop.cost.row_flops)
    with torch.autocast(inputs[0].device.type, enabled=False):  # the body has its own casts
        for start in range(0, stop, step):
            rows = slice(start, min(start + step, stop))
            _run_tile(program, inputs, results, rows if needed is None else needed[rows])
    return results


def _needed_rows(is_needed: Tensor) -> Tensor | None:
    """Their numbers, or None for all. A CUDA graph cannot wait for the host, and the body is right for any row."""
    if is_capturing(is_needed.device):
        return None
    needed = is_needed.flatten().nonzero().flatten()
    return needed if len(needed) < len(is_needed) else None


def _run_tile(program: str, inputs: Sequence[Tensor], results: Sequence[Tensor], rows: slice | Tensor) -> None:
    loop = decode_program(program)
    pairs = zip(inputs, loop.inputs, strict=False)
    arguments = [given[rows].contiguous() if formal.kind is InputKind.ROWS else given for given, formal in pairs]
    parts = iter(_function_of(program)(len(arguments[0]), arguments))
    for result, output in zip(results, loop.outputs, strict=True):
        if output.kind is OutputKind.ROWS:
            result[rows] = next(parts)
        elif output.kind is OutputKind.SUM:
            result.add_(next(parts))
        else:
            add_product(result, next(parts), next(parts))


def _scratch_bytes(inputs: Sequence[Tensor], program: str, tiles: int) -> Any:
    cost, index_bytes = decode_program(program).cost, _INDEX_BYTES if decode_program(program).skips_rows else 0
    row_bytes = cost.row_bytes * _rows_per_tile(inputs[0].shape[0], tiles)
    rounding_bytes = most_rounding_bytes(row_bytes, cost.rounded_buffers, torch.sym_min) if cost.rounded_buffers else 0
    return cost.fixed_bytes + row_bytes + rounding_bytes + index_bytes * inputs[0].shape[0]


_tiled.register_fake(lambda inputs, program, tiles: _empty_results(inputs, decode_program(program)))
TILED = torch.ops.recut.tiled.default
declare_op(TILED, results="value", scratch_bytes=_scratch_bytes)


@register_flop_formula(torch.ops.recut.tiled)
def _(inputs: Sequence[torch.Size], program: str, tiles: int, **_: Any) -> Any:
    return decode_program(program).cost.row_flops * inputs[0][0]


def is_loop(node: fx.Node) -> bool:
    return node.target is TILED


def skips_rows(node: fx.Node) -> bool:
    return is_loop(node) and decode_program(cast("str", node.args[1])).skips_rows


def set_tiles(loop: fx.Node, tiles: int | fx.Node) -> None:
    loop.update_arg(2, tiles)


def with_loop_costs(loop: fx.Node, op: Op, tiles: int) -> Op:
    """The planner's op for a loop with that many tiles. One that gives integers has decided them, so it is pinned.

    How many rows it will skip depends on data, so it is priced with none skipped.
    """
    inputs, text = tensors(loop.args[0]), cast("str", loop.args[1])
    program, rows = decode_program(text), size_of(inputs[0].shape[0])
    sums = (output for output in program.outputs if output.kind is not OutputKind.ROWS)
    zeroed_bytes = sum(math.prod(output.shape) * getattr(torch, output.dtype).itemsize for output in sums)
    cost = program.cost
    return dataclasses.replace(
        op,
        scratch_bytes=size_of(_scratch_bytes(inputs, text, tiles)),
        inner_bytes=total(product(cost.row_moved_bytes, rows), cost.fixed_moved_bytes * tiles + zeroed_bytes),
        streamed_bytes=cost.streamed_bytes * tiles,
        inner_kernels=cost.kernels * tiles + (host_read_launches(inputs[0].is_cpu) if program.skips_rows else 0),
        pin=Pin.ROUTE if any(map(is_discrete, tensors(loop))) else op.pin,
        arguments=(("tiles", tiles),),
    )
