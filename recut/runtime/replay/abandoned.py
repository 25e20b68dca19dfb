"""Frees a forward that will never have a backward.

A region may leave an activation in a container that its snapshot holds, such as a list that it was given or a module's
attributes. That closes a cycle: snapshot, container, activation, autograd graph, saved slot, snapshot. Python's
collector cannot see through the graph, and a list takes no weak reference.

So this finds, by reference counts as the collector does, the containers that only snapshots still hold, and detaches
the activations in them. No code can read those again: a replay starts from the contents that its forward saw.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from recut.compat.frames import never_compiled
from recut.compat.operators import on_real_tensors
from recut.runtime.snapshot import containers
from recut.runtime.snapshot.python_state import ATOMS, ReachableState
from recut.runtime.snapshot.state import RegionState

_OLDEST_GENERATION = 2
_NOT_ENTERED = (type, types.ModuleType, types.FrameType, types.CodeType, Tensor)

_LOCK = threading.RLock()  # held by a sweep, so that no replay starts during one
# The calls that are neither in forward nor in a replay, by the region's name.
_WAITING: dict[str, weakref.WeakSet[Any]] = collections.defaultdict(weakref.WeakSet)
_IN_FLIGHT: collections.Counter[str] = collections.Counter()  # the most calls of each region that outlived a sweep


def await_backward(call: Any) -> None:
    """Notes a `RegionCall` whose forward has ended."""
    with _LOCK:
        _WAITING[call.region.name].add(call)
        if _around_collection not in gc.callbacks:
            gc.callbacks.append(_around_collection)


@contextlib.contextmanager
def replaying(call: Any) -> Iterator[None]:
    """Keeps sweeps away from all that a call holds."""
    waiting = _WAITING[call.region.name]
    with _LOCK:
        was_waiting = call in waiting
        waiting.discard(call)
    try:
        yield
    finally:
        if was_waiting:
            await_backward(call)


def sweep_if_piling_up(region: str) -> None:
    """Called before a forward. It sweeps only if more of a region's calls wait than have ever been in flight."""
    if len(_WAITING[region]) > _IN_FLIGHT[region] * 9 // 8:  # the margin bounds the sweeps of a much-called function
        _sweep()


@never_compiled
def _around_collection(phase: str, info: dict[str, int]) -> None:
    """Sweeps first, so that the collection frees what that lets go; and after, since garbage counts as a holder."""
    if info["generation"] == _OLDEST_GENERATION and not sys.is_finalizing():
        _sweep()


def _sweep() -> None:
    if not _LOCK.acquire(blocking=False):
        return
    was_enabled = gc.isenabled()
    gc.disable()  # a finalizer could move a reference between two counts
    try:
        _detach_unreachable()
        for region, waiting in _WAITING.copy().items():
            _IN_FLIGHT[region] = max(_IN_FLIGHT[region], len(waiting))
    finally:
        if was_enabled:
            gc.enable()
        _LOCK.release()


def _detach_unreachable() -> None:
    roots: list[Any] = [call for waiting in _WAITING.copy().values() for call in waiting]
    holders = _holders([call.record.state for call in roots])
    if not holders:
        return
    unreachable = _held_only_by([*roots, holders])
    for holder in holders:
        if id(_owner(holder)) in unreachable:
            with on_real_tensors():
                detached = containers.substitute(containers.read_content(holder), Tensor, _detached)
            containers.write_content(holder, detached)


def _holders(states: list[RegionState]) -> list[Any]:
    """The containers within the snapshots' reach that hold an activation now."""
    reach = ReachableState()
    for state in states:
        for container, content in state.contents():
            reach.add([_owner(container), *(content.values() if isinstance(content, dict) else content)])
    return [container for container, content in reach.copies if containers.holds_activation(content)]


def _owner(container: Any) -> Any:
    return container.owner if isinstance(container, containers.Slots) else container


def _detached(tensor: Tensor) -> Tensor:
    return tensor if tensor.grad_fn is None else tensor.detach().requires_grad_()


def _held_only_by(roots: list[Any]) -> set[int]:
    """The ids of the objects to which every path leads through these roots.

    A reference that the search does not follow counts as one from outside, so it can only find too few.
    """
    objects: list[Any] = [[], *_closure(roots)]  # the first shows the count of one that nothing else refers to
    # One call, in which no bytecode runs, so that no other thread does.
    found: list[Any] = list(itertools.chain(map(sys.getrefcount, objects), map(gc.get_referents, objects)))
    outside = {id(value): count - found[0] for value, count in zip(objects, found, strict=False)}
    referents = {id(value): list(map(id, some)) for value, some in zip(objects, found[len(objects) :], strict=True)}
    for key in itertools.chain.from_iterable(referents.values()):
        if key in outside:
            outside[key] -= 1
    unreachable, root_ids = set(outside), set(map(id, roots))
    worklist = [key for key, count in outside.items() if count != 0]
    while worklist:
        if (key := worklist.pop()) in unreachable and key not in root_ids:
            unreachable.remove(key)
            worklist += referents[key]
    return unreachable


def _closure(roots: list[Any]) -> list[Any]:
    """All that some objects lead to, short of globals, classes and tensors."""
    found, level = {id(root): root for root in roots}, roots
    while level:
        fresh = {id(held): held for held in gc.get_referents(*level) if id(held) not in found and _is_entered(held)}
        found.update(fresh)
        level = list(fresh.values())
    return list(found.values())


def _is_entered(value: Any) -> bool:
    kind = type(value)
    if kind is dict:
        return "__builtins__" not in value and "__import__" not in value
    return kind not in ATOMS and not issubclass(kind, _NOT_ENTERED)
