"""Custom operators, their registered effects, and the higher-order operators that wrap them."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._higher_order_ops import effects
from torch._higher_order_ops.auto_functionalize import ViewInfo, get_mutable_args, read_view_information_from_args
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only


def some_overload(op: Any) -> OpOverload | None:
    """An overload of whatever stands for an operator, or None if it stands for none."""
    op = getattr(op, "_opoverload", op)  # as `torch.library.custom_op` returns it
    if isinstance(op, OpOverloadPacket):
        op = getattr(op, op.overloads()[0])
    return op if isinstance(op, OpOverload) else None


def has_registered_effect(op: OpOverload) -> bool:
    """Whether an operator was registered as having a side effect."""
    return effects._get_effect(op) is not None


def functionalized_writes(written: list[str], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors that a call of `auto_functionalized` writes. Its second version gives the base of each."""
    return list(kwargs["_all_bases"]) if "_all_bases" in kwargs else [kwargs.get(name) for name in written]


def functionalized_call(op: OpOverload, kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inner operator's arguments as the dispatcher passes them, given `auto_functionalized`'s on fake tensors."""
    named, formals = dict(kwargs), op._schema.arguments
    if (bases := named.pop("_all_bases", None)) is not None:
        views = read_view_information_from_args(*get_mutable_args(op), named, bases)
        named |= tree_map_only(ViewInfo, lambda view: view.regenerate_view(bases), views)
    args = tuple(named.get(formal.name, formal.default_value) for formal in formals if not formal.kwarg_only)
    return args, {formal.name: named[formal.name] for formal in formals if formal.kwarg_only and formal.name in named}


def triton_outputs(kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a Triton kernel writes, in a call of `triton_kernel_wrapper_functional`."""
    return [kwargs["kwargs"][name] for name in kwargs.get("tensors_to_clone", ())]


def fake_mode_of(node: fx.Node) -> Any:
    """The fake mode of the graph that holds a node."""
    return detect_fake_mode([node.meta.get("val"), *(source.meta.get("val") for source in node.all_input_nodes)])


def keep_in_place(*ops: OpOverload) -> None:
    """Stops Inductor from moving any kernel across a call of these operators, whichever reordering it has on."""

    def lower(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        result = lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
        operations = V.graph.operations
        *earlier, here = (
            at for at, operation in enumerate(operations) if getattr(operation, "op_overload", None) in ops
        )
        order, start = V.graph.additional_buffer_deps, earlier[-1] if earlier else -1
        for between in operations[start + 1 : here] if earlier else ():
            order[between.get_operation_name()].add(operations[start].get_outputs()[0].get_name())
        for between in operations[max(start, 0) : here]:
            if isinstance(between, ir.ExternKernel | ir.TemplateBuffer) and between.get_outputs():
                order[operations[here].get_operation_name()].add(between.get_outputs()[0].get_name())
        return result

    for op in ops:
        lowering.lowerings[op] = functools.partial(lower, op)


def lower_as_reading(op: OpOverload) -> None:
    """Makes Inductor compute `op(result, old)` as `result`, in a loop that also loads each element of `old`.

    Inductor overwrites only an input that the loop itself reads, and may have cut a long expression into several loops.
    It also needs the same strides, which it pads for some buffers and not for others.
    """

    def lower(result: Any, old: Any) -> Any:
        device, dtype, sizes = result.get_device(), result.get_dtype(), result.get_size()
        old = lowering.view(old, sizes)
        load_result, load_old = result.make_loader(), old.make_loader()

        def load_both(index: Any) -> Any:
            load_old(index)
            return load_result(index)

        stored: Any = ir.Pointwise.create(device=device, dtype=dtype, inner_fn=load_both, ranges=sizes)
        stored.realize()
        if ir.is_storage_and_layout(old):
            stored.data.data.layout = ir.FixedLayout(device, dtype, sizes, ir.as_storage_and_layout(old)[1].stride)
        return stored

    lowering.lowerings[op] = lower


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    """A context in which operators run on real CPU tensors, even during a compile, and no mode sees them."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def is_surely_equal(size: Any, other: Any) -> bool:
    """Whether two sizes are equal whatever their symbols are. It adds no guard."""
    return statically_known_true(size == other)


def is_surely_contiguous(tensor: Tensor, swap: tuple[int, int] | None = None) -> bool:
    """Whether a tensor is contiguous whatever its symbols are, once two dimensions are swapped. It adds no guard."""
    dimensions = list(zip(tensor.shape, tensor.stride(), strict=True))
    if swap:
        dimensions[swap[0]], dimensions[swap[1]] = dimensions[swap[1]], dimensions[swap[0]]
    inner: list[Any] = []
    for size, stride in reversed(dimensions):
        if not is_surely_equal(stride, math.prod(inner)) and not is_surely_equal(size, 1):
            return False
        inner.append(size)
    return True


@contextlib.contextmanager
def computing_fakes(mode: Any) -> Iterator[None]:
    """A context in which operators compute the fake values of new nodes, given their graph's fake mode."""
    with mode, torch.no_grad(), enable_python_dispatcher(), torch._C._DisableAutocast():
        yield


def another_fake(like: FakeTensor) -> Tensor:
    """A contiguous fake tensor with a storage of its own. It is quicker to make than by an operator."""
    with _disable_current_modes():
        return FakeTensor(like.fake_mode, torch.empty(like.shape, dtype=like.dtype, device="meta"), like.device)


def fake_without_storage(mode: Any, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A fake tensor over no bytes. It is quick to make, since SymPy is not asked for the size of its storage."""
    with _disable_current_modes():
        return FakeTensor(mode, torch.empty(0, dtype=dtype, device="meta").as_strided(shape, strides), device)
