"""Makes ranks agree on the collectives that backward will run, before forward starts.

Ranks compile alone and at different moments, so compiling cannot be where they meet. Every rank runs this once a
step, whether it compiled, hit a cache or did neither.
"""

from __future__ import annotations

import array
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist

from recut.compat.distributed import resolve_process_group
from recut.distributed.host_reduce import all_reduce_max
from recut.errors import BudgetError, RankError
from recut.ir.graph import Graph, Work
from recut.ir.plan import Agreement, Schedule
from recut.quantities import show_bytes

_IDLE, _REFUSED = 1, 2  # why a rank has left


class RankLeft(RankError):
    """Another rank of the group will not run its graph in this call."""

    told: Sequence[str] = ()  # the groups whose ranks all know


@dataclass(frozen=True)
class Proposal:
    """What one rank's plan does with its collectives."""

    alternatives: tuple[bool, ...]  # up to the last that changes a collective: whether it does and is taken
    replayed: tuple[bool, ...]  # for each of forward's collectives
    order: int  # a digest of the order in which backward runs all of them
    error: BudgetError | None = None  # the rank has no plan


def propose(graph: Graph, plan: Schedule | BudgetError) -> Proposal:
    """What a rank tells the others about its plan, or about having none."""
    schedule = plan if isinstance(plan, Schedule) else Schedule((), ())
    # The others come after these, and how many there are may depend on a rank's sizes.
    shared = list(filter(graph.changes_collectives, range(len(graph.alternatives))))
    taken = set(shared).intersection(schedule.alternatives)
    alternatives = tuple(index in taken for index in range(shared[-1] + 1 if shared else 0))
    ops = graph.with_alternatives(schedule.alternatives).ops
    transport = [index for index, op in enumerate(ops) if op.work is Work.TRANSPORT]
    rank = {index: position for position, index in enumerate(at for at, op in enumerate(ops) if op.communicates)}
    order = [rank[index] for index in schedule.steps if index in rank]
    replayed = tuple(rank[index] in order for index in transport if not ops[index].backward)
    return Proposal(alternatives, replayed, _digest(order), plan if isinstance(plan, BudgetError) else None)


def agree(
    groups: Sequence[str], proposal: Proposal, replan: Callable[[Agreement], Proposal], has_fallback: bool = False
) -> None:
    """Returns once every rank's graph runs the same collectives in the same order, or raises on every rank.

    Where plans differ, each rank calls `replan`: first with the union of their alternatives that change a collective,
    and then with the union of what they replay. An agreed order leaves the planner less freedom, so that may not fit.
    Replaying every collective then may. If their graphs offer different alternatives, as a batch of one may cause, none
    is taken.

    With `has_fallback`, a rank that leaves goes on to run its collectives, and tells each group only as it reaches it.
    So RankLeft is raised before the next group is met.
    """
    same = _compare(groups, proposal, has_fallback)
    if not same.alternatives:
        proposal = replan(Agreement(_union(groups, proposal.alternatives) if same.offers else ()))
        same = _compare(groups, proposal)
    if same.order:
        return
    alternatives = tuple(index for index, is_taken in enumerate(proposal.alternatives) if is_taken)
    try:
        same = _compare(groups, replan(Agreement(alternatives, _union(groups, proposal.replayed))))
    except BudgetError:
        same = _compare(groups, replan(Agreement(alternatives, tuple(range(len(proposal.replayed))))))
    if not same.order:
        raise RankError(
            "the ranks' backward graphs run their collectives in different orders, even with the same replays. "
            "Run the same model and options on every rank of a group."
        )


def leave_agreement(groups: Sequence[str], is_idle: bool = False) -> bool:
    """Takes the place of `agree` on a rank that will not run its graph, so that the other ranks raise RankLeft.

    A rank `is_idle` if that is only because its call needs no gradient. Returns whether every rank is.
    """
    message = [0, _IDLE if is_idle else _REFUSED, *[0] * 8]  # as `_compare`'s: no error, and a blank proposal
    return _largest(groups, message) == message and is_idle


def agree_on_levels(groups: Sequence[str], levels: Sequence[int], error: BudgetError | None = None) -> list[int]:
    """For choices that are ordered so that a higher one never holds more memory: every rank's highest.

    If some rank has an error instead of a plan, every rank raises.
    """
    minimum, *highest = _largest(groups, [error.minimum_bytes if error else 0, *levels])
    if minimum:
        message = f"another rank has no plan within its budget; its lowest peak is {show_bytes(minimum)}."
        raise BudgetError(str(error or f"{message} Raise the budget."), minimum)
    return highest


class _Same(NamedTuple):
    """What is the same on all ranks."""

    offers: bool  # the number of alternatives that change a collective
    alternatives: bool  # those of them that are taken
    order: bool  # both that, and the order of backward's collectives


def _compare(groups: Sequence[str], proposal: Proposal, has_fallback: bool = False) -> _Same:
    chosen = [index for index, is_taken in enumerate(proposal.alternatives) if is_taken]
    offers = len(proposal.alternatives)  # which gives the positions their meaning
    own = [offers, _digest(chosen and [offers, *chosen]), len(proposal.replayed), proposal.order]
    # The largest of the negated numbers gives the smallest, so one reduction shows whether the ranks differ.
    extremes, told = [*own, *(-number for number in own)], list[str]()
    for some in [[group] for group in groups] if has_fallback else [list(groups)]:
        has_left, *extremes = agree_on_levels(some, [0, *extremes], proposal.error)
        told += some
        if has_left:
            error = RankLeft(
                "another rank has reached Dynamo's recompile limit, and cannot run this step by its plan. "
                "Compile with dynamic=True, or raise torch._dynamo.config.recompile_limit."
            )
            error.told = told
            raise error
    offered, taken, count, order = ((-low, high) for high, low in zip(extremes[:4], extremes[4:], strict=True))
    has_same_collectives = taken[0] == taken[1]
    if has_same_collectives and count[0] != count[1]:
        raise RankError(
            f"the ranks' forward graphs hold between {count[0]} and {count[1]} collectives. "
            "Run the same model on every rank of a group."
        )
    return _Same(offered[0] == offered[1], has_same_collectives, has_same_collectives and order[0] == order[1])


def _union(groups: Sequence[str], flags: Sequence[bool]) -> tuple[int, ...]:
    """The positions that are true on any rank."""
    return tuple(index for index, flag in enumerate(_largest(groups, list(map(int, flags)))) if flag)


def _digest(numbers: Sequence[int]) -> int:
    return int.from_bytes(hashlib.sha256(bytes(array.array("q", numbers))).digest()[:7], "big")


def _largest(groups: Sequence[str], numbers: list[int]) -> list[int]:
    """The elementwise maximum over each group in turn, which covers a whole device mesh."""
    for name in groups:
        numbers = all_reduce_max(resolve_process_group(name), numbers)
    return numbers


def own_rank() -> int:
    """This process's rank in the default group, or 0."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
