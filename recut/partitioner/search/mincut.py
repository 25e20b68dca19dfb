"""The priced cut: the saves that minimise replay time plus a price on saved bytes, by one max-flow."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from recut.partitioner.problem import Choice, Problem, StandIn

PRICE_UNIT = 1 << 20  # prices are nanoseconds for this many saved bytes
_FLOW_BITS = 29  # scipy's capacities are 32-bit, and a residual edge holds two of them
_SOURCE, _SINK = 0, 1


def source_side(nodes: int, edges: Sequence[tuple[int, int]], capacities: Sequence[int]) -> list[bool]:
    """Which nodes lie with node 0 in the minimum cut from node 1 that is nearest to node 1.

    Capacities wider than 32 bits are pushed a slice at a time, high bits first, so the cut is exact.
    """
    tails, heads = np.array(edges, dtype=np.int32).reshape(-1, 2).T
    residual = sparse.csr_matrix((np.array(capacities, dtype=np.int64), (tails, heads)), shape=(nodes, nodes))
    bound = min(int(residual[_SOURCE].sum()), int(residual[:, _SINK].sum()))
    while bound:
        shift = max(0, bound.bit_length() - _FLOW_BITS)
        coarse = residual.copy()
        coarse.data = np.minimum(coarse.data, bound) >> shift
        flow = csgraph.maximum_flow(coarse.astype(np.int32), _SOURCE, _SINK).flow
        residual = residual - flow.astype(np.int64) * (1 << shift)
        bound = min(bound >> 1, residual.nnz << shift) if shift else 0  # each cut edge has under 1 << shift left
    residual.eliminate_zeros()
    side = np.ones(nodes, dtype=bool)
    side[csgraph.breadth_first_order(residual.T, _SINK, return_predecessors=False)] = False
    return list(side.tolist())


class MinCut:
    """The flow network of a problem, which can be cut at any price.

    Each forward op and value is a node; those on the sink's side are replayed and needed. The edge from the source
    to an op costs its replay, and the edge from an op to its value costs the cheapest way to save it.
    """

    def __init__(self, problem: Problem) -> None:
        costs = problem.costs
        needed = {value for kernel in problem.backward for value in kernel.needs}
        self._values = [value for op in problem.forward for value in costs.outputs[op]] + list(problem.copy_bytes)
        op_node = {op: node for node, op in enumerate(problem.forward, start=2)}
        node = {value: node for node, value in enumerate(self._values, start=2 + len(op_node))}
        self._nodes = 2 + len(op_node) + len(node)
        written = _written_in_forward(problem)
        read_whole = {value for op, reads in enumerate(costs.inputs) if costs.extern[op] for value in reads}

        self._finite: list[tuple[int, int, int, int]] = []  # tail, head, nanoseconds, bytes
        self._stand_ins: list[tuple[StandIn, int, int]] = []  # each with its value's edge, and its nanoseconds
        self._infinite = [(node[value], _SINK) for value in self._values if value in needed]
        for op in problem.forward:
            stored = [value for value in costs.outputs[op] if value in read_whole or not costs.fused[op]]
            traffic = 2 * sum(costs.bytes[value] for value in stored)
            if costs.extern[op]:  # its time covers its own writes, and the time of an extern reader covers that read
                traffic = sum(costs.bytes[value] for value in costs.outputs[op] if value not in read_whole)
            self._finite.append((_SOURCE, op_node[op], 1 + costs.time_ns[op] + costs.move_ns(traffic), 0))
            self._infinite += [(node[value], op_node[op]) for value in costs.inputs[op] if value in node]
            for value in costs.outputs[op]:
                size = 0 if value in problem.forward_results else costs.bytes[value]
                for way in problem.stand_ins_of.get(value, ()) if value not in problem.dropped else ():
                    moved = (size if value in written else 2 * size) + 2 * costs.bytes[way.stand_in]
                    method_ns = costs.time_ns[way.store] + costs.time_ns[way.load] + costs.move_ns(moved)
                    self._stand_ins.append((way, len(self._finite), method_ns))
                if value in problem.kept:
                    self._finite.append((_SOURCE, node[value], 0, size))
                elif value in problem.dropped:
                    self._infinite.append((op_node[op], node[value]))
                else:
                    accesses = 2 if value not in written else 0 if value in read_whole else 1
                    save_ns = costs.move_ns(accesses * size)
                    self._finite.append((op_node[op], node[value], save_ns, size))
        self._finite += [(_SOURCE, node[value], 0, size) for value, size in problem.copy_bytes.items()]
        self._problem, self._op_node, self._node = problem, op_node, node

    def cut(self, price: int) -> Choice:
        """What to save, and how, at `price` nanoseconds for each PRICE_UNIT bytes."""
        capacities = [ns + -(-size * price // PRICE_UNIT) for _, _, ns, size in self._finite]
        cheapest = {}  # the stand-in of each value that has one which costs less than a plain save
        for way, edge, ns in self._stand_ins:
            size = self._problem.costs.bytes[way.stand_in]
            if (capacity := ns + -(-size * price // PRICE_UNIT)) < capacities[edge]:
                capacities[edge], cheapest[way.value] = capacity, way.stand_in
        edges = [(tail, head) for tail, head, _, _ in self._finite] + self._infinite
        side = source_side(self._nodes, edges, capacities + [sum(capacities) + 1] * len(self._infinite))
        producer, kept = self._problem.costs.producer, self._problem.kept
        needed = (value for value in self._values if not side[self._node[value]])
        saved = frozenset(value for value in needed if value in kept or side[self._op_node[producer[value]]])
        return Choice(saved, stored=frozenset(cheapest[value] for value in saved.intersection(cheapest)))


def _written_in_forward(problem: Problem) -> set[int]:
    """The values that forward writes to memory whether or not they are saved."""
    costs = problem.costs
    written = set(problem.forward_results)
    in_run: set[int] = set()
    for op in problem.forward:
        if costs.extern[op]:
            in_run.clear()
        written.update(value for value in costs.inputs[op] if value not in in_run)
        (in_run if costs.fused[op] else written).update(costs.outputs[op])
    return written
