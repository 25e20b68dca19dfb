"""Writes the report: one page that needs no other file and no network. The template escapes whatever a dump holds."""

from __future__ import annotations

import jinja2

from recut.dumps.dump import Dump
from recut.errors import show_bytes
from recut.offline import replan
from recut.offline.summary import summarise
from recut.offline.tensors import tensor_rows
from recut.offline.timeline import timeline_of
from recut.offline.views import charts, dataflow, text


def render(dump: Dump, name: str, progress: replan.Progress) -> str:
    """The page for a dump's own plan, among the plans that other options would give."""
    timeline, rows = timeline_of(dump), tensor_rows(dump)
    plans = replan.compare(dump, progress, lowest=False)
    frontier = charts.frontier_chart(plans, replan.frontiers(dump, progress))
    progress("drawing")
    drawings, more_blocks = dataflow.drawings(dump, rows)
    table = [
        (row.name, row.decision, show_bytes(row.bytes), row.module, row.type, row.op, row.reason, row.source)
        for row in sorted(rows.values(), key=lambda row: (row.decision != "saved", -row.bytes))
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(bytes=show_bytes, flops=text.show_flops, time=text.show_time, request=text.show_request)
    environment.globals.update(charts=charts, dataflow=dataflow)
    return environment.get_template("report.html").render(
        name=text.printable(name),
        summary=summarise(dump, timeline),
        plans=plans,
        memory=charts.memory_chart(dump, timeline),
        frontier=frontier,
        drawings=drawings,
        more_blocks=more_blocks,
        table=table,
    )
