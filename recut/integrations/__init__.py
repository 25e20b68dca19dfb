"""What recut knows about other libraries. No code outside this package names one of their classes or operators.

A library is never imported. Its operators and classes are known by the names in the tables here, and its globals
through `sys.modules`. One that needs code as well has a file of its own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from types import FrameType

from torch import Tensor, nn

from recut.compat.frames import calling_frames
from recut.compat.modules import has_fsdp_hooks, is_fsdp_code
from recut.integrations import checkpointing_switch, peft, torchtitan, transformers

# Operators. Any other is handled as an unknown custom operator. One that needs a formula of its own for FLOPs or
# scratch memory gets a case in `ops/cost.py` or `ops/scratch.py`.
FLASH_ATTENTION_OPS = frozenset(
    {"flash_attn::_flash_attn_forward", "flash_attn::_flash_attn_varlen_forward", "flash_attn_3::_flash_attn_forward"}
)
# Each takes a grouped matmul's arguments and its gradient, and gives both gradients.
GROUPED_MATMUL_DERIVATIVES = {"transformers::grouped_mm_fallback_backward": "transformers::grouped_mm_fallback"}
GROUPED_MATMUL_OPS = frozenset(
    {*GROUPED_MATMUL_DERIVATIVES, *GROUPED_MATMUL_DERIVATIVES.values(), "torchao::emulated_blockwise_scaled_grouped_mm"}
)
# Each takes rows, a packed weight and that weight's shape, unpacks the weight, and treats every row alike.
PACKED_MATMUL_OPS = frozenset({"bitsandbytes::gemm_4bit"})
UNPACKING_OPS = frozenset({"bitsandbytes::dequantize_4bit", "bitsandbytes::dequantize_blockwise"})
# Transformer Engine's. They draw nothing, and their integers follow from integers alone.
PERMUTE_OPS = frozenset(
    {"te_moe::permute_index_map", "te_moe::permute_mask_map_fwd", "te_moe::chunk_sort_fwd"}
    | {"te_moe::unpermute_index_map_fwd", "te_moe::unpermute_mask_map_fwd"}
)

# Opaque transports, such as DeepEP. docs/distributed.md describes how recut replays them.
UNALIASED_NAMESPACES = frozenset({"deepep", "deep_ep"})  # their operators return no view of a shared buffer
TRANSPORT_NAMESPACES = UNALIASED_NAMESPACES | {"hybridep", "minimal_async_ep", "transformer_engine_ep"}
# These move rows the opposite way to what their names say.
REVERSED_TRANSPORT_OPS = frozenset(
    {"minimal_async_ep::dispatch_backward", "minimal_async_ep::combine_backward"}
    | {"transformer_engine_ep::dispatch_bwd", "transformer_engine_ep::combine_bwd"}
)
# DeepEP's, HybridEP's and Transformer Engine's. A method with "dispatch" or "combine" in its name moves rows.
_BUFFER_CLASSES = frozenset({"ElasticBuffer", "EPBuffer", "HybridEPBuffer", "EpBuffer"})
BUFFER_QUERIES = frozenset({"get_dispatch_layout", "get_*_config"})  # globs of the methods that move none after all
# torchtitan's and Megatron's. They call a buffer that is a global, or that is made at each call.
DISPATCHER_CLASSES = frozenset(
    {"DeepEPTokenDispatcher", "HybridEPTokenDispatcher", "MinimalAsyncEPTokenDispatcher"}
    | {"_DeepepManager", "_DeepepV2Manager", "_HybridEPManager", "_NCCLEPManager"}
)
# Where OLMo-core's blocks keep buffers. Each takes a collective to make, and must survive from a replay to backward.
BUFFER_ATTRIBUTES = frozenset(
    {"_deepep_v2_runtime", "_deepep_v2_runtime_cache", "_ep_no_sync_shared_pool", "_ep_no_sync_symm_cache"}
    | {"_ep_no_sync_symm_lease_pools", "_ep_no_sync_static_buffer_cache", "_ep_no_sync_rowwise_fp8_static_buffer_cache"}
)

# Packages whose globals and class attributes a snapshot leaves to state hooks. These list every layer's tensors.
HOOKED_PACKAGES = frozenset({"transformer_engine"})
# Python modules, with those below them, whose objects a snapshot neither enters nor rewinds: an engine's records, and
# the scales of a 4-bit weight, which are part of that weight.
SERVICE_MODULES = frozenset(
    {"deepspeed.runtime", "deepspeed.utils", "deepspeed.comm", "deepspeed.accelerator", "bitsandbytes.functional"}
)
SERVICE_ATTRIBUTES = frozenset({"ds_recompute_parameters", "_external_params", "_original_parameters"})  # DeepSpeed's
# Under DeepSpeed's ZeRO-3, hooks from these Python modules gather weights before each call and release them after it.
_GATHERING_MODULES = frozenset(
    f"deepspeed.runtime.zero.{name}"
    for name in ("parameter_offload", "partition_parameters", "partitioned_param_coordinator")
)

# Packages that compute the same when Dynamo traces them, though they may ask whether it does. In a graph, torchtitan's
# models skip assertions and call functional collectives.
TRACEABLE_PACKAGES = (
    *("torch", "recut", "bitsandbytes", "torchtitan.models"),
    *("transformers.integrations", "transformers.utils", "kernels"),
)
STEP_METHODS = frozenset({"training_step"})  # what Lightning's trainer calls in place of `forward`

NamedModules = Sequence[tuple[str, nn.Module]]


def is_buffer_class(kind: type) -> bool:
    """Whether a class, leaving its bases aside, is the buffer of an opaque transport."""
    is_first_deepep = kind.__name__ == "Buffer" and hasattr(kind, "dispatch") and hasattr(kind, "combine")
    return is_first_deepep or kind.__name__ in _BUFFER_CLASSES


def take_over_checkpointing(modules: NamedModules) -> bool:
    """Keeps some modules from checkpointing, or else raises. Returns whether that has changed any."""
    taken = [checkpointing_switch.take_over(module) for _, module in modules]
    refuse_checkpointing(modules)
    return any(taken)


def refuse_checkpointing(modules: NamedModules) -> None:
    """Raises if a library's own checkpointing is on for any of some modules, which would then be recomputed twice.

    A set-up from `recut.apply` asks at every step. The backend asks when a graph breaks; within one graph, that
    checkpointing is only another region.
    """
    for name, module in modules:
        checkpointing_switch.refuse_if_on(name, module)
        torchtitan.refuse_halved_counts(name, module)


@contextlib.contextmanager
def traceable_libraries() -> Iterator[None]:
    """A context for each call of a block as a graph, in which the libraries' own state is traceable."""
    with peft.activating_traceably(), transformers.collecting_traceably():
        yield


def is_whole_result_read() -> bool:
    """Whether this call comes from TRL, whose trainers read more of a model's result than their user can know."""
    return any(str(frame.f_globals.get("__name__")).partition(".")[0] == "trl" for frame in calling_frames(None))


def gathers_at_each_call(owner: nn.Module | Tensor) -> bool:
    """Whether ZeRO-3 gathers a weight, or a module's weights, for each call, and so in a replay too."""
    return "ds_id" in vars(owner)


def gathering_groups(model: nn.Module) -> list[str]:
    """The names of the process groups over which ZeRO-3 gathers a model's weights."""
    groups = (vars(weight).get("ds_process_group") for weight in model.parameters())
    return list(dict.fromkeys(str(group.group_name) for group in groups if group is not None))


def has_sharding_hooks(module: nn.Module) -> bool:
    """Whether this very module has the hooks by which FSDP or ZeRO-3 gathers weights."""
    return has_fsdp_hooks(module) or gathers_at_each_call(module)


def is_sharding_code(frame: FrameType) -> bool:
    """Whether a frame belongs to those hooks, which keep track of their state across passes themselves."""
    return is_fsdp_code(frame) or frame.f_globals.get("__name__") in _GATHERING_MODULES
