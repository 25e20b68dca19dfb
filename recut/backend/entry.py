"""What Dynamo calls for one of our graphs: finds the compile that suits the scope, and reports to its wrapper."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from recut import scope
from recut.backend.call_site import WeakCallSite
from recut.backend.settings import GraphSettings
from recut.backend.variants import CompiledGraph
from recut.compat.compilers import CompiledFn
from recut.compat.dynamo import current_shape_env, written_inputs
from recut.options import Options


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


class _Chosen(NamedTuple):
    """The compile that serves one scope."""

    settings: GraphSettings
    compiled: CompiledFn
    options: Options | None  # the set-up's, held so that no other object takes the id in the scope's key


def _scope_key() -> object:
    """All of the present scope that a graph's settings depend on."""
    call = scope.current.model_call
    return call and (id(call.options), call.entry), scope.current.region is not None


class GraphEntry:
    """The callable that Dynamo holds for one graph.

    Dynamo shares a graph among like modules, whatever their set-up, so this reads the scope at every call.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        site: WeakCallSite,
        first: tuple[GraphSettings, CompiledFn],
        resolve: Callable[[], GraphSettings],
        build: Callable[[GraphSettings, Sequence[Any]], CompiledFn],
    ) -> None:
        self._resolve, self._build = resolve, build
        self._written = written_inputs(graph.graph)
        self._compiles = [first]
        self._chosen: dict[object, _Chosen] = {}
        self._remember(*first)
        if isinstance(first[1], CompiledGraph):
            first[1].models.update(site.get().modules[:1])

    def _remember(self, settings: GraphSettings, compiled: CompiledFn) -> _Chosen:
        call = scope.current.model_call
        chosen = self._chosen[_scope_key()] = _Chosen(settings, compiled, call.options if call else None)
        return chosen

    def _choose(self, args: Sequence[Any]) -> _Chosen:
        if (chosen := self._chosen.get(_scope_key())) is not None:
            return chosen
        settings = self._resolve()
        return self._remember(settings, self._compiled_for(settings, args))

    def _compiled_for(self, settings: GraphSettings, args: Sequence[Any]) -> CompiledFn:
        compiled = next((compiled for known, compiled in self._compiles if known == settings), None)
        if compiled is None:
            self._compiles.append((settings, compiled := self._build(settings, args)))
        return compiled

    def __call__(self, *args: Any) -> Sequence[Any]:
        if current_shape_env() is not None:  # DDP's optimizer calls its pieces on fake tensors while it compiles
            return self._compiles[0][1](*args)
        if isinstance(scope.current.region, NoRecompute):
            return self._compiled_for(GraphSettings(compiler_options(self._compiles[0][0].options)), args)(*args)
        settings, compiled, _ = self._choose(args)
        now = scope.current
        if now.model_call is not None and isinstance(compiled, CompiledGraph):
            compiled.models.add(now.model_call.model)
        run = compiled if now.region is None else functools.partial(now.region.run_graph, compiled, self._written)
        if now.budget is None:
            return run(*args)
        peak_bytes = compiled.peak_bytes if isinstance(compiled, CompiledGraph) else None
        return now.budget.run_graph(run, args, peak_bytes, settings.holds_budget)
