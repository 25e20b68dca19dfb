"""What a head's loop takes. Its body is lowered and simulated like any other graph, so its peak is known."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import cast

import msgspec
import torch
from torch import Tensor, fx

from recut.compat.inference import fake_tensors_of
from recut.ir.graph import PRODUCTS, Graph, Kernel, Op, Pin
from recut.ir.hardware import FALLBACK
from recut.ir.sizes import evaluate, product, total
from recut.ops import is_discrete
from recut.ops.call import dtype_name
from recut.partitioner.problem import costs_of
from recut.partitioner.simulate import simulate
from recut.passes.loops.kernels import adds_to_fp32, part_rows, trace_body
from recut.passes.loops.loop import head_scratch_bytes
from recut.passes.loops.needed_rows import launches_if_none_is_skipped
from recut.passes.loops.program import (
    ROW_MULTIPLE,
    LoopTensor,
    Part,
    Program,
    TileCost,
    decode_program,
    encode_program,
    value_of,
)
from recut.passes.nodes import tensors
from recut.passes.symbols import size_of

_SAMPLE_ROWS = 4093 * ROW_MULTIPLE  # the rows at which a body is costed; no width is likely to equal it
_WIDE_SHARE = 64  # a buffer is wide if it has at least one part in this many of the widest one's bytes
_COMPLETED: dict[Hashable, str] = {}


def complete_program(program: Program, parts: Sequence[Part], inputs: Sequence[Tensor]) -> str:
    """A program's text with its results and its cost, given its arguments as fake tensors. Equal blocks share it."""
    pairs = zip(program.inputs, inputs, strict=True)
    layouts = [(given.dtype, given.stride() if formal.part is Part.WHOLE else ()) for formal, given in pairs]
    if (key := (program, *parts, *layouts, inputs[0].device)) not in _COMPLETED:
        _COMPLETED[key] = encode_program(_with_results_and_cost(program, parts, inputs))
    return _COMPLETED[key]


def _with_results_and_cost(program: Program, parts: Sequence[Part], inputs: Sequence[Tensor]) -> Program:
    fakes, weight_bytes, gathered_bytes = [], [], 0
    with fake_tensors_of(inputs[0]):
        for formal, given in zip(program.inputs, inputs, strict=True):
            shape = [value_of(size, [_SAMPLE_ROWS]) for size in formal.shape]
            fakes.append(given.new_empty_strided(shape, (shape[1], 1) if formal.part is Part.TILE else given.stride()))
            if formal.part is Part.WHOLE:
                weight_bytes.append(math.prod(shape) * given.itemsize)
            elif program.skips_rows:
                gathered_bytes += shape[1] * given.itemsize
        module, lowered = trace_body(program, [_SAMPLE_ROWS, *fakes])
    made = iter(tensors(module.graph.output_node().args))
    results, sums = [], []
    for part in parts:
        first = next(made)
        if part is Part.TILE:
            results.append(LoopTensor(part, (program.length, *first.shape[1:]), dtype=dtype_name(first.dtype)))
            continue
        summed = (first.shape[1], next(made).shape[1]) if part is Part.PRODUCT else tuple(first.shape)
        dtype = torch.promote_types(first.dtype, torch.float32)
        results.append(LoopTensor(part, summed, dtype=dtype_name(dtype)))
        sums.append(_sum_cost(part, summed, dtype, first))
    body = _body_cost(lowered.graph)
    products = sum(op.work in PRODUCTS for op in lowered.graph.ops) + parts.count(Part.PRODUCT)
    streamed = [*weight_bytes, *(cost.streamed_bytes for cost in sums)]
    cost = msgspec.structs.replace(
        body,
        row_bytes=body.row_bytes + gathered_bytes + max((cost.row_bytes for cost in sums), default=0),
        fixed_bytes=body.fixed_bytes + max((cost.fixed_bytes for cost in sums), default=0),
        fixed_moved_bytes=sum(cost.fixed_moved_bytes for cost in sums),
        streamed_bytes=products * max(streamed, default=0),  # so that one product's arithmetic hides no other's traffic
        kernels=body.kernels + len(results),
    )
    flops = sum(evaluate(op.flops, {}) for op in lowered.graph.ops if op.work in PRODUCTS) // _SAMPLE_ROWS
    flops += sum(2 * math.prod(cast("Sequence[int]", one.shape)) for one in results if one.part is Part.PRODUCT)
    return msgspec.structs.replace(program, results=tuple(results), step_flops=flops, cost=cost)


def _sum_cost(part: Part, shape: tuple[int, ...], dtype: torch.dtype, term: Tensor) -> TileCost:
    """What it takes to add one tile's term to a sum. For a product, `term` is the first of its two factors."""
    count, is_product = math.prod(shape), part is Part.PRODUCT
    sum_bytes = 2 * count * dtype.itemsize
    if is_product and (term.dtype == dtype or adds_to_fp32(term)):
        return TileCost(streamed_bytes=sum_bytes)
    if is_product and term.is_cpu:  # one factor is widened, and a part of the other
        return TileCost(row_bytes=(part_rows(shape[0]) + shape[1]) * dtype.itemsize, streamed_bytes=sum_bytes)
    if is_product:
        held_bytes = part_rows(shape[0]) * shape[1] * term.itemsize
    else:  # a CPU casts a term before it adds it
        held_bytes = count * dtype.itemsize if term.dtype != dtype and term.is_cpu else 0
    return TileCost(fixed_bytes=held_bytes, fixed_moved_bytes=sum_bytes + 2 * count * term.itemsize)


def _body_cost(graph: Graph) -> TileCost:
    """From a body's graph at `_SAMPLE_ROWS`. What has no rows is taken to live throughout."""
    costs = costs_of(graph, {}, FALLBACK)
    has_rows = [_SAMPLE_ROWS in value.shape for value in graph.values]
    fixed_bytes = sum(size for size, has in zip(costs.bytes, has_rows, strict=True) if not has)
    # At 1,000 bytes a microsecond and with no time for arithmetic, the simulated nanoseconds count the bytes moved.
    sizes = tuple(size if has else 0 for size, has in zip(costs.bytes, has_rows, strict=True))
    moving = (op.kernel is Kernel.EXTERN and op.work not in PRODUCTS for op in graph.ops)
    times = tuple(sum(sizes[value] for value in costs.touched[at]) if moves else 0 for at, moves in enumerate(moving))
    kernels: list[tuple[int, int]] = []
    by_rows = dataclasses.replace(costs, bytes=sizes, time_ns=times, bytes_per_us=1000)
    run = simulate(by_rows, range(len(graph.ops)), graph.outputs, kernels)
    # With one byte for each wide value, the simulated peak counts them.
    widest = max(sizes)
    ones = tuple(1 if size * _WIDE_SHARE >= widest else 0 for size in sizes)
    counting = dataclasses.replace(costs, bytes=ones, scratch_bytes=(0,) * len(graph.ops))
    buffers = simulate(counting, range(len(graph.ops)), graph.outputs).peak_bytes
    return TileCost(
        row_bytes=-(-run.peak_bytes // _SAMPLE_ROWS),
        rounded_buffers=buffers if graph.caching_allocator else 0,
        fixed_bytes=fixed_bytes,
        row_moved_bytes=run.time_ns // _SAMPLE_ROWS,
        kernels=len(kernels),
    )


def with_loop_costs(loop: fx.Node, op: Op, tiles: int) -> Op:
    """The planner's op for a loop with that many tiles. One that gives integers has decided them, so it is pinned.

    How many rows it will skip depends on data, so it is priced with none skipped.
    """
    inputs, text = tensors(loop.args[0]), cast("str", loop.args[1])
    program, rows = decode_program(text), size_of(inputs[0].shape[0])
    pairs = zip(tensors(loop), program.results, strict=True)
    zeroed_bytes = sum(result.numel() * result.itemsize for result, formal in pairs if formal.part is not Part.TILE)
    cost = program.cost
    return dataclasses.replace(
        op,
        scratch_bytes=size_of(head_scratch_bytes(inputs, text, tiles)),
        inner_bytes=total(product(cost.row_moved_bytes, rows), cost.fixed_moved_bytes * tiles + zeroed_bytes),
        streamed_bytes=cost.streamed_bytes * tiles,
        inner_kernels=cost.kernels * tiles + program.skips_rows * launches_if_none_is_skipped(inputs[0].is_cpu),
        pin=Pin.ROUTE if any(map(is_discrete, tensors(loop))) else op.pin,
        arguments=(("tiles", tiles),),
    )
