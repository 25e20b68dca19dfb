"""Offers a rewrite's drafts to the planner as alternatives, and puts those that a plan takes into the joint graph.

An alternative's own ops write the very values that they replace, so the rest of the planner's graph is unchanged.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from recut.compat.nodes import DataDependentError, binds_sizes
from recut.ir.graph import Alternative, Graph, Op, Pin
from recut.ops import WAIT, is_view
from recut.options import Options
from recut.passes.builder import GraphBuilder
from recut.passes.drafts import Draft, JointStep, NotApplicable
from recut.passes.loops.loop import set_tiles
from recut.passes.lower import Lowered
from recut.passes.nodes import name_of_node
from recut.passes.origins import Origins


@dataclass(frozen=True)
class Offer:
    """Another way to compute some values of a step."""

    form: str  # what it does, as a phrase
    drafts: Sequence[Draft]
    tiles: Sequence[int] = (1,)  # the tile counts that its loops may take
    along: tuple[tuple[str, str], ...] = ()  # as in `Alternative`


class Site(NamedTuple):
    """A place where a rewrite may apply."""

    rewrite: str
    path: str
    offer: Callable[[], Offer]  # raises NotApplicable if it does not


def declined_site(rewrite: str, path: str, reason: str) -> Site:
    """A place where a rewrite is already known not to apply."""

    def decline() -> Offer:
        raise NotApplicable(reason)

    return Site(rewrite, path, decline)


@dataclass(frozen=True)
class _LoweredOffer:
    """An offer's nodes, for each op and value of its alternatives."""

    drafts: Sequence[Draft]
    op_nodes: Mapping[int, Sequence[fx.Node]]  # by the position that they replace
    value_nodes: Sequence[fx.Node]
    waits: Mapping[fx.Node, fx.Node]


@dataclass(frozen=True)
class Offered:
    """A lowered step whose graph has alternatives."""

    lowered: Lowered
    offers: Sequence[_LoweredOffer] = ()  # one for each alternative

    @property
    def graph(self) -> Graph:
        return self.lowered.graph

    @contextlib.contextmanager
    def taking(self, chosen: Sequence[int]) -> Iterator[Lowered]:
        """As `take`, but the joint graph is put back afterwards, so that it can be emitted again for another plan."""
        replaced = (old for index in chosen for draft in self.offers[index].drafts for old in draft.results)
        arguments = {reader: (reader.args, reader.kwargs) for old in replaced for reader in old.users}
        try:
            yield self.take(chosen)
        finally:
            for reader, (args, kwargs) in arguments.items():
                reader.args, reader.kwargs = args, kwargs

    def take(self, chosen: Sequence[int]) -> Lowered:
        """The step with some alternatives in the place of their spans. It edits the joint graph."""
        if not chosen:
            return self.lowered
        lowered, offers = self.lowered, [self.offers[index] for index in chosen]
        drafts = [draft for offer in offers for draft in offer.drafts]
        for index, offer in zip(chosen, offers, strict=True):
            for loop in (node for draft in offer.drafts for node in draft.loops):
                set_tiles(loop, self.graph.alternatives[index].tiles)
        results = {old: new for draft in drafts for old, new in draft.results.items()}
        for old, new in results.items():
            old.replace_all_uses_with(new)
        replaced = {at: nodes for offer in offers for at, nodes in offer.op_nodes.items()}
        op_nodes = [new for at, node in enumerate(lowered.op_nodes) for new in replaced.get(at, [node])]
        own_values = (node for offer in offers for node in offer.value_nodes)
        gone = {lowered.op_nodes[at] for at in replaced}.difference(op_nodes)
        return dataclasses.replace(
            lowered,
            graph=self.graph.with_alternatives(chosen),
            forward=_forward_nodes(lowered.forward, drafts, gone),
            op_nodes=op_nodes,
            value_nodes=[*(results.get(node, node) for node in lowered.value_nodes), *own_values],
            waits=lowered.waits | {source: wait for offer in offers for source, wait in offer.waits.items()},
        )


def _forward_nodes(old: Sequence[fx.Node], drafts: Sequence[Draft], gone: Collection[fx.Node]) -> list[fx.Node]:
    """Forward's nodes, with each draft at its anchor. A view moves if it is needed earlier, or can come only later."""
    added: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for draft in drafts:
        added[draft.anchor] += draft.nodes
    ordered: dict[fx.Node, None] = {}
    waiting: dict[fx.Node, list[fx.Node]] = defaultdict(list)  # by a node that has yet to come, or never will

    def missing(node: fx.Node) -> Iterator[fx.Node]:
        return (source for source in node.all_input_nodes if source not in ordered and source.op != "placeholder")

    def add(node: fx.Node) -> None:
        for source in missing(node):
            add(source)
        ordered[node] = None
        for reader in waiting.pop(node, ()):
            add_when_ready(reader)

    def add_when_ready(node: fx.Node) -> None:
        if (source := next(missing(node), None)) is None:
            add(node)
        else:
            waiting[source].append(node)

    for node in old:
        if node not in gone:
            add_when_ready(node)
        for new in added.get(node, ()):
            add(new)
    return list(ordered)


def offer_alternatives(step: JointStep, sites: Iterable[Site], origins: Origins, options: Options) -> Offered:
    """The step with the alternatives of each site, and with the reasons why the others have none."""
    alternatives, offers, declined = list[Alternative](), list[_LoweredOffer](), []
    builder = GraphBuilder(origins, options, step.descriptions)
    builder.values += step.graph.values
    builder.value_nodes += step.lowered.value_nodes
    for site in sites:
        try:
            offer = site.offer()
            alternative, nodes = _lower_offer(step, offer, builder)
        except NotApplicable as error:
            declined.append((site.rewrite, site.path, str(error)))
        except DataDependentError:
            declined.append((site.rewrite, site.path, "it would need to know a size that depends on data"))
        else:
            named = dataclasses.replace(
                alternative, rewrite=site.rewrite, path=site.path, form=offer.form, along=offer.along
            )
            alternatives += [_with_tiles(named, nodes, tiles) for tiles in offer.tiles]
            offers += [nodes] * len(offer.tiles)
    graph = dataclasses.replace(step.graph, alternatives=tuple(alternatives), declined=tuple(dict.fromkeys(declined)))
    return Offered(dataclasses.replace(step.lowered, graph=graph), offers)


def _with_tiles(alternative: Alternative, nodes: _LoweredOffer, tiles: int) -> Alternative:
    prices = {loop: price for draft in nodes.drafts for loop, price in draft.loops.items()}

    def priced(op: Op, node: fx.Node) -> Op:
        return prices[node](op, tiles) if node in prices else op

    replacements = tuple((at, tuple(map(priced, ops, nodes.op_nodes[at]))) for at, ops in alternative.replacements)
    return dataclasses.replace(alternative, replacements=replacements, tiles=tiles)


def _lower_offer(step: JointStep, offer: Offer, builder: GraphBuilder) -> tuple[Alternative, _LoweredOffer]:
    lowered, count = step.lowered, len(step.graph.values)
    builder.restart(count)
    added: dict[int, list[int]] = defaultdict(list)  # the builder's ops, by their anchor
    for draft in offer.drafts:
        first = len(builder.ops)
        for node in draft.nodes:
            builder.reads.update(
                (source, lowered.reads[source]) for source in node.all_input_nodes if source in lowered.reads
            )
            builder.add(node, step.is_backward(draft.anchor))
        added[step.position[draft.anchor]] += range(first, len(builder.ops))
    pairs = (pair for draft in offer.drafts for pair in draft.results.items())
    replaced = {builder.reads[new][0]: lowered.reads[old][0] for old, new in pairs}
    own = [value for value in range(count, len(builder.values)) if value not in replaced]
    positions = replaced | {value: at for at, value in enumerate(own, count)}
    dead = _dead_ops(step, set(replaced.values()), {value for op in builder.ops for value in op.inputs})
    gone = dead.union(step.position[node] for draft in offer.drafts for node in draft.moved)
    for draft in offer.drafts:
        readers = (at for old in draft.results for at in step.readers[lowered.reads[old][0]] if at not in gone)
        if any(at <= step.position[draft.anchor] for at in readers):
            raise NotApplicable("one of its results is read before the others can be computed")
    span = sorted(gone.union(added))
    ops = {at: [] if at in gone else [step.graph.ops[at]] for at in span}
    nodes = {at: [] if at in gone else [lowered.op_nodes[at]] for at in span}
    for at, indices in added.items():
        ops[at] += [builder.ops[index].renumbered(positions) for index in indices]
        nodes[at] += [builder.op_nodes[index] for index in indices]
    for draft in offer.drafts:
        for node in (follower for follower in draft.moved if step.position[follower] not in dead):
            ops[step.position[draft.anchor]].append(step.graph.ops[step.position[node]])
            nodes[step.position[draft.anchor]].append(node)
    # A gradient that forward has made is among them, so no save method may take any.
    values = tuple(dataclasses.replace(builder.values[value], is_dense=False) for value in own)
    _refuse_size_reads(step, [lowered.op_nodes[at] for at in dead])
    return (
        Alternative("", tuple((at, tuple(ops[at])) for at in span), values),
        _LoweredOffer(offer.drafts, nodes, [builder.value_nodes[value] for value in own], builder.waits),
    )


def _dead_ops(step: JointStep, replaced: set[int], still_read: set[int]) -> set[int]:
    """The ops that nothing needs once other ops write some values, and read some others."""
    ops = step.graph.ops
    dead: set[int] = set()
    worklist = sorted({step.producers[value] for value in replaced})

    def is_read(value: int) -> bool:
        is_needed = value in still_read or value in step.results
        return is_needed or any(at not in dead and ops[at].target != WAIT for at in step.readers[value])

    while worklist:
        op = ops[at := worklist.pop()]
        is_pure = op.pin not in (Pin.EFFECT, Pin.RANDOM) and not binds_sizes(step.lowered.op_nodes[at])
        if at not in dead and is_pure and not any(value not in replaced and is_read(value) for value in op.outputs):
            dead.add(at)
            waits = (reader for value in op.outputs for reader in step.readers[value] if ops[reader].target == WAIT)
            dead.update(wait for wait in waits if ops[wait].inputs[0] in op.outputs)
            worklist += [step.producers[value] for value in op.inputs if step.producers[value] >= 0]
    if stuck := [step.producers[value] for value in replaced if step.producers[value] not in dead]:
        raise NotApplicable(f"another result of {ops[stuck[0]].target} is still needed")
    return dead


def _refuse_size_reads(step: JointStep, gone: list[fx.Node]) -> None:
    """The planner's graph does not show that a node may take a size from a tensor that it never reads."""
    while gone:
        for user in (user for user in gone.pop().users if user in step.lowered.reads):
            if "::sym_" in name_of_node(user):
                raise NotApplicable("the model reads a size from a tensor that would never be made")
            if is_view(user.target) or user.target is operator.getitem:
                gone.append(user)
