"""Where a graph sits in the user's call: its model, and whether it is the whole of that call."""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import fx, nn

from recut import scope
from recut.compat.dynamo import (
    graph_break_reason,
    is_compile_entry,
    is_compiler_entry,
    is_resume_function,
    only_forwards_calls,
    original_module,
    traced_frame,
)
from recut.compat.returned import Returned, returned_fields
from recut.errors import GraphBreakError
from recut.integrations import checkpointing_switch, refuse_checkpointing
from recut.options import SUB_BLOCK, Options
from recut.partitioner.analysis.blocks import find_blocks
from recut.passes.origins import Origins
from recut.runtime.replay.row_order import holds_transport

# For a model whose graph breaks, the containers of blocks that one of its graphs has held whole.
_WHOLE_STACKS: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class CallSite:
    """Where a graph sits in the user's call. It keeps no module alive, since Dynamo's cache holds it for ever."""

    references: tuple[weakref.ref[nn.Module], ...]
    split: str | None  # why the call has other graphs too, if it has
    # The traced frame's code, if this graph is the whole of that frame, and one of recut's entries called it.
    code: Any = None
    returned: Returned | None = None  # if this graph is the whole of its frame, the fields of that frame's result

    @property
    def modules(self) -> list[nn.Module]:
        """Those of the running frames, outermost first."""
        return [module for reference in self.references if (module := reference()) is not None]


def locate_call_site(graph: fx.GraphModule) -> CallSite:
    """Reads the stack. When Dynamo gives up on a frame, it compiles that frame's callees and reports no break."""
    traced = traced_frame()
    if traced is None:
        return CallSite((), None)
    code, variables = traced
    outer = list(_frames_since_entry())[::-1]
    uncompiled = [frame.f_code for frame in outer if not _is_plumbing(frame)]
    split = graph_break_reason(graph)
    # Decorators share their code, so the same code may be running further up, uncompiled.
    since_entry = itertools.takewhile(lambda frame: not scope.is_own_frame(frame), reversed(outer))
    whole = code if split is None and all(map(_is_plumbing, since_entry)) else None
    if split is None and (uncompiled or is_resume_function(code)):
        broken = uncompiled[0] if uncompiled else code
        split = f"a break inside {broken.co_name}, {broken.co_filename}:{broken.co_firstlineno}"
    found = [*(frame.f_locals.get("self") for frame in outer), *variables.values()]
    returned = returned_fields(graph.graph) if whole else None
    return CallSite(tuple(map(weakref.ref, _modules(found))), split, whole, returned)


def _is_plumbing(frame: FrameType) -> bool:
    return only_forwards_calls(frame.f_code) or scope.is_own_frame(frame)


def _frames_since_entry() -> Iterator[FrameType]:
    """The frames between torch.compile's entry and the frame that is being compiled, innermost first."""
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while frame is not None and not is_compile_entry(frame.f_code):
        frames = [] if is_compiler_entry(frame.f_code) else [*frames, frame]
        frame = frame.f_back
    return iter(frames if frame is not None else [])


def _modules(values: Iterable[Any]) -> Iterator[nn.Module]:
    for value in values:
        for candidate in value[:1] if type(value) is tuple else [value]:  # a decorator's *args begin with self
            candidate = candidate.__self__ if inspect.ismethod(candidate) else candidate
            if isinstance(candidate, nn.Module):
                yield original_module(candidate)


def options_for_piece(site: CallSite, origins: Origins, options: Options) -> Options:
    """The options for one training graph, or GraphBreakError if a region or the budget reaches beyond it.

    A policy survives a break only where one graph holds every block.
    """
    if options.budget is None and not options.policy:
        return options
    repeats_transport = options.budget is not None or not set(options.policy) <= set(SUB_BLOCK)
    if repeats_transport and site.modules and holds_transport(site.modules[0], options.structure.transport):
        raise GraphBreakError(
            "this model calls DeepEP or another opaque transport, which only a reentrant wrapper can replay, and the "
            "backend cannot install one. Give the policy or the budget to recut.apply(model, ...), then compile."
        )
    if site.split is None:
        return options
    for module in site.modules[:1]:
        refuse_checkpointing(checkpointing_switch.modules_with_switch(module))
    if options.budget is None and site.modules:
        root = site.modules[0]
        if whole := _whole_stacks(root, origins, options):
            _WHOLE_STACKS[root] = whole
            return options
        paths = {module: path for path, module in root.named_modules()}
        touched = [call.path for call in origins.calls] + [paths.get(module, "") for module in site.modules]
        whole = _WHOLE_STACKS.get(root, set())
        if whole and not any(path.startswith(f"{stack}.") for path in touched for stack in whole):
            return options.without_policy()
    what = "the budget" if options.budget else f"policy {', '.join(repr(policy.value) for policy in options.policy)}"
    raise GraphBreakError(
        f"{what} spans several graphs, and the backend sees one at a time. The graph breaks because of: {site.split}.\n"
        "Pass fullgraph=True to torch.compile, which captures data-dependent sizes and shows any break that remains; "
        "under DDP, set torch._dynamo.config.optimize_ddp = False. To keep the breaks, use recut.apply."
    )


def _whole_stacks(root: nn.Module, origins: Origins, options: Options) -> set[str]:
    """The model's containers of blocks, if this graph calls all that they hold."""
    modules = dict(root.named_modules(remove_duplicate=False))
    try:
        called = {origins.calls[block].path for block in find_blocks(origins.calls, options.structure.blocks)}
    except ValueError:  # the named blocks are in another graph
        return set()
    containers = {path.rpartition(".")[0] for path in called}
    for stack in containers:
        if not stack or stack not in modules or any(step.isdigit() for step in stack.split(".")):
            return set()
        if any(f"{stack}.{name}" not in called for name, _ in modules[stack].named_children()):
            return set()
    return containers
