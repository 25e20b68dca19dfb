"""Runs a chain of recorded calls as the `tile_loss` rewrite would in a graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from recut import scope
from recut.compat.aliases import tree_leaves
from recut.compat.autograd import saved_data_of
from recut.compat.deferring import Symbols, set_outermost_dispatch_mode, with_joint_graph
from recut.compat.tensors import storage_key
from recut.ir.graph import PRODUCTS, Alternative, Graph, Op
from recut.ir.sizes import Size, evaluate, total
from recut.ops import tensors_in
from recut.options import SKIP_ROWS, TILE_LOSS, Compiler, Options
from recut.partitioner.planner import make_plan
from recut.passes.emit.graphs import emit
from recut.passes.lower import lower
from recut.passes.origins import Origins
from recut.passes.rewrites.offers import offer_rewrites
from recut.passes.rewrites.tile_loss import loss_decompositions
from recut.passes.size_nodes import take_sizes_from_symbols
from recut.passes.tiling.loop import counting_flops, is_loop, set_tiles
from recut.runtime.deferred.calls import RecordedCall
from recut.runtime.deferred.operands import CopyOnWrite, check_in_backward
from recut.runtime.deferred.traces import traced

LOOP_TARGETS = ("recut::tiled", "_TiledLossBackward")  # the ops of a recorded step in which a chain's tiles run
_UNPLANNED_COPIES = 3  # with no budget to say, a tile's temporaries may take this many copies of the head's input
_LEAST_TILE_BYTES = 128 << 10  # even a CPU takes longer to launch a smaller tile's kernels than to run them
# With this many rows, a product hides the pass over its weight. On a CPU, more would only push a tile out of the cache.
_ENOUGH_ROWS, _ENOUGH_CPU_ROWS = 4096, 256
_OPTIONS = Options(compiler=Compiler.EAGER, rewrites=(TILE_LOSS,))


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
    sizes: Mapping[str, int]
    alternative: Alternative
    fewest_tiles: int  # fewer would be no faster

    @property
    def tile_bytes(self) -> int:
        """What one tile's temporaries take."""
        return _most_scratch_bytes(_ops_of(self.alternative), self.sizes)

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


@dataclass(eq=False)
class TiledRun:
    """One run of a chain."""

    chain: TiledChain
    flops: int = 0  # those that its loops have spent so far


def tile_chain(call: RecordedCall, skips_rows: bool, is_budgeted: bool) -> TiledChain | str:
    """The chain that ends in a call in its smallest tiles, or the reason why it has no tiled form."""
    hidden, weight = (operand.held for operand in call.operands[:2])
    # A tile's width cannot be a symbol, so each shape of the weight has its own traces.
    key = weight.shape, skips_rows, torch.is_grad_enabled(), *((link.function, link.autocast) for link in call.chain)
    arguments = [(link, link.arguments) for link in call.chain], [(one, one.layout) for one in call.operands]
    graphs, sizes = traced(key, arguments, functools.partial(_trace_chain, skips_rows))
    if isinstance(graphs, str):
        return graphs
    if is_budgeted:
        limit_bytes = tile_limit_bytes(hidden.nbytes, weight.nbytes if call.operands[1].layout.requires_grad else 0)
    else:
        limit_bytes = tile_limit_bytes(_UNPLANNED_COPIES * hidden.nbytes, weight.nbytes)
    chosen = choose_tiles(graphs.untiled, limit_bytes, sizes)
    fewest = math.prod(hidden.shape[:-1]) // (_ENOUGH_CPU_ROWS if hidden.is_cpu else _ENOUGH_ROWS)
    return TiledChain(graphs, sizes, graphs.untiled.alternatives[chosen], fewest)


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


def _trace_chain(skips_rows: bool, symbols: Symbols, symbolic_arguments: Callable[[], Any]) -> _TiledGraphs | str:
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
    return with_joint_graph(run_chain, inputs, loss_decompositions(), functools.partial(_rewrite, skips_rows))


def _equate_sizes(first: Tensor, second: Tensor) -> None:
    """Gives equal sizes one symbol, by guarding on them. A gather does not, since its index may have fewer rows."""
    for one, other in zip(first.shape, second.shape, strict=False):
        bool(one == other)


def _rewrite(skips_rows: bool, joint: fx.GraphModule, count: int) -> _TiledGraphs | str:
    take_sizes_from_symbols(joint.graph)
    origins = Origins((), (), frozenset())
    options = dataclasses.replace(_OPTIONS, rewrites=(TILE_LOSS, SKIP_ROWS)) if skips_rows else _OPTIONS
    offered = offer_rewrites(joint.graph, lower(joint, count, (), origins, options, False), origins, options)
    untiled = offered.graph
    if not untiled.alternatives:
        return [reason for name, _, reason in untiled.declined if name == TILE_LOSS][-1]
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


def run_tiled(
    call: RecordedCall, run: TiledRun, differentiable: Sequence[bool], copies: CopyOnWrite
) -> tuple[Tensor, ...]:
    """The results of a chain's last call. `differentiable` says which of them need a gradient."""
    operands, budget = call.operands, scope.current.budget
    tiled = run.chain if budget is None else run.chain.grown(budget.tile_room_bytes)
    set_outermost_dispatch_mode(copies, is_on=False)  # the graph writes to no operand
    try:
        made: tuple[Tensor, ...] = _TiledLoss.apply(call, run, tiled, differentiable, copies, *call.edges(operands))
    finally:
        set_outermost_dispatch_mode(copies, is_on=True)
    check_in_backward(operands, made)
    if budget is not None:
        budget.note_tiles(made, *run.chain.scratch_bytes())
    return made


@contextlib.contextmanager
def _running(run: TiledRun, device: torch.device) -> Iterator[None]:
    with torch.autocast(device.type, enabled=False), counting_flops() as flops:  # the graphs have their own casts
        yield
    run.flops += sum(flops)


class _TiledLoss(torch.autograd.Function):
    """Its inputs are the chain's operands, and then the placeholders that its last call reads.

    Backward gives its gradients to the operands, in tiles, or else whole to what the last call reads.
    """

    @staticmethod
    def forward(
        ctx: Any,
        call: RecordedCall,
        run: TiledRun,
        tiled: TiledChain,
        differentiable: Sequence[bool],
        copies: CopyOnWrite,
        *edges: Tensor,
    ) -> tuple[Tensor, ...]:
        held = [operand.held for operand in call.operands]
        with _running(run, held[0].device):
            made = tiled.graphs.forward(tiled.alternative.tiles, *held, *tiled.sizes.values())
        count = tiled.graphs.result_count
        results, saves = made[:count], tensors_in(made[count:])
        ctx.numbers = [save for save in made[count:] if not isinstance(save, Tensor)]
        ctx.call, ctx.run, ctx.tiled, ctx.differentiable = call, run, tiled, differentiable
        ctx.usual_edges = len(held)  # tells a recording that the placeholders get no gradient
        own, storages = call.to_save(), set(map(storage_key, held))
        ctx.save_for_backward(*own, *saves)
        shared = [save for save in saves if storage_key(save) in storages]
        ctx.call_saves, ctx.reads_operands = len(own), tiled.graphs.replays or bool(shared)
        copies.protect(shared)
        results = tuple(result.detach() for result in results)  # a view could not be written in place
        ctx.mark_non_differentiable(*(one for one, needs in zip(results, differentiable, strict=True) if not needs))
        return results

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        call, tiled, count = ctx.call, ctx.tiled, ctx.call_saves
        # Tiles have no graph, and no whole gradient of the logits.
        if torch.is_grad_enabled() or any(earlier.is_watched for earlier in call.chain):
            gradients = call.gradients(ctx.saved_tensors[:count], tangents)
        else:
            # Unless backward reads an operand, a write to one since forward does no harm, and is not checked for.
            saved = ctx.saved_tensors if ctx.reads_operands else saved_data_of(ctx)
            if tiled.graphs.replays:
                call.check_saved(saved[:count])
            given = [tangent.contiguous() for tangent in itertools.compress(tangents, ctx.differentiable)]
            with _running(ctx.run, saved[0].device):
                made = tiled.graphs.backward(tiled.alternative.tiles, *ctx.numbers, *saved[count:], *given)
            gradients = [*made[: len(call.operands)], *[None] * len(call.sources)]
        return *[None] * (len(ctx.needs_input_grad) - len(gradients)), *gradients
