"""Warns about an attribute that is so large that to record it, at each call, slows the step.

It is recorded all the same, since nothing shows that the region leaves it alone.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from recut.compat.modules import MODULE_INTERNALS
from recut.runtime.snapshot.python_state import ReachableState

_LIMIT = 512  # objects, which take about a millisecond for a forward and its replay
_ITEMS_PER_OBJECT = 16  # a number in a container costs that much less than an object
_OBJECTS_PER_MODULE = 8  # more than a module with its containers and weights comes to

# For each model: the size of each region when it was last examined, and the attributes that have been named.
_EXAMINED = WeakIdKeyDictionary()


def warn_of_bulk(model: Any, region: str, reach: ReachableState, arguments: Iterable[Any]) -> None:
    """Names the largest thing within a region's reach, once for each model, if it is too large."""
    if (size := _size(reach)) < _LIMIT + _OBJECTS_PER_MODULE * len(reach.modules):
        return
    sizes, named = _EXAMINED.setdefault(model, ({}, set()))
    if size < 2 * sizes.get(region, 0):
        return
    sizes[region] = size
    parts = [(_size(_alone(value, reach)), name) for name, value in _parts(reach, arguments)]
    largest, name = max(parts, default=(0, ""))
    if largest < _LIMIT:
        largest, name = size - sum(part for part, _ in parts), "a closure, a hook or registered state"
        largest -= _OBJECTS_PER_MODULE * len(reach.modules)
    if largest >= _LIMIT and name not in named:
        named.add(name)
        warnings.warn(
            f"recut: each call of {region} records all that it can reach, and {name} is large enough to slow the "
            "step. If forward does not need it, keep it off the model, for example in a global.",
            stacklevel=1,
        )


def _size(reach: ReachableState) -> int:
    return len(reach.seen) + sum(len(content) for _, content in reach.copies) // _ITEMS_PER_OBJECT


def _alone(value: Any, reach: ReachableState) -> ReachableState:
    """What a value reaches, short of the region's modules."""
    alone, modules = ReachableState(reach.is_opaque), set(map(id, reach.modules))
    alone.seen |= modules
    alone.add([value])
    alone.seen -= modules
    return alone


def _parts(reach: ReachableState, arguments: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    classes = (pair for pair in reach.copies if isinstance(pair[0], type))
    for kind, attributes in (*((type(module), vars(module)) for module in reach.modules), *classes):
        for name, value in attributes.items():
            if name not in MODULE_INTERNALS and id(value) in reach.seen:
                yield f"{kind.__name__}.{name}", value
    for value in arguments:
        yield f"its {type(value).__name__} argument", value
