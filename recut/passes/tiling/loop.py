"""The operator `recut::tiled`, which runs a program on one tile of rows after another.

It is one operator because Inductor would fuse unrolled tiles together again, and would compile each of them.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import register_flop_formula

from recut.ir.allocator import most_rounding_bytes
from recut.ir.graph import Op, Pin
from recut.ir.sizes import product, total
from recut.ops import is_discrete
from recut.ops.declared import declare_op
from recut.passes.nodes import tensors
from recut.passes.symbols import size_of
from recut.passes.tiling.kernels import ROW_MULTIPLE, TileFunction, add_product
from recut.passes.tiling.program import InputKind, OutputKind, Program, decode_program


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
    results = _empty_results(inputs, loop)
    for result, output in zip(results, loop.outputs, strict=True):
        if output.kind is not OutputKind.ROWS:
            result.zero_()
    step = max(1, _rows_per_tile(count, tiles))
    with torch.autocast(inputs[0].device.type, enabled=False):  # the body has its own casts
        for start in range(0, count, step):
            _run_tile(program, inputs, results, start, min(start + step, count))
    return results


def _run_tile(program: str, inputs: Sequence[Tensor], results: Sequence[Tensor], start: int, stop: int) -> None:
    def taken(given: Tensor, kind: InputKind) -> Tensor:
        if kind is InputKind.OFFSETS:
            return (given - start).clamp_(0, stop - start)
        return given[start:stop].contiguous() if kind is InputKind.ROWS else given

    loop = decode_program(program)
    arguments = [taken(given, formal.kind) for given, formal in zip(inputs, loop.inputs, strict=True)]
    parts = iter(_function_of(program)(stop - start, arguments))
    for result, output in zip(results, loop.outputs, strict=True):
        if output.kind is OutputKind.ROWS:
            result[start:stop].copy_(next(parts))
        elif output.kind is OutputKind.SUM:
            result.add_(next(parts))
        else:
            add_product(result, next(parts), next(parts))


def _scratch_bytes(inputs: Sequence[Tensor], program: str, tiles: int) -> Any:
    cost = decode_program(program).cost
    row_bytes = cost.row_bytes * _rows_per_tile(inputs[0].shape[0], tiles)
    rounding_bytes = most_rounding_bytes(row_bytes, cost.rounded_buffers, torch.sym_min) if cost.rounded_buffers else 0
    return cost.fixed_bytes + row_bytes + rounding_bytes


_tiled.register_fake(lambda inputs, program, tiles: _empty_results(inputs, decode_program(program)))
TILED = torch.ops.recut.tiled.default
declare_op(TILED, results="value", scratch_bytes=_scratch_bytes)


@register_flop_formula(torch.ops.recut.tiled)
def _(inputs: Sequence[torch.Size], program: str, tiles: int, **_: Any) -> Any:
    return decode_program(program).cost.row_flops * inputs[0][0]


def is_loop(node: fx.Node) -> bool:
    return node.target is TILED


def set_tiles(loop: fx.Node, tiles: int | fx.Node) -> None:
    loop.update_arg(2, tiles)


def with_loop_costs(op: Op, loop: fx.Node, tiles: int) -> Op:
    """The planner's op for a loop with that many tiles. One that gives integers has decided them, so it is pinned."""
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
        inner_kernels=cost.kernels * tiles,
        pin=Pin.ROUTE if any(map(is_discrete, tensors(loop))) else op.pin,
        arguments=(("tiles", tiles),),
    )
