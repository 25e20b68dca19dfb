"""Makes the function that computes one tile, and works out what it takes.

The body is lowered, simulated and fenced like any other graph, so its peak is known and Inductor keeps to it.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor, fx

from recut.compat.aliases import tree_leaves
from recut.compat.compilers import CompiledFn
from recut.compat.inference import compile_inference, fake_tensors_of, symbolic_sizes, trace_plainly
from recut.ir.graph import PRODUCTS, Graph, Kernel
from recut.ir.hardware import AMPERE, FALLBACK
from recut.ir.sizes import evaluate
from recut.options import Compiler, Options
from recut.partitioner.problem import costs_of
from recut.partitioner.simulate import simulate
from recut.passes.emit.fence import fence
from recut.passes.lower import Lowered, lower
from recut.passes.nodes import tensors
from recut.passes.origins import Origins
from recut.passes.tiling.program import (
    InputKind,
    LoopOutput,
    OutputKind,
    Program,
    TileCost,
    decode_body,
    dtype_name,
    encode_program,
)

ROW_MULTIPLE = 16  # of a tile, so that each begins at an address, and each group at a row, that kernels accept
_SAMPLE_ROWS = 4093 * ROW_MULTIPLE  # the rows at which a body is costed; no width is likely to equal it
_WIDE_SHARE = 64  # a buffer is wide if it has at least one part in this many of the widest one's bytes
_PRODUCT_PARTS = 8  # a product that no kernel adds to a wider float is made in this many parts
_COMPLETED: dict[Hashable, str] = {}


def trace_body(program: Program, fakes: Sequence[Any]) -> tuple[fx.GraphModule, Lowered]:
    """The body on fake tensors."""
    module = trace_plainly(decode_body(program.body, len(program.inputs)), fakes, program.is_compiled)
    options = Options(compiler=Compiler.INDUCTOR if program.is_compiled else Compiler.EAGER)
    count = len(tree_leaves(module.graph.output_node().args))
    return module, lower(module, count, (), Origins((), (), frozenset()), options, may_replay=False)


def complete_program(program: Program, kinds: Sequence[OutputKind], inputs: Sequence[Tensor]) -> str:
    """A program's text with its outputs and its cost, given its arguments as fake tensors. Equal blocks share it."""
    strides = (
        given.stride() for it, given in zip(program.inputs, inputs, strict=True) if it.kind is not InputKind.ROWS
    )
    if (key := (program, *kinds, *strides, inputs[0].device)) not in _COMPLETED:
        _COMPLETED[key] = encode_program(_with_outputs_and_cost(program, kinds, inputs))
    return _COMPLETED[key]


def _with_outputs_and_cost(program: Program, kinds: Sequence[OutputKind], inputs: Sequence[Tensor]) -> Program:
    shapes = [
        ((_SAMPLE_ROWS, *it.shape), (it.shape[0], 1)) if it.kind is InputKind.ROWS else (it.shape, given.stride())
        for it, given in zip(program.inputs, inputs, strict=True)
    ]
    with fake_tensors_of(inputs[0]):
        fakes = [given.new_empty_strided(*shape) for given, shape in zip(inputs, shapes, strict=True)]
        module, lowered = trace_body(program, [_SAMPLE_ROWS, *fakes])
    parts = iter(tensors(module.graph.output_node().args))
    outputs, sums = [], []
    for kind in kinds:
        part = next(parts)
        shape = (part.shape[1], next(parts).shape[1]) if kind is OutputKind.PRODUCT else tuple(part.shape)
        dtype = part.dtype if kind is OutputKind.ROWS else torch.promote_types(part.dtype, torch.float32)
        outputs.append(LoopOutput(kind, shape[1:] if kind is OutputKind.ROWS else shape, dtype_name(dtype)))
        if kind is not OutputKind.ROWS:
            sums.append(_sum_cost(kind, shape, dtype, part))
    body = _body_cost(lowered.graph)
    products = sum(op.work in PRODUCTS for op in lowered.graph.ops) + kinds.count(OutputKind.PRODUCT)
    weights = (given for it, given in zip(program.inputs, inputs, strict=True) if it.kind is InputKind.WHOLE)
    streamed = [*(it.numel() * it.itemsize for it in weights), *(it.streamed_bytes for it in sums)]
    with_rows = (it for it in program.inputs if it.kind is InputKind.ROWS and program.skips_rows)
    gathered_bytes = sum(it.shape[0] * getattr(torch, it.dtype).itemsize for it in with_rows)
    cost = msgspec.structs.replace(
        body,
        row_bytes=body.row_bytes + gathered_bytes,
        row_flops=body.row_flops + sum(it.row_flops for it in sums),
        fixed_bytes=body.fixed_bytes + max((it.fixed_bytes for it in sums), default=0),
        fixed_moved_bytes=sum(it.fixed_moved_bytes for it in sums),
        streamed_bytes=products * max(streamed, default=0),  # so that one product's arithmetic hides no other's traffic
        kernels=body.kernels + len(outputs),
    )
    return msgspec.structs.replace(program, outputs=tuple(outputs), cost=cost)


def _sum_cost(kind: OutputKind, shape: tuple[int, ...], dtype: torch.dtype, part: Tensor) -> TileCost:
    """What it takes to add one tile's term to a sum. `part` is the term, or the first of its two factors."""
    count, is_product = math.prod(shape), kind is OutputKind.PRODUCT
    row_flops, sum_bytes = 2 * count if is_product else 0, 2 * count * dtype.itemsize
    if is_product and (part.dtype == dtype or _adds_to_fp32(part)):
        return TileCost(row_flops=row_flops, streamed_bytes=sum_bytes)
    held = _part_rows(shape[0]) * shape[1] if is_product else count
    cast_bytes = dtype.itemsize if part.dtype != dtype and part.is_cpu else 0  # a CPU casts a term before it adds it
    return TileCost(
        row_flops=row_flops,
        fixed_bytes=held * (cast_bytes + (part.itemsize if is_product else 0)),
        fixed_moved_bytes=sum_bytes + 2 * count * part.itemsize,
    )


def _body_cost(graph: Graph) -> TileCost:
    """From a body's graph at `_SAMPLE_ROWS`. What has no rows is taken to live throughout."""
    costs = costs_of(graph, {}, FALLBACK)
    has_rows = [_SAMPLE_ROWS in value.shape for value in graph.values]
    fixed_bytes = sum(size for size, has in zip(costs.bytes, has_rows, strict=True) if not has)
    # At 1,000 bytes a microsecond and with no time for arithmetic, the simulated nanoseconds count the bytes moved.
    sizes = tuple(size if has else 0 for size, has in zip(costs.bytes, has_rows, strict=True))
    moving = (op.kernel is Kernel.EXTERN and op.work not in PRODUCTS for op in graph.ops)
    times = tuple(sum(sizes[it] for it in costs.touched[at]) if moves else 0 for at, moves in enumerate(moving))
    kernels: list[tuple[int, int]] = []
    by_rows = dataclasses.replace(costs, bytes=sizes, time_ns=times, bytes_per_us=1000)
    run = simulate(by_rows, range(len(graph.ops)), graph.outputs, kernels)
    # With one byte for each wide value, the simulated peak counts them.
    widest = max(sizes)
    ones = tuple(1 if size * _WIDE_SHARE >= widest else 0 for size in sizes)
    counting = dataclasses.replace(costs, bytes=ones, scratch_bytes=(0,) * len(graph.ops))
    buffers = simulate(counting, range(len(graph.ops)), graph.outputs).peak_bytes
    return TileCost(
        row_flops=sum(evaluate(op.flops, {}) for op in graph.ops if op.work in PRODUCTS) // _SAMPLE_ROWS,
        row_bytes=-(-run.peak_bytes // _SAMPLE_ROWS),
        rounded_buffers=buffers if graph.caching_allocator else 0,
        fixed_bytes=fixed_bytes,
        row_moved_bytes=run.time_ns // _SAMPLE_ROWS,
        kernels=len(kernels),
    )


def _part_rows(count: int) -> int:
    return -(-count // (_PRODUCT_PARTS * ROW_MULTIPLE)) * ROW_MULTIPLE


def _adds_to_fp32(factor: Tensor) -> bool:
    """Whether cuBLAS adds a product to an FP32 matrix. It refuses one in FP16 if `allow_fp16_accumulation` is on.

    On ROCm, PyTorch refuses it under the CK back end, which can be chosen after a plan is made, and wherever addmm
    goes through hipBLASLt's fused bias.
    """
    if factor.device.type != "cuda" or factor.dtype is not torch.bfloat16 or torch.version.hip is not None:
        return False
    return not torch.cuda.is_available() or torch.cuda.get_device_capability(factor.device) >= AMPERE


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds the transpose of `left` times `right` to a sum, which may be in a wider float."""
    if total.dtype == left.dtype:
        total.addmm_(left.T, right)
    elif _adds_to_fp32(left):
        torch.addmm(total, left.T, right, out_dtype=total.dtype, out=total)
    else:
        step = _part_rows(len(total))
        for part, columns in zip(total.split(step), left.split(step, dim=1), strict=True):
            part += columns.T @ right


class TileFunction:
    """The body of one program. If it is compiled, one compile serves all the tiles that its guards allow."""

    def __init__(self, program: Program) -> None:
        self._program, self._plain = program, decode_body(program.body, len(program.inputs))
        self._compiles: dict[Hashable, list[tuple[Callable[[Sequence[int]], bool], CompiledFn]]] = defaultdict(list)

    def __call__(self, rows: int, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self._program.is_compiled or rows == 1:  # a size of one is never symbolic
            return self._plain(rows, *inputs)  # type: ignore[no-any-return]
        compiles = self._compiles[tuple((it.device, it.stride()) for it in inputs)]
        run = next((run for accepts, run in compiles if accepts([rows])), None)
        if run is None:
            has_rows = [it.kind is InputKind.ROWS for it in self._program.inputs]
            with symbolic_sizes([rows]) as (fakes, fake_like, guards):
                for given, has in zip(inputs, has_rows, strict=True):
                    fakes.append(fake_like(given, (fakes[0], *given.shape[1:]) if has else given.shape, given.stride()))
                module, lowered = trace_body(self._program, fakes)
                fence(module.graph, list(zip(lowered.graph.ops, lowered.op_nodes, strict=True)))
                run = compile_inference(module, fakes)
                compiles.append((guards(), run))
        return run([rows, *inputs])
