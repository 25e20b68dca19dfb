"""Reads a pipeline schedule: how many microbatches each stage holds, and so which options each stage gets."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from recut.compat.distributed import is_schedule, local_stages, schedule_actions
from recut.compat.tensors import local_tensors
from recut.distributed.host_reduce import on_accelerator
from recut.errors import OptionError
from recut.options import DeviceShare, Options

# From its input backward to its weight backward, a microbatch keeps its whole graph and the gradients that enter it.
_HELD = {"F": 1, "B": -1, "I": 1, "W": -2}


def in_flight(schedule: Any, /) -> dict[int, int]:
    """The `in_flight` option for every stage of a torch.distributed.pipelining schedule, by stage index."""
    if not is_schedule(schedule):
        raise TypeError(f"recut.in_flight takes a pipeline schedule, such as Schedule1F1B(...), not {schedule!r}.")
    held: collections.Counter[int] = collections.Counter()
    most: dict[int, int] = {}
    for stage, action in schedule_actions(schedule):
        held[stage] += _HELD.get(action, 0)
        most[stage] = max(most.get(stage, 1), held[stage])
    if not most:
        raise OptionError(
            f"{type(schedule).__name__} has no pipeline_order, so its microbatches cannot be counted. "
            "Give each stage's module to recut.apply, with in_flight."
        )
    return dict(sorted(most.items()))


def stage_options(schedule: Any, models: Sequence[nn.Module], options: Options) -> list[Options]:
    """The options for each of this rank's stages: its own `in_flight`, and its share of the budget and host."""
    if options.in_flight != 1:
        raise OptionError("the schedule gives each stage its own in_flight. Drop that option.")
    by_stage = in_flight(schedule)
    counts = [by_stage[stage.stage_index] for stage in local_stages(schedule)]
    accumulates = schedule_actions(schedule).count((0, "F")) > 1
    shares = sum(counts) + len(counts)  # one more each, for its working tensors
    found: list[Options] = []
    for count, model in zip(counts, models, strict=True):
        if isinstance(options.budget, DeviceShare) and len(models) > 1:
            raise OptionError("a share of the device cannot be divided among several stages. Give the budget in bytes.")
        if isinstance(budget := options.budget, int):
            # With several in flight, a plan counts the accumulated gradients itself.
            earlier = _gradient_bytes(model) if accumulates and count == 1 else 0
            budget = max(1, budget * (count + 1) // shares - earlier)
        # Equal limits would share one pool, so each stage's is a byte lower than the last.
        offload = options.offload and max(1, options.offload * count // sum(counts) - len(found))
        found.append(dataclasses.replace(options, budget=budget, offload=offload, in_flight=count))
    return found


def splits_backward(schedule: Any) -> bool:
    """Whether a schedule computes the inputs' gradients and the weights' in separate backwards."""
    return any(action == "I" for _, action in schedule_actions(schedule))


def _gradient_bytes(model: nn.Module) -> int:
    trained = (weight for weight in model.parameters() if weight.requires_grad)
    return sum(local.nbytes for weight in trained for local in local_tensors(weight))


def refuse_together(schedule: Any, options: Options, matching: Sequence[Options], error: str | None) -> None:
    """Raises on every rank if any has an `error`, or if a policy or a block key matches on no stage at all.

    `matching` holds, for each of this rank's stages, the options that match there.
    """
    stage = local_stages(schedule)[0]
    reports: list[Any] = [None] * stage.group_size
    report = error, [(own.policy, (*own.blocks, *own.modules)) for own in matching]
    with on_accelerator([torch.device(stage.device)]):
        dist.all_gather_object(reports, report, stage.group)
    if errors := [error for error, _ in reports if error]:
        raise OptionError(errors[0])
    matched = {name for _, stages in reports for policy, blocks in stages for name in (*policy, *blocks)}
    for what, names in (("block", options.blocks), ("module", options.modules), ("policy", options.policy)):
        if missing := [name for name in names if name not in matched]:
            raise OptionError(
                f"{what} {getattr(missing[0], 'value', missing[0])!r} matches nothing in any stage. "
                "Name the model's parts with structure=, or choose again."
            )
