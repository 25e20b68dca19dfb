"""Completes a graph that was traced with some equal layers left out.

The layers repeat in groups, of which the first and the last were traced, and so are neighbours in the graph. Each op of
the first has a twin in the last. Comparing twins shows what a group between them would read: a value of its own, of the
group before or after it, or one that all share. If any op fits none of those, the caller must trace every layer.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from recut.ir.graph import PRODUCTS, Alternative, Graph, ModuleCall, Op, Owner, Symbol, Value
from recut.ir.sizes import Size, evaluate
from recut.ops.custom.accumulate import ACCUMULATE
from recut.partitioner.analysis.blocks import enclosing

_SYMBOL = re.compile(r"[A-Za-z_]\w*")
_SIZES_OF_AN_OP = ("flops", "scratch_bytes", "inner_bytes", "streamed_bytes")
_Twins = Sequence[tuple[int, int]]  # positions of ops: one of the first group, and its twin in the last
_Key = TypeVar("_Key", int, str)


@dataclass(frozen=True)
class Repeats:
    """Equal groups of neighbouring layers, by module path."""

    groups: tuple[tuple[str, ...], ...]

    @property
    def skipped(self) -> list[str]:
        """The layers of every group but the first and the last."""
        return [path for group in self.groups[1:-1] for path in group]

    def moved(self, path: str, group: int) -> str | None:
        """For a module of the last group, the path of its like in another."""
        pairs = zip(self.groups[-1], self.groups[group], strict=True)
        return next((new + path[len(old) :] for old, new in pairs if f"{path}.".startswith(f"{old}.")), None)


class _Irregular(Exception):
    """The two traced groups do not repeat."""


def with_skipped_layers(graph: Graph, repeats: Repeats) -> Graph | None:
    """The graph that tracing every layer would give, but for names and the order of values. None if that is unsure."""
    bound = graph.bind(1.0)
    size_of = functools.cache(lambda size: evaluate(size, bound))
    try:
        graph, calls = _with_calls(graph, repeats)
        keys = [_comparable(graph, op, size_of) for op in graph.ops]
        passes = (list(_candidate_twins(graph, calls, keys, backward)) for backward in (False, True))
    except _Irregular:
        return None
    for forward, backward in itertools.product(*passes):
        try:
            return _Expansion(graph, repeats, calls, [*forward, *backward]).graph()
        except _Irregular:
            continue
    return None


class _Series(Generic[_Key]):
    """Values, calls or symbols of which each group has its own. A row lists one of them for every group."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.first: dict[_Key, list[_Key]] = {}  # the rows, by their first entry
        self.last: dict[_Key, list[_Key]] = {}

    def add(self, row: list[_Key]) -> None:
        if row[0] == row[-1] or (self.first.setdefault(row[0], row), self.last.setdefault(row[-1], row)) != (row, row):
            raise _Irregular

    def at(self, group: int, first: _Key, last: _Key) -> _Key:
        """What a group refers to, given what the first and the last refer to in the same place."""
        if first in self.first and self.first[first][-1] == last:
            return self.first[first][group]
        if last in self.first and first not in self.first and first not in self.last:
            return self.first[last][group - 1] if group else first
        if first in self.last and last not in self.first and last not in self.last:
            return self.last[first][group + 1] if group < self.count - 1 else last
        if first != last or first in self.first or first in self.last:
            raise _Irregular
        return first


def _with_calls(graph: Graph, repeats: Repeats) -> tuple[Graph, _Series[int]]:
    """The graph with the skipped layers' module calls, which stand before those of the last group."""
    firsts, lasts = (_calls_within(graph, repeats.groups[group]) for group in (0, -1))
    if not firsts or [graph.calls[at].kind for at in firsts] != [graph.calls[at].kind for at in lasts]:
        raise _Irregular
    calls, start, added = _Series[int](len(repeats.groups)), lasts[0], len(lasts) * (len(repeats.groups) - 2)

    def moved(call: int) -> int:
        return call + added if call >= start else call

    for offset, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        calls.add([moved(first), *range(start + offset, start + added, len(lasts)), moved(last)])
    traced = [dataclasses.replace(call, parent=moved(call.parent)) for call in graph.calls]

    def copy(call: ModuleCall, group: int) -> ModuleCall:
        parent = calls.last[call.parent][group] if call.parent in calls.last else call.parent
        return ModuleCall(repeats.moved(call.path, group) or call.path, call.kind, parent)

    def with_moved_calls(ops: Iterable[Op]) -> tuple[Op, ...]:
        return tuple(dataclasses.replace(op, call=moved(op.call)) for op in ops)

    copies = (copy(traced[at], group) for group in range(1, calls.count - 1) for at in lasts)
    alternatives = tuple(
        dataclasses.replace(it, replacements=tuple((at, with_moved_calls(ops)) for at, ops in it.replacements))
        for it in graph.alternatives
    )
    every_call = (*traced[:start], *copies, *traced[start:])
    return dataclasses.replace(
        graph, calls=every_call, ops=with_moved_calls(graph.ops), alternatives=alternatives
    ), calls


def _calls_within(graph: Graph, paths: Sequence[str]) -> list[int]:
    """The calls of some layers, and all the calls that those make. Each layer must be called once."""
    layers = [at for at, call in enumerate(graph.calls) if call.path in paths]
    if [graph.calls[at].path for at in layers] != list(paths):
        raise _Irregular
    return [at for at, owner in enumerate(enclosing(graph.calls, layers)) if owner >= 0]


def _comparable(graph: Graph, op: Op, size_of: Callable[[Size], int]) -> Hashable:
    """What twins have in common."""
    values = (graph.values[value] for value in op.outputs)
    results = tuple((it.dtype, size_of(it.bytes), tuple(map(size_of, it.shape))) for it in values)
    return op.target, op.backward, op.kernel, op.pin, op.checkpoint, size_of(op.flops), len(op.inputs), results


def _candidate_twins(graph: Graph, calls: _Series[int], keys: Sequence[Hashable], backward: bool) -> Iterator[_Twins]:
    """Two neighbouring stretches of one pass that are alike, each as long as a group.

    An op on the border of two layers may be credited to either. So the stretches are found from each group's first
    matmul, and may begin some ops before it.
    """
    ops = [(at, op) for at, op in enumerate(graph.ops) if op.backward == backward]
    ops.sort(key=lambda pair: pair[1].work not in PRODUCTS)
    anchors = [next((at for at, op in ops if op.call in group), None) for group in (calls.first, calls.last)]
    if anchors[0] is None or anchors[1] is None:
        return
    anchor, length = min(anchors[0], anchors[1]), abs(anchors[1] - anchors[0])
    for start in range(anchor, max(-1, anchor - length), -1):
        if keys[start : start + length] == keys[start + length : start + 2 * length]:
            pairs = ((at, at + length) for at in range(start, start + length))
            yield [(later, earlier) if backward else (earlier, later) for earlier, later in pairs]


class _Expansion:
    """Builds the whole graph from one choice of twins, or raises `_Irregular`."""

    def __init__(self, graph: Graph, repeats: Repeats, calls: _Series[int], twins: _Twins) -> None:
        self._graph, self._repeats, self._calls, self._count = graph, repeats, calls, calls.count
        self._values, self._symbols = _Series[int](calls.count), _Series[str](calls.count)
        self._copies: list[tuple[int, int]] = []  # for each new value: the last group's, and its own group
        for first, last in twins:
            self._pair(graph.ops[first], graph.ops[last])
        self._twins = [*twins, *self._stray_twins(twins)]
        self._check_outside_reads()
        self._pair_symbols()

    def graph(self) -> Graph:
        graph = self._graph
        placed = list(self._placed_ops())
        copies = (self._copy_value(graph.values[value], group) for value, group in self._copies)
        return dataclasses.replace(
            graph,
            values=(*graph.values, *copies),
            ops=tuple(op for _, op in placed),
            outputs=self._results(graph.outputs),
            gradients=self._results(graph.gradients),
            symbols=(*graph.symbols, *self._new_symbols()),
            applied=tuple(self._applied()),
            declined=(*graph.declined, *self._new_reasons()),
            alternatives=tuple(self._alternatives({place: at for at, (place, _) in enumerate(placed)})),
        )

    def _pair(self, first: Op, last: Op) -> None:
        """Twins' results belong to their groups, and so do the weights and buffers that only one of them reads."""
        values = self._graph.values
        if (first.target, len(first.inputs), len(first.outputs)) != (last.target, len(last.inputs), len(last.outputs)):
            raise _Irregular
        read = zip(first.inputs, last.inputs, strict=True)
        resident = [(a, b) for a, b in read if a != b and values[a].owner is values[b].owner is not Owner.STEP]
        for a, b in (*zip(first.outputs, last.outputs, strict=True), *resident):
            if self._values.first.get(a, [-1])[-1] != b:
                start = len(values) + len(self._copies)
                self._copies += [(b, group) for group in range(1, self._count - 1)]
                self._values.add([a, *range(start, len(values) + len(self._copies)), b])

    def _stray_twins(self, twins: _Twins) -> _Twins:
        """The other ops on a group's buffers. AOTAutograd moves each write to one to the end of its pass."""
        graph, inside = self._graph, set(itertools.chain(*twins))
        others = [at for at in range(len(graph.ops)) if at not in inside]
        owned = (self._values.first, self._values.last)
        resident = ({value for value in own if graph.values[value].owner is not Owner.STEP} for own in owned)
        firsts, lasts = ([at for at in others if not own.isdisjoint(graph.ops[at].inputs)] for own in resident)
        if len(firsts) != len(lasts) or not set(firsts).isdisjoint(lasts):
            raise _Irregular
        strays = list(zip(firsts, lasts, strict=True))
        for first, last in strays:
            self._pair(graph.ops[first], graph.ops[last])
        return strays

    def _check_outside_reads(self) -> None:
        """Code outside the groups may read only the group beside it. Otherwise it would read every group's value."""
        ops, inside = self._graph.ops, set(itertools.chain(*self._twins))
        forward_start = min(first for first, _ in self._twins)
        backward_start = min(last for _, last in self._twins if ops[last].backward)
        for at, op in enumerate(ops):
            is_after_stack = forward_start < at < backward_start
            far = self._values.first if is_after_stack else self._values.last
            if at not in inside and not far.keys().isdisjoint(op.inputs):
                raise _Irregular

    def _pair_symbols(self) -> None:
        """A size that depends on data, such as a layer's routed rows, has a symbol in each group."""
        graph = self._graph
        used = [
            {name for value in own for name in _SYMBOL.findall(str((graph.values[value].bytes,)))}
            for own in (self._values.first, self._values.last)
        ]
        firsts, lasts = ([it.name for it in graph.symbols if it.name in a - b] for a, b in (used, used[::-1]))
        if len(firsts) != len(lasts):
            raise _Irregular
        for first, last in zip(firsts, lasts, strict=True):
            self._symbols.add([first, *(f"{last}_group{group}" for group in range(1, self._count - 1)), last])

    def _new_symbols(self) -> Iterator[Symbol]:
        own = [symbol for symbol in self._graph.symbols if symbol.name in self._symbols.last]
        for group, symbol in itertools.product(range(1, self._count - 1), own):
            name = self._symbols.last[symbol.name][group]
            yield dataclasses.replace(symbol, name=name, size=self._size(symbol.size, group))

    def _applied(self) -> Iterator[tuple[str, str, str]]:
        """The line for `accumulate` counts weights, and the skipped layers have their own."""
        ops = self._graph.ops
        weights_in_group = {ops[last].arguments for _, last in self._twins if ops[last].target == ACCUMULATE}
        added = len(weights_in_group) * (self._count - 2)
        for name, path, line in self._graph.applied:
            is_count = name == "accumulate"
            yield name, path, re.sub(r"\d+", lambda count: str(int(count[0]) + added), line) if is_count else line

    def _new_reasons(self) -> Iterator[tuple[str, str, str]]:
        for group, (rewrite, path, reason) in itertools.product(range(1, self._count - 1), self._graph.declined):
            if moved := self._repeats.moved(path, group):
                yield rewrite, moved, reason

    def _size(self, size: Size, group: int) -> Size:
        """One of the last group's sizes, in another group's symbols."""
        rows = self._symbols.last
        if isinstance(size, int) or not rows:
            return size
        return _SYMBOL.sub(lambda name: rows[name[0]][group] if name[0] in rows else name[0], size)

    def _copy_value(self, value: Value, group: int) -> Value:
        shape, name = tuple(self._size(size, group) for size in value.shape), f"{value.name}_group{group}"
        return dataclasses.replace(value, name=name, bytes=self._size(value.bytes, group), shape=shape)

    def _copy_op(self, first: Op, last: Op, group: int) -> Op:
        """The op that stands in a group where these twins stand in theirs."""
        if len(first.inputs) != len(last.inputs) or len(first.outputs) != len(last.outputs):
            raise _Irregular
        model = first if group == 0 else last
        pairs = zip((*first.inputs, *first.outputs), (*last.inputs, *last.outputs), strict=True)
        op = model.renumbered({a if group == 0 else b: self._value_at(group, a, b) for a, b in pairs})
        try:
            call = self._calls.at(group, first.call, last.call)
        except _Irregular:  # a credit for an op on a border, which changes no plan
            call = self._calls.last[last.call][group] if group and last.call in self._calls.last else model.call
        if group in (0, self._count - 1):
            return dataclasses.replace(op, call=call)
        sizes: dict[str, Any] = {name: self._size(getattr(op, name), group) for name in _SIZES_OF_AN_OP}
        return dataclasses.replace(op, name=f"{op.name}_group{group}", call=call, **sizes)

    def _value_at(self, group: int, first: int, last: int) -> int:
        is_alternatives_own = first == last >= len(self._graph.values)
        return first + len(self._copies) if is_alternatives_own else self._values.at(group, first, last)

    def _placed_ops(self) -> Iterator[tuple[tuple[int, int], Op]]:
        """Every op in order, with its place: its position in the traced graph, or its twin's, and its group or -1."""
        ops, lasts = self._graph.ops, {last: first for first, last in self._twins}
        firsts = dict(self._twins)
        for is_last, run in itertools.groupby(range(len(ops)), key=lasts.__contains__):
            if not is_last:
                for at in run:
                    if at in firsts:
                        yield (firsts[at], 0), self._copy_op(ops[at], ops[firsts[at]], 0)
                    else:
                        yield (at, -1), ops[at]
                continue
            for follows, part in itertools.groupby(run, key=lambda at: lasts[at] < at):
                groups = range(1, self._count)
                for group, at in itertools.product(groups if follows else groups[::-1], list(part)):
                    yield (at, group), self._copy_op(ops[lasts[at]], ops[at], group)

    def _results(self, values: Sequence[int]) -> tuple[int, ...]:
        """If both traced groups return a value, so does every group."""
        rows = [row for row in self._values.first.values() if row[0] in values and row[-1] in values]
        return (*values, *(value for row in rows for value in row[1:-1]))

    def _alternatives(self, positions: dict[tuple[int, int], int]) -> Iterator[Alternative]:
        """Those within a group are repeated too, and any other must keep out of both groups."""
        twin_of, lasts = dict(self._twins), {last for _, last in self._twins}
        in_last = defaultdict(list)
        for it in self._graph.alternatives:
            in_last[it.rewrite, it.description, tuple(it.span)].append(it)
        for it in self._graph.alternatives:
            if lasts.issuperset(it.span):
                continue
            if lasts.isdisjoint(it.span) and twin_of.keys().isdisjoint(it.span):
                moved = ((positions[at, -1], tuple(map(self._shifted, ops))) for at, ops in it.replacements)
                yield dataclasses.replace(it, replacements=tuple(moved))
            elif twins := in_last[it.rewrite, it.description, tuple(twin_of.get(at, -1) for at in it.span)]:
                yield from self._repeat_alternative(it, twins.pop(0), positions)
            else:
                raise _Irregular

    def _shifted(self, op: Op) -> Op:
        """An alternative numbers its own values from the end of the graph's, which has moved."""
        own = (value for value in (*op.inputs, *op.outputs) if value >= len(self._graph.values))
        return op.renumbered({value: value + len(self._copies) for value in own})

    def _repeat_alternative(
        self, first: Alternative, last: Alternative, positions: dict[tuple[int, int], int]
    ) -> Iterable[Alternative]:
        pairs = [(at, a, b) for (_, a), (at, b) in zip(first.replacements, last.replacements, strict=True)]
        if any(len(a) != len(b) for _, a, b in pairs):
            raise _Irregular
        for group in range(self._count):
            copy = functools.partial(self._copy_op, group=group)
            replacements = tuple((positions[at, group], tuple(map(copy, a, b))) for at, a, b in pairs)
            values = tuple(self._copy_value(value, group) for value in last.values)
            path = self._repeats.moved(last.path, group) or last.path
            yield dataclasses.replace(last, replacements=replacements, values=values, path=path)
