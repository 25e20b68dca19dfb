"""The schedules of torch.distributed.pipelining."""

from __future__ import annotations

from typing import Any


def is_schedule(candidate: object) -> bool:
    """Whether an object is a pipeline schedule. Asking imports nothing."""
    return any(kind.__name__ == "_PipelineSchedule" for kind in type(candidate).__mro__)


def local_stages(schedule: Any) -> list[Any]:
    """This rank's stages."""
    return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]


def schedule_actions(schedule: Any) -> list[tuple[int, str]]:
    """Every rank's actions in turn: a stage index, and a letter such as "F", "B", "I" or "W". Empty if not stated."""
    order = getattr(schedule, "pipeline_order_with_comms", None) or schedule.pipeline_order or {}
    actions = (action for of_rank in order.values() for action in of_rank if action is not None)
    parts = (part for action in actions for part in action.sub_actions or [action])
    return [(part.stage_index, _LETTERS.get(part.computation_type.name, "")) for part in parts]


_LETTERS = {"FORWARD": "F", "FULL_BACKWARD": "B", "BACKWARD_INPUT": "I", "BACKWARD_WEIGHT": "W"}
