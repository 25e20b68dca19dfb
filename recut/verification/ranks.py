"""Gives all ranks one verdict from `recut.verify`, and stops them all when one raises partway through a step.

A rank that has raised would leave the others inside a collective. So before each collective the ranks of its group
check in through the group's store, and a rank that raises posts its error as its next check-in on every group.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist

from recut.compat.aliases import OpOverload
from recut.compat.distributed import group_name_of_call, group_timeout, is_point_to_point, resolve_process_group
from recut.compat.modes import ObserverMode
from recut.errors import RankError
from recut.ops.aten import GROUP_NAMESPACES

_ORIGIN = "raised on rank"
_CHECK_INS: weakref.WeakKeyDictionary[dist.ProcessGroup, Iterator[int]] = weakref.WeakKeyDictionary()


class RankMonitor(ObserverMode):
    """Checks in before each collective with the other ranks of the groups that a model holds or uses."""

    def __init__(self, held: Iterable[dist.ProcessGroup]) -> None:
        super().__init__()
        self._groups = dict.fromkeys(filter(_has_peers, held))
        self._failed: set[dist.ProcessGroup] = set()  # all their ranks have heard of an error

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_collective = isinstance(op, OpOverload) and op.namespace in GROUP_NAMESPACES
        if is_collective and (name := group_name_of_call(op, args, kwargs)):
            group = resolve_process_group(name)
            if _has_peers(group) and not is_point_to_point(op):
                self._groups[group] = None
                self._check_in(group, None)
        return op(*args, **kwargs)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error inside this reaches every rank."""
        if not dist.is_available() or not dist.is_initialized():
            yield
            return
        try:
            with self:
                yield
        except Exception as error:
            # A rank that stops before its first collective cannot know which group the others are waiting on.
            unknown = [] if self._groups or isinstance(error, AssertionError) else [dist.group.WORLD]
            for group in {*self._groups, *filter(_has_peers, unknown)} - self._failed:
                _post(group, _portable(error))
            raise

    def largest(self, number: float) -> float:
        """Waits for every rank, and returns the largest of their numbers. Group by group, that covers a device mesh."""
        for group in sorted(self._groups, key=lambda group: (len(group.group_name), group.group_name)):
            number = max(self._check_in(group, number))
        return number

    def _check_in(self, group: dist.ProcessGroup, number: float | None) -> list[Any]:
        """Returns every rank's number, which is None before a collective."""
        keys, store = _post(group, number), group.get_group_store()
        store.wait(keys, group_timeout(group))  # `get` would wait only as long as the store's own timeout
        posts = [pickle.loads(store.get(key)) for key in keys]
        error = next((post for post in posts if isinstance(post, Exception)), None)
        if error is None and len({post is None for post in posts}) > 1:
            error = RankError(
                "one rank runs a collective after another has ended its step. Run the same model and set-up on every "
                "rank of a group."
            )
        if error is not None:
            self._failed.add(group)
            raise error
        return posts


def _has_peers(group: Any) -> bool:
    return bool(group.size() > 1) and dist.get_backend(group) != "fake"


def _post(group: Any, content: object) -> list[str]:
    """Makes this rank's next check-in on a group. Returns the keys of every rank's."""
    count = next(_CHECK_INS.setdefault(group, itertools.count()))
    keys = [f"recut/verify/{count}/{rank}" for rank in range(group.size())]
    group.get_group_store().set(keys[group.rank()], pickle.dumps(content))
    return keys


def _portable(error: Exception) -> Exception:
    """A copy for other ranks, which says where it was first raised."""
    message = str(error) if _ORIGIN in str(error) else f"{error} ({_ORIGIN} {dist.get_rank()})"
    with contextlib.suppress(Exception):  # not every exception can be pickled
        twin: Exception = pickle.loads(pickle.dumps(error))
        twin.args = (message, *twin.args[1:])
        return pickle.loads(pickle.dumps(twin))  # type: ignore[no-any-return]
    return RuntimeError(f"{type(error).__name__}: {message}")
