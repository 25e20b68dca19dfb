"""The ops of a step that a span may still take."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator

from torch import fx

from recut.ir.graph import Pin
from recut.ir.sizes import evaluate
from recut.options import SUB_BLOCK, Options, Policy
from recut.partitioner.analysis.blocks import enclosing, find_blocks
from recut.partitioner.analysis.regions import mark_regions
from recut.partitioner.analysis.structure import find_structure
from recut.passes.drafts import JointStep

_SHARE_OF_GRADIENTS = 32  # a tensor of under one part in this many of the gradients is not worth a loop
_INSIDE_BLOCKS = (*SUB_BLOCK, Policy.MODULES)


class FreeOps:
    """A span stays within one block, and within the blocks if the model has any. No two spans share an op."""

    def __init__(self, step: JointStep, options: Options) -> None:
        self._step, graph = step, step.graph
        blocks = find_blocks(graph.calls, options.structure.blocks)
        self._block = enclosing(graph.calls, blocks)
        self._taken = {at for at, op in enumerate(graph.ops) if blocks and self._block[op.call] < 0}
        self._taken |= _needed_by_policies(step, options)
        self._least_bytes = _least_bytes(step, options)

    def seeds(self, is_seed: Callable[[fx.Node], bool]) -> Iterator[fx.Node]:
        """The forward ops of some kind that are still free when their turn comes, and are large enough to matter."""
        step = self._step
        for at, (op, node) in enumerate(zip(step.graph.ops, step.lowered.op_nodes, strict=True)):
            if not op.backward and op.outputs and at not in self._taken and is_seed(node):
                activations = (value for value in (*op.inputs, *op.outputs) if step.producers[value] >= 0)
                sizes = (evaluate(step.graph.values[value].bytes, step.symbols) for value in activations)
                if not self._least_bytes or max(sizes) >= self._least_bytes:
                    yield node

    def allows(self, node: fx.Node, seed: fx.Node) -> bool:
        ops, at = self._step.graph.ops, self._step.position[node]
        is_beside = self._block[ops[at].call] == self._block[ops[self._step.position[seed]].call]
        return is_beside and at not in self._taken

    def of_any_size(self) -> FreeOps:
        """A copy that passes over no seed for its size, so that ranks with different batches find the same spans."""
        other = copy.copy(self)
        other._taken, other._least_bytes = set(self._taken), 0
        return other

    def take(self, nodes: Iterable[fx.Node]) -> None:
        self._taken.update(map(self._step.position.__getitem__, nodes))


def _least_bytes(step: JointStep, options: Options) -> int:
    """Tensors that are smaller than this could lower no peak by much, since every plan holds the gradients."""
    graph = step.graph
    may_grow = any(isinstance(symbol.size, int) for symbol in graph.symbols)
    if options.rewrites != "auto" or may_grow:
        return 0
    return (
        sum(evaluate(graph.values[value].bytes, step.symbols) for value in set(graph.gradients)) // _SHARE_OF_GRADIENTS
    )


def _needed_by_policies(step: JointStep, options: Options) -> set[int]:
    """A policy finds its regions in the rewritten graph, so they and the routes that lead to them stay as they are."""
    graph, policies = step.graph, (*options.policy, *(mark.policy for mark in options.marks))
    if not any(policy in _INSIDE_BLOCKS for policy in policies):
        return set()
    regions = mark_regions(graph, find_structure(graph, options.structure), options)
    inner = {
        at for region in regions if region.kind in (policy.value for policy in _INSIDE_BLOCKS) for at in region.ops
    }
    return inner | {at for at, op in enumerate(graph.ops) if op.pin is Pin.ROUTE}
