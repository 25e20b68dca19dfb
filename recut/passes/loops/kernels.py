"""What a loop runs for one tile: its body, which Inductor may compile, and the products that it adds to sums."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from recut.compat.aliases import tree_leaves
from recut.compat.compilers import CompiledFn
from recut.compat.inference import compile_inference, symbolic_sizes, trace_plainly
from recut.ir.hardware import AMPERE
from recut.options import Compiler, Options
from recut.passes.emit.fence import fence
from recut.passes.loops.program import ROW_MULTIPLE, Program, decode_body, value_of
from recut.passes.lower import Lowered, lower
from recut.passes.origins import Origins

_PRODUCT_PARTS = 8  # a product that no kernel adds to a wider float is made in this many parts


def trace_body(program: Program, fakes: Sequence[Any]) -> tuple[fx.GraphModule, Lowered]:
    """The body on fake tensors, lowered like any other graph."""
    module = trace_plainly(decode_body(program), fakes, program.is_compiled)
    options = Options(compiler=Compiler.INDUCTOR if program.is_compiled else Compiler.EAGER)
    count = len(tree_leaves(module.graph.output_node().args))
    return module, lower(module, count, (), Origins((), (), frozenset()), options, may_replay=False)


class TileFunction:
    """The body of one program. If it is compiled, one compile serves all the tiles that its guards allow."""

    def __init__(self, program: Program) -> None:
        self._program, self._plain = program, decode_body(program).forward
        self._varies = [not all(isinstance(size, int) for size in formal.shape) for formal in program.tensors]
        self._compiles: dict[Hashable, list[tuple[Callable[[Sequence[int]], bool], CompiledFn]]] = defaultdict(list)

    def __call__(self, numbers: Sequence[int], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self._program.is_compiled or min(numbers, default=2) < 2:  # a size of one is never symbolic
            return self._plain(*numbers, *inputs)  # type: ignore[no-any-return]
        inputs = [given.contiguous() if varies else given for given, varies in zip(inputs, self._varies, strict=True)]
        strides = [None if varies else given.stride() for given, varies in zip(inputs, self._varies, strict=True)]
        compiles = self._compiles[(*strides, *(given.device for given in inputs))]
        if (run := next((run for accepts, run in compiles if accepts(numbers)), None)) is None:
            with symbolic_sizes(numbers) as (sizes, fake_like, guards):
                shapes = [[value_of(size, sizes) for size in formal.shape] for formal in self._program.tensors]
                fakes = [*sizes, *map(fake_like, inputs, shapes, strides)]
                module, lowered = trace_body(self._program, fakes)
                fence(module.graph, list(zip(lowered.graph.ops, lowered.op_nodes, strict=True)))
                run = compile_inference(module, fakes)
                compiles.append((guards(), run))
        return run([*numbers, *inputs])


def part_rows(count: int) -> int:
    return -(-count // (_PRODUCT_PARTS * ROW_MULTIPLE)) * ROW_MULTIPLE


def adds_to_fp32(factor: Tensor) -> bool:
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
    elif adds_to_fp32(left):
        torch.addmm(total, left.T, right, out_dtype=total.dtype, out=total)
    else:
        # A CPU widens the factors, so that no term is rounded. On a GPU that would cost the tensor cores.
        step, right = part_rows(len(total)), right.to(total.dtype) if total.is_cpu else right
        for part, columns in zip(total.split(step), left.split(step, dim=1), strict=True):
            if total.is_cpu:
                part.addmm_(columns.T.to(total.dtype), right)
            else:
                part += columns.T @ right


@torch.library.custom_op("recut::add_product", mutates_args=["total"])
def _add_product(total: Tensor, left: Tensor, right: Tensor, ends: Tensor | None = None) -> None:
    """Adds `left` times `right` to a sum. With `ends`, for which the host waits, each group of rows has its own sum."""
    if ends is None:
        add_product(total, left.T, right)
        return
    for own, (start, end) in zip(total, itertools.pairwise([0, *ends.tolist()]), strict=True):
        if end > start:
            add_product(own, left.T[start:end], right[start:end])


ADD_PRODUCT = torch.ops.recut.add_product.default
