"""A graph whose blocks each offer an alternative, built by hand."""

import dataclasses

from benchmarks.graphs import UNIT, residual_stack
from recut.ir.graph import Alternative, Value


def with_narrow_alternatives(blocks=3, transport=False, flops=10**6, rewrite="narrow"):
    """Each block's first wide value is made in two ops, and its reader's backward reads the small one between them."""
    graph = residual_stack(blocks, transport=transport)
    small, alternatives = len(graph.values), []
    for block in range(blocks):
        at, first = next((at, op) for at, op in enumerate(graph.ops) if op.call == block)
        halves = (
            dataclasses.replace(first, name=f"{first.name}_small", outputs=(small,)),
            dataclasses.replace(first, inputs=(small,), flops=flops),
        )
        readers = [(index, op) for index, op in enumerate(graph.ops) if op.backward and first.outputs[0] in op.inputs]
        changed = [(index, (op.renumbered({first.outputs[0]: small}),)) for index, op in readers]
        alternatives.append(Alternative(rewrite, ((at, halves), *changed), (Value(f"small{block}", UNIT // 64),)))
    return dataclasses.replace(graph, alternatives=tuple(alternatives))
