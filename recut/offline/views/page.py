"""Writes the report: one page that needs no other file and no network. The template escapes whatever a dump holds."""

from __future__ import annotations

import importlib.resources
from typing import Any

import jinja2

from recut.dumps.dump import Dump
from recut.offline import replan
from recut.offline.summary import Holder, share_key, summarise
from recut.offline.tensors import tensor_rows
from recut.offline.timeline import timeline_of
from recut.offline.views import advice, charts, dataflow, text
from recut.offline.views.choices import find_choices
from recut.partitioner.describe import spell
from recut.partitioner.peak import PeakAccount
from recut.quantities import show_bytes, show_flops, show_peak, show_time

_LIBRARIES = ("chart.umd.min.js", "chartjs-plugin-datalabels.min.js", "dagre.min.js")
_NOT_FORWARDS = "backward or a save method makes it, so there is nothing to replay"


def render(dump: Dump, name: str, progress: replan.Progress) -> str:
    """The page for a dump's own plan, among the plans that other options would give."""
    timeline = timeline_of(dump)
    summary = summarise(dump, timeline)
    first_step_bytes = summary.minimum_bytes if summary.minimum_bytes != summary.peak_bytes else None
    choices = find_choices(dump, first_step_bytes or 0, progress)
    changes = advice.advise(dump, summary, choices, progress)
    holders = text.main_holders(summary.holders)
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
        cause=advice.main_cause(dump, summary),
        holders=holders,
        changes=changes,
        choices=choices,
        first_step_bytes=first_step_bytes,
        data=data | _tensors(dump, timeline.peak, holders),
        colours=dataflow.COLOURS,
        libraries=[(vendor / file).read_text("utf-8") for file in _LIBRARIES],
        licences={file.removesuffix(".LICENSE"): (vendor / file).read_text("utf-8") for file in licences},
    )


def _tensors(dump: Dump, peak: PeakAccount, holders: list[Holder]) -> dict[str, Any]:
    """The table's rows, which are forward's tensors and those at the peak, and the blocks' graphs."""
    rows = tensor_rows(dump)
    drawings, more_blocks = dataflow.drawings(dump, rows)
    shares = {share_key(holder.largest[0]): number for number, holder in enumerate(holders, 1) if holder.largest}
    table = []
    for value in rows | peak.tensors:
        row, held = rows.get(value), peak.tensors.get(value)
        tensor = row or peak.tensors[value]
        fate = (row.decision, row.reason) if row else (peak.tensors[value].role, _NOT_FORWARDS)
        share = (held.kind, shares.get(share_key(held), len(holders))) if held else ("", 0)
        size = (tensor.bytes, show_bytes(tensor.bytes), text.show_type(tensor))
        table.append((value, tensor.name, tensor.module, tensor.op, tensor.source, *size, *fate, *share))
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
    environment.filters.update(flops=show_flops, time=show_time, request=text.show_request)
    environment.filters.update(
        module=text.show_module, rewrite=text.show_rewrite, spell=spell, curve_name=charts.curve_name
    )
    return environment.get_template("report.html")
