"""Dynamo: its frames, its graph breaks and the state of a compile."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
import torch._dynamo.exc
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes


def traced_frame() -> tuple[Any, Mapping[str, Any]] | None:
    """The code and locals of the frame that Dynamo is compiling, if it is."""
    try:
        frame = InstructionTranslator.current_tx()
    except AttributeError:
        return None
    return (frame.f_code, frame.f_locals) if frame is not None else None


def graph_break_reason(graph: fx.GraphModule) -> str | None:
    """Why and where Dynamo ended this graph before its frame's end, if it did."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    place = f" at {reason.user_stack[-1].filename}:{reason.user_stack[-1].lineno}" if reason.user_stack else ""
    return f"{str(reason.reason).strip().splitlines()[0]}{place}"


def has_nested_graphs(graph: fx.GraphModule) -> bool:
    """Whether a graph calls a `nested_compile_region`."""
    return bool(graph.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph))


def is_resume_function(code: Any) -> bool:
    """Whether a frame continues after a graph break."""
    return str(code.co_name).startswith("torch_dynamo_resume_in")


def is_compile_entry(code: Any) -> bool:
    """Whether a frame is torch.compile's own wrapper, where a compiled call begins."""
    return bool(code.co_name == "compile_wrapper" and code.co_filename == torch._dynamo.eval_frame.__file__)


def is_compiler_entry(code: Any) -> bool:
    """Whether a frame is one through which Dynamo was asked to compile a user's frame."""
    return bool(code.co_name == "__call__" and code.co_filename == torch._dynamo.convert_frame.__file__)


def only_forwards_calls(code: Any) -> bool:
    """Whether a frame is PyTorch's own and only passes a call along."""
    plumbing = ("_dynamo/", "nn/modules/module.py", "nn/parallel/", "utils/_contextlib.py", "amp/", "__init__.py")
    return bool(Path(code.co_filename).as_posix().startswith(tuple(f"{_TORCH}/{name}" for name in plumbing)))


_TORCH = Path(torch.__file__).parent.as_posix()


def original_module(model: Any) -> Any:
    """The module behind what torch.compile returned."""
    return getattr(model, "_orig_mod", model)


def compile_scope() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A way back into the current compile, to compile its graph again after Dynamo has returned."""
    context, dynamo = TracingContext.try_get(), CompileContext.try_get()

    @contextlib.contextmanager
    def reenter() -> Iterator[None]:
        # A backward compiles late, from what its context last held or, under DDP, from a count of the pieces.
        own: Any = copy.copy(context)
        own.ddp_optimizer_ctx = None
        with torch._dynamo.convert_frame.compile_lock, tracing(own), compile_context(dynamo):
            symbols = current_shape_env()
            frozen, symbols.frozen = symbols.frozen, False
            try:
                with (
                    _disable_current_modes(),
                    torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing(),
                    torch.random.fork_rng(devices=[]),
                ):
                    yield
            finally:
                symbols.frozen = frozen

    return reenter


@contextlib.contextmanager
def uncounted_on_failure() -> Iterator[None]:
    """DDP's optimizer takes a rise in AOTAutograd's counter to mean that it succeeded, and fails if it did not."""
    counts = torch._dynamo.utils.counters["aot_autograd"]
    before = counts["total"]
    try:
        yield
    except Exception:
        counts["total"] = before
        raise


def guard_count() -> int:
    """How many facts about input sizes the current compile has assumed."""
    return len(current_shape_env().guards)


def guards_since(count: int) -> Callable[[Mapping[str, int]], bool]:
    """A test of the later facts. Dynamo checks only those that were there when its own compile ended."""
    guards = [guard.expr for guard in current_shape_env().guards[count:]]

    def hold(sizes: Mapping[str, int]) -> bool:
        bound = (
            guard.xreplace({s: sympy.Integer(sizes[s.name]) for s in guard.free_symbols if s.name in sizes})
            for guard in guards
        )
        return all(guard is not sympy.false for guard in bound)

    return hold


def current_shape_env() -> Any:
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


def written_inputs(graph: fx.Graph) -> list[int]:
    """The positions of the inputs that a graph writes in place."""
    values = (node.meta.get("example_value") for node in graph.find_nodes(op="placeholder"))
    return [position for position, value in enumerate(values) if isinstance(value, torch.Tensor) and value._version]


def fake_inputs(inputs: Sequence[Any]) -> list[Any]:
    """The inputs as the compiler sees them, which hold no memory."""
    context = TracingContext.try_get()

    def fake(tensor: torch.Tensor) -> Any:
        assert context is not None and context.fake_mode is not None
        symbols = context.tensor_to_context.get(tensor)
        source = getattr(symbols, "tensor_source", None)
        return context.fake_mode.from_tensor(tensor, symbolic_context=symbols, source=source)

    return [fake(value) if isinstance(value, torch.Tensor) and not is_fake(value) else value for value in inputs]
