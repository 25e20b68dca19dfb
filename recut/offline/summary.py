"""What `inspect` and `plan` say about a dump. These dataclasses are their JSON, so a key is never taken away."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from recut.dumps.dump import Dump
from recut.ir.graph import Graph, Pin, Work
from recut.ir.plan import Plan
from recut.ir.sizes import evaluate
from recut.offline.axes import length
from recut.offline.timeline import Timeline, timeline_of
from recut.options import REWRITES
from recut.partitioner.check import measure
from recut.partitioner.peak import HeldTensor, PeakAccount
from recut.quantities import show_peak

NO_BUDGET = "there is no budget"
MADE_WITHOUT = "this dump was made without it; make a new one under a budget"

_LARGEST = 8
_INDEX = re.compile(r"(?<![^.])\d{1,9}(?![^.])")  # the first whole step of a path that is a number
_BOOKKEEPING = re.compile("_assert|sym_constrain|wait_tensor")  # pinned as effects, but the user wrote none of them
_LOWEST_PEAK = re.compile(r"the lowest peak is [\d.]+ \w+ \((\d{1,18}) bytes\)")
_Fact = TypeVar("_Fact", bound=Hashable)

RewriteStatus = Literal["taken", "not taken", "limited", "does not apply", "not looked for"]


@dataclass(frozen=True)
class Holder:
    """A share of the peak: the tensors of one kind that one module made, or the same module of numbered blocks."""

    kind: str  # such as "logits" or "weight gradients"
    module: str
    module_class: str
    tensors: int
    bytes: int
    largest: list[HeldTensor]


@dataclass(frozen=True)
class ModuleGroup:
    """`count` modules that each save and replay this much themselves, not counting their children."""

    module: str
    count: int
    saved_tensors: int
    saved_bytes: int
    replayed_tensors: int
    replayed_bytes: int


@dataclass(frozen=True)
class RegionGroup:
    """`count` regions or wrappers of one kind."""

    module: str
    count: int
    kind: str


@dataclass(frozen=True)
class OpGroup:
    """A forward collective or effect that runs `count` times in all, each time replayed `replays` times."""

    module: str
    count: int
    op: str
    source: str
    bytes: int
    replays: int


@dataclass(frozen=True)
class RewriteGroup:
    """One rewrite at `count` places. `detail` says what it does if it is taken, and otherwise why it is not."""

    module: str
    count: int
    rewrite: str
    status: RewriteStatus
    detail: str


@dataclass(frozen=True)
class Summary:
    """Every figure is predicted. If `fits` is false, they are those of the plan with the lowest peak."""

    peak_bytes: int
    peak_place: str
    balanced_peak_bytes: int
    fits: bool
    error: str | None
    minimum_bytes: int | None  # the error's; more than the peak if a first step under `apply` took more than any plan
    rank: int
    policy: list[str]
    budget: int | str | None
    hardware: str
    in_flight: int
    imbalance: float
    batch: int | None
    seq: int | None
    saved_bytes: int
    packed_bytes: int
    stored_bytes: dict[str, int]
    step_ns: int
    replay_ns: int
    replay_flops: int
    replayed_transport: int
    held_at_peak: dict[str, int]
    largest_at_peak: list[HeldTensor]
    holders: list[Holder]
    modules: list[ModuleGroup]
    regions: list[RegionGroup]
    wrappers: list[RegionGroup]
    transport: list[OpGroup]
    effects: list[OpGroup]
    rewrites: list[RewriteGroup]


def summarise(dump: Dump, timeline: Timeline | None = None) -> Summary:
    """The summary of a dump's own plan."""
    graph, plan, options = dump.planned_graph, dump.plan, dump.options
    timeline = timeline or timeline_of(dump)
    forward = [index for index, op in enumerate(graph.ops) if not op.backward]
    effects = [i for i in forward if graph.ops[i].pin is Pin.EFFECT and not _BOOKKEEPING.search(graph.ops[i].target)]
    stated = _LOWEST_PEAK.search(dump.error or "")
    return Summary(
        peak_bytes=plan.peak_bytes,
        peak_place=timeline.peak.place,
        balanced_peak_bytes=_balanced_peak(dump),
        fits=dump.error is None,
        error=dump.error and _LOWEST_PEAK.sub(_rounded_up, dump.error),
        minimum_bytes=None if dump.error is None else max(plan.peak_bytes, int(stated[1]) if stated else 0),
        rank=dump.rank,
        policy=list(dict.fromkeys(p.value for p in (*options.policy, *(mark.policy for mark in options.marks)))),
        budget=options.budget if isinstance(options.budget, int | None) else str(options.budget),
        hardware=dump.hardware.name,
        in_flight=options.in_flight,
        imbalance=options.imbalance,
        batch=length(dump, "batch"),
        seq=length(dump, "seq"),
        saved_bytes=plan.saved_bytes,
        packed_bytes=sum(tensor.bytes for tensor in plan.saved if tensor.packed),
        stored_bytes=_stored_bytes(plan),
        step_ns=timeline.step_ns,
        replay_ns=plan.replay_ns,
        replay_flops=plan.replay_flops,
        replayed_transport=plan.replayed_transport,
        held_at_peak=dict(timeline.peak.by_kind),
        largest_at_peak=list(timeline.peak.tensors.values())[:_LARGEST],
        holders=_holders(timeline.peak),
        modules=[ModuleGroup(path, count, *totals) for path, count, totals in fold(module_totals(plan).items())],
        regions=[RegionGroup(*folded) for folded in fold((path, kind) for kind, path in plan.regions)],
        wrappers=[RegionGroup(*folded) for folded in fold((path, kind) for kind, path in dump.wrappers)],
        transport=_sites(graph, plan, [index for index in forward if graph.ops[index].work is Work.TRANSPORT]),
        effects=_sites(graph, plan, effects),
        rewrites=rewrite_groups(dump),
    )


def _rounded_up(stated: re.Match[str]) -> str:
    """The errors in old dumps round their peak to the nearest."""
    return f"the lowest peak is {show_peak(int(stated[1]))} ({stated[1]} bytes)"


def rewrite_groups(dump: Dump) -> list[RewriteGroup]:
    """What became of every rewrite, at each place where it was looked for. Those that the plan takes come first."""
    graph, chosen = dump.graph, dump.plan.schedule.alternatives
    facts: list[tuple[str, tuple[str, RewriteStatus, str]]] = []
    facts += [(path, (name, "taken", description)) for name, path, description in dump.plan.rewrites]
    taken = {(name, path) for name, path, _ in dump.plan.rewrites}
    replaced = {at: graph.alternatives[index].rewrite for index in chosen for at in graph.alternatives[index].span}
    offered = {line[:2]: index for index, offer in enumerate(graph.alternatives) for line in offer.lines}
    for (name, path), index in offered.items():
        if (name, path) not in taken:
            facts.append((path, (name, "not taken", _why_not_taken(dump, index, replaced))))
    for name, path, reason in graph.declined:  # one form of a rewrite may be ruled out where another is not
        is_limited = (name, path) in offered or (name, path) in taken
        facts.append((path, (name, "limited" if is_limited else "does not apply", reason)))
    groups = [RewriteGroup(path, count, *fact) for path, count, fact in fold(facts)]
    seen = {group.rewrite for group in groups}.intersection(REWRITES)
    for name in (name for name in REWRITES if name not in seen):
        if cause := _ruled_out(dump, name) or (None if seen or graph.blocks is not None else MADE_WITHOUT):
            groups.append(RewriteGroup("", 0, name, "not looked for", cause))
        else:
            groups.append(RewriteGroup("", 0, name, "does not apply", "this dump holds no place for it"))
    return groups


def _ruled_out(dump: Dump, rewrite: str) -> str | None:
    if dump.options.rewrites == "auto":
        return NO_BUDGET if dump.options.budget is None else None
    return None if rewrite in dump.options.allowed_rewrites else "the rewrites option leaves it out"


def _why_not_taken(dump: Dump, index: int, replaced: Mapping[int, str]) -> str:
    alternative = dump.graph.alternatives[index]
    if cause := _ruled_out(dump, alternative.rewrite):
        return cause
    if rival := next((replaced[at] for at in alternative.span if at in replaced), None):
        return f"{rival} rewrites the same ops"
    if dump.agreed.alternatives is not None and dump.graph.changes_collectives(index):
        return "it changes a collective, and the ranks agreed to go without it"
    if dump.options.rewrites == "free":
        return "it would repeat work, and this graph has no budget of its own to weigh that against"
    return "the plan is better without it"


def _stored_bytes(plan: Plan) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for tensor in plan.saved:
        if tensor.save_method is not None:
            totals[tensor.save_method] += tensor.bytes
    return dict(totals)


def _balanced_peak(dump: Dump) -> int:
    """The peak of the same plan if each rank receives just as many rows as it sends."""
    if not any(symbol.received for symbol in dump.graph.symbols):
        return dump.plan.peak_bytes
    return measure(dump.graph, dump.plan, dump.graph.bind(1.0, dump.sizes).items())


def module_totals(plan: Plan) -> dict[str, tuple[int, int, int, int]]:
    """For each module, in order of name: its saved tensors and their bytes, then the same for its replays."""
    totals: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0, 0])
    for column, tensors in ((0, plan.saved), (2, plan.replayed)):
        for tensor in tensors:
            totals[tensor.module][column] += 1
            totals[tensor.module][column + 1] += tensor.bytes
    return {path: (a, b, c, d) for path, (a, b, c, d) in sorted(totals.items(), key=lambda item: _natural(item[0]))}


def fold(facts: Iterable[tuple[str, _Fact]]) -> list[tuple[str, int, _Fact]]:
    """Joins equal facts about the same module of numbered blocks, as in ("blocks.{1-3,5}.ffn", 4, fact)."""
    groups: dict[tuple[str, str, _Fact], list[int]] = defaultdict(list)
    for path, fact in facts:
        if match := _INDEX.search(path):
            groups[path[: match.start()], path[match.end() :], fact].append(int(match[0]))
        else:
            groups[path, "", fact].append(-1)
    return [(f"{head}{_ranges(keys)}{tail}", len(keys), fact) for (head, tail, fact), keys in groups.items()]


def _ranges(keys: list[int]) -> str:
    distinct = sorted(set(keys) - {-1})
    runs: list[list[int]] = []
    for key in distinct:
        if runs and runs[-1][1] == key - 1:
            runs[-1][1] = key
        else:
            runs.append([key, key])
    text = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"{{{text}}}" if len(distinct) > 1 else text


def _natural(path: str) -> str:
    return _INDEX.sub(lambda match: match[0].zfill(9), path)


def share_key(tensor: HeldTensor) -> tuple[str, str]:
    """What the tensors of one share have in common."""
    return tensor.kind, _INDEX.sub("0", tensor.module, count=1)


def _holders(peak: PeakAccount) -> list[Holder]:
    """The peak by what holds it, largest first. The shares add up to it."""
    groups: dict[tuple[str, str], list[HeldTensor]] = defaultdict(list)
    for tensor in peak.tensors.values():
        groups[share_key(tensor)].append(tensor)
    holders = [Holder(kind, "", "", 0, size, []) for kind, size in peak.rest.items()]
    for (kind, _), some in groups.items():
        path, _, _ = fold((tensor.module, None) for tensor in some)[0]
        size = sum(tensor.bytes for tensor in some)
        holders.append(Holder(kind, path, some[0].module_class, len(some), size, some[:_LARGEST]))
    return sorted(holders, key=lambda holder: -holder.bytes)


def _sites(graph: Graph, plan: Plan, ops: list[int]) -> list[OpGroup]:
    symbols, replays, producers = dict(plan.sizes), Counter(plan.schedule.steps), graph.producers()
    facts = []
    for index in ops:
        op = graph.ops[index]
        size = sum(evaluate(graph.values[value].bytes, symbols) for value in op.outputs)
        # AOTAutograd moves each write to a buffer to the graph's end. The user's line is the one that computed it.
        written = producers[op.inputs[-1]] if op.target == "aten::copy_" and op.inputs else -1
        origin = graph.ops[written] if written >= 0 else op
        facts.append((graph.path(origin), (op.target, origin.source, size, replays[index])))
    return [OpGroup(path, count, *fact) for path, count, fact in fold(facts)]
