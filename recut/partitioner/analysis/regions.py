"""Finds the ops of each region: those of a policy, of `recut.apply`'s marks, and of the user's own checkpoints."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from recut.errors import OptionError
from recut.ir.graph import BlockPart, Graph, Work
from recut.options import SUB_BLOCK, Mark, Options, Policy, matches_nothing
from recut.partitioner.analysis.blocks import enclosing, named_calls, select_blocks
from recut.partitioner.analysis.structure import Structure

_WHOLE_BLOCKS = (Policy.CHUNK, Policy.PER_BLOCK, Policy.SELECTED_BLOCKS)


@dataclass(frozen=True)
class Region:
    """Forward ops that backward replays instead of saving what they compute."""

    kind: str
    path: str
    ops: tuple[int, ...]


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
    if policy is Policy.MODULES:
        return _module_regions(graph, named_calls(graph.calls, options.modules, "modules"))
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
        parts = {BlockPart.ATTENTION if policy is Policy.ATTENTION else BlockPart.UNPERMUTE}
        if policy is Policy.MOE_EXPERT:
            # With no combine, the layer's only unpermute is the one that follows the experts.
            combines = any(structure.part[index] is BlockPart.COMBINE for index in ops)
            parts = {BlockPart.EXPERTS} if combines else {BlockPart.EXPERTS, BlockPart.UNPERMUTE}
        members = [index for index in ops if structure.part[index] in parts]
        if members := _without_transport(graph, structure, members):
            regions.append(Region(policy.value, paths[block] if block >= 0 else "", tuple(members)))
    return regions


def _module_regions(graph: Graph, calls: list[int]) -> list[Region]:
    """A region around each call. Like a block's, it holds the collectives that the module runs."""
    owners, by_call = enclosing(graph.calls, calls), defaultdict(list)
    for index, op in enumerate(graph.ops):
        if not op.backward and owners[op.call] >= 0:
            by_call[owners[op.call]].append(index)
    return [Region(Policy.MODULES.value, graph.calls[call].path, tuple(ops)) for call, ops in by_call.items()]


def _without_transport(graph: Graph, structure: Structure, ops: list[int]) -> list[int]:
    """A sub-block region's ops: the only collectives that it keeps are context-parallel attention's."""
    return [i for i in ops if graph.ops[i].work is not Work.TRANSPORT or structure.part[i] is BlockPart.ATTENTION]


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
    others = [other for other in (Policy.PER_BLOCK, *SUB_BLOCK) if other is not policy]
    valid = [other for other in others if _policy_regions(graph, structure, other, options)]
    return matches_nothing(policy, f"this model shows no {policy.structure_key}", valid)
