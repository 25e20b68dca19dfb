"""Makes ranks agree, during a forward that wrappers hold to a budget, on the blocks whose collectives will be repeated.

A rank meets the others of a group just before its first collective on that group. So a call that runs no collective,
such as one rank's own evaluation, waits for nobody, and a collective that begins late in training is covered too. A
collective that the ranks have not agreed to repeat is kept, which needs no agreement.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch

from recut.compat.distributed import resolve_process_group
from recut.distributed.agreement import agree_on_levels
from recut.distributed.host_reduce import all_reduce_max, on_accelerator
from recut.errors import BudgetError, RankError

# What a rank says of a block's collectives: keep them, repeat them, or too late to repeat them. The highest counts.
_KEEP, _REPEAT, _CANNOT = 0, 1, 2


@dataclass(frozen=True)
class RankProposal:
    """The blocks whose collectives this rank wants to replay in a forward, and what else the other ranks must know."""

    repeated: Collection[str]  # the blocks whose collectives it would repeat
    is_recording: bool = False  # it has no plan yet, and may find at the end of this forward that none fits
    wants_chunk: bool = False
    refuses_chunk: bool = False  # it has a plan, and a chunk would not fit
    error: BudgetError | None = None
    groups: Sequence[str] = ()  # all that the forward is known to use, which must hear of an error


class StepAgreement:
    """The agreement for one forward. `blocks` are the model's block names, in the same order on every rank.

    `devices` are those of its weights.
    """

    def __init__(self, blocks: Sequence[str], proposal: RankProposal, devices: Iterable[torch.device]) -> None:
        self._blocks, self._proposal, self._unread_devices = blocks, proposal, devices
        self._repeated: dict[str, Collection[str]] = {}  # by group
        self._recording: list[str] = []  # the groups on which some rank is recording
        self.is_chunk = proposal.wants_chunk

    @functools.cached_property
    def _devices(self) -> list[torch.device]:
        return list(self._unread_devices)

    def repeats(self, group: str, block: str) -> bool:
        """Whether every rank repeats a block's collectives on a group."""
        return block in self._repeated.get(group, ())

    def must_wrap(self, block: str) -> bool:
        """Whether some group has agreed to repeat a block's collectives."""
        return any(block in blocks for blocks in self._repeated.values())

    def assume(self, group: str, repeats: bool) -> None:
        """Settles a group with no message, by a rule that gives the same answer on all its ranks."""
        self._repeated.setdefault(group, self._blocks if repeats else ())

    def meet(self, group: str, unwrapped: str | None = None) -> None:
        """Exchanges proposals, once for each group. `unwrapped` is a block that has already begun with no wrapper."""
        if group in self._repeated:
            return
        own = self._proposal
        levels: list[int] = [own.is_recording, own.wants_chunk, own.refuses_chunk]
        for block in self._blocks:
            levels.append(_CANNOT if block == unwrapped else _REPEAT if block in own.repeated else _KEEP)
        with on_accelerator(self._devices):
            try:
                is_recording, wants_chunk, refuses_chunk, *agreed = agree_on_levels([group], levels, own.error)
            except BudgetError as error:
                self._repeated[group], self._recording = (), []
                for other in own.groups:
                    if other not in self._repeated:
                        all_reduce_max(resolve_process_group(other), [error.minimum_bytes, *levels], wait=False)
                raise
        self._repeated[group] = {name for name, level in zip(self._blocks, agreed, strict=True) if level == _REPEAT}
        self.is_chunk = bool(wants_chunk and not is_recording)
        if is_recording:
            self._recording.append(group)
        if self.is_chunk and refuses_chunk:
            raise RankError("one rank's budget needs a chunk, which would not fit in another's. Raise the budget.")

    def require_alike(self, group: str, block: str, is_repeated: bool) -> None:
        """For a collective that a wrapper cannot keep, in a block that was not known to have one."""
        with on_accelerator(self._devices):
            some_repeat, some_do_not = agree_on_levels([group], [is_repeated, not is_repeated])
        if some_repeat and some_do_not:
            raise unforeseen_transport(block)

    def finish(self, error: BudgetError | None) -> None:
        """At the end of forward: raises on every rank if any has no plan."""
        agree_on_levels(self._recording, [], error or self._proposal.error)

    def abandon(self) -> None:
        """For a forward that has raised. The other ranks may yet end theirs, and must not wait for this one."""
        for group in self._recording:
            all_reduce_max(resolve_process_group(group), [0], wait=False)


def unforeseen_transport(block: str) -> RankError:
    """The error for a block that has begun to need every rank's wrapper or none, after the ranks chose differently."""
    return RankError(
        f"{block} has begun to call an opaque transport, or a collective inside a region of its own, which it did not "
        "when the ranks planned this step. Run the step again: they will now decide about that block together."
    )
