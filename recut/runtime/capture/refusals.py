"""The reasons not to run a block as a graph, even though Dynamo has traced it whole.

In each case the graph would do something other than the block's Python does, or take more memory than a wrapper.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from torch import fx, nn

from recut.compat.autograd import current_saved_tensors_hooks
from recut.compat.capture import is_compiled_function, is_differentiated_otherwise, traced_code, traced_reads
from recut.compat.dynamo import written_inputs
from recut.compat.meta import EXAMPLE_VALUE
from recut.compat.modules import GLOBAL_HOOKS, forward_hooks
from recut.compat.nodes import is_mutating
from recut.compat.recompiling import has_compiled_parts
from recut.compat.tensors import local_tensors, may_be_symmetric
from recut.integrations import HOOKED_PACKAGES, TRACEABLE_PACKAGES, has_sharding_hooks, olmo_core
from recut.ops import SMALL_BYTES, facts_of, tensors_in
from recut.options import Compiler

_ASKS_IF_COMPILING = re.compile(r"is_\w*compiling")
_STREAMS = re.compile(r"stream|event", re.IGNORECASE)
# Operators that only a code generator runs well. Uncompiled, they copy their arguments or make whole score matrices.
_NEED_A_COMPILER = re.compile(r"flex_attention|triton_kernel_wrapper|scan|while_loop|invoke_subgraph")
_CUSTOM_FUNCTION = "autograd_function_apply"


def refusal_of_call() -> str | None:
    """Why no block can run as a graph just now, if none can."""
    if any(GLOBAL_HOOKS):
        return "a hook is registered on all modules"
    if is_differentiated_otherwise():
        return "torch.func, forward-mode AD or compiled autograd is in force"
    if (hooks := current_saved_tensors_hooks()) and "checkpoint" in str(getattr(hooks[0], "__module__", "")):
        return "it is inside PyTorch's own checkpoint"
    return None


def refusal_before_trace(block: nn.Module) -> str | None:
    """Why a block's modules rule capture out, if they do."""
    inner = [module for module in block.modules() if module is not block]
    if any(map(has_sharding_hooks, inner)):
        return "its submodules gather weights of their own"
    if any(map(has_compiled_parts, block.children())):
        return "a part of it is compiled"
    if any(map(_has_library_state, block.modules())):
        return "a library that it calls keeps state that only a wrapper restores"
    return None


def _has_library_state(module: nn.Module) -> bool:
    packages = (kind.__module__.partition(".")[0] for kind in type(module).__mro__)
    return not HOOKED_PACKAGES.isdisjoint(packages) or olmo_core.may_need_replay(module)


def refusal_after_trace(
    block: nn.Module, graph: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler
) -> str | None:
    """From a backend: why the trace of a block must not run, if it must not."""
    reasons = itertools.chain(_python_refusals(compiler), _graph_refusals(block, graph, inputs, compiler))
    return next(reasons, None)


def _python_refusals(compiler: Compiler) -> Iterator[str]:
    users = [code for code in traced_code() if not _is_traceable(code.co_filename)]
    # Dynamo answers PyTorch's own questions itself. A library's helper has been asked only if it was traced.
    asked = {"is_compiling", "is_dynamo_compiling", *(code.co_name for code in traced_code())}
    for code in users if compiler is Compiler.EAGER else ():
        if any(map(_ASKS_IF_COMPILING.fullmatch, asked.intersection(code.co_names))):
            yield f"{_name(code)} asks whether it is being compiled, and so may do something else in a graph"
    for code in users:
        if code.co_name == "backward" and _reads_outside_state(code):
            yield f"{_name(code)} reads Python state, which may change after forward"
    for read in traced_reads():
        if is_compiled_function(read.source) and compiler is Compiler.EAGER:
            yield "it calls a function that torch.compile has compiled"


def _graph_refusals(
    block: nn.Module, graph: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler
) -> Iterator[str]:
    for node in all_calls(graph):
        name = str(node.target)
        if compiler is Compiler.EAGER and node.op == "call_function" and _NEED_A_COMPILER.match(name):
            yield f"it calls {name}, which needs a code generator"
        if _STREAMS.search(name.rpartition(".")[2]) or name.startswith("streams."):
            yield "it uses streams of its own"
        if _is_unread_custom_call(node):
            yield f"nothing reads the result of {name}, so a graph would drop the call"
    if compiler is Compiler.EAGER and any(inputs[at].nbytes > SMALL_BYTES for at in _written_state(graph, inputs)):
        yield "it writes to a large tensor in place, which a graph would copy"
    if any(may_be_symmetric(part) for tensor in tensors_in(inputs) for part in local_tensors(tensor)):
        yield "it uses symmetric memory, which a graph may replace with a copy"
    hooks = (hook for module in block.modules() if module is not block for hook in forward_hooks(module))
    if inner_results(graph) and not all(map(is_own_function, hooks)):
        yield "a hook on one of its submodules keeps a tensor whose gradient a graph would hide"
    if _has_independent_results(graph):
        yield "two of its results have no history in common, so each may get a backward of its own"


def all_calls(graph: fx.GraphModule) -> Iterator[fx.Node]:
    """The calls in a graph and in its subgraphs."""
    bodies = (body for body in graph.modules() if isinstance(body, fx.GraphModule))
    return (node for body in bodies for node in body.graph.nodes if node.op.startswith("call_"))


def has_custom_functions(graph: fx.GraphModule) -> bool:
    """Whether a graph calls an `autograd.Function`."""
    return any(str(node.target) == _CUSTOM_FUNCTION for node in all_calls(graph))


def inner_results(graph: fx.GraphModule) -> list[int]:
    """The positions of a Dynamo graph's results that need a gradient, and that it goes on to compute others from.

    Autograd sees only the part of their gradient that comes from outside the graph.
    """
    results: Any = graph.graph.output_node().args[0]
    feeding = set[fx.Node]()
    for node in reversed(graph.graph.nodes):
        if _needs_gradient(node) and (node in feeding or node in results):
            feeding.update(node.all_input_nodes)
    return [at for at, node in enumerate(results) if node in feeding and _needs_gradient(node)]


def _has_independent_results(graph: fx.GraphModule) -> bool:
    """Whether autograd would let two of a graph's last results free their saves apart. A graph frees all at once."""
    given: Any = graph.graph.output_node().args[0]
    inner = {given[at] for at in inner_results(graph)}
    results = set(filter(_needs_gradient, graph.graph.output_node().all_input_nodes)) - inner
    feeds: dict[fx.Node, set[fx.Node]] = {}  # the results that each node's gradient comes from
    for node in filter(_needs_gradient, reversed(graph.graph.nodes)):
        feeds[node] = {node}.intersection(results).union(*(feeds.get(user, ()) for user in node.users))
    shared = set(map(frozenset, feeds.values()))
    return any(not any({*pair} <= some for some in shared) for pair in itertools.combinations(results, 2))


def _needs_gradient(node: fx.Node) -> bool:
    return node.op != "placeholder" and any(value.requires_grad for value in tensors_in([node.meta.get(EXAMPLE_VALUE)]))


def _written_state(graph: fx.GraphModule, inputs: Sequence[Any]) -> list[int]:
    """The inputs that a graph writes and that need no gradient. A write to an activation costs what its result does."""
    return [at for at in written_inputs(graph.graph) if not inputs[at].requires_grad]


def _is_unread_custom_call(node: fx.Node) -> bool:
    is_operator = "OpOverload" in type(node.target).__name__
    if not is_operator or node.users or str(node.target).startswith(("aten.", "prims.", "_c10d", "c10d", "profiler.")):
        return False
    overloads: Any = [getattr(node.target, name) for name in getattr(node.target, "overloads", list)()] or [node.target]
    return not any(is_mutating(overload) or facts_of(overload).is_effect for overload in overloads)


def _reads_outside_state(code: CodeType) -> bool:
    """Whether the backward of a Function reads more than its arguments and the plain values on its context.

    A graph would take such state as it was before forward. Dynamo guards on each value that forward does not read too.
    """
    if any(read.is_value and "backward" in read.functions and not _is_torchs(read.source) for read in traced_reads()):
        return True
    module = inspect.getmodule(code)
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    values = [vars(module)[name] for name in names if module is not None and name in vars(module)]
    return not all(inspect.ismodule(value) or inspect.isroutine(value) or callable(value) for value in values)


def _is_torchs(source: str) -> bool:
    return bool(re.match(r"G\['(torch|F|__import_torch\w*|__builtins\w*)'\]", source))


def is_own_function(function: Any) -> bool:
    """Whether a function belongs to PyTorch, to recut or to a library that is known to trace faithfully."""
    while isinstance(function, functools.partial):
        function = function.func
    module = f"{getattr(function, '__module__', None) or type(function).__module__}."
    return module.startswith(tuple(f"{package}." for package in TRACEABLE_PACKAGES))


def _is_traceable(file: str) -> bool:
    folders = (folder for name in TRACEABLE_PACKAGES for folder in getattr(sys.modules.get(name), "__path__", ()))
    return any(file.startswith(f"{folder}{os.sep}") for folder in folders)


def _name(code: CodeType) -> str:
    return f"{code.co_name}, at {code.co_filename}:{code.co_firstlineno},"
