"""Custom operators, their registered effects, and the higher-order operators that wrap them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch._higher_order_ops import effects
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes


def some_overload(op: Any) -> OpOverload | None:
    """An overload of whatever stands for an operator, or None if it stands for none."""
    op = getattr(op, "_opoverload", op)  # as `torch.library.custom_op` returns it
    if isinstance(op, OpOverloadPacket):
        op = getattr(op, op.overloads()[0])
    return op if isinstance(op, OpOverload) else None


def has_registered_effect(op: OpOverload) -> bool:
    """Whether an operator was registered as having a side effect."""
    return effects._get_effect(op) is not None


def functionalized_arguments(written: list[str], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The inner operator's arguments in a call of `auto_functionalized`, and the tensors that it writes.

    The second version of that operator passes each written argument as a base and a view. The base stands for it here.
    """
    if "_all_bases" not in kwargs:
        return dict(kwargs), [kwargs.get(name) for name in written]
    bases = list(kwargs["_all_bases"])
    positions = {name: kwargs.get(f"_{name}_base_index") for name in written}
    plain = {name: value for name, value in kwargs.items() if not name.startswith("_")}
    return plain | {name: None if at is None else bases[at] for name, at in positions.items()}, bases


def as_called(op: OpOverload, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Named arguments as the dispatcher passes them: by position, unless the schema takes only a keyword."""
    formals = op._schema.arguments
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
        *earlier, here = (at for at, it in enumerate(operations) if getattr(it, "op_overload", None) in ops)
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
    """

    def lower(result: Any, old: Any) -> Any:
        load_result, load_old = result.make_loader(), lowering.view(old, result.get_size()).make_loader()

        def load_both(index: Any) -> Any:
            load_old(index)
            return load_result(index)

        device, dtype, sizes = result.get_device(), result.get_dtype(), result.get_size()
        return ir.Pointwise.create(device=device, dtype=dtype, inner_fn=load_both, ranges=sizes)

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
    expected = 1
    for size, stride in reversed(dimensions):
        if not is_surely_equal(size, 1) and not is_surely_equal(stride, expected):
            return False
        expected = expected * size
    return True
