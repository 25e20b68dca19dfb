"""What a training process holds on its device between steps, or will hold once its optimizer has stepped."""

from __future__ import annotations

import gc
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recut.compat.tensors import local_tensors, storage_key
from recut.ops import tensors_in

_BITS_IN_NAME = re.compile(r"([48])bit|fp(8)", re.IGNORECASE)  # as in AdamW8bit, Adam4bit and AdamWFp8


class Residents(NamedTuple):
    """Bytes on one device."""

    tensors: int  # all that this process has allocated; on a CPU, the model, its optimizers' state and the inputs
    gradients: int  # of those, the weights' gradients
    coming_state: int  # optimizer state that does not exist yet
    outside: int  # the CUDA context, communicators and other processes


def find_optimizers(weights: Iterable[Tensor]) -> list[torch.optim.Optimizer]:
    """The optimizers of any of some weights. Nothing lists them, so this looks at every object."""
    own = set(map(id, weights))
    optimizers = (it for it in gc.get_objects() if issubclass(type(it), torch.optim.Optimizer))
    # A trainer's wrapper passes for an optimizer, and holds the real one.
    real = (it for it in optimizers if "param_groups" in vars(it) and "state" in vars(it))
    return [it for it in real if any(id(weight) in own for group in it.param_groups for weight in group["params"])]


def _state_copies(group: Mapping[str, Any]) -> int:
    """How many tensors like each weight an optimizer keeps, from its settings. An unknown one is taken for Adam."""
    if "beta2_decay" in group or "decay_rate" in group:  # Adafactor, whose second moment is only a row and a column
        return 0 if group.get("beta1") is None else 1
    if "betas" not in group and "nesterov" in group:
        return 1 if group["momentum"] else 0
    return 3 if group.get("amsgrad") or group.get("centered") else 2


def _quantized_bits(optimizer: torch.optim.Optimizer) -> int | None:
    """The bits in each element of an optimizer's state, if it quantizes that. bitsandbytes has them in `args`."""
    if getattr(getattr(optimizer, "args", None), "optim_bits", None) == 8:
        return 8
    named = _BITS_IN_NAME.search(type(optimizer).__name__)
    return int(named[1] or named[2]) if named else None


def _coming_bytes(device: torch.device, optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> int:
    """The state that a group has yet to make. Scales and factors are left out, and are measured once they exist."""
    waiting = [it for it in group["params"] if it.requires_grad and not optimizer.state.get(it)]
    if (bits := _quantized_bits(optimizer)) is None:
        return _state_copies(group) * storage_bytes_on(device, waiting)
    return _state_copies(group) * sum(part.numel() for part in _parts_on(device, waiting)) * bits // 8


def _parts_on(device: torch.device, tensors: Iterable[Tensor]) -> list[Tensor]:
    return [part for tensor in tensors for part in local_tensors(tensor) if part.device == device]


def storage_bytes_on(device: torch.device, tensors: Iterable[Tensor]) -> int:
    """The bytes behind some tensors on one device, each storage once."""
    return sum({storage_key(part): part.untyped_storage().nbytes() for part in _parts_on(device, tensors)}.values())


def measure_residents(
    device: torch.device, tensors: Sequence[Tensor], optimizers: Sequence[torch.optim.Optimizer]
) -> Residents:
    """`tensors` are a model's parameters and buffers, and a call's inputs. With no optimizer, AdamW is expected."""
    groups = [(it, group) for it in optimizers for group in it.param_groups]
    stepped = [weight for _, group in groups for weight in group["params"]]
    weights = [it for it in (*tensors, *stepped) if it.requires_grad and it.is_leaf]
    gradients = [it.grad for it in weights if it.grad is not None]
    coming = 0 if optimizers else 2 * storage_bytes_on(device, (it for it in weights if isinstance(it, nn.Parameter)))
    coming += sum(_coming_bytes(device, optimizer, group) for optimizer, group in groups)
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        held, outside = torch.cuda.memory_allocated(device), max(0, total - free - torch.cuda.memory_reserved(device))
    else:
        state = tensors_in(list(it.state.values()) for it in optimizers)
        held, outside = storage_bytes_on(device, [*tensors, *stepped, *gradients, *state]), 0
    return Residents(held, storage_bytes_on(device, gradients), coming, outside)
