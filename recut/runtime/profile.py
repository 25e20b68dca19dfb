"""Chooses, for a budget, which blocks a wrapper replays. It works on what one forward showed, and needs no torch."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from recut.errors import BudgetError, show_bytes
from recut.options import Options, ReplayTransport
from recut.partitioner.plan import Plan, Schedule, Tensor


class Level(enum.IntEnum):
    """What becomes of a block's saves. A higher level never holds more, so ranks settle on the highest."""

    SAVE = 0
    REPLAY_COMPUTE = 1  # replayed, with the results of its collectives saved
    REPLAY = 2


Levels = Mapping[str, Level]


@dataclass(frozen=True)
class Block:
    """One wrapped call. `peak_bytes` is the step's highest while it runs, if every block replays.

    `is_fixed`: the group of its transport is unknown, so ranks could not agree on any other level.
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

    def held_bytes(self, level: Level) -> int:
        """What it keeps from forward to backward, beyond its inputs."""
        if level is Level.REPLAY:
            return 0
        return max(self.saved_bytes if level is Level.SAVE else 0, self.transport_bytes)


@dataclass(frozen=True)
class Profile:
    """A step in which every block replays. `gaps` are its peaks before, between and after the blocks."""

    blocks: tuple[Block, ...]
    gaps: tuple[int, ...]
    held_bytes: int
    gradient_bytes: int

    def peak(self, levels: Levels, in_flight: int) -> tuple[int, str]:
        """The step's peak at these levels, and its place."""
        peaks, earlier, held = [(self.gaps[0], "the model, before its blocks")], 0, self.held_bytes
        for block, gap in zip(self.blocks, self.gaps[1:], strict=True):
            level = levels.get(block.name, Level.REPLAY)
            peaks.append((earlier + block.peak_bytes + block.transport_bytes * (level < Level.REPLAY), block.name))
            held += block.held_bytes(level)
            earlier += block.held_bytes(Level.SAVE if block.is_chained else level)  # a chunk replays all at once
            peaks.append((earlier + gap, f"the model, after {block.name}"))
        peak, place = max(peaks, key=lambda entry: entry[0])
        return peak + ((in_flight - 1) * held + self.gradient_bytes if in_flight > 1 else 0), place


def choose(profile: Profile, options: Options, free: Collection[str]) -> dict[str, Level]:
    """The levels of the blocks named in `free`, or BudgetError. Later blocks save first: theirs are held the least."""
    blocks = {block.name: block for block in reversed(profile.blocks) if block.name in free and not block.is_fixed}
    levels = dict.fromkeys(blocks, Level.REPLAY)
    budget = options.budget
    if not isinstance(budget, int):
        return levels
    lowest, place = profile.peak(levels, options.in_flight)
    if lowest > budget:
        raise BudgetError(
            f"no plan fits in {show_bytes(budget)}; with every block replayed, the lowest peak is {show_bytes(lowest)} "
            f"({lowest} bytes), in {place}.\nRaise the budget, or use a smaller microbatch, or compile the model as "
            'one graph with backend="recut", which can also cut inside a block.',
            lowest,
        )

    def lower(names: Collection[str], level: Level) -> None:
        trial = {**levels, **{name: min(level, levels[name]) for name in names}}
        if profile.peak(trial, options.in_flight)[0] <= budget:
            levels.update(trial)

    separable = [name for name, block in blocks.items() if block.collectives and not block.is_opaque]
    if options.replay_transport is ReplayTransport.IF_NEEDED:
        lower(separable, Level.REPLAY_COMPUTE)
    for name in blocks:
        lower([name], Level.SAVE)
    for name in separable:
        lower([name], Level.REPLAY_COMPUTE)
    return levels


def describe(profile: Profile, options: Options, levels: Levels) -> Plan:
    """The plan for these levels. Each of its tensors stands for all that one block saves."""
    chosen = [(block, levels.get(block.name, Level.REPLAY)) for block in profile.blocks]
    replayed = [block for block, level in chosen if level is not Level.SAVE]
    saved_bytes = profile.held_bytes + sum(block.held_bytes(level) for block, level in chosen)
    peak_bytes, place = profile.peak(levels, options.in_flight)
    return Plan(
        peak_bytes=peak_bytes,
        saved_bytes=saved_bytes,
        replay_ns=sum(block.time_ns for block in replayed),
        replay_flops=sum(block.flops for block in replayed),
        replayed_transport=sum(block.collectives for block, level in chosen if level is Level.REPLAY),
        budget_bytes=options.budget if isinstance(options.budget, int) else None,
        regions=tuple(("wrapper", block.name) for block in replayed),
        sizes=(),
        peak_place=place,
        saved=tuple(
            Tensor("transport" if level else "saves", "block", size, block.name, "", "the budget has room for it")
            for block, level in chosen
            if (size := block.held_bytes(level))
        ),
        replayed=tuple(
            Tensor("saves", "block", it.saved_bytes, it.name, "", "its wrapper replays it") for it in replayed
        ),
        held_at_peak=(),
        in_flight=options.in_flight,
        schedule=Schedule((), ()),
    )
