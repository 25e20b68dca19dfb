import itertools
import random

import networkx as nx
import pytest

from benchmarks.graphs import random_graph
from benchmarks.optimality import unfused
from recut.options import Options
from recut.partitioner.prepare import PreparedGraph
from recut.partitioner.search.mincut import PRICE_UNIT, MinCut, source_side


def network(seed, nodes, bits):
    draw = random.Random(seed)
    edges = sorted({(0, 2), (nodes - 1, 1), *(tuple(draw.sample(range(nodes), 2)) for _ in range(4 * nodes))})
    return edges, [draw.getrandbits(draw.choice([4, bits])) for _ in edges]


def capacity(side, edges, capacities):
    return sum(size for (tail, head), size in zip(edges, capacities, strict=True) if side[tail] and not side[head])


@pytest.mark.parametrize("bits", [8, 31, 52])
def test_the_cut_equals_brute_force(bits):
    for seed in range(30):
        edges, capacities = network(seed, 9, bits)
        sides = ([True, False, *rest] for rest in itertools.product([False, True], repeat=7))
        side = source_side(9, edges, capacities)
        assert side[:2] == [True, False]
        assert capacity(side, edges, capacities) == min(capacity(other, edges, capacities) for other in sides)


@pytest.mark.parametrize("bits", [8, 31, 52])
def test_the_cut_equals_networkx(bits):
    for seed in range(10):
        edges, capacities = network(seed, 150, bits)
        graph = nx.DiGraph([(*edge, {"capacity": size}) for edge, size in zip(edges, capacities, strict=True)])
        assert capacity(source_side(150, edges, capacities), edges, capacities) == nx.minimum_cut_value(graph, 0, 1)


@pytest.mark.parametrize("ns_per_mib", [0, 10**5, 10**6, 10**9])
def test_the_saves_minimise_replay_time_plus_priced_bytes(ns_per_mib):
    for seed in range(15):
        graph = unfused(random_graph(seed, 9))
        step = PreparedGraph(graph, Options())
        producer = {op.outputs[0]: index for index, op in enumerate(graph.ops) if not op.backward}
        needed = {value for op in graph.ops if op.backward for value in op.inputs if value in producer}

        def cost(saves, graph=graph, step=step, producer=producer, needed=needed):
            replayed, worklist = set(), list(needed - saves)
            while worklist:
                replayed.add(index := producer[worklist.pop()])
                worklist += [value for value in graph.ops[index].inputs if value in producer and value not in saves]
            if any(graph.ops[index].pin for index in replayed):
                return float("inf")
            held = sum(graph.values[value].bytes for value in saves - set(graph.outputs))
            return sum(1 + step.costs.time_ns[index] for index in replayed) + held * ns_per_mib // PRICE_UNIT

        subsets = (set(some) for count in range(11) for some in itertools.combinations(producer, count))
        assert cost(MinCut(step.problem).cut(ns_per_mib).saved) == min(map(cost, subsets))
