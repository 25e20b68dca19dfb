"""Holds Inductor to a plan, so that it allocates what the planner simulated.

Left alone, Inductor inlines a value into a distant reader and so keeps its inputs alive, moves a matmul to a distant
add, and on the CPU writes out any exponential that has two readers. `compat` stops it reordering and fusing afar.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from recut.compat.nodes import WRITTEN_IF_SHARED, confine_rewrites, create_node, force_realize
from recut.compat.operators import lower_as_reading
from recut.ir.graph import Kernel, Op
from recut.ops import is_view
from recut.partitioner.stand_ins import LOAD, STORE
from recut.passes.nodes import add_call, name_of_node, tensors

_aten = torch.ops.aten
_MOST_COPIES = 4
_SIGMOID = (_aten.neg.default,), (_aten.exp.default,), (_aten.add.Tensor, 1), (_aten.reciprocal.default,)
lower_as_reading(torch.ops.recut.overwrite.default)


def fence(graph: fx.Graph, ran: Sequence[tuple[Op, fx.Node]]) -> None:
    """Edits one emitted graph in place. `ran` gives the node of each op, in order."""
    written = _crossing_runs(ran) | set(graph.output_node().all_input_nodes)
    makers: dict[int, fx.Node] = {}
    for op, node in ran:
        makers.update(dict.fromkeys(op.outputs, node))
        # A store may read its value twice. A load inlined into a reader of part of a block is miscompiled on the CPU:
        # PyTorch 2.13's try_loop_split drops the end of a loop whose length the block size does not divide.
        if op.target in (STORE, LOAD) and (op.target == LOAD or op.inputs[0] in makers):
            written.add(makers[op.inputs[0]] if op.target == STORE else node)
    for op, node in ran:
        if node in written and op.kernel is not Kernel.EXTERN:
            while is_view(node.target):  # a load may end in one
                node = node.all_input_nodes[0]
            force_realize(node)
    kernels = {node: op.kernel for op, node in ran}
    _expand_sigmoids(graph, kernels, written)
    _copy_for_each_reader(graph, kernels, written)
    confine_rewrites(graph, {node for op, node in ran if op.kernel is Kernel.EXTERN})


def overwriting(result: fx.Node, old: fx.Node) -> fx.Node:
    """Adds the node that stands for a result which the plan stores over `old`. It goes at the graph's end."""
    return add_call(result, torch.ops.recut.overwrite.default, result, old)


def _crossing_runs(ran: Sequence[tuple[Op, fx.Node]]) -> set[fx.Node]:
    writer: dict[int, tuple[int, fx.Node]] = {}
    crossing: set[fx.Node] = set()
    run = 0
    for op, node in ran:
        if op.kernel is Kernel.EXTERN:
            run += 1
        for value in op.inputs:
            if value in writer and writer[value][0] != run:
                crossing.add(writer[value][1])
        for value in op.outputs:
            writer[value] = run, node
    return crossing


def _expand_sigmoids(graph: fx.Graph, kernels: dict[fx.Node, Kernel], written: set[fx.Node]) -> None:
    """Spells out each inlined FP32 sigmoid on the CPU, as Inductor's own code for it does.

    SiLU is spelled that way already, so a loop that computes it and its derivative then takes one exponential, not two.
    """
    for node in graph.find_nodes(op="call_function", target=_aten.sigmoid.default):
        source, (result,) = node.all_input_nodes[0], tensors(node)
        is_plain = result.device.type == "cpu" and result.dtype is tensors(source)[0].dtype is torch.float32
        if is_plain and kernels.get(node) is Kernel.FUSED and node not in written:
            for op, *numbers in _SIGMOID:
                with graph.inserting_before(node):
                    source = create_node(graph, "call_function", op, (source, *numbers), {})
                source.meta.update(node.meta)
                kernels[source] = Kernel.FUSED
            node.replace_all_uses_with(source)
            graph.erase_node(node)
            del kernels[node]


def _copy_for_each_reader(graph: fx.Graph, kernels: dict[fx.Node, Kernel], written: set[fx.Node]) -> None:
    """Gives each reader its own copy of an inlined exponential; copies in one loop are merged again by Inductor.

    One that feeds a reduction stays shared: a softmax would compute it twice, and overwrites it in place anyway.
    """
    inlined = {node for node, kernel in kernels.items() if kernel is Kernel.FUSED} - written
    costly, worklist = set[fx.Node](), [node for node in inlined if name_of_node(node) in WRITTEN_IF_SHARED]
    while worklist:
        if (node := worklist.pop()) not in costly:
            costly.add(node)
            worklist += [user for user in node.users if user in inlined or is_view(user.target)]
    for node in sorted(costly, reverse=True):
        readers = list(node.users)
        reduces = any(kernels.get(reader) is Kernel.REALIZED for reader in readers)
        if (
            len(readers) <= _MOST_COPIES
            and not reduces
            and all(tensor.device.type == "cpu" for tensor in tensors(node))
        ):
            for reader in readers[1:]:
                with graph.inserting_after(node):
                    reader.replace_input_with(node, graph.node_copy(node))
