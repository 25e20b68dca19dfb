"""Chooses which blocks a wrapper replays under a budget, from the profile of one forward."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from recut.ir.plan import Plan, PlannedTensor, Schedule
from recut.options import Options, ReplayTransport
from recut.partitioner.describe import budget_error


class BlockLevel(enum.IntEnum):
    """What becomes of a block's saves. A higher level never keeps more, so ranks settle on the highest."""

    SAVE = 0
    REPLAY_COMPUTE = 1  # replayed, with the results of its collectives saved
    REPLAY = 2
    CHUNK = 3  # replayed with all the others, so that its input is not kept either


Levels = Mapping[str, BlockLevel]


@dataclass(frozen=True)
class BlockProfile:
    """One wrapped call. `peak_bytes` is the step's highest while it runs, if every block replays.

    `is_fixed`: the group of its transport is unknown, so ranks could not agree on any other level.
    `link_bytes` is what a chunk would not keep of its inputs; None if it cannot be part of one.
    """

    name: str
    peak_bytes: int
    saved_bytes: int
    transport_bytes: int
    collectives: int
    flops: int
    time_ns: int
    is_opaque: bool
    is_fixed: bool
    is_chained: bool
    link_bytes: int | None = None

    def held_bytes(self, level: BlockLevel) -> int:
        """What it keeps from forward to backward, beyond its inputs."""
        if level >= BlockLevel.REPLAY:
            return -(self.link_bytes or 0) if level is BlockLevel.CHUNK else 0
        return max(self.saved_bytes if level is BlockLevel.SAVE else 0, self.transport_bytes)


@dataclass(frozen=True)
class StepProfile:
    """A step in which every block replays. `gaps` are its peaks before, between and after the blocks."""

    blocks: tuple[BlockProfile, ...]
    gaps: tuple[int, ...]
    held_bytes: int
    gradient_bytes: int

    def peak(self, levels: Levels, in_flight: int) -> tuple[int, str]:
        """The step's peak at these levels, and its place."""
        peaks, earlier, held = [(self.gaps[0], "the model, before its blocks")], 0, self.held_bytes
        for block, gap in zip(self.blocks, self.gaps[1:], strict=True):
            level = levels.get(block.name, BlockLevel.REPLAY)
            peaks.append(
                (earlier + block.peak_bytes + (block.transport_bytes if level < BlockLevel.REPLAY else 0), block.name)
            )
            held += block.held_bytes(level)
            in_chunk = block.is_chained or level is BlockLevel.CHUNK  # which replays all at once
            earlier += block.held_bytes(BlockLevel.SAVE if in_chunk else level)
            peaks.append((earlier + gap, f"the model, after {block.name}"))
        peak, place = max(peaks, key=lambda entry: entry[0])
        return peak + ((in_flight - 1) * held + self.gradient_bytes if in_flight > 1 else 0), place


def choose_levels(profile: StepProfile, options: Options, free: Collection[str]) -> dict[str, BlockLevel]:
    """The levels of the blocks named in `free`, or BudgetError. Later blocks save first: theirs are held the least."""
    blocks = {block.name: block for block in reversed(profile.blocks) if block.name in free and not block.is_fixed}
    levels = dict.fromkeys(blocks, BlockLevel.REPLAY)
    budget = options.budget
    if not isinstance(budget, int) or profile.peak(levels, options.in_flight)[0] > budget:
        chains = options.replay_transport is not ReplayTransport.NEVER or not any(
            it.collectives for it in blocks.values()
        )
        if chains and all(block.name in blocks and block.link_bytes is not None for block in profile.blocks):
            levels = min(
                levels, dict.fromkeys(blocks, BlockLevel.CHUNK), key=lambda it: profile.peak(it, options.in_flight)[0]
            )
        require_fit(profile, options, levels)
        return levels

    def lower(names: Collection[str], level: BlockLevel) -> bool:
        trial = {**levels, **{name: min(level, levels[name]) for name in names}}
        if fits := profile.peak(trial, options.in_flight)[0] <= budget:
            levels.update(trial)
        return fits

    separable = [name for name, block in blocks.items() if block.collectives and not block.is_opaque]
    if options.replay_transport is ReplayTransport.IF_NEEDED:
        lower(separable, BlockLevel.REPLAY_COMPUTE)
    for name in blocks:
        if name in separable:
            lower([name], BlockLevel.REPLAY_COMPUTE)
        # Ranks keep only what all of them chose, so they climb one ladder and stop at their first miss.
        if not lower([name], BlockLevel.SAVE) and any(block.collectives for block in blocks.values()):
            break
    return levels


def require_fit(profile: StepProfile, options: Options, lowest: Levels) -> None:
    """Raises BudgetError unless the lowest levels on offer fit."""
    plan = describe_levels(profile, options, lowest)
    if isinstance(options.budget, int) and plan.peak_bytes > options.budget:
        remedy = 'compile the model as one graph with backend="recut", which can also cut inside a block'
        raise budget_error(plan, options.budget, ["That is with every block replayed."], [remedy])


def describe_levels(profile: StepProfile, options: Options, levels: Levels) -> Plan:
    """The plan for these levels. Each of its tensors stands for all that one block saves."""
    chosen = [(block, levels.get(block.name, BlockLevel.REPLAY)) for block in profile.blocks]
    replayed = [block for block, level in chosen if level is not BlockLevel.SAVE]
    saved_bytes = profile.held_bytes + sum(block.held_bytes(level) for block, level in chosen)
    peak_bytes, place = profile.peak(levels, options.in_flight)
    return Plan(
        peak_bytes=peak_bytes,
        saved_bytes=saved_bytes,
        replay_ns=sum(block.time_ns for block in replayed),
        replay_flops=sum(block.flops for block in replayed),
        replayed_transport=sum(block.collectives for block, level in chosen if level >= BlockLevel.REPLAY),
        budget_bytes=options.budget if isinstance(options.budget, int) else None,
        regions=tuple(("chunk" if level is BlockLevel.CHUNK else "wrapper", it.name) for it, level in chosen if level),
        sizes=(),
        peak_place=place,
        saved=tuple(
            PlannedTensor(
                "transport" if level else "saves", "block", size, block.name, "", "the budget has room for it"
            )
            for block, level in chosen
            if (size := block.held_bytes(level)) > 0
        ),
        replayed=tuple(
            PlannedTensor("saves", "block", it.saved_bytes, it.name, "", "its wrapper replays it") for it in replayed
        ),
        held_at_peak=(),
        in_flight=options.in_flight,
        schedule=Schedule((), ()),
    )
