"""What became of one head in one call. It holds no tensor, so a recorded step can keep it."""

from __future__ import annotations

from dataclasses import dataclass, field

from recut.options import SKIP_ROWS, TILE_LOSS
from recut.runtime.deferred.running import TiledRun

_FASTER_SHARE = 7 / 8  # of a whole head's FLOPs; the rest pays for the tiles' passes over the weight


@dataclass(eq=False)
class HeadRecord:
    """A head, with each loss of its that has run in tiles."""

    path: str
    elements: int  # of its logits
    has_weight: bool  # it multiplies by a parameter
    no_skipping: str | None  # why it may not skip rows
    runs: list[TiledRun] = field(default_factory=list)
    reason: str = ""  # why the logits were made whole, if they were

    def whole_bytes(self, with_backward: bool) -> int:
        """The most that its losses would take beyond what was recorded, if they had no tiles."""
        return sum(run.chain.whole_bytes(with_backward) for run in self.runs)

    @property
    def is_faster_in_tiles(self) -> bool:
        """Whether it has skipped enough rows for that."""
        whole_flops = max((run.chain.whole_flops for run in self.runs), default=0)
        return 0 < whole_flops * _FASTER_SHARE >= sum(run.flops for run in self.runs)

    def applied(self, room_bytes: int = 0) -> list[tuple[str, str, str]]:
        """The plan's lines, if each tile may take that many more bytes than it has."""
        alternatives = (run.chain.grown(room_bytes).alternative for run in self.runs)
        return [(name, self.path, text) for alternative in alternatives for name, _, text in alternative.lines]

    @property
    def declined(self) -> list[tuple[str, str, str]]:
        lines = [(TILE_LOSS, self.path, f"the logits were made whole: {self.reason}")] if self.reason else []
        for chain in (run.chain for run in self.runs if not run.chain.alternative.along):
            found = (reason for name, _, reason in chain.graphs.untiled.declined if name == SKIP_ROWS)
            lines += [(SKIP_ROWS, self.path, reason) for reason in filter(None, (self.no_skipping, *found))]
        return lines
