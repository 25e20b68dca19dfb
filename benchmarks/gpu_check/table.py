"""Prints the rows of a report, one at a time."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks.gpu_check.checks import SetUp
from benchmarks.gpu_check.processes import PASSED, Result

_LINE = "{:<15}{:<20}{:>18}{:>11}{:>11}{:>9}{:>8}  {}"
HEADING = _LINE.format("check", "set-up", "gradient (limit)", "peak MiB", "predicted", "step ms", "ratio", "result")


def show_row(row: Result, rows: Sequence[Result]) -> str:
    """A row's line. Its ratio is of its step's time to that of the same check with no recompute."""
    plain = next((other for other in rows if (other["check"], other["name"]) == (row["check"], SetUp.PLAIN)), {})
    seconds, plain_seconds = row.get("median_seconds"), plain.get("median_seconds")
    return _LINE.format(
        row["check"],
        row["name"],
        f"{row['gradient_error']:.2%} ({row['gradient_tolerance']:.2%})" if "gradient_error" in row else "-",
        *(f"{row[key] / 2**20:,.2f}" if key in row else "-" for key in ("peak_bytes", "predicted_bytes")),
        f"{1000 * seconds:.1f}" if seconds else "-",
        f"{seconds / plain_seconds:.2f}" if seconds and plain_seconds else "-",
        PASSED if row["status"] == PASSED else f"{row['status'].upper()}: {row['reason']}",
    )
