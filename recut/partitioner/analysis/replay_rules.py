"""Settles what may and may not be replayed, before any cut is taken."""

from __future__ import annotations

from dataclasses import dataclass

from recut.ir.graph import BlockPart, Graph, Kernel, Op, Owner, Pin, Work
from recut.partitioner.analysis.regions import Region
from recut.partitioner.analysis.structure import Structure


@dataclass(frozen=True)
class ReplayRules:
    """The values whose fate is settled in advance, each with the reason."""

    kept: dict[int, str]  # never replayed
    dropped: dict[int, str]  # never saved
    boundary: dict[int, str]  # a region's inputs, which a policy saves and a budget may replay after all


def replay_rules(graph: Graph, structure: Structure, regions: tuple[Region, ...]) -> ReplayRules:
    """Applies the rules in docs/runtime.md. A pin outranks a region."""
    region_of = {index: region for region in regions for index in region.ops}
    readers = graph.forward_readers()
    outputs = set(graph.outputs)
    rules = ReplayRules({}, {}, {})
    block_of = {index: block for block in graph.blocks or () for index in range(block.start, block.stop)}
    # What takes only fused work on resident tensors, such as a mask or a weight's cast, is no region's boundary.
    varying = graph.downstream(value for op in graph.ops if op.kernel is not Kernel.FUSED for value in op.outputs)
    for index, op in enumerate(graph.ops[: len(structure.part)]):
        region, block = region_of.get(index), block_of.get(index)
        may_keep = region is None and (block is None or block.is_compiled)  # a wrapper's replay runs whatever it meets
        # A mask is smaller than the draw that it thresholds, so a region may save either.
        masks = op.inputs and all(rules.kept.get(value) == Pin.RANDOM.reason for value in op.inputs)
        for value in op.outputs:
            elsewhere = [region_of.get(reader) for reader in readers[value] if region_of.get(reader) is not region]
            if op.pin:
                rules.kept[value] = op.pin.reason
            elif value in outputs:
                rules.kept[value] = "the model returns it"
            elif graph.blocks is not None and block is None:
                rules.kept[value] = "it is outside the blocks, where nothing can replay it"
            elif block is not None and value in block.held:
                rules.kept[value] = "something other than autograd holds it"
            elif _is_router_cast(graph, structure, op, readers[value]):
                rules.dropped[value] = "the router's FP32 cast is never saved"
            elif may_keep and op.work is Work.UNKNOWN and block is None:  # checkpointing a block would replay it
                rules.kept[value] = "its cost is unknown; register a FLOP formula to let a budget replay it"
            elif may_keep and op.work is Work.TRANSPORT and not op.group:
                rules.kept[value] = "its process group is unknown, so ranks could not agree to replay it"
            elif region is not None and not elsewhere and not (masks and graph.values[value].dtype == "bool"):
                rules.dropped[value] = f"inside the {region.kind} region"
            elif value in varying and (entered := next(filter(None, elsewhere), None)):
                rules.boundary[value] = f"an input of the {entered.kind} region"
    return rules


def _is_router_cast(graph: Graph, structure: Structure, op: Op, readers: list[int]) -> bool:
    is_activation = all(graph.values[value].owner is not Owner.WEIGHT for value in op.inputs)
    return (
        op.widens
        and is_activation
        and any(
            structure.part[reader] is BlockPart.ROUTER and graph.ops[reader].work is Work.MATMUL for reader in readers
        )
    )
