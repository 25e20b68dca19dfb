"""DeepSpeed. Under ZeRO-3, hooks on every module gather its weights before a call and release them afterwards."""

from __future__ import annotations

from torch import Tensor

from recut.integrations.base import Integration

_ZERO = "deepspeed.runtime.zero."


class DeepSpeed(Integration):
    service_modules = ("deepspeed.runtime", "deepspeed.utils", "deepspeed.comm", "deepspeed.accelerator")
    service_attributes = ("ds_recompute_parameters", "_external_params", "_original_parameters")
    gathering_modules = (
        f"{_ZERO}parameter_offload",
        f"{_ZERO}partition_parameters",
        f"{_ZERO}partitioned_param_coordinator",
    )
    gathered_marks = ("ds_id",)

    def gathering_group(self, weight: Tensor) -> str | None:
        group = vars(weight).get("ds_process_group")
        return None if group is None else str(group.group_name)
