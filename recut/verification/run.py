"""Runs one step as training will, and one with recompute off, and compares all that they leave."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn

from recut import scope
from recut.api import apply
from recut.backend import backend
from recut.backend.entry import NoRecompute, compiler_options
from recut.compat import faking, recompiling
from recut.compat.aliases import tree_leaves
from recut.compat.compilers import CompiledFn
from recut.compat.dynamo import original_module
from recut.compat.meta import EXAMPLE_VALUE
from recut.compat.modes import ObserverMode
from recut.compat.recompiling import CompileCall
from recut.errors import ReplayError
from recut.integrations import olmo_core
from recut.options import Compiler, Options, add_options, parse_options
from recut.passes.origins import record_origins
from recut.passes.pipeline import inductor_settings
from recut.registry import plans
from recut.runtime.capture.blocks import calls_captured
from recut.runtime.replay.wrapper import calls_wrapped
from recut.runtime.setup.install import applied_options
from recut.save_methods import SAVE_METHODS
from recut.verification import isolation
from recut.verification.ranks import RankMonitor
from recut.verification.results import StepResults, compare, contents, local_copy, local_part, model_state

Backend = Callable[[fx.GraphModule, Sequence[Any]], CompiledFn]

_DECISIONS = ("topk", "argmax", "argmin", "sort", "argsort", "kthvalue", "max", "min", "multinomial", "randint")
_COMPILER_OPTIONS = ("compiler", "inductor", "mode")


@dataclass(frozen=True)
class Verified:
    """What `recut.verify` compared."""

    gradients: int  # how many of each were compared
    buffers: int
    routes: int
    worst_error: float  # the largest relative error among them
    one_graph: bool  # the step was one graph, with no wrapper
    packed: int  # how many saves its graphs packed


@dataclass(frozen=True)
class _RunConfig:
    """How a step is run."""

    outer: CompileCall | None  # the torch.compile call around the whole model
    inner: Mapping[str, Any] | None  # options that join its own torch.compile calls; None leaves those out
    applied: Mapping[str, Any] | None = None  # options for `apply`, in place of the model's own set-up


def verify(model: nn.Module, inputs: Any, **options: Any) -> Verified:
    """Raises an AssertionError that names the first route, random state, buffer or gradient that recompute changes.

    `inputs` is a tensor, a tuple of arguments or a dict of keywords. A model that is set up or compiled runs that way.
    For any other, `options` are the backend's, and go to `apply` if the graph breaks. The reference is stock PyTorch
    with the same compiler. The model, its inputs and the random state stay as they were. Where the model runs
    collectives, call this on every rank; all get one verdict. See docs/options.md.
    """
    root = original_module(model)
    if not isinstance(root, nn.Module):
        raise TypeError(f"verify takes an nn.Module, not a {type(root).__name__}. Wrap the step in one.")
    ranks = RankMonitor(leaf for _, leaf in contents(root, "") if isinstance(leaf, dist.ProcessGroup))
    with ranks.together():
        # Recompute goes first, so that an impossible budget is not found out by running with none.
        config, got = _run_as_training(model, inputs, options)
        ranks.largest(0)
        expected = _run(root, inputs, config, got)
        if ranks.largest(_masks_may_differ(got, expected)):
            got, expected = _run_with_same_masks(root, inputs, config)
        worst = ranks.largest(compare(got, expected))
    gradients = sum(gradient is not None for gradient in expected.gradients.values())
    buffers = sum(name.startswith("the buffer") for name in expected.buffers)
    return Verified(gradients, buffers, len(expected.routes), worst, got.one_graph, got.packed)


def _run_as_training(model: nn.Module, inputs: Any, options: Mapping[str, Any]) -> tuple[_RunConfig, StepResults]:
    """The step with recompute, and how it was run: as the model is set up or compiled, or else as one graph."""
    parsed, root = parse_options(options), original_module(model)
    calls, own = isolation.compile_calls(model), applied_options(root)
    uses_backend = any(call.backend is backend for call in calls)
    applied = options if (parsed.policy or parsed.budget) and parsed not in own else None
    if uses_backend or not options or parsed in own or (own and calls):
        outer = recompiling.compile_call(model)
        inner = {name: options[name] for name in _COMPILER_OPTIONS if name in options}
        if outer is not None and outer.backend is backend and parsed.reentrant is not True:
            config = _RunConfig(_with_options(outer, options), inner)
        else:
            config = _RunConfig(outer and _with_options(outer, inner), inner, applied)
        got = _run(root, inputs, config)
        # `recut.checkpoint` and the decorator show only when they run.
        if uses_backend or own or got.has_wrappers or got.has_captured_blocks:
            return config, got
    config = _RunConfig(CompileCall(backend, {"options": options}, fullgraph=True, dynamic=False), None)
    if not (applied and parsed.reentrant is True):  # only a wrapper can be reentrant
        try:
            return config, _run(root, inputs, config)
        except Exception as error:
            if not faking.is_tracing_failure(error):
                raise
    config = _RunConfig(CompileCall(backend, {"options": options}, fullgraph=False, dynamic=False), None, applied)
    return config, _run(root, inputs, config)


def _with_options(call: CompileCall, options: Mapping[str, Any]) -> CompileCall:
    """A call of recut's backend in which these options take precedence; any other call as it is."""
    if call.backend is not backend:
        return call
    own = {**call.keywords.get("options", {}), **{key: arg for key, arg in call.keywords.items() if key == "mode"}}
    kept = {name: value for name, value in own.items() if "compiler" not in options or name not in _COMPILER_OPTIONS}
    return dataclasses.replace(call, keywords={"options": {**kept, **options}})


def _masks_may_differ(got: StepResults, expected: StepResults) -> bool:
    """On a GPU, Inductor's numbers for one seed depend on fusion, so even two forwards may draw different masks."""
    with contextlib.suppress(AssertionError):
        compare(got, expected, ("routes", "outputs", "buffers") if got.draws_on_gpu else ())
        return False
    return True


def _run_with_same_masks(model: nn.Module, inputs: Any, config: _RunConfig) -> tuple[StepResults, StepResults]:
    """Both steps again, with draws that fusion cannot change. That would hide a mask drawn again, so it checks."""
    with recompiling.draws_independent_of_fusion() as draws:
        got = _run(model, inputs, config)
        if draws.in_backward and len(draws.algorithms) > 1:
            raise AssertionError(
                "a random mask differs with recompute: backward draws it again, and Inductor's kernels for this "
                'model derive different numbers from one seed. Compile with backend="recut", which saves the mask.'
            )
        return got, _run(model, inputs, config, got)


def _run(original: nn.Module, given: Any, config: _RunConfig, reference_for: StepResults | None = None) -> StepResults:
    """One step, which leaves no trace. With `reference_for`, it has no recompute."""
    is_reference = reference_for is not None
    if config.applied and isolation.is_sharded(original) and applied_options(original):
        raise TypeError("verify cannot copy a sharded model to replace its set-up. Drop the options.")
    compilers, inner = _Compilers(is_reference), config.inner
    again = None if inner is None else lambda call: compilers.get(_with_options(call, inner))
    with isolation.isolated(original, given, again) as (model, inputs), contextlib.ExitStack() as context:
        compilers.models.append(model)
        if config.applied:
            apply(model, **config.applied)
        if is_reference:
            # It keeps the set-up, idle, since the graphs must break alike for Inductor's draws to agree.
            context.enter_context(scope.entered(region=NoRecompute(), rederiver=NoRecompute()))
            context.enter_context(_Dtypes(compilers.outcome))
            olmo_core.prepare_without_recompute(model)
        call: Callable[..., Any] = model
        if config.outer is not None and inner is not None:
            call = compilers.get(config.outer)(model)
        elif config.outer is not None:
            own = compilers.backend_for(config.outer)
            compiled = faking.compile_apart(_call, own, config.outer.fullgraph, **_shown_keywords(config.outer))
            call = lambda *args, **kwargs: compiled(model, args, kwargs)  # noqa: E731
        # Under a budget, the first call is recorded, and the second is the first to follow the plan.
        has_budget = inner is not None and any(options.budget for options in applied_options(model))
        compilers.outcome.unread = reference_for.unread if reference_for else ()
        _train(call, model, inputs, compilers.outcome, calls=2 if has_budget else 1)
        outer = config.outer or recompiling.in_place_call(original)
    outcome = compilers.outcome
    outcome.one_graph = not (outcome.has_wrappers or outcome.has_captured_blocks) and compilers.is_whole(outer)
    if (reference_for or outcome).has_captured_blocks:  # those report no routes, so the two lists would not line up
        outcome.routes = {}
    return outcome


def _train(call: Callable[..., Any], model: nn.Module, inputs: Any, outcome: StepResults, calls: int) -> None:
    leaves = {path: leaf for path, leaf in contents(inputs, "inputs") if isinstance(leaf, Tensor)}
    for leaf in (*leaves.values(), *model.parameters()):
        leaf.grad = None
    devices = sorted({leaf.device.index for leaf in (*leaves.values(), *model.parameters()) if leaf.is_cuda})
    (args, kwargs), wrapped, captured = _arguments(inputs), calls_wrapped(), calls_captured()
    before = [torch.cuda.get_rng_state(index) for index in devices]
    for _ in range(calls):
        earlier = {id(leaf): leaf for _, leaf in contents(model, "")}
        outcome.routes.clear()
        with torch.enable_grad():
            outputs = _read_outputs(call(*args, **kwargs), outcome)
            routes = dict(outcome.routes)  # a wrapper's replay will report its own as well
            try:
                _backward([*outputs.values(), *(leaf for _, leaf in contents(model, "") if id(leaf) not in earlier)])
            except ReplayError as error:
                if not error.is_after_backward:
                    raise
                outcome.refusal = str(error)  # the comparison can still name the first gradient that is wrong
    after = {f"the random state of cuda:{index}": torch.cuda.get_rng_state(index) for index in devices}
    outcome.random = {"the CPU's random state": torch.get_rng_state(), **after}
    outcome.draws_on_gpu = not all(map(torch.equal, before, after.values()))
    outcome.outputs = {f"the {path}": local_copy(leaf) for path, leaf in outputs.items() if isinstance(leaf, Tensor)}
    outcome.packed = sum(tensor.packed for plan in plans(model) for tensor in plan.saved)
    outcome.has_wrappers, outcome.has_captured_blocks = calls_wrapped() > wrapped, calls_captured() > captured
    methods = [SAVE_METHODS[save.save_method] for plan in plans(model) for save in plan.saved if save.save_method]
    methods += [method for own in applied_options(model) if not own.budget for method in own.save_methods]
    outcome.lossy_tolerance = max((method.tolerance for method in methods), default=0.0)
    outcome.routes, outcome.buffers = routes, {name: local_copy(value) for name, value in model_state(model)}
    # Backward reaches the last parameters first, and a wrong gradient spoils all that follow it.
    trained = [(path, leaf) for path, leaf in (*leaves.items(), *model.named_parameters()) if leaf.requires_grad]
    outcome.gradients = {f"the gradient of {path}": local_part(leaf.grad) for path, leaf in reversed(trained)}


def _read_outputs(result: Any, outcome: StepResults) -> dict[str, Any]:
    """A result's contents by path. What the `outputs` option made None is left out of the reference's as well."""
    found = dict(contents(result, "output"))
    outcome.unread = outcome.unread or tuple(path for path, leaf in found.items() if leaf is None)
    inside = tuple(f"{path}{step}" for path in outcome.unread for step in ".[")
    return {path: leaf for path, leaf in found.items() if path not in outcome.unread and not path.startswith(inside)}


def _call(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return model(*args, **kwargs)


def _arguments(inputs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def _backward(candidates: Sequence[Any]) -> None:
    """Differentiates every result, and any loss left on a module. Ones would hide errors that sum to zero."""
    results = [leaf for leaf in candidates if isinstance(leaf, Tensor) and leaf.grad_fn is not None]
    if not results:
        raise ValueError("nothing that the model returns needs a gradient, so there is no step to verify.")
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(r.shape, generator=generator).to(r) if r.dim() else torch.ones_like(r) for r in results]
    torch.autograd.backward(results, weights)


class _Compilers:
    """Stands in for torch.compile during one step. Its graphs report to `outcome`."""

    def __init__(self, is_reference: bool) -> None:
        self.outcome, self.models, self._is_reference = StepResults(), list[nn.Module](), is_reference
        self._made: list[tuple[CompileCall, Callable[[Any], Any]]] = []
        self._graphs = 0

    def get(self, call: CompileCall) -> Callable[[Any], Any]:
        """Equal calls share a compiler, so that identical blocks share their graphs."""
        if all(known != call for known, _ in self._made):
            own, keywords = self.backend_for(call), _shown_keywords(call)
            self._made.append((call, recompiling.compiler_apart(own, call.fullgraph, call.dynamic, **keywords)))
        return next(compiler for known, compiler in self._made if known == call)

    def is_whole(self, outer: CompileCall | None) -> bool:
        """After the step: whether the model was one graph."""
        return outer is not None and (outer.fullgraph or self._graphs == 1)

    def backend_for(self, call: CompileCall) -> Backend:
        def compile_graph(graph: fx.GraphModule, examples: Sequence[Any], **_: Any) -> CompiledFn:
            self._graphs += 1
            values = (node.meta.get(EXAMPLE_VALUE) for node in graph.graph.nodes)
            self.outcome.dtypes.update(value.dtype for value in values if isinstance(value, Tensor))
            compiler: Backend = functools.partial(call.backend, **call.keywords)
            if call.backend is not backend:
                return compiler(graph, examples)
            if self._is_reference:
                options = compiler_options(parse_options(call.keywords["options"]))
                for own in applied_options(self.models[0]):
                    options = add_options(compiler_options(own), options)
                compiler = _stock(options)
            return _with_routes(compiler, graph, examples, self.models, self.outcome)

        # A region asks which backend traces it. For recut's it leaves only marks, which stock compilers pass over.
        if call.backend is backend or (self._is_reference and call.fullgraph):
            return functools.wraps(backend)(compile_graph)
        vars(compile_graph)["compiler_fn"] = call.backend
        return compile_graph


def _shown_keywords(call: CompileCall) -> Mapping[str, Any]:
    """A block that recut's backend would compile is captured, and takes its compiler from these."""
    return call.keywords if call.backend is backend else {}


def _stock(options: Options) -> Backend:
    if options.compiler is Compiler.EAGER:
        return lambda graph, examples: graph.forward
    return lambda graph, examples: faking.compile_as_stock(graph, examples, inductor_settings(options))


class _Dtypes(ObserverMode):
    """Notes the dtypes that uncompiled code computes in, which set the tolerance."""

    def __init__(self, outcome: StepResults) -> None:
        super().__init__()
        self._dtypes = outcome.dtypes

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            self._dtypes.add(result.dtype)
        return result


def _with_routes(
    compiler: Backend, graph: fx.GraphModule, examples: Sequence[Any], models: Sequence[nn.Module], outcome: StepResults
) -> CompiledFn:
    """Compiles a graph so that it also returns its routes, which go to `outcome`."""
    origins, routes = record_origins(graph, examples, models), {}
    for node in graph.graph.nodes:
        is_index = getattr(node.meta.get(EXAMPLE_VALUE), "dtype", None) is torch.int64
        if is_index and _is_decision(node) and (origin := origins.of(node)):
            module = origins.calls[origin.call].path if origin.call >= 0 else "the model"
            routes[node] = f"in {module} ({origin.source})"
    output = graph.graph.output_node()
    results = tree_leaves(output.args)
    output.args = ((*results, *routes),)
    graph.recompile()
    run, count, places = compiler(graph, examples), len(results), list(routes.values())

    def recorded(*args: Any) -> Sequence[Any]:
        returned = run(*args)
        for place, route in zip(places, returned[count:], strict=True):
            outcome.routes[f"route {len(outcome.routes)}, {place},"] = route
        return returned[:count]

    return recorded


def _is_decision(node: fx.Node) -> bool:
    """Whether a node is the result of a choice among scores or of a draw, or one of several such results."""
    names = [getattr(call.target, "__name__", call.target) for call in (node, *node.all_input_nodes[:1])]
    several = names[0] == "getitem" and not isinstance(node.all_input_nodes[0].meta.get(EXAMPLE_VALUE), Tensor)
    return node.op != "placeholder" and names[1 if several else 0] in _DECISIONS
