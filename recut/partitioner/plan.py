"""A plan: what a step saves and replays, why, and what that costs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from recut.errors import show_bytes


@dataclass(frozen=True)
class Tensor:
    """A saved or replayed tensor. `source` is the file and line that computes it."""

    name: str
    op: str
    bytes: int
    module: str
    source: str
    reason: str
    packed: bool = False


@dataclass(frozen=True)
class Schedule:
    """A plan by position in the small graph: the values that forward saves, and every op that backward runs.

    Some saves are `packed`. Each (position, value) in `unpacks` comes before that step; `fused` says on Inductor.
    Each (position, value) in `overwrites` is a step, counting unpacks, whose result takes that value's storage.
    """

    saves: tuple[int, ...]
    steps: tuple[int, ...]
    packed: tuple[int, ...] = ()
    unpacks: tuple[tuple[int, int], ...] = ()
    fused: bool = True
    overwrites: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Plan:
    """What recut decided for one graph. Every figure is predicted, at `sizes`. See docs/options.md."""

    peak_bytes: int
    saved_bytes: int
    replay_ns: int
    replay_flops: int
    replayed_transport: int
    budget_bytes: int | None
    regions: tuple[tuple[str, str], ...]
    sizes: tuple[tuple[str, int], ...]
    peak_place: str
    saved: tuple[Tensor, ...] = field(repr=False)
    replayed: tuple[Tensor, ...] = field(repr=False)
    held_at_peak: tuple[tuple[str, int], ...] = field(repr=False)
    in_flight: int = field(repr=False)
    schedule: Schedule = field(repr=False)
    overhead_bytes: int = field(default=0, repr=False)  # what kernel scratch and allocator rounding add to the peak

    def __str__(self) -> str:
        budget = f" of a budget of {show_bytes(self.budget_bytes)}" if self.budget_bytes else ""
        kinds = Counter(kind for kind, _ in self.regions)
        regions = ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "none"
        packed = sum(tensor.packed for tensor in self.saved)
        lossy = f", {packed} of them packed as MXFP8, which is lossy" if packed else ""
        return (
            f"predicted peak {show_bytes(self.peak_bytes)}{budget}, in {self.peak_place}; regions: {regions}; "
            f"saves {len(self.saved)} tensors ({show_bytes(self.saved_bytes)}){lossy}; replays {len(self.replayed)} "
            f"({self.replay_flops / 1e9:.3g} GFLOP, {self.replayed_transport} collectives, "
            f"about {self.replay_ns / 1e6:.3g} ms)"
        )
