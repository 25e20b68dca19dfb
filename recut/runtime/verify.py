"""Runs one step with recompute and one without, each on a copy of the model, and compares all that they leave."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import random
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn

from recut import compat
from recut.backend import backend, inductor_settings
from recut.compat import faking
from recut.options import Compiler, Options, parse_options
from recut.passes.origins import record_origins
from recut.runtime import scope
from recut.runtime.install import apply
from recut.runtime.registry import plans

Backend = Callable[[fx.GraphModule, Sequence[Any]], compat.Compiled]

_DECISIONS = ("topk", "argmax", "argmin", "sort", "argsort", "kthvalue", "max", "min", "multinomial", "randint")
_PLUMBING = frozenset(vars(nn.Module()))
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
# The relative error that another fusion or order of sums may cause, by the narrowest float that a step computes in.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_PACKED_TOLERANCE = 0.1  # for gradients; packing nearly everything brings about half of it
_NOISE = 1e-3  # a gradient this far below the largest may be all rounding, like that of attention's key bias


@dataclass(frozen=True)
class Verified:
    """How many things were compared, and the largest relative error among them. Without `one_graph`, wrappers ran.

    `packed` counts the saves that its graphs packed.
    """

    gradients: int
    buffers: int
    routes: int
    worst_error: float
    one_graph: bool
    packed: int


@dataclass
class _Step:
    """What a step left behind, each under the name that a message gives it."""

    routes: dict[str, Any] = field(default_factory=dict)
    random: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    buffers: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, Any] = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)
    packed: int = 0


def verify(model: nn.Module, inputs: Any, **options: Any) -> Verified:
    """Raises an AssertionError that names the first route, random state, buffer or gradient that recompute changes.

    `inputs` is a tensor, a tuple of arguments or a dict of keywords; `options` are the backend's, and go to `apply`
    if the graph breaks. The reference is stock PyTorch with the same compiler. The model, its inputs and the random
    state stay as they were. Where the model runs collectives, call this on every rank.
    """
    parsed, model = parse_options(options), compat.original_module(model)
    if not isinstance(model, nn.Module):
        raise TypeError(f"verify takes an nn.Module, not a {type(model).__name__}. Wrap the step in one.")
    with _guarding(model):
        # Recompute goes first, so that an impossible budget is not found out by running with none.
        ours, applied = functools.partial(backend, options=options), options if parsed.policy or parsed.budget else {}
        set_up = applied if parsed.reentrant is True else None  # only a wrapper can be reentrant
        try:
            got = _run(model, inputs, ours, set_up)
        except Exception as error:
            if set_up is not None or not faking.is_tracing_failure(error):
                raise
            set_up = applied
            got = _run(model, inputs, ours, set_up)
        # The reference keeps the set-up, idle, since the graphs must break alike for Inductor's draws to agree.
        with scope.entered(region=_Idle(), rederiver=_Idle()):
            expected = _run(model, inputs, _stock(parsed), set_up)
    return _compare(got, expected, one_graph=set_up is None)


class _Idle:
    """A region that never replays. Inside another region, no wrapper or decorator makes one of its own."""

    def effect(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def _ignore(self, notice: Any) -> None:
        pass

    adopt = on_exit = experts_returned = _ignore


def _stock(options: Options) -> Backend:
    if options.compiler is Compiler.EAGER:
        return lambda graph, examples: graph.forward
    return lambda graph, examples: faking.compile_as_stock(graph, examples, inductor_settings(options))


@contextlib.contextmanager
def _guarding(model: nn.Module) -> Iterator[None]:
    """A closure is not copied, so through one a copy can reach the original. That must neither last nor pass."""
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    buffers = {buffer: buffer.clone() for buffer in model.buffers()}
    for parameter in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        reached = [name for name, parameter in model.named_parameters() if parameter.grad is not None]
        written = {name: now for name, now in model.named_buffers() if _error(now, buffers.get(now, now), 0)}
        reached += written
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for buffer in written.values():
            buffer.data.copy_(buffers[buffer])
    if reached:
        raise ValueError(
            f"a copy of the model still uses the original's {reached[0]}, through a closure or a global, so the two "
            "steps cannot be compared. Make that function a method, or give it the module as an argument."
        )


def _run(original: nn.Module, given: Any, compiler: Backend, set_up: Mapping[str, Any] | None) -> _Step:
    """One step on a copy: as one graph, or with breaks and the options in `set_up`, if any, given to `apply`."""
    model, inputs = _copy(original, given)
    if set_up:
        apply(model, **set_up)
    leaves = {path: leaf for path, leaf in _contents(inputs, "inputs") if isinstance(leaf, Tensor)}
    leaves |= model.named_parameters()
    for leaf in leaves.values():
        leaf.grad = None
    step, python_state = _Step(), random.getstate()
    devices = sorted({leaf.device.index for leaf in leaves.values() if leaf.is_cuda})
    compiled = faking.compile_apart(_call, _recording(compiler, model, step), fullgraph=set_up is None)
    try:
        with torch.random.fork_rng(devices), torch.enable_grad():
            outputs = dict(_contents(compiled(model, *_arguments(inputs)), "output"))
            routes = dict(step.routes)  # a wrapper's replay will report its own as well
            _backward([*outputs.values(), *(leaf for _, leaf in _contents(model, ""))])
            step.random = {"the CPU's random state": torch.get_rng_state()}
            step.random |= {f"the random state of cuda:{index}": torch.cuda.get_rng_state(index) for index in devices}
    finally:
        random.setstate(python_state)
    step.outputs = {f"the {path}": leaf.detach() for path, leaf in outputs.items() if isinstance(leaf, Tensor)}
    step.packed = sum(tensor.packed for plan in plans(model) for tensor in plan.saved)
    step.routes, step.buffers = routes, dict(_state(model))
    # Backward reaches the last parameters first, and a wrong gradient spoils all that follow it.
    step.gradients = {f"the gradient of {p}": leaf.grad for p, leaf in reversed(leaves.items()) if leaf.requires_grad}
    return step


def _call(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return model(*args, **kwargs)


def _arguments(inputs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def _copy(model: nn.Module, inputs: Any) -> tuple[nn.Module, Any]:
    """Process groups are shared. A tensor that an earlier step computed is copied without its history."""
    memo: dict[int, Any] = {}
    for _, leaf in _contents((model, inputs), ""):
        if isinstance(leaf, dist.ProcessGroup):
            memo[id(leaf)] = leaf
        elif isinstance(leaf, Tensor) and not leaf.is_leaf:
            memo[id(leaf)] = leaf.detach().clone().requires_grad_()
    try:
        return copy.deepcopy((model, inputs), memo)
    except (TypeError, RuntimeError, AssertionError) as error:
        raise TypeError(
            f"verify runs on copies, and copy.deepcopy cannot make one: {error}. "
            "Verify the model before it is sharded, or give that part a __deepcopy__."
        ) from error


def _contents(root: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The tensors, numbers and other leaves that an object holds, each with its first path."""
    todo, seen = [(name, root)], set()
    while todo:
        path, item = todo.pop()
        if not isinstance(item, int | float):
            if id(item) in seen or isinstance(item, _CODE):
                continue
            seen.add(id(item))
        if isinstance(item, nn.Module):
            members = [*item.named_buffers(recurse=False), *item.named_children()]
            members += [(key, value) for key, value in vars(item).items() if key not in _PLUMBING and not _is_ours(key)]
            todo += [(f"{path}.{key}".lstrip("."), value) for key, value in reversed(members)]
        elif isinstance(item, Mapping | list | tuple):
            pairs = item.items() if isinstance(item, Mapping) else enumerate(item)
            todo += reversed([(f"{path}[{key!r}]", value) for key, value in pairs])
        elif hasattr(item, "__dict__") and not isinstance(item, Tensor | dist.ProcessGroup):
            todo += [(f"{path}.{key}", value) for key, value in reversed(vars(item).items())]
        else:
            yield path, item


def _is_ours(attribute: str) -> bool:
    """Whether a module's attribute is where `apply` or the decorator keeps its set-up."""
    return attribute == "forward" or attribute.startswith("_recut")


def _state(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """All that a step's effects can write: buffers, attributes, generators, and vectors that are updated by hand."""
    buffers = dict(model.named_buffers())
    by_hand = [(path, p) for path, p in model.named_parameters() if not p.requires_grad and p.dim() < 2]
    for path, leaf in [*_contents(model, ""), *by_hand]:
        if isinstance(leaf, torch.Generator):
            yield f"the random state of {path}", leaf.get_state()
        elif isinstance(leaf, Tensor | int | float):
            kind = "buffer" if path in buffers else "attribute"
            yield f"the {kind} {path}", leaf.detach() if isinstance(leaf, Tensor) else leaf


def _backward(candidates: Sequence[Any]) -> None:
    """Differentiates every result, and any loss left on a module. Ones would hide errors that sum to zero."""
    results = [leaf for leaf in candidates if isinstance(leaf, Tensor) and leaf.grad_fn is not None]
    if not results:
        raise ValueError("nothing that the model returns needs a gradient, so there is no step to verify.")
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(r.shape, generator=generator).to(r) if r.dim() else torch.ones_like(r) for r in results]
    torch.autograd.backward(results, weights)


def _recording(compiler: Backend, model: nn.Module, step: _Step) -> Backend:
    """A backend whose graphs also return their routes, which go to `step`."""

    @functools.wraps(backend)  # so that regions leave only marks, which the stock compilers pass over
    def compile_graph(graph: fx.GraphModule, examples: Sequence[Any]) -> compat.Compiled:
        origins, routes = record_origins(graph, examples, [model]), {}
        for node in graph.graph.nodes:
            if isinstance(value := node.meta.get("example_value"), Tensor):
                step.dtypes.add(value.dtype)
                if value.dtype is torch.int64 and _is_decision(node) and (origin := origins.of(node)):
                    module = origins.calls[origin.call].path if origin.call >= 0 else "the model"
                    routes[node] = f"in {module} ({origin.source})"
        output = graph.graph.output_node()
        results = compat.tree_leaves(output.args)
        output.args = ((*results, *routes),)
        graph.recompile()
        run, count, places = compiler(graph, examples), len(results), list(routes.values())

        def recorded(*args: Any) -> Sequence[Any]:
            returned = run(*args)
            for place, route in zip(places, returned[count:], strict=True):
                step.routes[f"route {len(step.routes)}, {place},"] = route
            return returned[:count]

        return recorded

    return compile_graph


def _is_decision(node: fx.Node) -> bool:
    """Whether a node is the result of a choice among scores or of a draw, or one of several such results."""
    names = [getattr(call.target, "__name__", call.target) for call in (node, *node.all_input_nodes[:1])]
    several = names[0] == "getitem" and not isinstance(node.all_input_nodes[0].meta.get("example_value"), Tensor)
    return node.op != "placeholder" and names[several] in _DECISIONS


def _compare(got: _Step, expected: _Step, one_graph: bool) -> Verified:
    """Causes come before their effects: a changed route or draw changes all the rest."""
    tolerance = max(_TOLERANCES.get(dtype, 0.0) for dtype in {torch.float64, *expected.dtypes})
    sizes = [_magnitude(gradient) for gradient in expected.gradients.values() if gradient is not None]
    noise = _NOISE * max(filter(math.isfinite, sizes), default=0.0)
    errors = {}
    for kind in ("routes", "random", "outputs", "buffers", "gradients"):
        ours, theirs = getattr(got, kind), getattr(expected, kind)
        for name in theirs | ours:
            pair = ours.get(name), theirs.get(name)
            errors[name] = _error(*pair, noise if kind == "gradients" else 0.0), pair
    limits = dict.fromkeys(errors, tolerance) | dict.fromkeys(got.gradients if got.packed else (), _PACKED_TOLERANCE)
    if wrong := [name for name, (error, _) in errors.items() if not error <= limits[name]]:
        (error, pair), tolerance = errors[wrong[0]], limits[wrong[0]]
        how = f"its relative error is {error:.2g}, over {tolerance:g}" if error < math.inf else _contrast(*pair)
        more = f" {len(wrong) - 1} more of the {len(errors)} things compared differ too." if len(wrong) > 1 else ""
        raise AssertionError(f"{wrong[0]} differs with recompute: {how}.{more}")
    worst = max(error for error, _ in errors.values())
    buffers = sum(name.startswith("the buffer") for name in expected.buffers)
    return Verified(len(sizes), buffers, len(expected.routes), worst, one_graph, got.packed)


def _error(got: Any, expected: Any, floor: float) -> float:
    """The relative error of floats, against a magnitude of at least `floor`. Any other difference is infinite."""
    if not isinstance(got, Tensor) or not isinstance(expected, Tensor):
        if isinstance(got, float) and isinstance(expected, float):
            return _error(torch.tensor(got, dtype=torch.float64), torch.tensor(expected, dtype=torch.float64), floor)
        return 0.0 if type(got) is type(expected) and got == expected else math.inf
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return math.inf
    got, expected = got.to_dense(), expected.to_dense()
    differs = _differs(got, expected)
    if not differs.any():
        return 0.0
    if not (got.is_floating_point() or got.is_complex()):
        return math.inf
    error = _magnitude((got - expected).where(differs, 0))
    magnitude = max(_magnitude(expected.nan_to_num(0, 0, 0)), floor)
    return error / magnitude if magnitude and math.isfinite(error) else math.inf


def _differs(got: Tensor, expected: Tensor) -> Tensor:
    return (got != expected) & ~(got.isnan() & expected.isnan())


def _magnitude(tensor: Tensor) -> float:
    """The root mean square."""
    return float(torch.linalg.vector_norm(tensor.to_dense().abs().double())) / math.sqrt(max(1, tensor.numel()))


def _contrast(got: Any, expected: Any) -> str:
    def show(value: Any) -> str:
        return f"{value.dtype}{list(value.shape)}" if isinstance(value, Tensor) else repr(value)

    if not isinstance(got, Tensor) or show(got) != show(expected):
        return f"it is {show(got)}, and {show(expected)} without"
    got, expected = got.to_dense(), expected.to_dense()
    places = _differs(got, expected).nonzero()
    at = tuple(places[0].tolist())
    first = f"at {list(at)} it is {got[at].item()}, and {expected[at].item()} without"
    return f"{first}; {len(places)} of {got.numel()} elements differ"
