"""Writes the report: one page that needs no other file and no network. The template escapes whatever a dump holds."""

from __future__ import annotations

import importlib.resources
from typing import Any

import jinja2

from recut.dumps.dump import Dump
from recut.errors import show_bytes, show_peak
from recut.offline import replan
from recut.offline.summary import summarise
from recut.offline.tensors import tensor_rows
from recut.offline.timeline import Timeline, timeline_of
from recut.offline.views import advice, charts, dataflow, text
from recut.offline.views.choices import find_choices, spell

_LIBRARIES = ("chart.umd.min.js", "chartjs-plugin-datalabels.min.js", "dagre.min.js")


def render(dump: Dump, name: str, progress: replan.Progress) -> str:
    """The page for a dump's own plan, among the plans that other options would give."""
    timeline = timeline_of(dump)
    summary, choices = summarise(dump, timeline), find_choices(dump, progress)
    changes = advice.advise(dump, summary, choices, progress)
    progress("drawing")
    data = {"memory": charts.memory_chart(dump, timeline), "frontier": charts.frontier_chart(dump, choices)}
    data["clocks"] = charts.clock_chart(timeline.clocks)
    vendor = importlib.resources.files(__package__) / "vendor"
    licences = sorted(file.name for file in vendor.iterdir() if file.name.endswith(".LICENSE"))
    return _template().render(
        name=text.printable(name),
        options=dump.options,
        summary=summary,
        verdict=advice.verdict(summary, choices),
        cause=advice.main_cause(summary),
        holders=text.main_holders(summary.holders),
        changes=changes,
        choices=choices,
        data=data | _tensors(dump, timeline),
        colours=dataflow.COLOURS,
        libraries=[(vendor / file).read_text("utf-8") for file in _LIBRARIES],
        licences={file.removesuffix(".LICENSE"): (vendor / file).read_text("utf-8") for file in licences},
    )


def _tensors(dump: Dump, timeline: Timeline) -> dict[str, Any]:
    """The table's rows, in the order of the fields that tensors.js names, and the blocks' graphs."""
    rows = tensor_rows(dump)
    drawings, more_blocks = dataflow.drawings(dump, rows)
    table = [
        (
            *(value, row.name, row.module, row.op, row.decision, row.bytes, show_bytes(row.bytes), row.type),
            *(value in timeline.at_peak, row.reason, row.source),
        )
        for value, row in rows.items()
    ]
    return {"tensors": table, "blocks": [vars(drawing) for drawing in drawings], "moreBlocks": more_blocks}


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(bytes=show_bytes, peak=show_peak, share=text.show_share, type=text.show_type)
    environment.filters.update(flops=text.show_flops, time=text.show_time, request=text.show_request)
    environment.filters.update(
        error=text.show_error, rewrite=text.show_rewrite, spell=spell, curve_name=charts.curve_name
    )
    return environment.get_template("report.html")
