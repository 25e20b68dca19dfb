"""Which of PyTorch's functions are recorded on a deferred tensor, and what they would return."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recut.compat.aliases import tree_leaves
from recut.compat.deferring import Symbols
from recut.compat.nodes import sympy_expression
from recut.compat.tensors import storage_key
from recut.ir.sizes import Size, evaluate
from recut.passes.symbols import expression_text
from recut.runtime.deferred.calls import RecordedCall
from recut.runtime.deferred.operands import TensorLayout
from recut.runtime.deferred.traces import traced


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS = _names("float double bfloat16 half to")
TOTALS = _names("sum mean")
# These compute the same for a Python number as for a tensor that holds it.
ARITHMETIC = _names("add sub mul div true_divide __add__ __radd__ __sub__ __mul__ __rmul__ __truediv__")
_RESHAPES = _names("view reshape flatten unflatten contiguous squeeze unsqueeze clone")
# If their other tensors need no gradient, autograd saves nothing for these but those tensors.
AFFINE = CASTS | ARITHMETIC | _RESHAPES | _names("neg __neg__ __rsub__ where masked_fill eq __eq__ __and__")
# The functions that are recorded. They draw nothing and write nothing, and most work row by row.
ROW_WISE = (AFFINE | TOTALS).union(
    _names("transpose permute movedim detach __getitem__ type_as pow __pow__ square sqrt abs exp log log1p logaddexp"),
    _names("tanh sigmoid relu clamp clamp_min clamp_max lerp softmax log_softmax logsumexp gather take_along_dim"),
    _names("amax max argmax topk cross_entropy nll_loss kl_div mse_loss"),
)
METADATA = _names(
    "shape size dim ndim numel dtype device is_cuda is_cpu layout requires_grad is_floating_point is_contiguous "
    "stride element_size is_sparse is_nested __len__"
)
_WRITABLE = ROW_WISE - _names("detach transpose squeeze unsqueeze")  # in place, those change only metadata
_AUGMENTED = {"__iadd__": "add", "__isub__": "sub", "__imul__": "mul", "__idiv__": "div", "__itruediv__": "div"}


@dataclass(frozen=True)
class Write:
    """A function that writes in place, through some views of a tensor, as one that returns a written copy of that."""

    function: Callable[..., Any]
    views: tuple[Callable[..., Any], ...]

    def __call__(self, base: Tensor, view_arguments: Sequence[Any], *args: Any, **kwargs: Any) -> Tensor:
        # Autograd differentiates a write to a view by strides, which no tile has. A reshape can be undone instead.
        is_reshape = base.is_contiguous() and all(function_name(view) in _RESHAPES for view in self.views)
        target = written = base if is_reshape else base.clone()
        for view, (more, named) in zip(self.views, view_arguments, strict=True):
            target = view(target, *more, **named)
        self.function(target := target.clone() if is_reshape else target, *args, **kwargs)
        return target.view(base.shape) if is_reshape else written


def function_name(function: Any) -> str:
    """A property's getter has its property's name, and a `Write` that of the function that writes nothing."""
    if isinstance(function, Write):
        return out_of_place(function_name(function.function))
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def out_of_place(name: str) -> str:
    """For the name of a function that writes in place, that of the one that does not. Otherwise it is empty."""
    return _AUGMENTED.get(name) or (name[:-1] if name.endswith("_") and name[:-1] in _WRITABLE else "")


def as_masked_fill(target: Tensor, index: Any, value: Any) -> tuple[Tensor, Any] | None:
    """The mask and the number with which `target[index] = value` is a `masked_fill_`, if it sets rows or columns."""
    if type(value) not in (int, float):
        return None
    if type(index) is Tensor and index.dtype is torch.bool and index.shape == target.shape[: index.dim()]:
        return index.to(target.device).reshape(*index.shape, *[1] * (target.dim() - index.dim())), value
    *rows, columns = index if isinstance(index, tuple) and index else (index,)
    is_every_row = len(rows) == target.dim() - 1 and all(isinstance(one, slice) and one == slice(None) for one in rows)
    is_flat = columns.dim() <= 1 if type(columns) is Tensor else type(columns) in (int, slice, list)
    if not is_flat or not (is_every_row or (len(rows) == 1 and rows[0] is ...)):
        return None
    mask = torch.zeros(target.shape[-1], dtype=torch.bool, device=target.device)
    mask[..., columns] = True
    return mask, value


def with_number_as_tensor(name: str, args: Sequence[Any]) -> Sequence[Any]:
    """As an input of the trace, a number such as a temperature may change."""
    if name in ARITHMETIC and len(args) == 2 and type(args[1]) in (int, float) and args[0].is_floating_point():
        return args[0], torch.scalar_tensor(args[1], dtype=torch.float64, device="cpu")
    return args


class Results(NamedTuple):
    """The metadata of what a call returns."""

    layouts: Sequence[TensorLayout]
    container: Any  # the type of the tuple that holds them, or None for one tensor
    base: int | None  # which of the call's sources they are a view of
    is_base: bool  # the call returns that very tensor, as `float()` of floats does


def infer_results(call: RecordedCall) -> Results | None:
    """None if that depends on data, or if the real call would raise."""
    inputs: list[Any] = [*call.own_operands, *call.sources]

    def on_fakes(symbols: Symbols, symbolic_arguments: Callable[[], Any]) -> Results | str:
        arguments, layouts = symbolic_arguments()
        with symbols.fake_mode:
            fakes = {one: layout.empty() for one, layout in layouts}
            try:
                result = call.apply(fakes.__getitem__, arguments)
            except (RuntimeError, ValueError, IndexError) as error:
                return str(error)
            results, sources = tree_leaves(result), [fakes[source] for source in call.sources]
            if not all(isinstance(one, Tensor) for one in results):
                return "it returns something other than tensors"
            return Results(
                [TensorLayout.of(one).map_sizes(_size_text) for one in results],
                None if isinstance(result, Tensor) else type(result),
                next((at for at, source in enumerate(sources) if storage_key(source) == storage_key(results[0])), None),
                any(source is result for source in sources),
            )

    results, sizes = traced(call.kind, (call.arguments, [(one, one.layout) for one in inputs]), on_fakes)
    if isinstance(results, str):
        return None
    return results._replace(layouts=[one.map_sizes(lambda size: evaluate(size, sizes)) for one in results.layouts])


def _size_text(number: Any) -> Size:
    """Unlike the planner's sizes, which may be estimates, this is exact or raises ValueError."""
    size = number if isinstance(number := sympy_expression(number), int) else expression_text(number)
    evaluate(size, defaultdict(lambda: 2))
    return size
