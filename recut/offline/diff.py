"""What differs between two dumps, of two runs or two ranks."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import asdict, dataclass

import msgspec

from recut.dumps.dump import Dump
from recut.ir.graph import Work
from recut.offline.summary import fold, module_totals
from recut.quantities import show_bytes, show_peak


@dataclass(frozen=True)
class Difference:
    """One thing, as each dump has it."""

    what: str
    first: str
    second: str


def differences(first: Dump, second: Dump) -> list[Difference]:
    """Causes before effects: options, sizes and graphs, then the plans. Empty if only rank and source lines differ."""
    left, right = _facts(first), _facts(second)
    found = [Difference(what, left.get(what, "-"), right.get(what, "-")) for what in left | right]
    found.append(_first_mismatch("op", _ops(first), _ops(second)))
    found.append(_first_mismatch("backward's collective", _collectives(first), _collectives(second)))
    found = [difference for difference in found if difference.first != difference.second]
    ours, theirs = _modules(first), _modules(second)
    pairs = ((path, (ours.get(path, "-"), theirs.get(path, "-"))) for path in ours | theirs)
    found += [Difference(path or "(root)", *pair) for path, _, pair in fold(pairs) if pair[0] != pair[1]]
    step = _first_mismatch("backward's step", _steps(first), _steps(second))
    return found or ([step] if step.first != step.second else [])


def _facts(dump: Dump) -> dict[str, str]:
    plan = dump.plan
    options = msgspec.to_builtins(asdict(dump.options))  # msgspec alone omits what an older dump left out
    options["marks"] = Counter(mark["policy"] for mark in options["marks"])
    options |= {f"hardware {name}": rate for name, rate in (options.pop("hardware") or {}).items()}
    traced = {symbol.name for symbol in dump.planned_graph.symbols if isinstance(symbol.size, int)}
    regions = Counter(kind for kind, _ in plan.regions)
    return {
        **{name: msgspec.json.encode(value).decode() for name, value in options.items()},
        **{f"size {name}": str(size) for name, size in plan.sizes if name in traced},
        "device": dump.planned_graph.device,
        "ops": str(len(dump.planned_graph.ops)),
        "within its budget": "no" if dump.error else "yes",
        "peak": f"{show_peak(plan.peak_bytes)} ({plan.peak_bytes:,})",
        "peak falls in": plan.peak_place,
        "saved": f"{show_bytes(plan.saved_bytes)} ({plan.saved_bytes:,})",
        "replayed FLOPs": f"{plan.replay_flops:,}",
        "replayed collectives": str(plan.replayed_transport),
        "regions": ", ".join(f"{count} {kind}" for kind, count in regions.items()) or "none",
        "rewrites taken": "; ".join(_rewrites(dump)) or "none",
        "wrappers": ", ".join(f"{kind} {path}" for kind, path in dump.wrappers) or "none",
    }


def _rewrites(dump: Dump) -> list[str]:
    folded = fold((path, (name, description)) for name, path, description in dump.plan.rewrites)
    return [f"{name} in {path or '(root)'} ({description})" for path, _, (name, description) in folded]


def _first_mismatch(what: str, first: list[str], second: list[str]) -> Difference:
    pairs = enumerate(itertools.zip_longest(first, second, fillvalue="-"))
    at, pair = next(((at, pair) for at, pair in pairs if pair[0] != pair[1]), (0, ("", "")))
    return Difference(f"{what} {at}", *pair)


def _ops(dump: Dump) -> list[str]:
    return [f"{op.target} in {dump.planned_graph.path(op) or '(root)'}" for op in dump.planned_graph.ops]


def _steps(dump: Dump) -> list[str]:
    return [dump.planned_graph.ops[index].name for index in dump.plan.schedule.steps]


def _collectives(dump: Dump) -> list[str]:
    """Ranks whose lists differ would hang, had they not agreed on another plan."""
    names, ops = _ops(dump), dump.planned_graph.ops
    steps = [index for index in dump.plan.schedule.steps if ops[index].work is Work.TRANSPORT]
    return [names[index] + ("" if ops[index].backward else ", replayed") for index in steps]


def _modules(dump: Dump) -> dict[str, str]:
    return {
        path: f"saves {saves} ({show_bytes(saved)}), replays {replays} ({show_bytes(replayed)})"
        for path, (saves, saved, replays, replayed) in module_totals(dump.plan).items()
    }
