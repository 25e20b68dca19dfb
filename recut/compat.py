"""Every private PyTorch name that recut uses. A PyTorch release can break this module and no other."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
import torch._dynamo.exc
import torch._functorch.config
import torch._inductor.config
import torch._inductor.inductor_prims
import torch.distributed as dist
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch._aot_autograd.descriptors import SavedForBackwardsAOTOutput
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._inductor.choices import InductorChoices
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.virtualized import V
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.fx._lazy_graph_module import _make_graph_module
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental._backward_state import BackwardState
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

__all__ = ["HigherOrderOperator", "OpOverload", "flop_registry", "tree_leaves"]

Partition = Callable[..., tuple[fx.GraphModule, fx.GraphModule]]
Compiled = Callable[..., Sequence[Any]]
NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)

# Dynamo


def traced_frame() -> tuple[Any, Mapping[str, Any]] | None:
    """The code and locals of the frame that Dynamo is compiling, if it is."""
    try:
        frame = InstructionTranslator.current_tx()
    except AttributeError:
        return None
    return (frame.f_code, frame.f_locals) if frame is not None else None


def graph_break(graph: fx.GraphModule) -> str | None:
    """Why and where Dynamo ended this graph before its frame's end, if it did."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    place = f" at {reason.user_stack[-1].filename}:{reason.user_stack[-1].lineno}" if reason.user_stack else ""
    return f"{str(reason.reason).strip().splitlines()[0]}{place}"


def is_resumed(code: Any) -> bool:
    """Whether a frame continues after a graph break."""
    return str(code.co_name).startswith("torch_dynamo_resume_in")


def is_compile_entry(code: Any) -> bool:
    """Whether a frame is torch.compile's own wrapper, where a compiled call begins."""
    return bool(code.co_name == "compile_wrapper" and code.co_filename == torch._dynamo.eval_frame.__file__)


def is_compiler_entry(code: Any) -> bool:
    """Whether a frame is one through which Dynamo was asked to compile a user's frame."""
    return bool(code.co_name == "__call__" and code.co_filename == torch._dynamo.convert_frame.__file__)


def is_call_plumbing(code: Any) -> bool:
    """Whether a frame is PyTorch's own and only passes a call along."""
    plumbing = ("_dynamo/", "nn/modules/module.py", "nn/parallel/", "utils/_contextlib.py", "amp/", "__init__.py")
    return bool(Path(code.co_filename).as_posix().startswith(tuple(f"{_TORCH}/{name}" for name in plumbing)))


_TORCH = Path(torch.__file__).parent.as_posix()


def original_module(model: Any) -> Any:
    """The module behind what torch.compile returned."""
    return getattr(model, "_orig_mod", model)


def compile_scope() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A way back into the current compile, to compile its graph again after Dynamo has returned."""
    context, compiling = TracingContext.try_get(), CompileContext.try_get()

    @contextlib.contextmanager
    def reenter() -> Iterator[None]:
        with torch._dynamo.convert_frame.compile_lock, tracing(context), compile_context(compiling):
            symbols = shape_env()
            frozen, symbols.frozen = symbols.frozen, False
            try:
                with torch.random.fork_rng(devices=[]):
                    yield
            finally:
                symbols.frozen = frozen

    return reenter


def guard_count() -> int:
    """How many facts about input sizes the current compile has assumed."""
    return len(shape_env().guards)


def guards_since(count: int) -> Callable[[Mapping[str, int]], bool]:
    """A test of the later facts. Dynamo checks only those that were there when its own compile ended."""
    guards = [guard.expr for guard in shape_env().guards[count:]]

    def hold(sizes: Mapping[str, int]) -> bool:
        bound = (
            guard.xreplace({s: sympy.Integer(sizes[s.name]) for s in guard.free_symbols if s.name in sizes})
            for guard in guards
        )
        return all(guard is not sympy.false for guard in bound)

    return hold


def shape_env() -> Any:
    """The symbols and guards of the current compile, or None."""
    context = TracingContext.try_get()
    return context.fake_mode.shape_env if context and context.fake_mode else None


def copy_graph(graph: fx.GraphModule) -> fx.GraphModule:
    """A copy that a compiler may consume. Parameters and fake tensors stay shared."""
    twin = copy.copy(graph)
    twin.graph = copy.deepcopy(graph.graph)
    vars(twin).update({name: value for name, value in vars(graph).items() if name not in vars(twin)})
    twin.meta = dict(graph.meta)
    for node, copied in zip(graph.graph.nodes, twin.graph.nodes, strict=True):
        if hasattr(node, "_dynamo_source"):
            copied._dynamo_source = node._dynamo_source
    return twin


def fake_inputs(inputs: Sequence[Any]) -> list[Any]:
    """The inputs as the compiler sees them, which hold no memory."""
    context = TracingContext.try_get()

    def fake(tensor: torch.Tensor) -> Any:
        assert context is not None and context.fake_mode is not None
        symbols = context.tensor_to_context.get(tensor)
        source = getattr(symbols, "tensor_source", None)
        return context.fake_mode.from_tensor(tensor, symbolic_context=symbols, source=source)

    return [fake(value) if isinstance(value, torch.Tensor) and not is_fake(value) else value for value in inputs]


# Nodes and their values


def expression(number: Any) -> Any:
    """A symbolic number's expression, or the number itself."""
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        number = number.node.expr
    return int(number) if isinstance(number, sympy.Integer) else number


def hint(number: Any) -> int | None:
    """A symbolic number's value in the call that is being compiled, if it is known before the call runs."""
    known = number.node.hint
    return None if known is None else int(known)


def traced_value(symbol: sympy.Symbol) -> int | None:
    """An input symbol's value in the call that is being compiled; None for one that depends on data."""
    symbols = shape_env()
    known = (symbols.backed_var_to_val if hasattr(symbols, "backed_var_to_val") else symbols.var_to_val).get(symbol)
    return int(known) if isinstance(known, sympy.Integer) else None


def upper_bound(symbol: sympy.Symbol) -> int | None:
    """The most that a symbol can be, if that is known."""
    bounds = shape_env().var_to_range.get(symbol)
    return int(bounds.upper) if bounds is not None and isinstance(bounds.upper, sympy.Integer) else None


def symbols_in(value: Any) -> list[sympy.Symbol]:
    """The symbols in a value's sizes and strides."""
    sized = isinstance(value, (torch.Tensor, *NUMBERS))
    return sorted(symbolic_shapes.free_symbols(value), key=str) if sized else []


def symbol_bindings(graph: fx.Graph) -> dict[sympy.Symbol, fx.Node]:
    """The node that gives each symbol its value."""
    return symbolic_shapes.find_symbol_binding_fx_nodes(graph)


def binds_sizes(node: fx.Node) -> bool:
    """Whether a node's result has a size, or is a number, that depends on data."""
    return bool(node.meta.get("unbacked_bindings"))


def op_name(target: Any) -> str:
    """An operator's name without its overload, such as "aten::mm"."""
    if isinstance(target, OpOverload):
        return str(target._schema.name)
    return f"higher_order::{target.name()}" if isinstance(target, HigherOrderOperator) else str(target.__name__)


def argument(node: fx.Node, name: str) -> Any:
    """A call's argument by its name in the schema; None if there is none."""
    for position, formal in enumerate(node.target._schema.arguments if isinstance(node.target, OpOverload) else ()):
        if formal.name == name:
            return node.args[position] if position < len(node.args) else node.kwargs.get(name, formal.default_value)
    return None


def mutates(target: Any) -> bool:
    """Whether an operator writes to an argument."""
    return isinstance(target, OpOverload) and target._schema.is_mutable


@functools.cache
def inductor_calls_out(target: OpOverload) -> bool:
    """Whether Inductor runs an operator by calling PyTorch's own kernel."""
    from torch._inductor import lowering

    return target in lowering.fallbacks or target not in lowering.lowerings


def force_write(node: fx.Node) -> None:
    """Makes Inductor write a node's result where it stands, instead of computing it inside each reader."""
    node.meta["inductor_realize_to_strides"] = True


def confine_rewrites(graph: fx.Graph, starts: Collection[fx.Node]) -> None:
    """Stops Inductor's patterns from reaching back past any of `starts`, as they never do past a mutation."""
    region = 0
    for node in graph.nodes:
        region += node in starts or mutates(node.target)
        node.meta["mutation_region_id"] = region


# On the CPU, Inductor writes out a result that has several readers if it takes one of these (ir.StorageBox).
WRITTEN_IF_SHARED = frozenset(f"aten::{name}" for name in ("exp", "log", "log10", "log1p", "log2", "sigmoid", "tanh"))

# The joint graph and its calling convention


def pass_tag(node: fx.Node) -> str | None:
    """ "forward" or "backward" if AOTAutograd says in which pass it traced a node."""
    tag = node.meta.get("partitioner_tag")
    return tag and str(tag).rpartition("_")[2]


def is_tangent(node: fx.Node) -> bool:
    """Whether a placeholder is one that only backward receives."""
    return any(word in str(node.target) for word in ("tangents", "bwd_seed", "bwd_base_offset"))


def is_backward_state(node: fx.Node) -> bool:
    """Whether a placeholder is the object that carries backward hooks, which both passes receive."""
    return isinstance(node.meta.get("val"), BackwardState)


def input_position(node: fx.Node) -> int | None:
    """Which of the Dynamo graph's inputs a placeholder is, or is a part of."""
    description = node.meta.get("desc")
    while hasattr(description, "base"):
        description = operator.attrgetter("base")(description)
    return getattr(description, "idx", None)


def saved_order(node: fx.Node) -> int:
    """AOTAutograd takes saves in this order: tensors, those with no version check, objects, then numbers."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return int(node.meta.get("saved_tensor_with_no_vc_check", False))
    return 3 if isinstance(value, NUMBERS) else 2


def finish_graph(
    joint: fx.GraphModule, graph: fx.Graph, results: Sequence[Any], positions: slice, saves: Sequence[fx.Node] = ()
) -> fx.GraphModule:
    """Ends one half of a joint graph. `results` stand for the joint graph's outputs at `positions`."""
    descriptions = tree_leaves(joint.graph.output_node().meta.get("desc", []))[positions]
    output = graph.output((*results, *saves))
    output.meta["desc"] = [*descriptions, *map(SavedForBackwardsAOTOutput, range(len(saves)))]
    traces = [node.meta.get("stack_trace") if isinstance(node, fx.Node) else None for node in (*results, *saves)]
    output.meta["output_stack_traces"] = traces
    module: fx.GraphModule = _make_graph_module(joint, graph)
    return module


# Compilers


def compile_eagerly(
    graph: fx.GraphModule, inputs: Sequence[Any], partition: Partition, decompositions: Mapping[Any, Any]
) -> Compiled:
    """Compiles through AOTAutograd alone: the two graphs run as ordinary PyTorch ops."""
    compiler = aot_autograd(
        fw_compiler=boxed_nop,
        bw_compiler=boxed_nop,
        partition_fn=partition,
        decompositions=dict(decompositions),
        keep_inference_input_mutations=True,
    )
    return compiler(graph, list(inputs))


class _Partitioner(CustomPartitionerFn):
    def __init__(self, partition: Partition | None, key: str) -> None:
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


class _FuseWithinRuns(InductorChoices):
    """Refuses a fusion across an extern kernel, which would move a replay away from where the plan put it."""

    def __init__(self) -> None:
        self._runs: dict[Any, dict[int, int]] = {}

    def can_fuse(self, scheduler: Any, node1: Any, node2: Any, shared_data_score: int) -> bool:  # type: ignore[override]
        if scheduler not in self._runs:
            runs, run = self._runs.setdefault(scheduler, {}), 0
            for node in scheduler.nodes:
                run += node.is_extern()
                runs.update(dict.fromkeys(range(node.min_order, node.max_order + 1), run))
        runs = self._runs[scheduler]
        together = runs.get(node1.min_order) == runs.get(node2.min_order)
        return together and InductorChoices.can_fuse(scheduler, node1, node2, shared_data_score)


def _compile_in_order(*args: Any, **kwargs: Any) -> Any:
    with V.set_choices_handler(_FuseWithinRuns()):
        return compile_fx_inner(*args, **kwargs)


# Inductor would otherwise reorder kernels by its own guess at routed sizes, and hold freed buffers for later use.
_IN_ORDER = {"reorder_for_peak_memory": False, "allow_buffer_reuse": False}


def compile_with_inductor(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    partition: Partition,
    key: str,
    settings: Mapping[str, Any],
    in_order: bool,
) -> Compiled:
    """Compiles with Inductor. `key` joins its cache key; `in_order` holds it to the order of the graphs."""
    patches = {**(_IN_ORDER if in_order else {}), **settings, "custom_partitioner_fn": _Partitioner(partition, key)}
    inner = _compile_in_order if in_order else compile_fx_inner
    compiled: Any = compile_fx(graph, inputs, inner_compile=inner, config_patches=patches)
    return compiled  # type: ignore[no-any-return]


def inductor_settings() -> list[str]:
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


def cache_folder() -> Path | None:
    """Inductor's cache folder, unless caching is off."""
    return None if torch._inductor.config.force_disable_caches else Path(cache_dir())


def graph_cache_hits() -> int:
    """How often AOTAutograd's cache has served this process."""
    return int(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])


def without_graph_cache() -> contextlib.AbstractContextManager[Any]:
    """Makes AOTAutograd trace and partition again. Generated kernels stay cached."""
    return torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def group_name(node: fx.Node) -> str:
    """The process group that a collective runs on; empty if its schema does not say."""
    group = argument(node, "group_name")
    if isinstance(group, fx.Node):
        group = getattr(group.meta["val"], "real_obj", group.meta["val"])
    return str(getattr(group, "group_name", group) or "")


def process_group(name: str) -> dist.ProcessGroup:
    """The group that a functional collective names."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def control_device(group: dist.ProcessGroup) -> torch.device:
    """A device on which a group can exchange small messages: the CPU if it can."""
    return torch.device(dist.distributed_c10d._get_object_coll_device(group))
