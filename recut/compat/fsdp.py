"""What FSDP2's own state says of a module's weights."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn


def is_fsdp2_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on this very module."""
    return hasattr(type(module), "_get_fsdp_state")


def _groups_of(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def reshards_after_forward(unit: nn.Module) -> bool:
    """Whether a unit may free its gathered weights as it returns."""
    return any(getattr(group, "_reshard_after_forward", True) for group in _groups_of(unit))


def ignored_weights(model: nn.Module) -> set[Tensor]:
    """Those that a model's units leave whole on their rank, as experts that are split among the ranks are."""
    units = list(filter(is_fsdp2_unit, model.modules()))
    places = (weight._module_info for unit in units for group in _groups_of(unit) for weight in group.fsdp_params)
    sharded = {getattr(place.module, place.param_name) for place in places}
    return {weight for unit in units for weight in unit.parameters() if weight not in sharded}


def bytes_just_gathered(unit: Any) -> tuple[int, int]:
    """As a unit's forward begins: its own whole weights, and their buffer, which the next unit's gather frees."""
    weights = (weight for group in _groups_of(unit) for weight in group.fsdp_params)
    whole_bytes = sum(whole.untyped_storage().nbytes() for weight in weights for whole in weight.all_gather_outputs)
    gather = getattr(unit._get_fsdp_state()._comm_ctx, "all_gather_state", None)
    return whole_bytes, 0 if gather is None else gather.all_gather_result.all_gather_output.untyped_storage().nbytes()
