"""Makes a Dynamo graph show its sizes at run time, so that a step can be held against its budget."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from recut import compat

Sizes = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Signature:
    """Where a call's sizes are: input symbols by argument position, and data-dependent ones as its last results."""

    inputs: tuple[tuple[str, int], ...]
    traced: Sizes
    observed: tuple[str, ...]

    def users_results(self, results: Sequence[Any]) -> Sequence[Any]:
        return results[: len(results) - len(self.observed)]


def expose_sizes(module: fx.GraphModule, observe: bool) -> Signature:
    """Finds the input symbols. With `observe`, also appends each data-dependent symbol to the graph's results."""
    inputs: dict[str, int] = {}
    observed: dict[str, fx.Node] = {}
    nodes = module.graph.find_nodes(op="placeholder")
    positions = {node: position for position, node in enumerate(nodes)}
    for node in module.graph.nodes:
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymInt) and isinstance(symbol := compat.expression(value), sympy.Symbol):
            if node in positions:
                inputs.setdefault(symbol.name, positions[node])
            elif observe and compat.hint(value) is None and symbol.name not in inputs:
                observed.setdefault(symbol.name, node)
    if observed:
        output = module.graph.output_node()
        output.args = ((*output.args[0], *observed.values()),)  # type: ignore[misc]
        module.recompile()
    traced = tuple((name, compat.hint(nodes[position].meta["example_value"]) or 0) for name, position in inputs.items())
    return Signature(tuple(inputs.items()), traced, tuple(observed))
