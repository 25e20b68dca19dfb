"""Traces a chain of recorded calls, and rewrites it as `tile_loss` would a graph."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from recut.compat.aliases import tree_leaves
from recut.compat.deferring import Symbols, with_joint_graph
from recut.ir.graph import PRODUCTS, Alternative, Graph, Op
from recut.ir.sizes import Size, evaluate, total
from recut.options import SKIP_ROWS, TILE_LOSS, Compiler, Options
from recut.partitioner.planner import make_plan
from recut.passes.alternatives import offer_alternatives
from recut.passes.drafts import JointStep
from recut.passes.emit.graphs import emit
from recut.passes.heads.head import find_heads
from recut.passes.loops.loop import is_loop, set_tiles
from recut.passes.lower import lower
from recut.passes.origins import Origins
from recut.passes.rewrites.tile_loss import SKIPS_IN_EVERY_LOOP, loss_decompositions, loss_sites
from recut.passes.size_nodes import take_sizes_from_symbols
from recut.runtime.deferred.calls import RecordedCall
from recut.runtime.deferred.traces import traced

_UNPLANNED_COPIES = 3  # with no budget to say, a tile's temporaries may take this many copies of the head's input
_LEAST_TILE_BYTES = 128 << 10  # even a CPU takes longer to launch a smaller tile's kernels than to run them
# With this many rows, a product hides the pass over its weight. On a CPU, more would only push a tile out of the cache.
_ENOUGH_ROWS, _ENOUGH_CPU_ROWS = 4096, 256
_OPTIONS = Options(compiler=Compiler.EAGER, rewrites=(TILE_LOSS,))


class TileSettings(NamedTuple):
    """How one head's losses are to run."""

    model: Callable[[], nn.Module | None]  # a weak reference
    device: torch.device
    skips_rows: bool
    fuses: bool  # Inductor generates a tile's kernels
    room_bytes: int | None  # how much more than the least the plan lets a tile take; None with no budget
    outer_hooks: object  # the saved-tensor hooks that were in force as the model's call began


@dataclass(frozen=True)
class _TiledGraphs:
    """The two passes of a chain, with loops over tiles. Each takes the number of tiles first."""

    forward: fx.GraphModule  # takes the operands and the symbols; gives the results, and then the saves
    backward: fx.GraphModule  # takes the saved numbers, the saved tensors, and the tangents that are needed
    result_count: int
    untiled: Graph  # whose alternatives are the tile counts
    replays: bool  # backward computes the logits again
    between_bytes: Size  # what backward allocates on the way to the gradients, besides a tile's temporaries


@dataclass(frozen=True)
class TiledChain:
    """A chain's graphs, with the sizes and the tiles of one call."""

    graphs: _TiledGraphs
    settings: TileSettings
    sizes: Mapping[str, int]
    alternative: Alternative
    fewest_tiles: int  # fewer would be no faster

    @property
    def tile_bytes(self) -> int:
        """What one tile's temporaries take."""
        return _most_scratch_bytes(_ops_of(self.alternative), self.sizes)

    @property
    def skips(self) -> bool:
        """Whether its forward skips rows."""
        return (SKIP_ROWS, SKIPS_IN_EVERY_LOOP) in self.alternative.along

    @property
    def made_bytes(self) -> int:
        """All that it makes in both passes, besides a tile's temporaries."""
        graph = self.graphs.untiled
        values = *graph.values, *self.alternative.values
        return sum(
            evaluate(values[value].bytes, self.sizes) for op in _ops_of(self.alternative) for value in op.outputs
        )

    @property
    def whole_flops(self) -> int:
        return sum(evaluate(op.flops, self.sizes) for op in self.graphs.untiled.ops if op.work in PRODUCTS)

    def grown(self, room_bytes: int) -> TiledChain:
        """The chain in the fewest tiles that are of use and take at most that many more bytes."""
        if room_bytes <= 0 or self.alternative.tiles <= self.fewest_tiles:
            return self
        graph = self.graphs.untiled
        chosen = choose_tiles(graph, self.tile_bytes + room_bytes, self.sizes, self.fewest_tiles)
        return dataclasses.replace(self, alternative=graph.alternatives[chosen])

    def whole_bytes(self, with_backward: bool) -> int:
        """The most that the chain could take with no tiles."""
        graph = self.graphs.untiled
        made = (value for op in graph.ops if with_backward or not op.backward for value in op.outputs)
        return evaluate(_total_bytes(graph, made), self.sizes)

    def scratch_bytes(self) -> tuple[int, int]:
        """The most that forward and backward each allocate, besides their results."""
        ops = _ops_of(self.alternative)
        forward_bytes = _most_scratch_bytes((op for op in ops if not op.backward), self.sizes)
        tile_bytes = _most_scratch_bytes((op for op in ops if op.backward or self.graphs.replays), self.sizes)
        return forward_bytes, tile_bytes + evaluate(self.graphs.between_bytes, self.sizes)


def tile_chain(call: RecordedCall, settings: TileSettings) -> TiledChain | str:
    """The chain that ends in a call in its smallest tiles, or the reason why it has no tiled form."""
    hidden, weights = zip(*(link.own_operands[:2] for link in call.chain if not link.sources), strict=True)
    # A tile's width cannot be a symbol, so each shape of a weight has its own traces.
    key = settings.skips_rows, settings.fuses, *(one.layout.shape for one in weights), *(one.kind for one in call.chain)
    arguments = [(link, link.arguments) for link in call.chain], [(one, one.layout) for one in call.operands]
    graphs, sizes = traced(key, arguments, functools.partial(_trace_chain, settings))
    if isinstance(graphs, str):
        return graphs
    input_bytes = max(one.held.nbytes for one in hidden)
    if settings.room_bytes is None:
        limit_bytes = tile_limit_bytes(_UNPLANNED_COPIES * input_bytes, max(one.held.nbytes for one in weights))
    else:
        limit_bytes = tile_limit_bytes(input_bytes, sum(one.held.nbytes for one in weights if one.layout.requires_grad))
    chosen = choose_tiles(graphs.untiled, limit_bytes, sizes)
    fewest = math.prod(hidden[0].layout.shape[:-1]) // (_ENOUGH_CPU_ROWS if hidden[0].held.is_cpu else _ENOUGH_ROWS)
    return TiledChain(graphs, settings, sizes, graphs.untiled.alternatives[chosen], fewest)


def tile_limit_bytes(input_bytes: int, gradient_bytes: int) -> int:
    """The most that a tile's temporaries take in a step with no plan yet, which must have the lowest peak.

    Every plan holds as much as the head's input, and as its weight's gradient.
    """
    return max(input_bytes, gradient_bytes, _LEAST_TILE_BYTES)


def choose_tiles(graph: Graph, tile_bytes: int, sizes: Mapping[str, int], fewest: int = 0) -> int:
    """The alternative with the fewest tiles that each fit in `tile_bytes`, or else are as small as a tile gets."""
    form = graph.alternatives[0].form  # the one that is offered first is the cheaper
    scratch_bytes = {
        index: _most_scratch_bytes(_ops_of(alternative), sizes)
        for index, alternative in enumerate(graph.alternatives)
        if alternative.form == form and alternative.tiles >= fewest
    }
    limit_bytes = max(tile_bytes, min(scratch_bytes.values()))
    return next(index for index, size in scratch_bytes.items() if size <= limit_bytes)


def _ops_of(alternative: Alternative) -> list[Op]:
    return [op for _, ops in alternative.replacements for op in ops]


def _most_scratch_bytes(ops: Iterable[Op], sizes: Mapping[str, int]) -> int:
    return max((evaluate(op.scratch_bytes, sizes) for op in ops if op.scratch_bytes), default=0)


def _total_bytes(graph: Graph, values: Iterable[int]) -> Size:
    return total(*(graph.values[value].bytes for value in values))


def _trace_chain(settings: TileSettings, symbols: Symbols, symbolic_arguments: Callable[[], Any]) -> _TiledGraphs | str:
    def run_chain(*inputs: Any) -> list[Tensor]:
        values = dict(zip(fakes, inputs, strict=False))
        for call, arguments in symbolic_arguments()[0]:  # so that the graph has any arithmetic on the symbols
            for operand, source in itertools.product(call.own_operands, call.sources):
                _equate_sizes(values[operand], values[source])
            result = values[call] = call.apply(values.__getitem__, arguments)
        return tree_leaves(result)

    with symbols.fake_mode:
        fakes = {operand: layout.empty() for operand, layout in symbolic_arguments()[1]}
    inputs = [*fakes.values(), *(symbols.numbers[at] for at in symbols.positions.values())]
    return with_joint_graph(run_chain, inputs, loss_decompositions(), functools.partial(_rewrite, settings))


def _equate_sizes(first: Tensor, second: Tensor) -> None:
    """Gives equal sizes one symbol, by guarding on them. A gather does not, since its index may have fewer rows."""
    for one, other in zip(first.shape, second.shape, strict=False):
        bool(one == other)


def _rewrite(settings: TileSettings, joint: fx.GraphModule, count: int) -> _TiledGraphs | str:
    take_sizes_from_symbols(joint.graph)
    origins = Origins((), (), frozenset())
    options = dataclasses.replace(_OPTIONS, rewrites=(TILE_LOSS, SKIP_ROWS)) if settings.skips_rows else _OPTIONS
    step = JointStep(joint.graph, lower(joint, count, (), origins, options, False))
    sites = loss_sites(step, find_heads(step), options, settings.fuses)
    offered = offer_alternatives(step, sites, origins, options)
    untiled = offered.graph
    if not untiled.alternatives:
        return next((why for name, _, why in untiled.declined[::-1] if name == TILE_LOSS), "it does not end in a loss")
    lowered = offered.take([choose_tiles(untiled, 0, untiled.bind(1.0))])
    graph = lowered.graph
    schedule = make_plan(graph, _OPTIONS).schedule
    forward, backward = map(_taking_tiles, emit(joint, lowered, schedule, count, _OPTIONS))
    between = {value for index in schedule.steps for value in graph.ops[index].outputs}.difference(graph.gradients)
    replays = any(map(is_loop, backward.graph.nodes))
    return _TiledGraphs(forward, backward, count, untiled, replays, _total_bytes(graph, between))


def _taking_tiles(module: fx.GraphModule) -> fx.GraphModule:
    """Makes the number of tiles a graph's first input."""
    with module.graph.inserting_before():
        tiles = module.graph.placeholder("tiles")
    for loop in filter(is_loop, module.graph.nodes):
        set_tiles(loop, tiles)
    module.recompile()
    return module
