"""Makes ranks agree on the collectives that backward will run, before forward starts.

Ranks compile alone and at different moments, so compiling cannot be where they meet. Every rank runs this once a
step, whether it compiled, hit a cache or did neither.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from recut import compat
from recut.errors import BudgetError, RankError, show_bytes
from recut.partitioner.graph import Graph, Work
from recut.partitioner.plan import Plan
from recut.runtime.control import maximum


@dataclass(frozen=True)
class Proposal:
    """One rank's backward: which of forward's collectives it replays, and a digest of the order of them all."""

    replayed: tuple[bool, ...]
    order: int
    error: BudgetError | None = None


def propose(graph: Graph, plan: Plan | BudgetError) -> Proposal:
    """What a rank tells the others about its plan, or about having none."""
    transport = [index for index, op in enumerate(graph.ops) if op.work is Work.TRANSPORT]
    rank = {index: position for position, index in enumerate(transport)}
    order = [rank[index] for index in plan.schedule.steps if index in rank] if isinstance(plan, Plan) else []
    replayed = tuple(rank[index] in order for index in transport if not graph.ops[index].backward)
    digest = int.from_bytes(hashlib.sha256(repr(order).encode()).digest()[:7], "big")
    return Proposal(replayed, digest, plan if isinstance(plan, BudgetError) else None)


def agree(groups: Sequence[str], proposal: Proposal, replan: Callable[[frozenset[int]], Proposal]) -> None:
    """Returns once every rank holds the same order, or raises on every rank.

    Where plans differ, each rank calls `replan` with the union of what they replay. An agreed order leaves the planner
    less freedom, so that may not fit; replaying every collective then may.
    """
    if _same_everywhere(groups, proposal):
        return
    union = largest(groups, [int(flag) for flag in proposal.replayed])
    try:
        same = _same_everywhere(groups, replan(frozenset(index for index, flag in enumerate(union) if flag)))
    except BudgetError:
        same = _same_everywhere(groups, replan(frozenset(range(len(union)))))
    if not same:
        raise RankError(
            "the ranks' backward graphs run their collectives in different orders, even with the same replays. "
            "Run the same model and options on every rank of a group."
        )


def _same_everywhere(groups: Sequence[str], proposal: Proposal) -> bool:
    count, order = len(proposal.replayed), proposal.order
    most, least, highest, lowest = largest_or_raise(groups, proposal.error, [count, -count, order, -order])
    if most != -least:
        raise RankError(
            f"the ranks' forward graphs hold between {-least} and {most} collectives. "
            "Run the same model on every rank of a group."
        )
    return highest == -lowest


def largest_or_raise(groups: Sequence[str], error: BudgetError | None, numbers: list[int]) -> list[int]:
    """As `largest`, unless some rank has an error instead of a plan. Then every rank raises."""
    minimum, *numbers = largest(groups, [error.minimum_bytes if error else 0, *numbers])
    if minimum:
        message = f"another rank has no plan within its budget; its lowest peak is {show_bytes(minimum)}."
        raise BudgetError(str(error or f"{message} Raise the budget."), minimum)
    return numbers


def largest(groups: Sequence[str], numbers: list[int]) -> list[int]:
    """The elementwise maximum over each group in turn, which covers a whole device mesh."""
    for name in groups:
        numbers = maximum(compat.process_group(name), numbers)
    return numbers
