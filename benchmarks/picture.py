"""Shows a comparison's results as a picture and as tables."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.meter import MIB

_LOSSY = "recut, MXFP8 saves (lossy)"
_MARKERS = {"none": "*", "per_block": "s", "save_list": "^", "module_list": "D", "torch_remat": "v", "knapsack": "X"}
_MARKERS |= {"by_hand": "P", "linear_cross_entropy": "<", "auto_chunker": ">"}


def tabulate(record: dict[str, Any]) -> str:
    """One model's results in Markdown. Every "added" is over no recompute."""
    plain = record["rows"][0]
    lines = [
        f"| {record['model']} | Peak MiB | Added GFLOP | Added all-to-alls | Added time |",
        "|---|--:|--:|--:|--:|",
    ]
    for row in record["rows"]:
        if "error" in row:
            lines.append(f"| {row['variant']} | fails: {row['error'].partition(':')[0]} | | | |")
        else:
            lines.append(
                f"| {row['variant']} | {row['peak_bytes'] / MIB:.1f} | {row['gflop'] - plain['gflop']:.2f} "
                f"| {row['all_to_alls'] - plain['all_to_alls']} | {row['added_time']:.1%} ± {row['time_error']:.1%} |"
            )
    return "\n".join(lines)


def draw(records: Sequence[dict[str, Any]], path: Path) -> None:
    """Added time against measured peak, one panel for each model, with standard errors."""
    figure = Figure(figsize=(max(7, 4.4 * len(records)), 4.4), layout="constrained")
    legend = {}
    for axes, record in zip(figure.subplots(1, len(records), squeeze=False)[0], records, strict=True):
        series: dict[str, list[tuple[float, float, float]]] = {}
        for row in record["rows"]:
            if "error" not in row:
                ours = _LOSSY if row.get("lossy") else "recut"
                name = ours if row["tool"] == "recut" else re.split("[=+]", row["variant"])[0]
                point = row["peak_bytes"] / MIB, 100 * row["added_time"], 100 * row["time_error"]
                series.setdefault(name, []).append(point)
        for name, points in series.items():
            peaks, times, errors = zip(*sorted(points), strict=True)
            style = {"recut": "o-", _LOSSY: "o:", **_MARKERS}[name]
            colour = {"recut": "C0", _LOSSY: "k"}.get(name) or f"C{1 + list(_MARKERS).index(name)}"
            legend[name] = axes.errorbar(peaks, times, errors, fmt=style, color=colour, markersize=7, elinewidth=0.8)
        ranks = f", {record['ranks']} ranks" if record["ranks"] > 1 else ""
        axes.set(title=f"{record['model']} ({record['device'].upper()}{ranks})", xlabel="measured peak, MiB")
        axes.set(ylabel="added step time, %", xlim=(0, None))
        axes.grid(alpha=0.3)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
