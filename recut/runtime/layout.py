"""Finds a model's blocks, attention, experts and routers from its modules alone, before it has run."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from recut import compat
from recut.errors import OptionError
from recut.options import Names
from recut.partitioner.blocks import enclosing, find_blocks, named_calls
from recut.partitioner.graph import Call

_ATTENTION = re.compile(r"(attn|attention)\d*$", re.IGNORECASE)
_EXPERTS = re.compile(r"(^|\.)(?!shared)\w*experts(\.\d+|\.expert\w*)?$", re.IGNORECASE)
_ROUTER = re.compile(r"(router\w*|(^|\.|moe)gate)$", re.IGNORECASE)

Found = dict[str, nn.Module]


@dataclass(frozen=True)
class Layout:
    """Modules by path. A routed *layer* is the module that calls a router or experts; it may be the root."""

    blocks: Found
    attention: Found
    experts: Found
    routers: Found
    layers: Found


def discover(model: nn.Module, names: Names) -> Layout:
    """The layout of a model; what `names` gives is taken instead of discovered."""
    if lazy := next((name for name, weight in model.named_parameters() if nn.parameter.is_lazy(weight)), None):
        raise OptionError(f"{lazy} is lazy, and has no shape yet. Call the model once before you set it up.")
    calls, modules = _calls(model)
    blocks = find_blocks(calls, names.blocks)

    def where(globs: Sequence[str], what: str, test: Callable[[Call, nn.Module], object]) -> list[int]:
        if globs:
            return named_calls(calls, globs, what)
        return [index for index, call in enumerate(calls) if index not in blocks and test(call, modules[index])]

    attention = where(names.attention, "attention", lambda call, _: _named(_ATTENTION, call))
    owners = enclosing(calls, attention)
    attention = [index for index in attention if owners[index] == index]
    experts = where(names.experts, "experts", lambda call, _: _EXPERTS.search(call.path))
    experts = experts or where((), "experts", _holds_expert_weights)
    # An outer module of that name, such as torchtitan's routed_experts, may hold the transport too.
    owners = enclosing(calls, experts)
    outer = {owners[index] for index in experts}
    inner = [index for index in experts if index not in {calls[other].parent for other in experts}]
    layers = {calls[index].parent for index in outer}
    routers = where(
        names.router,
        "router",
        lambda call, _: (
            _named(_ROUTER, call) and (call.parent in layers or "router" in (call.path + call.kind).lower())
        ),
    )
    layers |= {calls[index].parent for index in routers if calls[index].parent not in routers}

    def found(indices: Sequence[int]) -> Found:
        return {calls[index].path if index >= 0 else "": modules[index] if index >= 0 else model for index in indices}

    return Layout(found(blocks), found(attention), found(inner), found(routers), found(sorted(layers)))


def named(model: nn.Module, globs: Sequence[str], what: str) -> list[nn.Module]:
    """The outermost modules that some globs name."""
    calls, modules = _calls(model)
    return [modules[index] for index in named_calls(calls, globs, what)]


def _named(pattern: re.Pattern[str], call: Call) -> bool:
    return bool(pattern.search(call.path) or pattern.search(call.kind))


def _holds_expert_weights(call: Call, module: nn.Module) -> bool:
    stacked = sum(weight.dim() == 3 for weight in module.parameters(recurse=False)) > 1
    return "shared" not in call.path and (stacked or "expert" in call.kind.rpartition(".")[2].lower())


def _calls(model: nn.Module) -> tuple[list[Call], list[nn.Module]]:
    """The model as if each module were called once by its parent. A container has no forward, so it has no call."""
    calls: list[Call] = []
    modules: list[nn.Module] = []

    def visit(module: nn.Module, path: str, parent: int) -> None:
        for name, child in compat.children(module):
            child = compat.original_module(child)
            if type(child).forward is nn.Module.forward and "forward" not in vars(child):
                visit(child, f"{path}{name}.", parent)
            else:
                calls.append(Call(path + name, f"{type(child).__module__}.{type(child).__qualname__}", parent))
                modules.append(child)
                visit(child, f"{path}{name}.", len(calls) - 1)

    visit(model, "", -1)
    return calls, modules
