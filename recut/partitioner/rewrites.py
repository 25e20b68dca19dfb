"""Chooses among a graph's alternatives, and prices those that a plan takes.

Each choice needs a plan of its own, so only a few are tried. The search starts from the rewrites that repeat no work,
and then changes one at a time for as long as that gives a better plan.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from recut.ir.graph import PRODUCTS, Graph, Op, Work
from recut.ir.plan import Agreement, PlannedTensor
from recut.ir.sizes import evaluate
from recut.options import TILE_ATTENTION, TILE_ROWS, Options, ReplayTransport
from recut.partitioner.prepare import PreparedGraph
from recut.partitioner.problem import Costs, costs_of
from recut.partitioner.simulate import simulate
from recut.partitioner.timed import TimedSchedule

# The ops that may be planned, over all attempts, to improve a plan that fits. It is a count, so that plans repeat.
_PLANNED_OPS = 20_000
_MOST_ATTEMPTS = 9
_TILE_SHARE = 8  # at first, a tile's temporaries may take one part in this many of the budget
_LOWEST_SHARE = 4  # the lowest peak is guessed to be one part in this many of what forward's products write
_USUAL_TILES = 8  # with no budget
_SLOW = (TILE_ROWS, TILE_ATTENTION)  # they replay what a plain replay would, and more slowly
_LEAST_SLOW_BYTES = 1 << 20  # "auto" tries those only for ops that write this much between them

Chosen = tuple[int, ...]  # positions among a graph's alternatives, in ascending order
PlanWith = Callable[[Chosen], TimedSchedule | None]  # it gives None if those alternatives do not go together


class Attempt(NamedTuple):
    """The best plan for one choice of alternatives, or the lowest if none fits."""

    alternatives: Chosen
    timed: TimedSchedule

    @property
    def prepared(self) -> PreparedGraph:
        return self.timed.prepared

    @property
    def fits(self) -> bool:
        budget = self.prepared.options.budget
        return not isinstance(budget, int) or self.timed.peak_bytes <= budget

    @property
    def has_room(self) -> bool:
        """Whether a lower peak would be worth nothing by itself."""
        return self.fits and self.prepared.options.budget != "min"

    def replays(self, kinds: Collection[Work]) -> bool:
        ops, count = self.prepared.graph.ops, len(self.prepared.segment)
        return any(index < count and ops[index].work in kinds for index in self.timed.schedule.steps)

    @property
    def rank(self) -> tuple[int, ...]:
        """Lower is better: the fastest of those that fit a number of bytes, and otherwise the lowest."""
        peak_bytes, time_ns = self.timed.peak_bytes, self.timed.time_ns
        if not self.has_room:
            return 2, peak_bytes, time_ns, len(self.alternatives)
        is_last_resort = self.prepared.options.replay_transport is ReplayTransport.IF_NEEDED
        repeats = self.replays([Work.TRANSPORT]) or any(op.exchanged_bytes for op in self.prepared.graph.ops)
        return 1 if is_last_resort and repeats else 0, time_ns, len(self.alternatives)


class _Form(NamedTuple):
    """One form of a rewrite, wherever the graph offers it."""

    rewrite: str
    levels: list[list[int]]  # its alternatives at each tile count, the fewest tiles first
    first: int  # the level to try first
    repeats_collectives: bool


def choose_alternatives(
    graph: Graph, options: Options, symbols: Mapping[str, int], agreed: Agreement, plan: PlanWith
) -> Attempt:
    """The best of the attempts that `plan` is asked to make."""
    forms, fixed = _forms(graph, options, symbols, agreed), agreed.alternatives or ()
    attempts: dict[Chosen, Attempt] = {}

    def attempt(wanted: Iterable[int]) -> bool:
        chosen = graph.without_overlaps([*fixed, *wanted])
        if chosen in attempts or (timed := plan(chosen)) is None:
            return False
        attempts[chosen] = Attempt(chosen, timed)
        return True

    def best() -> Attempt:
        return min(attempts.values(), key=lambda made: made.rank)

    if forms and isinstance(options.budget, int) and _product_bytes(graph, symbols) <= 2 * options.budget:
        attempt(())
        if best().fits and not best().replays([*PRODUCTS, Work.TRANSPORT]):
            return best()
    usual = (form for form in forms if form.rewrite not in _SLOW or options.budget is None)
    if not attempt([index for form in usual for index in form.levels[form.first]]):
        attempt(())
    allowed = min(_MOST_ATTEMPTS, 1 + _PLANNED_OPS // max(1, len(graph.ops)))
    slow = [form for form in forms if form.rewrite in _SLOW]
    for some in ([form for form in slow if not form.repeats_collectives], slow):
        if some and options.budget is not None and not best().has_room:  # the peak may move from one span to the next
            most_tiles = [index for form in some for index in form.levels[-1]]
            allowed += len(some) * attempt([*most_tiles, *best().alternatives])
    tried: set[object] = set()  # each change is tried once, unless the peak has since come down
    while options.budget is not None and (len(attempts) < allowed or not best().fits):
        peak = None if best().has_room else best().rank[1]
        fresh = (neighbour for neighbour in _neighbours(best(), forms) if (neighbour.change, peak) not in tried)
        if (neighbour := next(fresh, None)) is None:
            break
        tried.add((neighbour.change, peak))
        attempt(neighbour.wanted)
    return best()


def prepare_rewritten(
    graph: Graph, chosen: Chosen, options: Options, sizes: Mapping[str, int] | None
) -> PreparedGraph | None:
    """The graph with some alternatives in it, or None if one of them removes what another reads."""
    rewritten = graph.with_alternatives(chosen)
    return None if chosen and rewritten.missing_value() is not None else PreparedGraph(rewritten, options, sizes)


def _forms(graph: Graph, options: Options, symbols: Mapping[str, int], agreed: Agreement) -> list[_Form]:
    """The forms that this rank may choose by itself, in the order that the graph offers them."""
    by_form = defaultdict(list)
    for (rewrite, form, tiles), offered in graph.alternatives_by_setting().items():
        free = [index for index in offered if agreed.alternatives is None or not graph.changes_collectives(index)]
        if not _may_repeat_collectives(options):
            free = [index for index in free if not graph.repeats_collectives(index)]
        if options.rewrites == "free":
            free = [index for index in free if _is_free(graph, index, symbols)]
        if options.rewrites == "auto" and rewrite in _SLOW:
            free = [index for index in free if _written_bytes(graph, index, symbols) >= _LEAST_SLOW_BYTES]
        if free and (options.budget if options.rewrites == "auto" else rewrite in options.allowed_rewrites):
            by_form[rewrite, form].append((tiles, free))

    budget = options.budget if isinstance(options.budget, int) else _product_bytes(graph, symbols) // _LOWEST_SHARE

    def suffices(tiles: int, level: list[int]) -> bool:
        if options.budget is None:
            return tiles >= _USUAL_TILES
        ops = (op for index in level for _, some in graph.alternatives[index].replacements for op in some)
        return max((evaluate(op.scratch_bytes, symbols) for op in ops), default=0) * _TILE_SHARE <= budget

    forms = []
    for (rewrite, _), counts in by_form.items():
        levels = _with_every_site(graph, sorted(counts))
        first = next((at for at, level in enumerate(levels) if suffices(*level)), len(levels) - 1)
        repeats = graph.repeats_collectives(levels[0][1][0])
        forms.append(_Form(rewrite, [level for _, level in levels], first, repeats))
    return forms


def _may_repeat_collectives(options: Options) -> bool:
    """With no budget, nothing can need that."""
    is_needed = options.replay_transport is ReplayTransport.IF_NEEDED and options.budget is not None
    return is_needed or options.replay_transport is ReplayTransport.IF_CHEAPER


def _with_every_site(graph: Graph, levels: Sequence[tuple[int, list[int]]]) -> list[tuple[int, list[int]]]:
    """A site that lacks some tile count, as one with few heads may, takes its nearest."""
    by_site = [{graph.alternatives[index].span[0]: index for index in level} for _, level in levels]
    fewest = {site: index for level in reversed(by_site) for site, index in level.items()}
    filled = list(itertools.accumulate(by_site, operator.or_, initial=fewest))[1:]
    return [(tiles, sorted(level.values())) for (tiles, _), level in zip(levels, filled, strict=True)]


def _written_bytes(graph: Graph, index: int, symbols: Mapping[str, int]) -> int:
    written = (value for at in graph.alternatives[index].span for value in graph.ops[at].outputs)
    return sum(evaluate(graph.values[value].bytes, symbols) for value in written)


def _is_free(graph: Graph, index: int, symbols: Mapping[str, int]) -> bool:
    replacements = graph.alternatives[index].replacements
    old, new = [graph.ops[at] for at, _ in replacements], [op for _, ops in replacements for op in ops]
    return _product_flops(new, symbols) <= _product_flops(old, symbols) and not graph.changes_collectives(index)


def _product_flops(ops: Iterable[Op], symbols: Mapping[str, int]) -> int:
    return sum(evaluate(op.flops, symbols) for op in ops if op.work in PRODUCTS)


def _product_bytes(graph: Graph, symbols: Mapping[str, int]) -> int:
    """What forward's products write. A step that replays none of them holds about that much."""
    written = (value for op in graph.ops if op.work in PRODUCTS and not op.backward for value in op.outputs)
    return sum(evaluate(graph.values[value].bytes, symbols) for value in written)


class _Neighbour(NamedTuple):
    change: tuple[int, int | None]  # a form's position, and its new level
    wanted: tuple[int, ...]  # where they overlap, the earlier are taken


def _neighbours(best: Attempt, forms: Sequence[_Form]) -> list[_Neighbour]:
    """The choices that differ from an attempt's in one form, the most promising first, and then the empty one."""
    taken, is_short = set(best.alternatives), best.rank[0] > 0
    added, resized, removed = list[_Neighbour](), list[_Neighbour](), list[_Neighbour]()
    for position, form in enumerate(forms):
        others, last = tuple(sorted(taken.difference(*form.levels))), len(form.levels) - 1
        level = next((at for at, some in enumerate(form.levels) if not taken.isdisjoint(some)), None)
        if level is not None:
            nearby = (level - 1, level + 1) if best.has_room else (level + 1, level - 1)
            resized += [_Neighbour((position, at), (*form.levels[at], *others)) for at in nearby if 0 <= at <= last]
            removed.append(_Neighbour((position, None), others))
        elif form.rewrite not in _SLOW or is_short:
            level = last if form.rewrite in _SLOW and not best.has_room else form.first
            added.insert(0, _Neighbour((position, level), (*form.levels[level], *others)))
    ordered = [*added, *resized, *removed] if is_short else [*resized, *removed, *added]
    if any(form.rewrite in _SLOW and not taken.isdisjoint(itertools.chain(*form.levels)) for form in forms):
        # Fewer tiles would tie with a peak that lies in another loop, and so would hide the gain of dropping that one.
        slow = [neighbour for neighbour in (*added, *removed, *resized) if forms[neighbour.change[0]].rewrite in _SLOW]
        return list(dict.fromkeys([*(neighbour for neighbour in slow if is_short), *ordered]))
    return [*ordered, _Neighbour((-1, None), ())]


def price_of(graph: Graph, rewritten: PreparedGraph) -> tuple[int, int]:
    """The nanoseconds and the FLOPs that some alternatives add to a step with no recompute."""
    if rewritten.graph is graph:
        return 0, 0

    def cost(whole: Graph, costs: Costs) -> tuple[int, int]:
        """Of the whole step, since a rewrite's fused ops share their kernels with others."""
        time_ns = simulate(costs, range(len(whole.ops)), (*whole.outputs, *whole.gradients)).time_ns
        return time_ns, _product_flops(whole.ops, rewritten.symbols)

    old_ns, old_flops = cost(graph, costs_of(graph, rewritten.symbols, rewritten.hardware))
    new_ns, new_flops = cost(rewritten.graph, rewritten.costs)
    return new_ns - old_ns, new_flops - old_flops


def replayed_in_tiles(graph: Graph, chosen: Chosen, symbols: Mapping[str, int]) -> tuple[PlannedTensor, ...]:
    """The results of forward's products that the loops of some alternatives compute again in backward."""
    found = []
    for alternative in (graph.alternatives[index] for index in chosen):
        ops = [op for _, some in alternative.replacements for op in some]
        written = {value for op in ops for value in op.outputs}
        reason = f"{alternative.rewrite} computes it again, a tile at a time"
        for op in (graph.ops[at] for at in alternative.span if any(own.backward and own.inner_kernels for own in ops)):
            if op.work in PRODUCTS and not op.backward and written.isdisjoint(op.outputs):
                value = graph.values[op.outputs[0]]
                size = evaluate(value.bytes, symbols)
                found.append(PlannedTensor(value.name, op.target, size, graph.path(op), op.source, reason))
    return tuple(found)
