"""The KV cache of transformers in training.

By default a model fills a new cache in training too, which holds every layer's keys and values. Its own checkpointing
turns that off, and so does recut unless the call asks for a cache.

Each layer indexes a cache with a number of its own, so Dynamo would trace each layer anew. An empty slot only gives
back what it is given, so a graph can leave the indexing until after it.
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from recut.compat.aliases import tree_map_only
from recut.errors import OptionError, ReplayError

_PLAIN_SLOTS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_USE_CACHE = "use_cache"
_CACHE_ARGUMENTS = frozenset(("past_key_values", "cache_params", "state", "mems", "past_buckets_states", "cache"))
_gave_no_cache: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # in their latest training call


class SharedArguments(NamedTuple):
    """Arguments with which equal blocks can share one graph. A block that will not trace with them gets its own."""

    args: Any
    kwargs: Any
    finish: Callable[[Any], Any]  # takes the call's result, does what is left to do, and gives the real result


def is_pretrained_model(module: nn.Module) -> bool:
    """Whether a module is a whole model of transformers, or a backbone."""
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def without_default_cache(model: Any, args: Any, kwargs: Any) -> dict[str, bool]:
    """The keyword that turns a training call's cache off, unless the call says whether it wants one, or names one.

    The cache also stays where the result depends on it: a tuple has a place for it, and packed rows are told apart only
    when there is none.
    """
    if not is_pretrained_model(model):
        return {}
    names = _parameter_names(type(model).forward)
    given = dict(zip(names, args, strict=False)) | kwargs
    had_none = model in _gave_no_cache
    _gave_no_cache.discard(model)
    if given.get(_USE_CACHE) is not None or not getattr(model.config.get_text_config(), _USE_CACHE, False):
        return {}
    if caches := sorted(_CACHE_ARGUMENTS.intersection(given)):
        if had_none and all(given[name] is None for name in caches):
            raise OptionError(
                f"{type(model).__name__} was given {caches[0]}=None, perhaps from its last call. That call returned no "
                "cache: like gradient checkpointing, recut turns it off in training. Pass use_cache=True to a call "
                "whose cache you need, or use_cache=False to this one."
            )
        return {}
    is_packed = given.get("position_ids") is not None and given.get("attention_mask") is None
    if is_packed or given.get("return_dict") is False or not model.config.return_dict:
        return {}
    takes_it = _USE_CACHE in names or ("kwargs" in names and not _CACHE_ARGUMENTS.isdisjoint(names))
    if not takes_it or _USE_CACHE in names[: len(args)]:
        return {}
    _gave_no_cache.add(model)
    return {_USE_CACHE: False}


@functools.cache
def _parameter_names(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def with_unindexed_cache(block: nn.Module, args: Any, kwargs: Any) -> SharedArguments | None:
    """A block's arguments with a stand-in for the cache, if there is one in which that block's slots are empty."""
    kind = getattr(sys.modules.get("transformers.cache_utils"), "DynamicCache", None)
    cache = next((value for value in (*args, *kwargs.values()) if type(value) is kind), None)
    if cache is None or getattr(cache, "offloading", True):
        return None
    indices = {vars(module).get("layer_idx") for module in block.modules()} - {None}
    if not indices or not all(_is_empty(cache, index) for index in indices):
        return None
    stand_in = _stand_in_class(kind)()
    args = tuple(stand_in if value is cache else value for value in args)
    kwargs = {name: stand_in if value is cache else value for name, value in kwargs.items()}
    return SharedArguments(args, kwargs, functools.partial(_finish, cache, stand_in))


def _is_empty(cache: Any, index: Any) -> bool:
    if not isinstance(index, int) or index < 0:
        return False
    if index >= len(cache.layers):
        return getattr(cache.layer_class_to_replicate, "__name__", None) in _PLAIN_SLOTS
    slot = cache.layers[index]
    return type(slot).__name__ in _PLAIN_SLOTS and not slot.is_initialized and not getattr(slot, "record_past", False)


def _finish(cache: Any, stand_in: Any, result: Any) -> Any:
    for keys, values, index in stand_in.updates:
        if cache.update(keys, values, index)[0].shape != keys.shape:
            raise ReplayError("a captured block has added to another layer's slot of the cache. Give capture=False.")
    return result if isinstance(result, Tensor) else tree_map_only(type(stand_in), lambda _: cache, result)


@functools.cache
def _stand_in_class(base: Any) -> Any:
    class UnindexedCache(base):  # type: ignore[misc]
        """It can only be updated. Any other use ends the trace, and the block is traced with the real cache."""

        def __init__(self) -> None:
            object.__setattr__(self, "updates", [])

        def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
            keys, values = torch.cat([key_states], -2), torch.cat([value_states], -2)  # laid out as the slot's are
            self.updates.append((keys, values, layer_idx))  # Dynamo guards on no number that is only stored
            return keys, values

        def __getattr__(self, name: str) -> NoReturn:
            raise (AttributeError if name.startswith("_") else NotImplementedError)(name)

        def __setattr__(self, name: str, value: Any) -> NoReturn:
            raise NotImplementedError(name)

    return UnindexedCache
