"""A plan: what a step saves and replays, why, and what that costs. Dumps hold these classes field by field."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from recut.quantities import show_bytes, show_flops, show_time


@dataclass(frozen=True)
class PlannedTensor:
    """A tensor that a plan saves or replays."""

    name: str
    op: str
    bytes: int  # with a save method, those of its stand-in
    module: str
    source: str  # the file and line that computes it
    reason: str
    packed: bool = False  # its save method is lossy
    save_method: str | None = None  # None if it is saved as it is, or replayed


@dataclass(frozen=True)
class Schedule:
    """A plan by positions in its graph, once `alternatives` have replaced their spans."""

    saves: tuple[int, ...]  # the values that forward saves
    steps: tuple[int, ...]  # every op that backward runs, replays included
    stored: tuple[tuple[int, str], ...] = ()  # the saves that are kept as stand-ins, each with its save method
    loads: tuple[tuple[int, int], ...] = ()  # a position in `steps`, and the value that is loaded just before it
    fused: bool = True  # Inductor compiles the store and load ops
    # A step, counting loads and waits, and the value whose storage its result takes.
    overwrites: tuple[tuple[int, int], ...] = ()
    alternatives: tuple[int, ...] = ()
    wrapped: tuple[int, ...] = ()  # of a recorded step's blocks, those that have a wrapper
    chained: bool = False  # they are replayed together, as a chunk
    # For each save that is offloaded: the value, and the forward ops after which its copy starts and is waited for.
    offloads: tuple[tuple[int, int, int], ...] = ()
    # A position in `steps`, and the value whose collective or reload is waited for just before it. Any other
    # collective is waited for at once.
    waits: tuple[tuple[int, int], ...] = ()


class Footprint(NamedTuple):
    """The memory that one run of a schedule takes."""

    saved_bytes: int  # from forward to backward, with the graph's outputs
    forward_bytes: int  # the peak of each pass
    backward_bytes: int
    gradient_bytes: int

    @property
    def peak_bytes(self) -> int:
        return max(self.forward_bytes, self.backward_bytes)

    def fits_in(self, room: Footprint) -> bool:
        """Whether it could take another's place in a step, and raise no peak."""
        return self.saved_bytes <= room.saved_bytes and self.peak_bytes <= room.peak_bytes


@dataclass(frozen=True)
class Agreement:
    """The choices that the ranks have made together, and that each one's plan must follow. None leaves one free."""

    alternatives: tuple[int, ...] | None = None  # of those that change a collective, the ones to take
    replayed: tuple[int, ...] | None = None  # the collectives to replay, by their order in forward


NOTHING_AGREED = Agreement()


@dataclass(frozen=True)
class Plan:
    """What recut decided for one graph or step. Every figure is predicted, at `sizes`. See docs/options.md."""

    peak_bytes: int
    saved_bytes: int
    replay_ns: int  # the time that replays, save methods and rewrites add
    replay_flops: int
    replayed_transport: int  # how many collectives backward repeats
    budget_bytes: int | None
    regions: tuple[tuple[str, str], ...]  # each one's kind and module path
    sizes: tuple[tuple[str, int], ...]  # each symbol's value
    peak_place: str
    saved: tuple[PlannedTensor, ...] = field(repr=False)
    replayed: tuple[PlannedTensor, ...] = field(repr=False)
    held_at_peak: tuple[tuple[str, int], ...] = field(repr=False)  # the peak's bytes, by what holds them
    in_flight: int = field(repr=False)
    schedule: Schedule = field(repr=False)
    overhead_bytes: int = field(default=0, repr=False)  # what kernel scratch and allocator rounding add to the peak
    rewrites: tuple[tuple[str, str, str], ...] = ()  # each one's name, module path and description
    host_bytes: int = 0  # the offloaded saves of all microbatches in flight
    hidden_ns: int = 0  # the replay time that runs under collectives, which `replay_ns` leaves out
    notes: tuple[str, ...] = ()  # on options that have no effect, and on blocks that could not be captured

    def __str__(self) -> str:
        if not self.peak_place:  # it only lists the wrappers of a policy
            return "; ".join([f"{len(self.regions)} wrappers, with no predicted peak", *self.notes])
        budget = f" of a budget of {show_bytes(self.budget_bytes)}" if self.budget_bytes else ""
        kinds = Counter(kind for kind, _ in self.regions)
        regions = ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "none"
        stored = Counter((tensor.save_method.upper(), tensor.packed) for tensor in self.saved if tensor.save_method)
        methods = "".join(
            f", {count} of them packed as {name}, which is lossy" if is_lossy else f", {count} of them by {name}"
            for (name, is_lossy), count in stored.items()
        )
        methods += f" ({show_bytes(self.host_bytes)} on the host)" if self.host_bytes else ""
        hidden = f", and {show_time(self.hidden_ns)} more under collectives" if self.hidden_ns else ""
        taken = Counter(f"{name} ({description})" for name, _, description in self.rewrites)
        rewrites = ", ".join(f"{count} {rewrite}" for rewrite, count in taken.items())
        rewrites = f"rewrites: {rewrites}; " if rewrites else ""
        return (
            f"predicted peak {show_bytes(self.peak_bytes)}{budget}, in {self.peak_place}; regions: {regions}; "
            f"{rewrites}saves {len(self.saved)} tensors ({show_bytes(self.saved_bytes)}){methods}; "
            f"replays {len(self.replayed)} ({show_flops(self.replay_flops)}, "
            f"{self.replayed_transport} collectives, about {show_time(self.replay_ns)}{hidden})"
            + "".join(f"; {note}" for note in self.notes)
        )
