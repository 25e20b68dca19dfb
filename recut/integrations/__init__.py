"""What recut knows about other libraries. No code outside this package names one of their classes or operators.

To add a library, subclass `Integration` in a file of its own here, and list it below.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import FrameType

from torch import Tensor, nn

from recut.compat.frames import calling_frames
from recut.compat.modules import has_fsdp_hooks, is_fsdp_code
from recut.integrations.base import CheckpointMark, Integration
from recut.integrations.bitsandbytes import Bitsandbytes
from recut.integrations.checkpointing_switch import CheckpointingSwitch
from recut.integrations.deepep import DeepEp
from recut.integrations.deepspeed import DeepSpeed
from recut.integrations.flash_attn import FlashAttn
from recut.integrations.lightning import Lightning
from recut.integrations.megatron import Megatron
from recut.integrations.olmo_core import OlmoCore
from recut.integrations.peft import Peft
from recut.integrations.torchao import Torchao
from recut.integrations.torchtitan import Torchtitan
from recut.integrations.transformer_engine import TransformerEngine
from recut.integrations.transformers import Transformers
from recut.integrations.trl import Trl

# State hooks are restored in this order, and Megatron's tracker may rebind Transformer Engine's RNG states.
INTEGRATIONS: tuple[Integration, ...] = (
    Bitsandbytes(),
    CheckpointingSwitch(),
    DeepEp(),
    DeepSpeed(),
    FlashAttn(),
    Lightning(),
    OlmoCore(),
    Peft(),
    Torchao(),
    Torchtitan(),
    TransformerEngine(),
    Megatron(),
    Transformers(),
    Trl(),
)

FLASH_ATTENTION_OPS = frozenset(name for library in INTEGRATIONS for name in library.flash_attention_ops)
GROUPED_MATMUL_OPS = frozenset(name for library in INTEGRATIONS for name in library.grouped_matmul_ops)
GROUPED_MATMUL_DERIVATIVES = dict(pair for it in INTEGRATIONS for pair in it.grouped_matmul_derivatives.items())
PERMUTE_OPS = frozenset(name for library in INTEGRATIONS for name in library.permute_ops)
TRANSPORT_NAMESPACES = frozenset(name for library in INTEGRATIONS for name in library.transport_namespaces)
UNALIASED_NAMESPACES = frozenset(name for library in INTEGRATIONS for name in library.unaliased_namespaces)
REVERSED_TRANSPORT_OPS = frozenset(name for library in INTEGRATIONS for name in library.reversed_transport_ops)
BUFFER_QUERIES = frozenset(name for library in INTEGRATIONS for name in library.buffer_queries)
DISPATCHER_CLASSES = frozenset(name for library in INTEGRATIONS for name in library.dispatcher_classes)
BUFFER_ATTRIBUTES = frozenset(name for library in INTEGRATIONS for name in library.buffer_attributes)
HOOKED_PACKAGES = frozenset(name for library in INTEGRATIONS for name in library.hooked_packages)
SERVICE_MODULES = frozenset(name for library in INTEGRATIONS for name in library.service_modules)
SERVICE_ATTRIBUTES = frozenset(name for library in INTEGRATIONS for name in library.service_attributes)
_GATHERING_MODULES = frozenset(name for library in INTEGRATIONS for name in library.gathering_modules)
_GATHERED_MARKS = frozenset(name for library in INTEGRATIONS for name in library.gathered_marks)
_GATHERING_LIBRARIES = tuple(library for library in INTEGRATIONS if library.gathering_modules)
TRACEABLE_PACKAGES = ("torch", "recut", *(name for library in INTEGRATIONS for name in library.traceable_packages))
STEP_METHODS = frozenset(name for library in INTEGRATIONS for name in library.step_methods)
_READS_WHOLE_RESULTS = frozenset(name for library in INTEGRATIONS for name in library.reads_whole_results)

NamedModules = Sequence[tuple[str, nn.Module]]


def checkpointing_modules(model: nn.Module) -> NamedModules:
    """The modules on which some library could turn its own checkpointing on, deepest first."""
    named = ((path or type(module).__name__, module) for path, module in model.named_modules())
    found = [pair for pair in named if any(library.has_checkpointing_switch(pair[1]) for library in INTEGRATIONS)]
    return sorted(found, key=lambda pair: -pair[0].count("."))


def take_over_checkpointing(modules: NamedModules) -> bool:
    """Keeps some modules from checkpointing, or else raises. Returns whether that has changed any."""
    taken = [library.take_over_checkpointing(module) for _, module in modules for library in INTEGRATIONS]
    refuse_checkpointing(modules)
    return any(taken)


def checkpoint_mark(module: nn.Module) -> CheckpointMark | None:
    """What some library's own checkpointing would do with a module."""
    return next(filter(None, (library.checkpoint_mark(module) for library in INTEGRATIONS)), None)


def is_whole_result_read() -> bool:
    """Whether this call comes from a trainer that reads more of a model's result than its user can know."""
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in calling_frames(None))
    return not _READS_WHOLE_RESULTS.isdisjoint(packages)


def refuse_checkpointing(modules: NamedModules) -> None:
    """Raises if a library's own checkpointing is on for any of some modules, which would then be recomputed twice."""
    for (name, module), integration in itertools.product(modules, INTEGRATIONS):
        integration.refuse_checkpointing(name, module)


def gathers_at_each_call(owner: nn.Module | Tensor) -> bool:
    """Whether some library gathers a weight, or a module's weights, for each call, and so in a replay too."""
    return not _GATHERED_MARKS.isdisjoint(vars(owner))


def gathering_groups(model: nn.Module) -> list[str]:
    """The process groups over which a model's weights are gathered for each call."""
    groups = (library.gathering_group(weight) for library in _GATHERING_LIBRARIES for weight in model.parameters())
    return list(dict.fromkeys(filter(None, groups)))


def has_sharding_hooks(module: nn.Module) -> bool:
    """Whether this very module has the hooks by which FSDP or another library gathers weights."""
    return has_fsdp_hooks(module) or gathers_at_each_call(module)


def is_sharding_code(frame: FrameType) -> bool:
    """Whether a frame belongs to those hooks, which keep track of their state across passes themselves."""
    return is_fsdp_code(frame) or frame.f_globals.get("__name__") in _GATHERING_MODULES


def needs_replay(module: nn.Module) -> bool:
    """Whether a module's gradients are right only if a wrapper replays library."""
    return any(library.needs_replay(module) for library in INTEGRATIONS)
