"""The operator `recut::tiled`, which runs a program on one tile of its axis after another.

It is one operator because Inductor would fuse unrolled tiles together again, and would compile each of them.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import register_flop_formula

from recut.ir.allocator import most_rounding_bytes
from recut.ops.declared import declare_op
from recut.passes.loops.kernels import TileFunction, add_product
from recut.passes.loops.needed_rows import NeededRows
from recut.passes.loops.program import LoopTensor, Part, Program, decode_program, value_of

_INDEX_BYTES = 16  # for each row: its number, and as much again while `nonzero` finds it
_counting = threading.local()

_Steps = range | Tensor  # those of the axis that one tile has


@contextlib.contextmanager
def counting_flops() -> Iterator[list[int]]:
    """Gives a list that gets the FLOPs of each loop that this thread runs, which depend on the rows that it skips."""
    flops = _counting.flops = list[int]()
    try:
        yield flops
    finally:
        del _counting.flops


def _empty_results(inputs: Sequence[Tensor], program: str, tiles: int, numbers: Sequence[Any]) -> list[Tensor]:
    device = next((tensor.device for tensor in inputs if tensor.device.type != "cpu"), inputs[0].device)
    return [
        torch.empty_permuted(
            [value_of(size, numbers) for size in result.shape],
            result.order or list(range(len(result.shape))),
            dtype=getattr(torch, result.dtype),
            device="cpu" if result.is_on_host else device,
        )
        for result in decode_program(program).results
    ]


@torch.library.custom_op("recut::tiled", mutates_args=())
def _tiled(inputs: list[Tensor], program: str, tiles: int, numbers: list[int]) -> list[Tensor]:
    loop, results = decode_program(program), _empty_results(inputs, program, tiles, numbers)
    length, step_flops = value_of(loop.length, numbers), value_of(loop.step_flops, numbers)
    needed = _needed_rows_of(program).find(inputs[-1], step_flops) if loop.skips_rows else None
    for result, formal in zip(results, loop.results, strict=True):
        if formal.part in (Part.TERM, Part.PRODUCT, Part.SUM) or needed is not None:
            result.zero_()
    getattr(_counting, "flops", []).append(step_flops * (length if needed is None else len(needed)))
    pairs = zip((*inputs[: len(loop.inputs)], *results), (*loop.inputs, *loop.results), strict=True)
    apart = [_with_axis_apart(whole, formal, length, numbers) for whole, formal in pairs]
    with torch.autocast(results[0].device.type, enabled=False):  # the body has its own casts
        for steps in _tiles_of(loop, length, tiles, needed):
            _run_tile(program, steps, numbers, apart[: len(loop.inputs)], apart[len(loop.inputs) :])
    return results


def _tile_length(length: Any, tiles: int, multiple: int) -> Any:
    """The steps of each tile but the last."""
    return (length + tiles * multiple - 1) // (tiles * multiple) * multiple


def _tiles_of(loop: Program, length: int, tiles: int, needed: Tensor | None) -> list[_Steps]:
    """With exchanges, a rank runs every tile even if it is empty, and the tiles take turns along the axis.

    Each is then a fair sample of the tokens, so a run of like ones, such as padding, cannot flood one rank.
    """
    if loop.has_exchanges:
        return [range(min(first, length), length, tiles) for first in range(tiles)]
    steps, step = range(length) if needed is None else needed, max(1, _tile_length(length, tiles, loop.multiple))
    return [steps[start : start + step] for start in range(0, len(steps), step)]


def _with_axis_apart(whole: Tensor, formal: LoopTensor, length: int, numbers: Sequence[int]) -> Tensor:
    """A view in which the axis has a dimension of its own, after `formal.dim`."""
    if formal.part is not Part.TILE:
        return whole
    outer = value_of(formal.outer, numbers)
    apart: Tensor = whole.unflatten(formal.dim, (outer, length, whole.shape[formal.dim] // max(1, outer * length)))
    return apart


def _index(formal: LoopTensor, steps: _Steps) -> tuple[slice | Tensor, ...]:
    along = slice(steps.start, steps.stop, steps.step) if isinstance(steps, range) else steps
    return *[slice(None)] * (formal.dim + 1), along


def _taken(given: Tensor, formal: LoopTensor, steps: _Steps, is_compiled: bool) -> Tensor:
    if formal.part is Part.ENDS:
        return (given - steps[0]).clamp_(0, len(steps))
    if formal.part is not Part.TILE:
        return given
    tile = given[_index(formal, steps)]
    if formal.is_dense and not tile.is_contiguous():
        tile = tile.clone(memory_format=torch.contiguous_format if is_compiled else torch.preserve_format)
    return tile.flatten(formal.dim, formal.dim + 2)


def _run_tile(
    program: str, steps: _Steps, numbers: Sequence[int], inputs: Sequence[Tensor], results: Sequence[Tensor]
) -> None:
    loop, count = decode_program(program), len(steps)
    own = [number * count if is_scaled else number for number, is_scaled in zip(numbers, loop.scaled, strict=False)]
    taken = [_taken(given, formal, steps, loop.is_compiled) for given, formal in zip(inputs, loop.inputs, strict=True)]
    sums = [result for result, formal in zip(results, loop.results, strict=True) if formal.part is Part.SUM]
    parts = iter(_function_of(program)(own, [*taken, *sums]))
    for result, formal in zip(results, loop.results, strict=True):
        if formal.part is Part.TILE:
            shape = *result.shape[: formal.dim + 1], count, *result.shape[formal.dim + 2 :]
            result[_index(formal, steps)] = next(parts).reshape(shape)
        elif formal.part is Part.WHOLE:
            result.copy_(next(parts))
        elif formal.part is Part.TERM:
            result.add_(next(parts))
        elif formal.part is Part.PRODUCT:
            add_product(result, next(parts), next(parts))


@functools.lru_cache(maxsize=256)
def _function_of(text: str) -> TileFunction:
    return TileFunction(decode_program(text))


@functools.lru_cache(maxsize=256)
def _needed_rows_of(text: str) -> NeededRows:
    return NeededRows()


def head_scratch_bytes(inputs: Sequence[Tensor], program: str, tiles: int, *_: Any) -> Any:
    """What a head's loop allocates besides its results. `spans/costs.py` prices any other for the planner."""
    loop, rows = decode_program(program), len(inputs[0].shape) and inputs[0].shape[0]
    cost, row_bytes = loop.cost, loop.cost.row_bytes * _tile_length(rows, tiles, loop.multiple)
    rounding_bytes = most_rounding_bytes(row_bytes, cost.rounded_buffers, torch.sym_min) if cost.rounded_buffers else 0
    return cost.fixed_bytes + row_bytes + rounding_bytes + (_INDEX_BYTES * rows if loop.skips_rows else 0)


_tiled.register_fake(_empty_results)
TILED = torch.ops.recut.tiled.default
declare_op(TILED, results="value", scratch_bytes=head_scratch_bytes)


@register_flop_formula(torch.ops.recut.tiled)
def _(inputs: Sequence[torch.Size], program: str, tiles: int, numbers: Sequence[Any], **_: Any) -> Any:
    loop = decode_program(program)
    return value_of(loop.length, numbers) * value_of(loop.step_flops, numbers)


def is_loop(node: fx.Node) -> bool:
    return node.target is TILED


def skips_rows(node: fx.Node) -> bool:
    return is_loop(node) and decode_program(cast("str", node.args[1])).skips_rows


def set_tiles(loop: fx.Node, tiles: int | fx.Node) -> None:
    loop.update_arg(2, tiles)
