"""What Dynamo calls for one of our graphs: finds the compile that suits the scope, and reports to its wrapper."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from recut import scope
from recut.backend.call_site import locate_call_site
from recut.backend.compile import DynamoGraph
from recut.backend.settings import GraphSettings, resolve_settings
from recut.backend.variants import CompiledGraph
from recut.compat.compilers import CompiledFn
from recut.compat.dynamo import current_shape_env, written_inputs
from recut.compat.nodes import bind_sizes_read_from_inputs
from recut.compat.recompiling import copy_backend_options, on_recompile_limit
from recut.compat.returned import guarded_training_flag
from recut.options import Options
from recut.passes.origins import record_origins
from recut.passes.rewrites.causal_masks import drop_causal_masks


class NoRecompute:
    """A region that never replays. Inside another region, no wrapper or decorator makes one of its own."""

    def effect(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def _ignore(self, notice: Any) -> None:
        pass

    adopt = on_exit = experts_returned = _ignore


def compiler_options(options: Options) -> Options:
    """Only the options that choose and configure the compiler."""
    return Options(compiler=options.compiler, inductor=options.inductor, mode=options.mode)


class GraphEntry:
    """The callable that Dynamo holds for one graph.

    Dynamo shares a graph among like modules, whatever their set-up, so this reads the scope at every call.
    """

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any], options: Options) -> None:
        """It is made by the backend, and compiles the graph for the present scope."""
        bind_sizes_read_from_inputs(graph.graph)
        site, step = locate_call_site(graph), scope.current.model_call
        if options.outputs is not None and not all(map(guarded_training_flag, site.modules[:1])):
            options = dataclasses.replace(options, outputs=None)
        origins = record_origins(graph, inputs, (*([step.model] if step else ()), *site.modules))
        self._source = DynamoGraph(graph, inputs, origins)
        self._resolve = functools.partial(resolve_settings, graph, site, origins, options)
        settings = self._resolve()
        drop_causal_masks(graph, reads_inputs=bool(settings.options.allowed_rewrites))
        first = self._source.build(settings, inputs)
        copy_backend_options()
        self._written, self._compiles = written_inputs(graph.graph), [(settings, first)]
        # By scope. Each holds the options of its set-up, so that no other object takes the id in its key.
        self._chosen = {_scope_key(): (settings, first, step and step.options)}
        if isinstance(first, CompiledGraph):
            first.models.update(site.modules[:1])
            # A set-up from `recut.apply` falls back on wrappers, unless other ranks go on with their graphs.
            if (options.budget and settings.options.budget) or first.groups:
                on_recompile_limit(first.refuse_uncompiled)

    def _compiled_for(self, settings: GraphSettings) -> CompiledFn:
        compiled = next((compiled for known, compiled in self._compiles if known == settings), None)
        if compiled is None:
            self._compiles.append((settings, compiled := self._source.build(settings)))
        return compiled

    def __call__(self, *args: Any) -> Sequence[Any]:
        now = scope.current
        if current_shape_env() is not None:  # DDP's optimizer calls its pieces on fake tensors while it compiles
            return self._compiles[0][1](*args)
        if isinstance(now.region, NoRecompute):
            return self._compiled_for(GraphSettings(compiler_options(self._compiles[0][0].options)))(*args)
        if (key := _scope_key()) not in self._chosen:
            settings = self._resolve()
            self._chosen[key] = settings, self._compiled_for(settings), now.model_call and now.model_call.options
        settings, compiled, _ = self._chosen[key]
        if now.model_call is not None and isinstance(compiled, CompiledGraph):
            compiled.models.add(now.model_call.model)
        run = compiled if now.region is None else functools.partial(now.region.run_graph, compiled, self._written)
        if now.budget is None:
            return run(*args)
        peak_bytes = compiled.peak_bytes if isinstance(compiled, CompiledGraph) else None
        return now.budget.run_graph(run, args, peak_bytes, settings.holds_budget)


def _scope_key() -> object:
    """All of the present scope that a graph's settings depend on."""
    call = scope.current.model_call
    return call and (id(call.options), call.entry), scope.current.region is not None
