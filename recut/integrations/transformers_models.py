"""Builds a transformers model from its config alone, with no weights, and adds PEFT's LoRA adapters to a model.

A config is only data here: the keys through which it could name code to download are removed before it is used.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recut.errors import OptionError, unknown

_ALL_LINEAR = "all-linear"
_CONFIG = "config.json"
_MAX_CONFIG_BYTES = 1 << 24
_LAYER_COUNTS = {"num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers"}
_MAX_LAYERS = 1 << 10
_HUB_NAME = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*(?:/\w[\w.-]*)?)/?")
_NAMES_CODE = re.compile(r"auto_map|custom_pipelines|trust_remote_code|_?(attn|experts)_implementation\w*")
_OWN_FUNCTION = "Build the model in a function of your own, and give that as module:function."
_FUSED = "recut_fused"  # transformers would look for a package behind any name with "flash" in it
# A head's suffix in class names, with its table of models and the dimensions of its labels. A config that names none of
# them gets the first language-model head that it has.
_HEADS = {
    "ForMaskedLM": ("MODEL_FOR_MASKED_LM_MAPPING", 2),
    "ForCausalLM": ("MODEL_FOR_CAUSAL_LM_MAPPING", 2),
    "ForConditionalGeneration": ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", 2),
    "ForTokenClassification": ("MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING", 2),
    "ForSequenceClassification": ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING", 1),
}
_IMAGE_SIDE = 32  # in tokens, for a model that takes images of any size
_MARKS_IMAGES = {"mm_token_type_ids", "token_type_ids"}
_SEQ2SEQ = "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"


def _library(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise OptionError(f"{purpose} needs {name}, which cannot be imported: {error}. Install it.") from None


def read_config(target: str) -> dict[str, Any]:
    """The config in a folder, in a file or on the hub."""
    path = Path(target).expanduser()
    try:
        path = (path / _CONFIG if path.is_dir() else path) if path.exists() else _download(target)
        if not path.is_file():
            has_adapters = any(path.parent.glob("adapter_c*"))
            advice = " It holds adapters: give their base model, and --lora." if has_adapters else ""
            raise OptionError(f"{path.parent} has no {path.name}.{advice}")
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise OptionError(f"{path} is too large for a config. Give the model's {_CONFIG}, or its folder.")
        document = json.loads(path.read_bytes())
    except OptionError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise OptionError(f"cannot read {path} as JSON: {error}. Give the model's {_CONFIG}, or its folder.") from None
    if not isinstance(document, dict) or not isinstance(document.get("model_type"), str):
        raise OptionError(f'{path} is not a transformers config: it has no "model_type".')
    return document


def _download(target: str) -> Path:
    name = _HUB_NAME.fullmatch(target)
    if name is None or target.lower().endswith(".json") or ("/" in name[1] and Path(name[1]).parent.is_dir()):
        raise OptionError(
            f"there is no config at {target!r}. Give a folder, a {_CONFIG}, a hub name or module:function."
        )
    hub = _library("huggingface_hub", "a hub name")
    try:
        return Path(hub.hf_hub_download(name[1], _CONFIG))
    except Exception as error:  # each release of the client has its own classes for HTTP's errors
        cause = next(iter(str(error).strip().splitlines()), "").rstrip(".")
        raise OptionError(
            f"{target!r} is no file or folder here, and the hub gave no {_CONFIG} for it: {cause}. "
            "Check the name. For a gated model, run `hf auth login`."
        ) from None


def _without_code(document: Any) -> Any:
    if not isinstance(document, dict):
        return document
    for key in document.keys() & _LAYER_COUNTS:
        if type(count := document[key]) is int and not 1 <= count <= _MAX_LAYERS:
            raise OptionError(f"the config's {key} is {count:,}. It must be from 1 to {_MAX_LAYERS:,}.")
    return {key: _without_code(value) for key, value in document.items() if not _NAMES_CODE.fullmatch(key)}


def build_model(document: dict[str, Any], dtype: torch.dtype, attention: str) -> nn.Module:
    """The model with its training head, on the meta device. `attention` is auto, sdpa, flash or eager."""
    transformers, kind = _library("transformers", "a config"), document["model_type"]
    if kind not in transformers.CONFIG_MAPPING and "auto_map" in document:
        raise OptionError(f"model type {kind!r} needs remote code, which recut never runs. {_OWN_FUNCTION}")
    if kind not in transformers.CONFIG_MAPPING:
        error = unknown("model type", kind, transformers.CONFIG_MAPPING.keys())
        raise OptionError(f"{error} A newer transformers than {transformers.__version__} may have it.")
    plain = _without_code({key: value for key, value in document.items() if key != "quantization_config"})
    config = transformers.CONFIG_MAPPING[kind].from_dict(plain)
    config.use_cache = config.get_text_config().use_cache = False
    model_class = _model_class(transformers, config)
    chosen = {"attn_implementation": attention} if attention in ("sdpa", "eager") else {}
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=dtype, **chosen)
    if attention == "flash":
        _use_fused_attention(transformers, model)
    if getattr(model, "loss_type", None) is None:  # or it logs its default, which Dynamo cannot trace
        model.loss_type = "ForCausalLM"
    trained: nn.Module = model.train()
    return trained


def _model_class(transformers: Any, config: Any) -> Any:
    named = str((config.architectures or [""])[0])
    tables = [table for suffix, (table, _) in _HEADS.items() if named.endswith(suffix)]
    language_models = [table for table, _ in _HEADS.values()][:3]
    tables += [_SEQ2SEQ] if getattr(config, "is_encoder_decoder", False) else language_models
    for table in (getattr(transformers, name) for name in tables):
        if type(config) in table and table[type(config)].main_input_name == "input_ids":
            return table[type(config)]
    raise OptionError(f"a {config.model_type} model is not trained on tokens and their labels. {_OWN_FUNCTION}")


def _use_fused_attention(transformers: Any, model: Any) -> None:
    if not model._supports_flash_attn:
        raise OptionError(f"transformers has no flash attention for {type(model).__name__}. Drop --attention.")
    transformers.AttentionInterface.register(_FUSED, _fused_attention)
    model.config._attn_implementation = _FUSED


def _fused_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, dropout: float = 0.0, **kwargs: Any
) -> tuple[Tensor, None]:
    """Holds the tensors that flash attention does. A window, a soft cap or sinks would add none of any size."""
    width, is_causal = value.shape[-1], getattr(module, "is_causal", True)
    if width < query.shape[-1]:
        value = F.pad(value, (0, query.shape[-1] - width))
    result = F.scaled_dot_product_attention(query, key, value, None, dropout, is_causal, enable_gqa=True)
    return result[..., :width].transpose(1, 2), None


def example_inputs(model: Any, batch: int, seq: int, images: int) -> dict[str, Tensor]:
    """The keywords of a training call with no padding. Each sequence begins with its images, a text token apart."""
    name, config = type(model).__name__, model.config
    rank = next((rank for suffix, (_, rank) in _HEADS.items() if name.endswith(suffix)), 2)
    tokens = torch.ones(batch, seq, dtype=torch.long)
    inputs = {"input_ids": tokens, "labels": torch.ones((batch, seq)[:rank], dtype=torch.long)}
    if not images:
        return inputs
    span, vision = image_tokens(model) + 1, config.vision_config
    tokens[:, : images * span].view(batch, images, span)[..., 1:] = config.image_token_id
    if hasattr(vision, "spatial_merge_size"):
        side = _IMAGE_SIDE * vision.spatial_merge_size
        shape = [batch * images * side**2, 3 * vision.temporal_patch_size * vision.patch_size**2]
        inputs["image_grid_thw"] = torch.tensor([[1, side, side]] * batch * images)
    else:
        shape = [batch * images, 3, vision.image_size, vision.image_size]
    for key in _MARKS_IMAGES.intersection(inspect.signature(model.forward).parameters):
        inputs[key] = (tokens == config.image_token_id).long()
    return inputs | {"pixel_values": torch.empty(shape, device="meta")}


def image_tokens(model: Any) -> int:
    """How many tokens an image takes."""
    config = model.config
    if not hasattr(config, "vision_config") or "pixel_values" not in inspect.signature(model.forward).parameters:
        raise OptionError(f"--images does not apply: {type(model).__name__} takes no images. Drop it.")
    if hasattr(config.vision_config, "spatial_merge_size") and hasattr(config.vision_config, "temporal_patch_size"):
        return _IMAGE_SIDE**2
    if not (count := getattr(config, "mm_tokens_per_image", None) or getattr(config, "image_seq_length", None)):
        raise OptionError(f"recut cannot make images for a {config.model_type} model. {_OWN_FUNCTION}")
    return int(count)


def longest_sequence(model: Any) -> int | None:
    """The number of positions that the config gives, if it gives one."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if isinstance(positions, int) and positions > 0 else None


def has_position_table(model: Any) -> bool:
    """Whether a model has a row of weights for each position, and so cannot run a longer sequence at all."""
    positions, tokens = longest_sequence(model) or 0, model.get_input_embeddings()
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding) and module is not tokens)
    return any(positions <= table.num_embeddings <= positions + 2 for table in tables)  # some reserve two rows


def has_unfused_attention(model: Any) -> bool:
    """Whether a model writes out its attention scores, and could use flash attention instead."""
    return bool(model.config._attn_implementation == "eager" and model._supports_flash_attn)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Holds back what transformers and the libraries that it imports would log about a model that is never run."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def as_on_real_tensors() -> Iterator[None]:
    """transformers takes a fake tensor as a sign of tracing, and would then build masks that training does without."""
    checks = _library("transformers.utils.import_utils", "a config")
    with mock.patch.object(checks, "is_fake_tensor", lambda tensor: False, create=True):
        yield


def stacked_experts(model: nn.Module) -> list[nn.Module]:
    """The modules that hold all of a layer's experts, in weights of three dimensions."""
    named = (module for path, module in model.named_modules() if "expert" in path)
    return [module for module in named if any(weight.dim() == 3 for weight in module.parameters(recurse=False))]


def _default_lora_targets(model: nn.Module) -> tuple[str, ...]:
    """Every linear layer; or, where PEFT would take stacked experts for linear layers too, those of attention."""
    if not stacked_experts(model):
        return (_ALL_LINEAR,)
    paths = (path.rpartition(".") for path, module in model.named_modules() if isinstance(module, nn.Linear))
    in_attention = dict.fromkeys(name for parent, _, name in paths if re.search("attn|attention", parent))
    return tuple(in_attention) or (_ALL_LINEAR,)


def add_lora(model: nn.Module, rank: int, targets: Sequence[str]) -> tuple[nn.Module, str | list[str]]:
    """The model as `get_peft_model` leaves it, frozen and with FP32 adapters; and the `target_modules` that it took."""
    peft, targets = _library("peft", "--lora"), targets or _default_lora_targets(model)
    target_modules = _ALL_LINEAR if _ALL_LINEAR in targets else list(targets)
    try:
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=target_modules)).get_base_model()
    except ValueError as error:
        raise OptionError(f"PEFT cannot add these adapters: {' '.join(str(error).split())}") from None
    return adapted, target_modules
