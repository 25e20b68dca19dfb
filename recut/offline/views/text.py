"""Prints summaries, tensors, comparisons and differences. Whatever a dump holds is printed as plain text."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from recut.dumps.load import DumpListing
from recut.offline.diff import Difference
from recut.offline.summary import MADE_WITHOUT, Holder, OpGroup, RewriteGroup, Summary
from recut.offline.tensors import TensorRow
from recut.partitioner.peak import HeldTensor
from recut.quantities import show_bytes, show_flops, show_peak, show_time
from recut.save_methods import SAVE_METHODS

if TYPE_CHECKING:
    from recut.offline.replan import ComparedPlan

_MAX_ROWS = 100
_MAX_HOLDERS = 8
_MAX_CELL = 300
_REST = "everything else"
_UNWRAPPED = 2_000  # the width of a file or a pipe


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that it stays on one line and cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show_type(tensor: HeldTensor | TensorRow) -> str:
    """A tensor's dtype and shape."""
    if tensor.dtype == "uint8" and not tensor.shape:  # a stand-in, or memory that a recorded backward allocated
        return "plain bytes"
    return f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]"


def show_rewrite(group: RewriteGroup) -> str:
    """A rewrite, its places and what became of it, on one line."""
    place = f" in {group.module}" if group.module else ""
    verb = "" if group.status == "does not apply" else " is"
    return f"{group.rewrite}{place}{verb} {group.status}: {group.detail}"


def main_holders(holders: Sequence[Holder]) -> list[Holder]:
    """The largest shares of the peak, and then all the rest as one."""
    total = sum(holder.bytes for holder in holders)
    count = sum(100 * holder.bytes >= total for holder in holders[:_MAX_HOLDERS]) or _MAX_HOLDERS
    if len(rest := holders[count:]) < 2:
        return list(holders)
    largest = sorted((tensor for holder in rest for tensor in holder.largest), key=lambda tensor: -tensor.bytes)
    tensors, size = sum(holder.tensors for holder in rest), sum(holder.bytes for holder in rest)
    return [*holders[:count], Holder(_REST, "", "", tensors, size, largest[:_MAX_HOLDERS])]


def show_module(holder: Holder) -> str:
    """Where a share's tensors were made."""
    return holder.module or ("-" if not holder.largest else "other modules" if holder.kind == _REST else "(root)")


def show_share(added_time: float) -> str:
    """A change in a step's time, such as +12.5%."""
    return f"{added_time:+.1%}".replace("-0.0%", "+0.0%")


def show_request(summary: Summary) -> str:
    """The options that steer a plan, on one line."""
    budget = show_peak(summary.budget, summary.fits) if isinstance(summary.budget, int) else summary.budget or "none"
    parts = [f"policy {'+'.join(summary.policy) or 'none'}", f"budget {budget}", f"hardware {summary.hardware}"]
    parts += [f"{axis} {length}" for axis, length in (("batch", summary.batch), ("seq", summary.seq)) if length]
    parts.append(f"in flight {summary.in_flight}")
    if summary.transport:
        parts.append(f"imbalance {summary.imbalance:g}")
    return ", ".join(parts)


def say(line: str = "") -> None:
    """One line of an answer."""
    print(printable(line))


def note(line: str) -> None:
    """One line that is not part of the answer."""
    print(printable(line), file=sys.stderr)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Shows what long work is doing: as a spinner on a terminal, and otherwise as lines on standard error."""
    if not sys.stderr.isatty():
        yield note
        return
    with Console(stderr=True).status("starting") as status:
        yield lambda what: status.update(Text(printable(what)))


def print_headline(summary: Summary) -> None:
    """The request, and what its plan comes to."""
    for line in (summary.error or "").splitlines():
        say(line)
    if summary.error:
        say()
    say(f"Request  {show_request(summary)}")
    say(f"Peak     {show_peak(summary.peak_bytes)} predicted, in {summary.peak_place}")
    if summary.balanced_peak_bytes != summary.peak_bytes:
        say(f"         {show_peak(summary.balanced_peak_bytes)} if routes are balanced across ranks")
    if summary.fits:  # otherwise the error has said so
        held = ((kind, size) for kind, size in summary.held_at_peak.items() if 100 * size > summary.peak_bytes)
        say("Holds    " + ", ".join(f"{show_bytes(size)} of {kind}" for kind, size in held))
    say(f"Saves    {show_bytes(summary.saved_bytes)}")
    for name, size in summary.stored_bytes.items():
        say(f"         {show_bytes(size)} of it {SAVE_METHODS[name].description}")
    say(
        f"Replays  {show_flops(summary.replay_flops)} and {summary.replayed_transport} collectives: "
        f"{show_time(summary.replay_ns)} of a modelled step of {show_time(summary.step_ns)}"
    )
    for group in [group for group in summary.rewrites if group.status == "taken"][:_MAX_ROWS]:
        say(f"Rewrite  {show_rewrite(group)}")


def print_details(summary: Summary) -> None:
    """The tables of `recut inspect`."""
    shares = [
        (h.kind, show_bytes(h.bytes), h.tensors or "-", show_module(h), show_type(h.largest[0]) if h.largest else "-")
        for h in main_holders(summary.holders)
    ]
    _table("What holds the peak", ("what", ">size", ">tensors", "module", "largest"), shares)
    held = [(h.name, h.kind, show_bytes(h.bytes), h.op, h.module or "(root)") for h in summary.largest_at_peak]
    _table("Largest tensors at the peak", ("tensor", "held as", ">size", "op", "module"), held)
    modules = sorted(summary.modules, key=lambda module: -module.count * module.saved_bytes)
    _table(
        "Saves and replays by module (figures for one of each)",
        ("module", ">count", ">saves", ">size", ">replays", ">size"),
        [
            (
                m.module or "(root)",
                m.count,
                *_some(m.saved_tensors, m.saved_bytes),
                *_some(m.replayed_tensors, m.replayed_bytes),
            )
            for m in modules
        ],
    )
    left = [
        (rewrite.rewrite, rewrite.module or "-", rewrite.status, rewrite.detail)
        for rewrite in summary.rewrites
        if rewrite.status != "taken"
    ]
    _table("Rewrites that are not taken, or are limited", ("rewrite", "module", "status", "reason"), left)
    for title, marks in (("Regions", summary.regions), ("Wrappers", summary.wrappers)):
        _table(title, ("module", ">count", "kind"), [(m.module or "(root)", m.count, m.kind) for m in marks])
    for title, sites in (("Transport", summary.transport), ("Effects", summary.effects)):
        _table(title, ("module", ">count", "op", ">result", "replayed", "source"), [_site(site) for site in sites])


def _some(count: int, size: int) -> tuple[object, str]:
    return (count, show_bytes(size)) if count else ("-", "-")


def _site(site: OpGroup) -> tuple[object, ...]:
    size = show_bytes(site.bytes) if site.bytes else "-"
    return site.module or "(root)", site.count, site.op, size, "yes" if site.replays else "no", site.source


def print_tensors(rows: Sequence[TensorRow]) -> None:
    """One tensor in full, or several as a table."""
    if len(rows) == 1:
        (row,) = rows
        say(f"{row.name} is {row.decision}: {row.reason}.")
        say(f"Tensor   {show_type(row)}, {show_bytes(row.bytes)}, from {row.op}")
        say(f"Module   {row.module or '(root)'}")
        say(f"Source   {row.source or 'unknown'}")
        return
    kept = [row for row in rows if row.decision != "freed"] or rows
    cells = [(r.name, show_bytes(r.bytes), r.decision, r.reason, r.module or "(root)", r.source) for r in kept]
    _table("", ("tensor", ">size", "decision", "reason", "module", "source"), cells)
    if len(kept) < len(rows):
        say(f"Forward computes {len(rows) - len(kept)} more, which backward does not need.")


def print_answer(summary: Summary, largest: int | None, rows: Sequence[ComparedPlan] | None, file: str | None) -> None:
    """What `recut plan` and `recut trace` found."""
    if largest is not None:
        say(f"The largest batch that fits is {largest}." if largest else "Not even a batch of 1 fits.")
    print_headline(summary)
    if summary.budget is not None and all(rewrite.detail == MADE_WITHOUT for rewrite in summary.rewrites):
        say("This dump holds no rewrites. One that is made under a budget does, and may have a better plan.")
    if rows:
        _print_comparison(rows)
    if file:
        say(f"Wrote {file}")


def _print_comparison(rows: Sequence[ComparedPlan]) -> None:
    _table(
        "Policies (all modelled)",
        ("plan", ">peak", ">saved", ">added time", ">replayed work", ">replayed collectives"),
        [
            (
                *(row.name, show_peak(row.peak_bytes), show_bytes(row.saved_bytes), show_share(row.added_time)),
                *(show_flops(row.replay_flops), row.replayed_transport),
            )
            for row in rows
        ],
    )


def print_differences(first: DumpListing, second: DumpListing, found: Sequence[Difference]) -> None:
    """What differs, side by side."""
    say(f"first   {first.path} (rank {first.rank})")
    say(f"second  {second.path} (rank {second.rank})")
    if found:
        _table("Differences", ("what", "first", "second"), [(d.what, d.first, d.second) for d in found], len(found))
    else:
        say("They have the same options, graph and plan.")


def print_folder(entries: Sequence[DumpListing]) -> None:
    """Every dump of a folder."""
    rows = [(e.path.name, e.rank, show_peak(e.peak_bytes), "" if e.fits else "over budget") for e in entries]
    _table("Dumps in this folder", ("file", ">rank", ">peak", ""), rows)


def _table(title: str, headers: Sequence[str], rows: Sequence[Sequence[object]], limit: int = _MAX_ROWS) -> None:
    """A header that begins with > is aligned to the right."""
    if title:
        say()
        say(title if rows else f"{title}: none")
    if not rows:
        return
    columns = (Column(h.lstrip(">"), justify="right" if h[:1] == ">" else "left", overflow="fold") for h in headers)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows[:limit]:
        table.add_row(*(Text(printable(str(cell)[:_MAX_CELL])) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
    with console.capture() as drawn:
        console.print(table)
    for line in drawn.get().splitlines():
        print(line.rstrip())
    if len(rows) > limit:
        say(f"... and {len(rows) - limit:,} more, which --json lists.")
