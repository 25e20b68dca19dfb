"""Cuts the ops that an axis reaches into runs, each of which one loop can compute, and groups the runs into spans."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import fx

from recut.compat.nodes import binds_sizes
from recut.ir.graph import Pin, Work
from recut.ops import WAIT
from recut.passes.drafts import JointStep
from recut.passes.loops.program import Part
from recut.passes.nodes import name_of_node
from recut.passes.patterns import counts_up
from recut.passes.spans import routing
from recut.passes.spans.axis import Axis, maker_of
from recut.passes.spans.places import Place, is_fill


@dataclass(eq=False)
class Run:
    """Ops of one pass, in order, with no other op on any path from one of them to another."""

    is_backward: bool
    key: Hashable  # what they have in common
    members: dict[fx.Node, None] = field(default_factory=dict)
    made: set[int] = field(default_factory=set)  # the values that they write
    followers: list[fx.Node] = field(default_factory=list)  # other ops among them, which need one of those
    replays: dict[fx.Node, None] = field(default_factory=dict)  # the forward ops that its loop may compute again
    exits: list[fx.Node] = field(default_factory=list)  # its tensors that anything outside its loop reads


def find_spans(axis: Axis) -> list[list[Run]]:
    """Each forward run with the backward runs that compute it again, and with any other that those compute."""
    runs = list(_runs(axis))
    forward = [run for run in runs if not run.is_backward]
    spans = {run: [run] for run in forward}
    for run in runs[len(forward) :]:
        read = {value for node in run.members for value in _inputs(axis.step, node)}
        replayed = [
            other for other in forward if any(_is_inner(axis.step, other, value) for value in read & other.made)
        ]
        run.replays = {node: None for other in replayed for node in other.members if _may_replay(axis, node)}
        joined = list(dict.fromkeys([*(one for other in replayed for one in spans[other]), run]))
        spans.update((other, joined) for other in joined if not other.is_backward)
    found = list({id(span): sorted(span, key=runs.index) for span in spans.values()}.values())
    for span in found:
        _find_exits(axis, span)
    return found


def _inputs(step: JointStep, node: fx.Node) -> tuple[int, ...]:
    return step.graph.ops[step.position[node]].inputs


def _is_inner(step: JointStep, run: Run, value: int) -> bool:
    """Whether forward reads a value only within its run. Attention's statistics are such values."""
    readers = (step.lowered.op_nodes[at] for at in step.readers[value] if not step.graph.ops[at].backward)
    return value not in step.results and all(reader in run.members for reader in readers)


def is_route(axis: Axis, node: fx.Node) -> bool:
    """Whether an op decides something. A tile's own sort or exchange does not, since its order stays in the tile."""
    op = axis.step.graph.ops[axis.step.position[node]]
    is_own = op.work is Work.TRANSPORT or any(place.meaning is not None for place in axis.splits[node].results)
    return op.pin is Pin.ROUTE and not is_own


def _may_replay(axis: Axis, node: fx.Node) -> bool:
    """Attention costs far more than its result does to hold, so the planner decides whether that is replayed."""
    return not is_route(axis, node) and axis.step.graph.ops[axis.step.position[node]].work is not Work.ATTENTION


def _runs(axis: Axis) -> Iterator[Run]:
    step, run = axis.step, None
    following: set[int] = set()  # the values that the followers of the run write
    positions = sorted(map(step.position.__getitem__, axis.splits))
    for at in _stretches(step, positions):
        op, node = step.graph.ops[at], step.lowered.op_nodes[at]
        if node in axis.splits and not _joins_gradients(step, run, at):
            key = step.tangents[at] if op.backward else op.checkpoint
            if (
                run is None
                or not _continues(axis, run, node, key)
                or following.intersection(op.inputs) - axis.own_numbers
            ):
                following = set()
                yield (run := Run(op.backward, key))
            run.members[node], run.key = None, key or run.key
            run.made.update(op.outputs)
        elif is_fill(node) or counts_up(node):  # a tile makes its own
            continue
        elif run is not None and any(value in run.made or value in following for value in op.inputs):
            run.followers.append(node)
            following.update(op.outputs)
            run = run if _may_move(axis, node) else None


def _joins_gradients(step: JointStep, run: Run | None, at: int) -> bool:
    """Whether an op adds two gradients from elsewhere. Before the loop it frees one, and inside it would hold both."""
    op = step.graph.ops[at]
    is_last_reader = all(step.readers[value][-1] == at and step.producers[value] >= 0 for value in op.inputs)
    is_sum = op.backward and op.target == "aten::add" and len(op.inputs) == 2
    return is_sum and is_last_reader and (run is None or run.made.isdisjoint(op.inputs))


def _stretches(step: JointStep, positions: Sequence[int]) -> Iterable[int]:
    """Every position from the first to the last of some, in each pass."""
    for is_backward in (False, True):
        if own := [at for at in positions if step.graph.ops[at].backward == is_backward]:
            yield from range(own[0], own[-1] + 1)


def _continues(axis: Axis, run: Run, node: fx.Node, key: Hashable) -> bool:
    """Whether an op can join a run: it must take the run's tensors as a tile has them.

    In backward all must follow from the same gradients, so that a loop is skipped just where its ops would be.
    """
    step = axis.step
    is_alike = key == run.key or (run.is_backward and not (key and run.key))
    own = (pair for pair in axis.sources(node) if not run.made.isdisjoint(step.lowered.reads[pair[0]]))
    return is_alike and step.is_backward(node) == run.is_backward and all(axis.gives(*pair) for pair in own)


def _may_move(axis: Axis, node: fx.Node) -> bool:
    """Whether an op may wait for the end of a loop. Draws, collectives and forward's effects keep their order."""
    op = axis.step.graph.ops[axis.step.position[node]]
    if (values := op.outputs or op.inputs) and axis.own_numbers.issuperset(values):  # a read of a count, or its check
        return True
    is_ordered = op.is_random or op.work is Work.TRANSPORT or op.target == WAIT or binds_sizes(node)
    return not is_ordered and node.op != "output" and (op.backward or op.pin is not Pin.EFFECT)


def computed_in(axis: Axis, run: Run) -> dict[fx.Node, None]:
    """The members of a run, and the forward ops that its loop computes again for them."""
    computed, worklist = dict(run.members), list(run.members)
    while worklist:
        for source, place in axis.sources(worklist.pop()):
            if (maker := maker_of(source)[0]) in run.replays and maker not in computed and axis.gives(source, place):
                computed[maker] = None
                worklist.append(maker)
    return computed


def _find_exits(axis: Axis, span: Sequence[Run]) -> None:
    step, members = axis.step, {node for run in span for node in run.members}
    given = {value for run in span for source, _ in inputs_of(axis, run) for value in step.lowered.reads[source]}

    def is_read_outside(value: int) -> bool:
        readers = ((step.lowered.op_nodes[at], step.graph.ops[at]) for at in step.readers[value])
        others = ((node, op) for node, op in readers if node not in members)
        return value in step.results or any(
            not is_fill(reader) or any(map(is_read_outside, op.outputs)) for reader, op in others
        )

    for run in span:
        run.exits = [
            step.lowered.value_nodes[value] for value in sorted(run.made) if value in given or is_read_outside(value)
        ]


def inputs_of(axis: Axis, run: Run) -> Iterator[tuple[fx.Node, Place]]:
    """The tensors that a run's loop takes from outside, each at its place."""
    computed = computed_in(axis, run)
    for source, place in (pair for node in computed for pair in axis.sources(node)):
        is_made = is_fill(source) or (place.meaning is not None and counts_up(source))
        if not is_made and not (maker_of(source)[0] in computed and axis.gives(source, place)):
            yield source, place


def escaping(axis: Axis, spans: Sequence[Sequence[Run]]) -> set[fx.Node]:
    """The ops to leave out, if a span cannot be tiled by its routes: its sorts, and the routes that it would hide."""
    left_out: set[fx.Node] = set()
    for span in spans:
        exits = [maker_of(node) for run in span for node in run.exits]
        crossing = [axis.splits[maker].results[at] for maker, at in exits if maker in axis.splits]
        given = [place for run in span for _, place in inputs_of(axis, run)]
        if any(map(routing.is_local, crossing + given)) or any(place.part is Part.TERM for place in given):
            members = (node for run in span for node in run.members)
            left_out.update(
                member for member in members if is_route(axis, member) or name_of_node(member) == "aten::sort"
            )
    return left_out
