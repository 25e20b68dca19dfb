"""Writes Markdown tables a line at a time, so that a benchmark can print each row as soon as it is measured."""

from __future__ import annotations

from benchmarks.meter import MIB


class Table:
    """A table has names in its first column and figures in the others."""

    def __init__(self, *columns: str) -> None:
        self.columns = columns

    def heading(self, title: str) -> str:
        """Returns the lines above the first row."""
        return f"\n{title}\n\n{self.row(*self.columns)}\n|---|{'--:|' * (len(self.columns) - 1)}"

    def row(self, *cells: str) -> str:
        """Returns one line, in which any columns beyond `cells` are empty."""
        return f"| {' | '.join([*cells, *[''] * (len(self.columns) - len(cells))])} |"


def mib(size_bytes: int | None) -> str:
    """Returns a size as a cell in MiB, which is empty for None."""
    return "" if size_bytes is None else f"{size_bytes / MIB:.1f}"
