"""The two compilers, their settings and their caches."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._dynamo.exc
import torch._functorch.config
import torch._inductor.config
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._guards import TracingContext
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.virtualized import V
from torch.fx.graph import _BoxedCodeGen
from torch.utils._pytree import tree_leaves

from recut.compat.fusion import FuseWithinRuns

PartitionFn = Callable[..., tuple[fx.GraphModule, fx.GraphModule]]
CompiledFn = Callable[..., Sequence[Any]]
BoxedFn = Callable[[list[Any]], Sequence[Any]]  # it empties its list, so that each argument is freed after its last use
# Whether Inductor is known to reshape a buffer with padded rows and make no copy.
RESHAPES_PADDED_ROWS = torch.__version__ >= "2.13"


def _without_donated_buffers(compiler: Callable[..., Any], keeps: bool) -> Callable[..., Any]:
    """With `keeps`, disables buffer donation, so that `retain_graph=True` works.

    AOTAutograd otherwise lets a backward overwrite its saved tensors.
    """

    @functools.wraps(compiler)
    def compile_half(*args: Any, **kwargs: Any) -> Any:
        metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
        if keeps and metadata is not None and metadata.bw_donated_idxs:
            metadata.bw_donated_idxs.clear()  # in place: the runtime wrapper holds the same list
        return compiler(*args, **kwargs)

    return compile_half


def donates_buffers() -> bool:
    """Whether AOTAutograd lets a backward overwrite its saves."""
    return bool(torch._functorch.config.donated_buffer)


def _ignoring_unused_regions(graph: fx.GraphModule) -> contextlib.AbstractContextManager[Any]:
    """Where nothing needs a gradient, AOTAutograd refuses a draw in a region, in case the graph holds its backward."""
    holds_backward = any(
        node.target is torch.autograd.grad or node.meta.get("custom", {}).get("phase") == "backward"
        for node in graph.graph.nodes
    )
    settings: Any = torch._functorch.config
    return contextlib.nullcontext() if holds_backward else settings.patch(remat_using_tags_for_fwd_loss_bwd_graph=False)


def compile_eagerly(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    partition: PartitionFn,
    decompositions: Mapping[Any, Any],
    inner: Callable[..., Any] = boxed_nop,
) -> CompiledFn:
    """Compiles through AOTAutograd alone: the two graphs run as ordinary PyTorch ops."""
    compiler = aot_autograd(
        fw_compiler=_without_donated_buffers(inner, keeps=True),
        bw_compiler=inner,
        partition_fn=partition,
        decompositions=dict(decompositions),
        keep_inference_input_mutations=True,
    )
    with _ignoring_unused_regions(graph):
        return compiler(graph, list(inputs))


class _Partitioner(CustomPartitionerFn):
    def __init__(self, partition: PartitionFn | None, key: str) -> None:
        self._partition, self._key = partition, key

    def __call__(self, gm: fx.GraphModule, joint_inputs: Sequence[object], **kwargs: Any) -> Any:
        assert self._partition is not None
        return self._partition(gm, joint_inputs, **kwargs)

    def uuid(self) -> str:
        return self._key

    def __reduce__(self) -> tuple[Any, ...]:  # Inductor copies and pickles its settings
        return _Partitioner, (None, self._key)

    def __deepcopy__(self, memo: object) -> _Partitioner:
        return self


def compile_in_order(*args: Any, **kwargs: Any) -> Any:
    """Inductor proper, for one graph of ATen operators."""
    with V.set_choices_handler(FuseWithinRuns()):
        return compile_fx_inner(*args, **kwargs)


IN_ORDER = {
    # Inductor would otherwise reorder kernels by its own guess at routed sizes, and hold freed buffers for later use.
    "reorder_for_peak_memory": False,
    "allow_buffer_reuse": False,
    # It writes out a shared value that reads more than four buffers, as a scaled log-softmax does with its row
    # statistics. Eight is its limit for any value.
    "realize_reads_threshold": 8,
}


def compile_with_inductor(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    partition: PartitionFn,
    key: str,
    settings: Mapping[str, Any],
    keeps_saves: bool,
    inner: Callable[..., Any] = compile_in_order,
) -> CompiledFn:
    """Compiles with Inductor, held to the order of the graphs. `key` joins its cache key."""
    patches = {**IN_ORDER, **settings, "custom_partitioner_fn": _Partitioner(partition, key)}
    inner = _without_donated_buffers(inner, keeps_saves)
    with _ignoring_unused_regions(graph):
        compiled: Any = compile_fx(graph, inputs, inner_compile=inner, config_patches=patches)
    return compiled  # type: ignore[no-any-return]


def boxed(function: Callable[[list[Any]], Sequence[Any]]) -> BoxedFn:
    """Tells AOTAutograd that a function takes its arguments as one list."""
    run = functools.partial(function)
    vars(run)["_boxed_call"] = True
    return run


def as_python(half: fx.GraphModule) -> BoxedFn:
    """One emitted graph, as a function that runs its operators in turn."""
    half.graph.set_codegen(_BoxedCodeGen())
    half.recompile()
    return half.forward


def compile_half(half: fx.GraphModule, settings: Mapping[str, Any], is_backward: bool) -> BoxedFn:
    """One emitted graph, compiled by Inductor after AOTAutograd has returned. Its results keep their traced strides."""
    fakes, output = [node.meta["val"] for node in half.graph.find_nodes(op="placeholder")], half.graph.output_node()
    results = enumerate(tree_leaves(output.args))
    output.meta["user_visible_output_idxs"] = [at for at, node in results if isinstance(node, fx.Node)]
    context, patches = TracingContext.get(), {**IN_ORDER, **settings}
    context.fw_metadata = None  # it describes the graphs that AOTAutograd was shown, which save nothing
    inductor: Any = torch._inductor.config
    with inductor.patch(patches), V.set_fake_mode(context.fake_mode), torch.no_grad(), torch._C._DisableAutocast():
        return compile_in_order(half, fakes, is_backward=is_backward)  # type: ignore[no-any-return]


def inductor_setting_names() -> list[str]:
    """The names of Inductor's settings."""
    return list(torch._inductor.config.get_config_copy())


def inductor_modes() -> Mapping[str, Mapping[str, Any]]:
    """The settings behind each of torch.compile's modes."""
    return torch._inductor.list_mode_options()


def compiler_state() -> str:
    """The global settings that shape a joint graph."""
    autocast = [(kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    settings = (torch._inductor.config.save_config_portable(), torch._functorch.config.save_config_portable())
    plain = [(name, value) for some in settings for name, value in some.items() if isinstance(value, str | int | float)]
    return repr((torch.__version__, autocast, torch.are_deterministic_algorithms_enabled(), plain))


def inductor_cache_folder() -> Path | None:
    """Inductor's cache folder, unless caching is off."""
    return None if torch._inductor.config.force_disable_caches else Path(cache_dir())


def graph_cache_hits() -> int:
    """How often AOTAutograd's cache has served this process."""
    return int(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])


def without_graph_cache() -> contextlib.AbstractContextManager[Any]:
    """Makes AOTAutograd trace and partition again. Generated kernels stay cached."""
    settings: Any = torch._functorch.config
    return settings.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)  # type: ignore[no-any-return]


def stride_padding() -> tuple[float, int]:
    """The stride, in elements, above which Inductor pads on a GPU, and the bytes to which it then aligns."""
    settings = torch._inductor.config
    return (
        settings.padding_stride_threshold if settings.comprehensive_padding else math.inf,
        settings.padding_alignment_bytes,
    )
