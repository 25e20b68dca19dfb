"""What a training step leaves behind, and how `recut.verify` compares two of those."""

from __future__ import annotations

import math
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recut.compat.modules import is_framework_state

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
# The relative error that another fusion or order of sums may cause, by the narrowest float that a step computes in.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Causes come before their consequences: a changed route or draw changes all the rest.
_KINDS = ("routes", "random", "outputs", "buffers", "gradients")
_NOISE = 1e-3  # a gradient this far below the largest may be all rounding, like that of attention's key bias


@dataclass
class StepResults:
    """What a step left behind, each under the name that a message gives it."""

    routes: dict[str, Any] = field(default_factory=dict)
    random: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    buffers: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, Any] = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)
    packed: int = 0  # saves that its graphs packed
    lossy_tolerance: float = 0.0  # for gradients: that of the save methods which its graphs or its blocks use
    one_graph: bool = False
    has_wrappers: bool = False
    has_captured_blocks: bool = False
    draws_on_gpu: bool = False
    refusal: str = ""  # what the check by value said as backward ended
    unread: tuple[str, ...] = ()  # the paths of the outputs that are None


def contents(root: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The tensors, numbers and other leaves that an object holds, each with its first path."""
    worklist, seen = [(name, root)], set()
    while worklist:
        path, item = worklist.pop()
        if not isinstance(item, int | float | None):
            if id(item) in seen or isinstance(item, _CODE):
                continue
            seen.add(id(item))
        if isinstance(item, nn.Module):
            members = [*item.named_buffers(recurse=False), *item.named_children()]
            members += [
                (key, value) for key, value in vars(item).items() if key not in _MODULE_INTERNALS and not _is_ours(key)
            ]
            worklist += [(f"{path}.{key}".lstrip("."), value) for key, value in reversed(members)]
        elif isinstance(item, Mapping | list | tuple):
            pairs = item.items() if isinstance(item, Mapping) else enumerate(item)
            worklist += reversed([(f"{path}[{key!r}]", value) for key, value in pairs])
        elif hasattr(item, "__dict__") and not isinstance(item, Tensor) and not _is_machinery(item):
            worklist += [(f"{path}.{key}", value) for key, value in reversed(vars(item).items())]
        else:
            yield path, item


def _is_machinery(item: object) -> bool:
    """Process groups, device meshes and the records of FSDP and Dynamo hold nothing of the model's."""
    return isinstance(item, dist.ProcessGroup) or is_framework_state(item)


def _is_ours(attribute: str) -> bool:
    """Whether a module's attribute is where `apply` or the decorator keeps its set-up."""
    return attribute == "forward" or attribute.startswith("_recut")


def model_state(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """All that a step's effects can write: buffers, attributes, generators, and vectors that are updated by hand."""
    buffers = dict(model.named_buffers())
    by_hand = [(path, p) for path, p in model.named_parameters() if not p.requires_grad and p.dim() < 2]
    for path, leaf in [*contents(model, ""), *by_hand]:
        if isinstance(leaf, torch.Generator):
            yield f"the random state of {path}", leaf.get_state()
        elif isinstance(leaf, Tensor | int | float):
            kind = "buffer" if path in buffers else "attribute"
            yield f"the {kind} {path}", leaf.detach() if isinstance(leaf, Tensor) else leaf


def local_copy(value: Any) -> Any:
    """A copy of this rank's part of a tensor; any other value as it is."""
    return local_part(value).detach().clone() if isinstance(value, Tensor) else value


def local_part(tensor: Any) -> Any:
    """This rank's part of a DTensor; any other tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def compare(got: StepResults, expected: StepResults, kinds: tuple[str, ...] = _KINDS) -> float:
    """The largest relative error. Raises an AssertionError for the first thing that is beyond its tolerance."""
    tolerance = max(_TOLERANCES.get(dtype, 0.0) for dtype in {torch.float64, *expected.dtypes})
    sizes = [_magnitude(gradient) for gradient in expected.gradients.values() if gradient is not None]
    noise = _NOISE * max(filter(math.isfinite, sizes), default=0.0)
    errors = {}
    for kind in kinds:
        ours, theirs = getattr(got, kind), getattr(expected, kind)
        for name in theirs | ours:
            pair = ours.get(name), theirs.get(name)
            errors[name] = relative_error(*pair, noise if kind == "gradients" else 0.0), pair
    packed = got.gradients if got.lossy_tolerance else ()
    limits = dict.fromkeys(errors, tolerance) | dict.fromkeys(packed, max(tolerance, got.lossy_tolerance))
    if wrong := [name for name, (error, _) in errors.items() if not error <= limits[name]]:
        (error, pair), tolerance = errors[wrong[0]], limits[wrong[0]]
        how = f"its relative error is {error:.2g}, over {tolerance:g}" if error < math.inf else _contrast(*pair)
        more = f" {len(wrong) - 1} more of the {len(errors)} things compared differ too." if len(wrong) > 1 else ""
        raise AssertionError(f"{wrong[0]} differs with recompute: {how}.{more}")
    if got.refusal and kinds == _KINDS:  # the gradients are close, and yet training would stop
        raise AssertionError(got.refusal)
    return max((error for error, _ in errors.values()), default=0.0)


def relative_error(got: Any, expected: Any, floor: float) -> float:
    """The relative error of floats, against a magnitude of at least `floor`. Any other difference is infinite."""
    if not isinstance(got, Tensor) or not isinstance(expected, Tensor):
        if isinstance(got, float) and isinstance(expected, float):
            return relative_error(
                torch.tensor(got, dtype=torch.float64), torch.tensor(expected, dtype=torch.float64), floor
            )
        return 0.0 if type(got) is type(expected) and got == expected else math.inf
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return math.inf
    got, expected = got.to_dense(), expected.to_dense()
    differs = _differs(got, expected)
    if not differs.any():
        return 0.0
    if not (got.is_floating_point() or got.is_complex()):
        return math.inf
    error = _magnitude((got - expected).where(differs, 0))
    magnitude = max(_magnitude(expected.nan_to_num(0, 0, 0)), floor)
    return error / magnitude if magnitude and math.isfinite(error) else math.inf


def _differs(got: Tensor, expected: Tensor) -> Tensor:
    return (got != expected) & ~(got.isnan() & expected.isnan())


def _magnitude(tensor: Tensor) -> float:
    """The root mean square."""
    return float(torch.linalg.vector_norm(tensor.to_dense().abs().double())) / math.sqrt(max(1, tensor.numel()))


def _contrast(got: Any, expected: Any) -> str:
    def show(value: Any) -> str:
        return f"{value.dtype}{list(value.shape)}" if isinstance(value, Tensor) else repr(value)

    if not isinstance(got, Tensor) or show(got) != show(expected):
        return f"it is {show(got)}, and {show(expected)} without"
    got, expected = got.to_dense(), expected.to_dense()
    places = _differs(got, expected).nonzero()
    at = tuple(places[0].tolist())
    first = f"at {list(at)} it is {got[at].item()}, and {expected[at].item()} without"
    return f"{first}; {len(places)} of {got.numel()} elements differ"
