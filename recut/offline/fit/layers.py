"""Finds the layers of a model that repeat others, and leaves them out of a trace. `repeat.py` puts them back."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import nn

from recut.offline.fit.repeat import Repeats

_LONGEST_PERIOD = 8  # in layers; Gemma 3 has one of 6, and Jamba one of 8


def find_repeats(model: object) -> list[Repeats]:
    """The ways to leave layers out of the model's longest stack, the boldest first.

    The first layer is always traced, since its backward may stop short. The second way also traces a whole period at
    each end, for a model whose first or last layers share work with the code around them.
    """
    if not isinstance(model, nn.Module) or any("forward" in vars(module) for module in model.modules()):
        return []
    stacks = [(path, it) for path, it in model.named_modules() if isinstance(it, nn.ModuleList | nn.Sequential)]
    if not stacks:
        return []
    path, stack = max(stacks, key=lambda pair: sum(1 for _ in pair[1].modules()))
    names = [f"{path}.{name}".lstrip(".") for name, _ in stack.named_children()]
    if len(names) < len(stack):  # a layer is there twice
        return []
    settings = _settings_by_layer(model.get_submodule(path.rpartition(".")[0]), len(stack))
    kinds = [(_kind(layer, at), repr([it[at] for it in settings])) for at, layer in enumerate(stack)]
    found = (_longest_run(names, kinds, has_margins) for has_margins in (False, True))
    return [it for it in found if it is not None]


def _settings_by_layer(owner: nn.Module, count: int) -> list[Sequence[Any]]:
    """The lists with an entry for each layer, which the loop over the layers may read."""
    holders = owner, getattr(owner, "config", None)
    lists = (it for holder in holders for it in getattr(holder, "__dict__", {}).values() if type(it) in (list, tuple))
    return [it for it in lists if len(it) == count]


def _kind(layer: nn.Module, index: int) -> object:
    """What equal layers share. A layer may know its own index, and a rate may differ as long as it is not zero."""
    tensors = (*layer.named_parameters(), *layer.named_buffers())
    settings = tuple(
        (type(module), name, _setting(name, value, index))
        for module in layer.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | tuple | None)
    )
    return settings, tuple((name, it.shape, it.dtype, it.requires_grad) for name, it in tensors)


def _setting(name: str, value: object, index: int) -> Hashable:
    if type(value) is int and name.endswith(("idx", "index", "id", "number", "num", "depth")) and index <= value:
        return "index" if value - index <= 1 else value
    return bool(value) if isinstance(value, float) else repr(value)


def _longest_run(names: Sequence[str], kinds: Sequence[object], has_margins: bool) -> Repeats | None:
    best: Repeats | None = None
    for period in range(1, _LONGEST_PERIOD + 1):
        first, last = (period, len(kinds) - period) if has_margins else (1, len(kinds))
        for start in range(first, last - period):
            stop = next((at for at in range(start + period, last) if kinds[at] != kinds[at - period]), last)
            groups = tuple(tuple(names[at : at + period]) for at in range(start, stop - period + 1, period))
            if len(groups) > 2 and (best is None or len(Repeats(groups).skipped) > len(best.skipped)):
                best = Repeats(groups)
    return best


class LastResult:
    """What the layer before the skipped ones returned. Each of them returns it again, whatever its form."""

    def __init__(self) -> None:
        self.value: Any = None

    def keep(self, module: nn.Module, args: Any, result: Any) -> None:
        self.value = result

    def give(self, *args: Any, **kwargs: Any) -> Any:
        return self.value


@contextlib.contextmanager
def skipping(model: Any, repeats: Repeats | None) -> Iterator[LastResult]:
    """The skipped layers compute nothing. The traced call must end by clearing the result, or its graph returns it."""
    last = LastResult()
    with contextlib.ExitStack() as undo:
        if repeats is not None:
            undo.enter_context(model.get_submodule(repeats.groups[0][-1]).register_forward_hook(last.keep))
            for layer in map(model.get_submodule, repeats.skipped):
                vars(layer)["forward"] = last.give
                undo.callback(vars(layer).pop, "forward")
        yield last
