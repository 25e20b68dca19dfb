"""Marks regions by policy, and settles what may and may not be replayed before any cut is taken."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from recut.errors import OptionError
from recut.options import SUB_BLOCK, Mark, Options, Policy
from recut.partitioner.blocks import select_blocks
from recut.partitioner.graph import Graph, Kernel, Op, Owner, Part, Pin, Work
from recut.partitioner.structure import Structure

_WHOLE_BLOCKS = (Policy.CHUNK, Policy.PER_BLOCK, Policy.SELECTED_BLOCKS)


@dataclass(frozen=True)
class Region:
    """Forward ops that backward replays instead of saving what they compute."""

    kind: str
    path: str
    ops: tuple[int, ...]


@dataclass(frozen=True)
class Rules:
    """Values that are never replayed (`kept`) and never saved (`dropped`), each with its reason.

    `boundary` holds region inputs, which a policy saves and a budget may replay after all.
    """

    kept: dict[int, str]
    dropped: dict[int, str]
    boundary: dict[int, str]


def mark_regions(graph: Graph, structure: Structure, options: Options) -> tuple[Region, ...]:
    """The regions of the policy and of the user's own checkpoints. Where they overlap, the wider one has the op."""
    marked = []
    for policy in options.policy:
        regions = _policy_regions(graph, structure, policy, options)
        if not regions:
            raise _matches_nothing(graph, structure, policy, options)
        marked += regions
    marked += _marked_regions(graph, structure, options)
    marked += _user_regions(graph, structure, {number for mark in options.marks for number in mark.checkpoints})
    taken: set[int] = set()
    disjoint = []
    for region in sorted(marked, key=lambda region: -len(region.ops)):
        if ops := tuple(index for index in region.ops if index not in taken):
            taken.update(ops)
            disjoint.append(Region(region.kind, region.path, ops))
    return tuple(sorted(disjoint, key=lambda region: region.ops))


def _policy_regions(graph: Graph, structure: Structure, policy: Policy, options: Options) -> list[Region]:
    paths = [graph.calls[call].path for call in structure.blocks]
    by_block: dict[int, list[int]] = defaultdict(list)
    for index, block in enumerate(structure.block):
        by_block[block].append(index)
    inside = [index for index, block in enumerate(structure.block) if block >= 0]
    if policy in _WHOLE_BLOCKS and not inside:
        return []
    if policy is Policy.CHUNK:
        return [Region(policy.value, f"{paths[0]} to {paths[-1]}", tuple(range(inside[0], inside[-1] + 1)))]
    if policy in _WHOLE_BLOCKS:
        chosen = range(len(paths)) if policy is Policy.PER_BLOCK else sorted(select_blocks(paths, options.blocks))
        return [Region(policy.value, paths[block], tuple(by_block[block])) for block in chosen]

    regions = []
    for block, ops in by_block.items():
        parts = {Part.ATTENTION if policy is Policy.ATTENTION else Part.UNPERMUTE}
        if policy is Policy.MOE_EXPERT:
            # With no combine, the layer's only unpermute is the one that follows the experts.
            combines = any(structure.part[index] is Part.COMBINE for index in ops)
            parts = {Part.EXPERTS} if combines else {Part.EXPERTS, Part.UNPERMUTE}
        members = [index for index in ops if structure.part[index] in parts]
        if members := _without_transport(graph, structure, members):
            regions.append(Region(policy.value, paths[block] if block >= 0 else "", tuple(members)))
    return regions


def _without_transport(graph: Graph, structure: Structure, ops: list[int]) -> list[int]:
    """A sub-block region's ops: the only collectives that it keeps are context-parallel attention's."""
    return [i for i in ops if graph.ops[i].work is not Work.TRANSPORT or structure.part[i] is Part.ATTENTION]


def _marked_regions(graph: Graph, structure: Structure, options: Options) -> list[Region]:
    """The regions that `recut.apply` and the decorator marked. A graph may hold any part of a model, or none."""
    spans: list[tuple[Mark, range]] = []
    for mark in options.marks:
        if ops := [i for i, op in enumerate(graph.ops) if op.checkpoint in mark.checkpoints and not op.backward]:
            joins = mark.policy is Policy.CHUNK and spans and spans[-1][0].policy is Policy.CHUNK
            spans.append((mark, range(spans.pop()[1].start if joins else ops[0], ops[-1] + 1)))
    regions: list[Region] = []
    for mark, span in sorted(spans, key=lambda entry: not entry[0].within):
        if mark.within:
            found = _policy_regions(graph, structure, mark.policy, options)
            regions += [replace(region, ops=tuple(index for index in region.ops if index in span)) for region in found]
        elif mark.policy not in SUB_BLOCK or not _overlaps(regions, mark.policy, span):  # dataflow knows better
            # The attention region keeps its collectives, which are context parallelism's.
            leaves_out = mark.policy in SUB_BLOCK and mark.policy is not Policy.ATTENTION
            ops = _without_transport(graph, structure, list(span)) if leaves_out else list(span)
            regions.append(Region(mark.policy.value, _common_path(graph, span), tuple(ops)))
    return regions


def _overlaps(regions: list[Region], policy: Policy, span: range) -> bool:
    return any(region.kind == policy.value and any(index in span for index in region.ops) for region in regions)


def _common_path(graph: Graph, ops: range) -> str:
    """The innermost module around some ops, or the first and the last where several stand side by side."""
    first, last = (graph.path(graph.ops[index]).split(".") for index in (ops[0], ops[-1]))
    paths = [graph.path(graph.ops[index]).split(".") for index in ops]
    shared = next(
        (at for at, steps in enumerate(zip(*paths, strict=False)) if len(set(steps)) > 1), min(map(len, paths))
    )
    path = ".".join(first[:shared])
    if not path or any(call.path == path for call in graph.calls):
        return path
    return f"{'.'.join(first[: shared + 1])} to {'.'.join(last[: shared + 1])}"


def _user_regions(graph: Graph, structure: Structure, ours: set[int]) -> list[Region]:
    """A checkpoint that holds the kernels of a whole block is a block region; any other is a sub-block region."""
    by_checkpoint: dict[int, list[int]] = defaultdict(list)
    for index, op in enumerate(graph.ops):
        if op.checkpoint >= 0 and op.checkpoint not in ours and not op.backward:
            by_checkpoint[op.checkpoint].append(index)

    def kernels(ops: range | list[int]) -> Counter[int]:
        heavy = (index for index in ops if graph.ops[index].work is not Work.ELEMENTWISE and not graph.ops[index].pin)
        return Counter(structure.block[index] for index in heavy)

    whole = kernels(range(len(structure.block)))
    regions = []
    for ops in by_checkpoint.values():
        holds_block = any(block >= 0 and count == whole[block] for block, count in kernels(ops).items())
        members = ops if holds_block else _without_transport(graph, structure, ops)
        regions.append(Region("checkpoint", graph.path(graph.ops[ops[0]]), tuple(members)))
    return regions


def _matches_nothing(graph: Graph, structure: Structure, policy: Policy, options: Options) -> OptionError:
    key = policy.structure_key
    others = [other for other in (Policy.PER_BLOCK, *SUB_BLOCK) if other is not policy]
    valid = [other.value for other in others if _policy_regions(graph, structure, other, options)]
    alternative = f"the policies that match are {', '.join(valid)}" if valid else "a budget needs no structure"
    return OptionError(
        f"policy {policy.value!r} matches nothing: this model shows no {key}. "
        f'Name them with structure={{"{key}": "<glob>"}}, or choose again: {alternative}.'
    )


def settle_rules(graph: Graph, structure: Structure, regions: tuple[Region, ...]) -> Rules:
    """Applies the table in docs/policies.md. A pin outranks a region."""
    region_of = {index: region for region in regions for index in region.ops}
    readers = graph.forward_readers()
    outputs = set(graph.outputs)
    rules = Rules({}, {}, {})
    # What takes only fused work on resident tensors, such as a mask or a weight's cast, is no region's boundary.
    varying = graph.downstream(value for op in graph.ops if op.kernel is not Kernel.FUSED for value in op.outputs)
    for index, op in enumerate(graph.ops[: len(structure.part)]):
        region = region_of.get(index)
        # A mask is smaller than the draw that it thresholds, so a region may save either.
        masks = op.inputs and all(rules.kept.get(value) == Pin.RANDOM.reason for value in op.inputs)
        for value in op.outputs:
            elsewhere = [region_of.get(reader) for reader in readers[value] if region_of.get(reader) is not region]
            if op.pin:
                rules.kept[value] = op.pin.reason
            elif value in outputs:
                rules.kept[value] = "the model returns it"
            elif _is_router_cast(graph, structure, op, readers[value]):
                rules.dropped[value] = "the router's FP32 cast is never saved"
            elif region is None and op.work is Work.UNKNOWN:
                rules.kept[value] = "its cost is unknown; register a FLOP formula to let a budget replay it"
            elif region is None and op.work is Work.TRANSPORT and not op.group:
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
        and any(structure.part[reader] is Part.ROUTER and graph.ops[reader].work is Work.MATMUL for reader in readers)
    )
