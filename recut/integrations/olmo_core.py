"""OLMo-core: its recompute settings, and the scratch buffers of its rowwise expert parallelism."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from recut.errors import OptionError

_POLICIES = {
    "recompute_all_blocks_by_chunk": "chunk",
    "recompute_each_block": "per_block",
    "recompute_block_keys": "selected_blocks",
    "checkpoint_attn": "attention",
    "checkpoint_permute_moe_unpermute": "moe_expert",
    "checkpoint_second_unpermute": "unpermute",
}
_SWITCHES = (*_POLICIES, "use_recompute_fp32_cast")  # recut never saves that cast, under any policy
_TAKEN = "_recut_taken"
# Its rowwise blocks lease their buffers until backward unless this is set.
_SCRATCH = "_ep_no_sync_force_scratch_lifetime_buffers"
# Its prewarm fixes this pair for a compiled block. If the first is true, the block takes scratch buffers as well.
_STATIC_STATE = "_ep_no_sync_rowwise_static_checkpoint_state"


def calls_transport(module: nn.Module) -> bool:
    """Whether a block will call DeepEP. It makes its buffer only on first use."""
    return bool(vars(module).get("ep_enabled") and getattr(vars(module).get("ep"), "is_deepep", False))


def inherited_options(models: Sequence[nn.Module]) -> dict[str, Any]:
    """The options that the models' own recompute settings stand for."""
    is_on = any(fields.get(name) for model in models for fields in _records(model) for name in _POLICIES)
    return from_olmo_core(*models) if is_on else {}


def take_over(model: nn.Module) -> None:
    """Turns the model's own recompute off, so that nothing is recomputed twice."""
    for own in map(vars, model.modules()):
        if on := {name: own[name] for name in _SWITCHES if own.get(name)}:
            own.update({name: False if value is True else None for name, value in on.items()}, **{_TAKEN: on})


def give_back(model: nn.Module) -> None:
    """Undoes `take_over`."""
    for own in map(vars, model.modules()):
        own.update(own.pop(_TAKEN, {}))


def may_need_replay(module: nn.Module) -> bool:
    """Whether `needs_replay` can come to be true of a module, since prewarm may come after the set-up."""
    return hasattr(module, _SCRATCH) or hasattr(module, _STATIC_STATE)


def needs_replay(module: nn.Module) -> bool:
    """Whether a block's gradients are right only if it is replayed: it saves scratch that later blocks overwrite."""
    return bool(getattr(module, _SCRATCH, False) or (getattr(module, _STATIC_STATE, None) or [False])[0])


def refuse_unreplayed(name: str, module: nn.Module) -> None:
    """Raises if a module with no wrapper around it has come to need one. Called at every step."""
    if needs_replay(module):
        raise OptionError(
            f"{name} was switched to OLMo-core's scratch buffers ({_SCRATCH}) after recut.apply, and would not "
            "be replayed, so later blocks would overwrite what it saves. Call recut.apply again, after prewarm."
        )


def while_wrapped(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """A context for the forward of a module that will be replayed."""
    return _scratch_buffers(module) if vars(module).get(_SCRATCH) is False else contextlib.nullcontext()


def prepare_without_recompute(model: nn.Module) -> None:
    """Makes every block lease its buffers, for the reference step of `recut.verify`."""
    for block in filter(needs_replay, model.modules()):
        vars(block).update({_SCRATCH: False, _STATIC_STATE: (False, True)})


@contextlib.contextmanager
def _scratch_buffers(block: nn.Module) -> Iterator[None]:
    """Makes a block that will be replayed take scratch buffers. Its replay sees the same setting."""
    setattr(block, _SCRATCH, True)
    try:
        yield
    finally:
        setattr(block, _SCRATCH, False)


def from_olmo_core(*sources: Any) -> dict[str, Any]:
    """The options that say what OLMo-core's settings do. A source is a model, a config, or a config as a dict."""
    for source in sources:
        if not isinstance(source, nn.Module | Mapping) and not dataclasses.is_dataclass(source):
            raise TypeError(f"recut.from_olmo_core takes models, configs or dicts, not {source!r}.")
    records = [fields for source in sources for fields in _records(source)]

    def settings(name: str) -> list[Any]:
        return [value for own in records if isinstance(value := own.get(name), int | str | list | tuple) and value]

    policy = [policy for name, policy in _POLICIES.items() if settings(name)]
    blocks = [str(key) for keys in settings("recompute_block_keys") for key in keys]
    for fields in _checkpointing_configs(sources, records):
        policy.append(_checkpointing_policy(fields))
        if policy[-1] == "selected_blocks":
            blocks += _every_nth(fields.get("block_interval"), settings("n_layers"))
    if {"chunk", "per_block"}.intersection(policy):  # which hold every selected block
        policy, blocks = [name for name in policy if name != "selected_blocks"], []
    overlaps = bool(settings("two_batch_overlap") or settings("tbo"))
    options = {
        "policy": list(dict.fromkeys(policy)),
        "blocks": list(dict.fromkeys(blocks)),
        "two_batch_overlap": overlaps,
    }
    return {name: value for name, value in options.items() if value}


def _records(source: Any) -> Iterator[Mapping[str, Any]]:
    """The attributes of each module of a model, or the fields of each config within a config."""
    if isinstance(source, nn.Module):
        yield from (vars(module) | vars(module).get(_TAKEN, {}) for module in source.modules())
    elif dataclasses.is_dataclass(source):
        yield from _records({field.name: getattr(source, field.name) for field in dataclasses.fields(source)})
    elif isinstance(source, Mapping):
        yield source
        for value in source.values():
            yield from _records(value)


def _checkpointing_configs(sources: Sequence[Any], records: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Each TransformerActivationCheckpointingConfig. A dict written by hand may give only its mode."""
    bare = [source for source in sources if isinstance(source, Mapping) and "mode" in source]
    nested = [config for fields in records if isinstance(config := fields.get("ac_config"), Mapping)]
    whole = (fields for fields in records if "block_interval" in fields)
    return list({id(config): config for config in (*bare, *nested, *whole)}.values())


def _checkpointing_policy(fields: Mapping[str, Any]) -> str:
    mode = getattr(mode := fields.get("mode", "full"), "value", mode)
    if mode == "selected_modules" and all(str(glob).endswith(".attention") for glob in fields.get("modules") or [""]):
        return "attention"
    if mode not in ("full", "selected_blocks"):
        raise OptionError(
            f"OLMo-core's activation checkpointing mode {mode!r} has no policy of the same meaning. "
            'Give its peak as a budget instead, such as budget="24GiB".'
        )
    return "per_block" if mode == "full" else "selected_blocks"


def _every_nth(interval: int | None, layers: list[int]) -> list[str]:
    if not interval:
        raise OptionError("OLMo-core's mode 'selected_blocks' needs a block_interval. Give it one.")
    if not layers:
        raise OptionError("block_interval needs the number of blocks. Pass the model or its config as well.")
    return [str(index) for index in range(0, layers[0], interval)]
