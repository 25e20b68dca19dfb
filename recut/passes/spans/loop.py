"""The operator `recut::split_loop`, which runs a span's body on one tile of its axis after another.

It is one operator because Inductor would fuse unrolled tiles together again, and would compile each of them. Its
program is text, since compiled code is cached on disk and another process may run it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from recut.compat.compilers import CompiledFn
from recut.compat.inference import compile_inference, symbolic_sizes, trace_plainly, without_data
from recut.ops.declared import declare_op
from recut.options import Compiler, Options
from recut.passes.emit.fence import fence
from recut.passes.lower import lower
from recut.passes.origins import Origins
from recut.passes.spans.places import Part
from recut.passes.tiling.kernels import add_product
from recut.passes.tiling.program import decode_body


class Number(msgspec.Struct, frozen=True):
    """A size, by its position among the loop's numbers."""

    at: int


class LoopTensor(msgspec.Struct, frozen=True):
    """An input or a result of a loop."""

    part: Part
    dim: int
    outer: int | Number
    shape: tuple[int | Number, ...]  # an input's is that of a tile
    is_dense: bool = False  # an input whose tile must have no gaps in memory
    dtype: str = ""
    order: tuple[int, ...] = ()  # of a result's dimensions in memory
    is_on_host: bool = False
    is_product: bool = False  # the body gives two matrices for this term, which is their product


class SpanProgram(msgspec.Struct, frozen=True):
    """A loop. Its body takes the length of a tile, the inputs and the numbers, and gives a part of each result."""

    inputs: tuple[LoopTensor, ...]
    results: tuple[LoopTensor, ...]
    scaled: tuple[bool, ...]  # by number: it is for one step of the axis, and the body gets it for a whole tile
    length: int | Number
    multiple: int  # of the length of every tile but the last
    body: str
    is_compiled: bool  # Inductor generates the body's kernels


@functools.lru_cache(maxsize=256)
def _decode(text: str) -> SpanProgram:
    return msgspec.json.decode(text, type=SpanProgram)


def _value(size: int | Number, numbers: Sequence[Any]) -> Any:
    return size if isinstance(size, int) else numbers[size.at]


def _empty_results(inputs: Sequence[Tensor], program: str, tiles: int, numbers: Sequence[Any]) -> list[Tensor]:
    device = next((tensor.device for tensor in inputs if tensor.device.type != "cpu"), inputs[0].device)
    return [
        torch.empty_permuted(
            [_value(size, numbers) for size in result.shape],
            result.order,
            dtype=getattr(torch, result.dtype),
            device="cpu" if result.is_on_host else device,
        )
        for result in _decode(program).results
    ]


@torch.library.custom_op("recut::split_loop", mutates_args=())
def _split_loop(inputs: list[Tensor], program: str, tiles: int, numbers: list[int]) -> list[Tensor]:
    loop, results = _decode(program), _empty_results(inputs, program, tiles, numbers)
    for result, formal in zip(results, loop.results, strict=True):
        if formal.part is Part.TERM:
            result.zero_()
    length = _value(loop.length, numbers)
    step = max(1, -(-length // (tiles * loop.multiple)) * loop.multiple)
    with torch.autocast(results[0].device.type, enabled=False):  # the body has its own casts
        for start in range(0, length, step):
            _Tile(length, start, min(step, length - start), numbers).run(program, inputs, results)
    return results


_split_loop.register_fake(_empty_results)
SPLIT_LOOP = torch.ops.recut.split_loop.default
declare_op(SPLIT_LOOP, results="value", flops=lambda *_: 0)  # `costs.py` prices it for the planner


@register_flop_formula(torch.ops.recut.split_loop, get_raw=True)
def _(inputs: Sequence[Tensor], program: str, tiles: int, numbers: Sequence[int], **_: Any) -> int:
    """Those of one tile that has the whole axis."""
    loop = _decode(program)
    length, body = _value(loop.length, numbers), _body_of(program).plain
    with without_data(), FlopCounterMode(display=False) as counter:
        parts = iter(body(length, *(it.new_empty(it.shape) for it in inputs), *_scaled(loop, numbers, length)))
        for formal in loop.results:
            _ = next(parts) @ next(parts) if formal.is_product else next(parts)
    return int(counter.get_total_flops())


def _scaled(loop: SpanProgram, numbers: Sequence[int], count: int) -> list[int]:
    return [number * count if is_scaled else number for number, is_scaled in zip(numbers, loop.scaled, strict=True)]


class _Tile:
    """`count` steps from `start`, of an axis that has `length`."""

    def __init__(self, length: int, start: int, count: int, numbers: Sequence[int]) -> None:
        self._length, self._start, self._count, self._numbers = length, start, count, numbers

    def run(self, program: str, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        loop = _decode(program)
        numbers = _scaled(loop, self._numbers, self._count)
        order = torch.contiguous_format if loop.is_compiled else torch.preserve_format
        taken = [self._taken(*pair, order) for pair in zip(inputs, loop.inputs, strict=True)]
        parts = iter(_body_of(program)(self._count, taken, numbers))
        for result, formal in zip(results, loop.results, strict=True):
            if formal.is_product:
                factors = next(parts).T, next(parts)  # a CPU has no kernel that adds a product to a wider float
                add_product(result, *(it.to(result.dtype) if it.is_cpu else it for it in factors))
            elif formal.part is Part.TERM:
                result.add_(next(parts))
            else:
                target = self._within(result, formal) if formal.part is Part.TILE else result
                target.copy_(next(parts).reshape(target.shape))

    def _within(self, whole: Tensor, formal: LoopTensor) -> Tensor:
        """A view of the tile, in which the axis has a dimension of its own."""
        outer = _value(formal.outer, self._numbers)
        inner = whole.shape[formal.dim] // max(1, outer * self._length)
        apart: Tensor = whole.unflatten(formal.dim, (outer, self._length, inner))
        return apart.narrow(formal.dim + 1, self._start, self._count)

    def _taken(self, whole: Tensor, formal: LoopTensor, order: torch.memory_format) -> Tensor:
        if formal.part is Part.ENDS:
            return (whole - self._start).clamp_(0, self._count)
        if formal.part is not Part.TILE:
            return whole
        tile = self._within(whole, formal)
        is_copied = formal.is_dense and not tile.is_contiguous()
        return (tile.clone(memory_format=order) if is_copied else tile).flatten(formal.dim, formal.dim + 2)


class _Body:
    """The body of one program. If it is compiled, one compile serves all the tiles that its guards allow."""

    def __init__(self, program: SpanProgram) -> None:
        self._program = program
        self.plain = decode_body(program.body, len(program.inputs) + len(program.scaled)).forward
        self._compiles: dict[Hashable, list[tuple[Callable[[Sequence[int]], bool], CompiledFn]]] = defaultdict(list)

    def __call__(self, count: int, inputs: Sequence[Tensor], numbers: Sequence[int]) -> Sequence[Tensor]:
        if not self._program.is_compiled or min(numbers, default=2) < 2:  # a size of one is never symbolic
            return self.plain(count, *inputs, *numbers)  # type: ignore[no-any-return]
        formals = self._program.inputs
        varies = [not all(isinstance(size, int) for size in formal.shape) for formal in formals]
        inputs = [it.contiguous() if is_varying else it for it, is_varying in zip(inputs, varies, strict=True)]
        strides = [None if is_varying else it.stride() for it, is_varying in zip(inputs, varies, strict=True)]
        compiles = self._compiles[(*strides, *(it.device for it in inputs))]
        if (run := next((run for accepts, run in compiles if accepts(numbers)), None)) is None:
            with symbolic_sizes(numbers) as (sizes, fake_like, guards):
                shapes = [[_value(size, sizes) for size in formal.shape] for formal in formals]
                fakes = list(map(fake_like, inputs, shapes, strides))
                run = self._compile([*sizes, *fakes])
                compiles.append((guards(), run))
        return run([*numbers, *inputs])

    def _compile(self, fakes: Sequence[Any]) -> CompiledFn:
        count = len(self._program.scaled)
        module = trace_plainly(lambda *given: self.plain(0, *given[count:], *given[:count]), fakes)
        results = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
        options = Options(compiler=Compiler.INDUCTOR)
        lowered = lower(module, results, (), Origins((), (), frozenset()), options, may_replay=False)
        fence(module.graph, list(zip(lowered.graph.ops, lowered.op_nodes, strict=True)))
        return compile_inference(module, fakes)


@functools.lru_cache(maxsize=256)
def _body_of(program: str) -> _Body:
    return _Body(_decode(program))
