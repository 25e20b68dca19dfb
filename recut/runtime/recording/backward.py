"""Adds the backward of a recorded step to its graph: one op for each autograd node, in the order that they run."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from recut.ir.graph import Owner, Pin, Work
from recut.runtime.recording.nodes import Edge, NodeCost, NodeRecord, estimate_cost
from recut.runtime.recording.recorder import BlockRecord, ForwardRecorder
from recut.runtime.recording.tables import GraphTables

# In units of a block's weights: FSDP holds those, the next block's gather, and the last block's reduction.
SHARDED_COPIES = 3


class RecordedBackward:
    """Follows gradients from the step's outputs to its leaves.

    With `is_lower_bound`, what has only been estimated is left out, so that the graph gives a lower bound.
    """

    def __init__(
        self, recorder: ForwardRecorder, tables: GraphTables, measured: Mapping[int, NodeCost], is_lower_bound: bool
    ) -> None:
        self._recorder, self._tables, self._measured, self._is_lower_bound = recorder, tables, measured, is_lower_bound
        self._arrived: dict[int, dict[int, int]] = defaultdict(dict)  # by node and position
        self.gradients: dict[int, int] = {}  # by leaf
        self.captured_ops: dict[int, int] = {}  # for each captured block, by position: the op that is its backward
        self.unreached: set[int] = set()  # the blocks that save tensors and get no gradient, by position
        self._shards: set[int] = set()
        self._call = -1

    def add_op(self, target: str, inputs: Iterable[int] = (), outputs: Sequence[int] = (), **fields: Any) -> None:
        self._tables.add_op(target, inputs, outputs, backward=True, call=self._call, **fields)

    def seed(self, roots: Iterable[Edge]) -> None:
        """Gives each output its gradient."""
        for edge in roots:
            self.add_op("gradient", (), [value := self._tables.add_bytes(edge.bytes)])
            self._deliver(edge, value)

    def run(
        self, nodes: Iterable[NodeRecord], held: Mapping[int, Sequence[int]], lasting: Collection[int], shard: float
    ) -> None:
        """Adds the nodes.

        `held` has what each block holds besides its saves, `lasting` outlived forward, and `shard` is a rank's share.
        """
        blocks = self._recorder.blocks
        waiting = sorted(
            [*nodes, *(node for block in blocks for node in block.inner_nodes)], key=lambda node: node.number
        )
        saves = self._saves_by_node([node.number for node in waiting])

        def run_down_to(number: int) -> list[NodeRecord]:
            return [waiting.pop() for _ in range(len(waiting) - bisect.bisect_left(waiting, (number,)))]

        for position, block in reversed(list(enumerate(blocks))):
            for node in run_down_to(block.end_node):
                self._add_node(node, saves[node.number])
            self._call, earlier = self._tables.ops[block.start].call, set(self.gradients)
            routes = self._routes(block)
            duplicates = self._duplicates(block, routes, lasting)
            self.add_op("enter", self._tables.ops[block.start].outputs, duplicates)
            holding, count = [*block.inputs, *held[position], *routes, *duplicates], len(self._tables.ops)
            for node in run_down_to(block.first_node):
                if block.inner_nodes and node not in block.inner_nodes:
                    holding += self._reenter(node, block)
                elif block.captured is not None and node.is_compiled:
                    self._add_captured(node, block, position)
                else:
                    self._add_node(node, saves[node.number])
            if block.saves and len(self._tables.ops) == count:
                self.unreached.add(position)
            self.add_op("leave", holding)
            if block.weight_bytes:
                self._reduce(set(self.gradients) - earlier, block.weight_bytes, shard)
            self._call = -1
        for node in reversed(waiting):
            self._add_node(node, saves[node.number])

    def unreduced(self) -> list[int]:
        """The gradients that are held to the end even if `.grad` is resident: those of FSDP's root unit."""
        return [value for value in self.gradients.values() if self._recorder.is_sharded and value not in self._shards]

    def _routes(self, block: BlockRecord) -> list[int]:
        """A wrapper keeps all the results of a call that decides a route, even those that backward does not read."""
        ops = () if self._is_lower_bound else self._tables.ops[block.start : block.stop]
        return [value for op in ops if op.pin is Pin.ROUTE for value in op.outputs]

    def _duplicates(self, block: BlockRecord, routes: Sequence[int], lasting: Collection[int]) -> list[int]:
        """Live tensors that a replay allocates a second time: routes, and any that forward left on a module."""
        tables = self._tables
        if self._is_lower_bound or block.captured is not None:
            return []
        made = (value for op in tables.ops[block.start : block.replay_stop] if not op.pin for value in op.outputs)
        returned = block.escaping.difference(block.saves)  # a replay drops these at once
        size = sum(tables.size(value) for value in made if value in lasting and value not in returned)
        size += sum(tables.size(value) for value in routes if value in block.saves)
        return [tables.add_bytes(size)] if size else []

    def _saves_by_node(self, numbers: Sequence[int]) -> dict[int, list[int]]:
        """A Function saves after the nodes of any graph inside it were made, so a save goes to the node before."""
        saves: dict[int, list[int]] = defaultdict(list)
        for number, values in self._recorder.node_saves.items():
            if at := bisect.bisect_right(numbers, number):
                saves[numbers[at - 1]] += values
        return saves

    def _add_node(self, node: NodeRecord, saves: list[int]) -> None:
        tables, recorder = self._tables, self._recorder
        if not (incoming := self._arrived.pop(node.number, {})):
            return
        save_bytes = [tables.size(value) for value in set(saves) if tables.values[value].owner is Owner.STEP]
        if (cost := self._measured.get(node.number)) is None:
            cost = estimate_cost(node, {at: tables.size(value) for at, value in incoming.items()}, save_bytes)
            scratch_bytes = max(cost.scratch_bytes, recorder.node_scratch.get(node.number, 0))
            if node.number in recorder.graph_nodes:
                seen_bytes = sum(save_bytes) + sum(out.bytes for out in cost.outputs if out)
                scratch_bytes = max(0, recorder.graph_nodes[node.number] - seen_bytes)
            cost = cost._replace(scratch_bytes=0 if self._is_lower_bound else scratch_bytes)
        values, made = list[int | None](), []
        for edge, output in zip(node.edges, cost.outputs, strict=False):
            if edge is None or output is None:
                values.append(None)
            elif output.same_as is not None:
                values.append(incoming.get(output.same_as) if output.same_as >= 0 else values[-1 - output.same_as])
            else:
                made.append(value := tables.add_bytes(output.bytes))
                values.append(value)
                if not edge.is_leaf and edge.node in recorder.node_deliveries:
                    tables.routed[value] = recorder.node_deliveries[edge.node]
        work = Work.MATMUL if cost.flops else Work.ELEMENTWISE
        reads = [*incoming.values(), *saves]
        self.add_op(node.name, reads, made, scratch_bytes=cost.scratch_bytes, work=work, flops=cost.flops)
        for edge, given in zip(node.edges, values, strict=False):
            if edge is not None and given is not None:
                self._deliver(edge, given)

    def _reenter(self, node: NodeRecord, block: BlockRecord) -> list[int]:
        """A reentrant wrapper's node hands its gradients to the replay's graph, and holds them until that ends."""
        incoming = self._arrived.pop(node.number, {})
        for position, value in incoming.items():
            self._deliver(block.inner_roots[min(position, len(block.inner_roots) - 1)], value)
        return list(incoming.values())

    def _add_captured(self, node: NodeRecord, block: BlockRecord, position: int) -> None:
        """One op, which `splice` replaces. Its working memory includes its tangents and the gradients that it gives."""
        tables = self._tables
        if not (incoming := self._arrived.pop(node.number, {})):
            return
        assert block.captured is not None
        saved_bytes, _, backward_bytes, _ = block.captured.footprint
        self.add_op("receive", incoming.values())
        self.captured_ops[position] = len(tables.ops)
        self.add_op("captured", block.saves, scratch_bytes=max(0, backward_bytes - saved_bytes))
        gradients = [(edge, tables.add_bytes(edge.bytes)) for edge in node.edges if edge is not None]
        self.add_op("gradient", (), [value for _, value in gradients])
        for edge, value in gradients:
            self._deliver(edge, value)

    def _reduce(self, leaves: Iterable[int], weight_bytes: int, shard: float) -> None:
        """FSDP replaces a block's gradients with this rank's shards of them."""
        whole = {leaf: self.gradients[leaf] for leaf in sorted(leaves, key=self.gradients.__getitem__)}
        shards = {leaf: self._tables.add_bytes(math.ceil(self._tables.size(whole[leaf]) * shard)) for leaf in whole}
        scratch_bytes = 0 if self._is_lower_bound else weight_bytes  # the reduction's input
        self.add_op("reduce", whole.values(), list(shards.values()), scratch_bytes=scratch_bytes)
        self.gradients |= shards
        self._shards.update(shards.values())

    def _deliver(self, edge: Edge, value: int) -> None:
        """A second gradient for the same tensor is added to the first, perhaps in place."""
        tables = self._tables
        arrived, key = (self.gradients, edge.node) if edge.is_leaf else (self._arrived[edge.node], edge.position)
        if key in arrived and self._is_lower_bound:
            self.add_op("sum", [value, arrived[key]])
            return
        if key in arrived:
            self.add_op("sum", [value, arrived[key]], [total := tables.add_bytes(edge.bytes)])
            if value in tables.routed:
                tables.routed[total] = tables.routed[value]
            value = total
        arrived[key] = value


def sharding_bytes(blocks: Sequence[BlockRecord]) -> int:
    """What FSDP holds throughout a step."""
    return SHARDED_COPIES * max((block.weight_bytes for block in blocks), default=0)
