"""Facts that users declare about their own operators."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from recut.compat.aliases import flop_registry
from recut.compat.modes import schema_of
from recut.compat.operators import some_overload
from recut.errors import OptionError, unknown
from recut.ops.schema import is_built_in, name_of, written_arguments

_Function = TypeVar("_Function", bound=Callable[..., Any])
Formula = Callable[..., Any]


class ResultKind(enum.Enum):
    """What one result of an operator is."""

    VALUE = "value"  # a replay may compute it again
    ROUTE = "route"  # a decision, which backward always takes from forward
    RANDOM = "random"
    TRANSPORT = "transport"
    EFFECT = "effect"


@dataclass(frozen=True)
class Declaration:
    """What `declare_op` was given. One kind in `results` stands for all of them, and none means that it is unknown."""

    results: tuple[ResultKind, ...] = ()
    flops: Formula | None = None
    scratch_bytes: Formula | None = None


_declarations: dict[str, Declaration] = {}
_caches: list[Any] = []


def declare_op(
    op: Any,
    *,
    results: str | Sequence[str] | None = None,
    flops: int | Formula | None = None,
    scratch_bytes: int | Formula | None = None,
) -> None:
    """Tells recut about a custom operator. Call it before the model is compiled. See docs/runtime.md.

    `results` says what each tensor that it returns or writes is: "value", "route", "random", "transport" or "effect".
    `flops` and `scratch_bytes` are numbers, or functions of the operator's own arguments.
    """
    overload = _resolve(op)
    kinds = _parse_results(overload, results)
    formulas = _formula("flops", flops), _formula("scratch_bytes", scratch_bytes)
    _declarations[name_of(overload)] = Declaration(kinds, *formulas)
    for cache in _caches:
        cache.cache_clear()


def declaration_of(op: Any) -> Declaration:
    """What was declared about an operator, which is nothing for most."""
    return _declarations.get(name_of(op), Declaration())


def cached_until_declared(function: _Function) -> _Function:
    """As `functools.cache`, for an answer that a later declaration may change."""
    _caches.append(cached := functools.cache(function))
    return cached  # type: ignore[return-value]


def declarations_key() -> str:
    """Text that changes with any declaration or registered FLOP formula, for the key of a compile cache."""
    declared = [
        (name, declared.results, _formula_key(declared.flops), _formula_key(declared.scratch_bytes))
        for name, declared in sorted(_declarations.items())
    ]
    return repr((declared, sorted(map(str, flop_registry))))


def _formula_key(formula: Formula | None) -> object:
    """A function's code, and the data that it reads besides its arguments. Any other callable stands for itself."""
    if inspect.ismethod(formula):
        return _formula_key(formula.__func__), formula.__self__
    if not inspect.isfunction(formula):
        return formula
    code, outer = formula.__code__, inspect.getclosurevars(formula)
    global_data = sorted((name, value) for name, value in outer.globals.items() if not callable(value))
    defaults = formula.__defaults__, formula.__kwdefaults__
    return code.co_code, code.co_consts, code.co_names, defaults, outer.nonlocals, global_data


def _resolve(op: Any) -> Any:
    """An overload of the operator that a name, a `torch.ops` attribute or a `custom_op` stands for."""
    found = op
    if isinstance(op, str):
        namespace, _, short = op.strip().removeprefix("torch.ops.").replace("::", ".").partition(".")
        found = getattr(getattr(torch.ops, namespace, None), short.partition(".")[0], None) if short else None
    overload = some_overload(found)
    if overload is None:
        raise OptionError(
            f"{op!r} is no registered operator. Give what torch.library.custom_op returned, an attribute of "
            'torch.ops, or a name such as "my_ops::permute", after the library that defines it is imported.'
        )
    if is_built_in(overload):
        raise OptionError(f"{name_of(overload)} is one of PyTorch's own operators. Declare only custom operators.")
    return overload


def _parse_results(op: Any, results: str | Sequence[str] | None) -> tuple[ResultKind, ...]:
    if results is None:
        return ()
    words = list(results) if isinstance(results, list | tuple) else [results]
    valid = [kind.value for kind in ResultKind]
    for word in words:
        if word not in valid:
            raise unknown("kind of result", str(word), valid)
    returns = [str(formal.type) for formal in schema_of(op).returns if "Tensor" in str(formal.type)]
    count = len(returns) + len(written_arguments(op))
    if len(words) != 1 and (len(words) != count or any(kind != "Tensor" for kind in returns)):
        raise OptionError(
            f"results has {len(words)} entries, but {name_of(op)} is {schema_of(op)}. Give one for each tensor "
            "that it returns and then each that it writes, or, as a list of tensors needs, one word for them all."
        )
    return tuple(map(ResultKind, words))


def _formula(option: str, given: int | Formula | None) -> Formula | None:
    if given is None or callable(given):
        return given
    if isinstance(given, bool) or not isinstance(given, int | float) or not 0 <= given < 1 << 62:
        raise OptionError(f"{option} is {given!r}. Give a number from 0 up, or a function of the operator's arguments.")
    number = int(given)
    return lambda *_, **__: number
