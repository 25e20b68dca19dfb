"""The `outputs` option: which fields of a model's result a training step reads. Dynamo may trace this file."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from recut.errors import OptionError


def read_fields(names: Sequence[object], keys: Sequence[int | str], kind: str) -> list[bool]:
    """For each field of a result, whether the keys name it. `names` has None for a field that has only a position."""
    if "loss" in keys and "loss" not in names and any(names):  # with no labels, the caller computes its own
        return [True] * len(names)
    positions = []
    for key in keys:
        if key in names:
            positions.append(list(names).index(key))
        elif isinstance(key, int) and -len(names) <= key < len(names):
            positions.append(key % len(names))
        else:
            fields = ", ".join([repr(at if name is None else name) for at, name in enumerate(names)])
            raise OptionError(
                f"outputs names {key!r}, but the model returned a {kind} with {fields or 'no fields'}. Name only those."
            )
    return [at in positions for at in range(len(names))]


def keep_outputs(result: Any, keys: Sequence[int | str]) -> Any:
    """A result with None in each field that the keys do not name. A tensor by itself is returned as it is."""
    kind: Any = type(result)
    if isinstance(result, tuple | list):
        names = getattr(kind, "_fields", None)
        read = read_fields(names or [None] * len(result), keys, kind.__name__)
        values = [value if is_read else None for value, is_read in zip(result, read, strict=True)]
        return kind(*values) if names else kind(values)
    if isinstance(result, dict):
        unread = _unread(list(result), keys, kind)
        kept = result.copy() if kind in (dict, OrderedDict) else result  # a subclass need not copy as itself
        for name in unread:
            kept[name] = None
        return kept
    if hasattr(result, "__dataclass_fields__"):
        for name in _unread([field.name for field in dataclasses.fields(result)], keys, kind):
            object.__setattr__(result, name, None)  # it may be frozen, and a copy would run __post_init__ again
        return result
    if hasattr(result, "__dict__") and not hasattr(result, "grad_fn"):
        for name in _unread(list(vars(result)), keys, kind):
            setattr(result, name, None)
    return result


def _unread(names: Sequence[Any], keys: Sequence[int | str], kind: Any) -> list[Any]:
    return [name for name, is_read in zip(names, read_fields(names, keys, kind.__name__), strict=True) if not is_read]
