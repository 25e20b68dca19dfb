"""Makes a Dynamo graph show its sizes at run time, so that a step can be held against its budget."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from recut.compat.meta import EXAMPLE_VALUE
from recut.compat.nodes import size_hint, sympy_expression

Sizes = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class SizeSignature:
    """Where to read the sizes of a compiled call."""

    inputs: tuple[tuple[str, int], ...]  # each input symbol, with its position among the arguments
    traced: Sizes  # their values in the call that was compiled
    observed: tuple[str, ...]  # the data-dependent symbols, which are the graph's last results

    def users_results(self, results: Sequence[Any]) -> Sequence[Any]:
        return results[: len(results) - len(self.observed)]


def expose_sizes(module: fx.GraphModule, observe: bool) -> SizeSignature:
    """Finds the input symbols. With `observe`, also appends each data-dependent symbol to the graph's results."""
    inputs: dict[str, int] = {}
    observed: dict[str, fx.Node] = {}
    nodes = module.graph.find_nodes(op="placeholder")
    positions = {node: position for position, node in enumerate(nodes)}
    for node in module.graph.nodes:
        value = node.meta.get(EXAMPLE_VALUE)
        if isinstance(value, torch.SymInt) and isinstance(symbol := sympy_expression(value), sympy.Symbol):
            if node in positions:
                inputs.setdefault(symbol.name, positions[node])
            elif observe and size_hint(value) is None and symbol.name not in inputs:
                observed.setdefault(symbol.name, node)
    if observed:
        output = module.graph.output_node()
        output.args = ((*output.args[0], *observed.values()),)  # type: ignore[misc]
        module.recompile()
    traced = tuple((name, size_hint(nodes[position].meta[EXAMPLE_VALUE]) or 0) for name, position in inputs.items())
    return SizeSignature(tuple(inputs.items()), traced, tuple(observed))
