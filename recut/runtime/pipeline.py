"""Reads a pipeline schedule: how many microbatches each stage holds, and so which options each stage gets."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from recut import compat
from recut.errors import OptionError
from recut.options import Options
from recut.runtime.parts import Part, assign, matching

# From its input backward to its weight backward, a microbatch keeps its whole graph and the gradients that enter it.
_HELD = {"F": 1, "B": -1, "I": 1, "W": -2}


def in_flight(schedule: Any, /) -> dict[int, int]:
    """The `in_flight` option for every stage of a torch.distributed.pipelining schedule, by stage index."""
    if not compat.is_schedule(schedule):
        raise TypeError(f"recut.in_flight takes a pipeline schedule, such as Schedule1F1B(...), not {schedule!r}.")
    held: collections.Counter[int] = collections.Counter()
    most: dict[int, int] = {}
    for stage, action in compat.schedule_actions(schedule):
        held[stage] += _HELD.get(action, 0)
        most[stage] = max(most.get(stage, 1), held[stage])
    if not most:
        raise OptionError(
            f"{type(schedule).__name__} has no pipeline_order, so its microbatches cannot be counted. "
            "Give each stage's module to recut.apply, with in_flight."
        )
    return dict(sorted(most.items()))


def assign_stages(schedule: Any, models: Sequence[nn.Module], options: Options) -> list[dict[nn.Module, Part]]:
    """The parts of each of this rank's stages. If any rank cannot be set up, every rank raises."""
    stages, counts = compat.local_stages(schedule), in_flight(schedule)
    if options.in_flight != 1:
        raise OptionError("the schedule gives each stage its own in_flight. Drop that option.")
    actions = compat.schedule_actions(schedule)
    accumulates, splits = actions.count((0, "F")) > 1, any(action == "I" for _, action in actions)
    shares = sum(counts[stage.stage_index] + 1 for stage in stages)  # one more each, for its working tensors
    parts, narrowed, error = [], [], None
    for stage, model in zip(stages, models, strict=True):
        count, budget = counts[stage.stage_index], options.budget
        if isinstance(budget, int):
            # With several in flight, a plan counts the accumulated gradients itself.
            earlier = _gradient_bytes(model) if accumulates and count == 1 else 0
            budget = max(1, budget * (count + 1) // shares - earlier)
        try:
            narrowed.append(own := matching(model, dataclasses.replace(options, budget=budget, in_flight=count)))
            parts.append(assign(model, own, splits_backward=splits))
        except OptionError as failure:
            error = f"stage {stage.stage_index}: {failure}"
    reports: list[Any] = [None] * stages[0].group_size
    dist.all_gather_object(reports, (error, [(own.policy, own.blocks) for own in narrowed]), stages[0].group)
    _refuse_together(options, reports)
    return parts


def _gradient_bytes(model: nn.Module) -> int:
    trained = (weight for weight in model.parameters() if weight.requires_grad)
    return sum(local.nbytes for weight in trained for local in compat.local_tensors(weight))


def _refuse_together(options: Options, reports: list[Any]) -> None:
    """A policy or a block key need not match on every stage, but it must on one."""
    if errors := [error for error, _ in reports if error]:
        raise OptionError(errors[0])
    matched = {name for _, stages in reports for policy, blocks in stages for name in (*policy, *blocks)}
    for what, names in (("block", options.blocks), ("policy", options.policy)):
        if missing := [name for name in names if name not in matched]:
            raise OptionError(
                f"{what} {getattr(missing[0], 'value', missing[0])!r} matches nothing in any stage. "
                "Name the model's parts with structure=, or choose again."
            )
