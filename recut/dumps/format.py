"""The dump file's format: a `Dump` as JSON, with a key for each field of the graph, the plan and the options.

Old dumps must open whole, so a field may be added, with a default, but a key is never renamed, narrowed or removed.
The classes here hold the keys that differ from those fields. To rename or reshape a field, map it here, and the file
stays as it was. docs/dumps.md gives the limits.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import msgspec

from recut.dumps.dump import Dump
from recut.ir.graph import Value
from recut.ir.plan import Agreement, Plan, PlannedTensor
from recut.save_methods import SAVE_METHODS

FORMAT = "recut-dump"
NEWEST_VERSION = 4  # the one that is written. It rises when an older reader would misread a file.
DEFAULT_SAVE_METHOD = "mxfp8"


class _ValueKeys(msgspec.Struct, gc=False):
    packable: bool = False  # the default save method suits it, so it is dense whatever `dense` says
    dense: bool = False  # `Value.is_dense`
    mask: bool = False  # `Value.is_mask`


class _AlternativeKeys(msgspec.Struct):
    values: tuple[_ValueKeys, ...] = ()


class _GraphKeys(msgspec.Struct):
    values: tuple[_ValueKeys, ...]
    alternatives: tuple[_AlternativeKeys, ...] = ()


class _ScheduleKeys(msgspec.Struct):
    packed: tuple[int, ...] = ()  # the values of `Schedule.stored`
    save_methods: tuple[str, ...] = ()  # and their methods; empty if all use the default
    unpacks: tuple[tuple[int, int], ...] = ()  # `Schedule.loads`


class _PlanKeys(msgspec.Struct):
    schedule: _ScheduleKeys


class _DumpKeys(msgspec.Struct):
    graph: _GraphKeys
    plan: _PlanKeys
    transport: tuple[int, ...] | None = None  # `Agreement.replayed`
    agreed_alternatives: tuple[int, ...] | None = None  # `Agreement.alternatives`


def encode_dump(dump: Dump) -> bytes:
    """A dump's JSON."""
    document: dict[str, Any] = {"format": FORMAT, "version": NEWEST_VERSION, **msgspec.to_builtins(dump)}
    agreed, graph, schedule = document.pop("agreed"), document["graph"], document["plan"]["schedule"]
    document |= {"transport": agreed["replayed"], "agreed_alternatives": agreed["alternatives"]}
    tables = dump.graph.values, *(alternative.values for alternative in dump.graph.alternatives)
    for values, written in zip(tables, (graph, *graph["alternatives"]), strict=True):
        for value, keys in zip(values, written["values"], strict=True):
            packable = SAVE_METHODS[DEFAULT_SAVE_METHOD].suits(value)
            keys |= {"packable": packable, "dense": keys.pop("is_dense"), "mask": keys.pop("is_mask")}
    stored = schedule.pop("stored")
    methods = [name for _, name in stored]
    schedule |= {"packed": [value for value, _ in stored], "unpacks": schedule.pop("loads")}
    schedule["save_methods"] = [] if set(methods) <= {DEFAULT_SAVE_METHOD} else methods
    return msgspec.json.encode(document)


def decode_dump(text: str) -> Dump:
    """The dump in some JSON, or a ValueError. Its positions and sizes have yet to be validated."""
    dump, keys = msgspec.json.decode(text, type=Dump), msgspec.json.decode(text, type=_DumpKeys)
    pairs = zip(dump.graph.alternatives, keys.graph.alternatives, strict=True)
    alternatives = tuple(dataclasses.replace(one, values=_values(one.values, own.values)) for one, own in pairs)
    values = _values(dump.graph.values, keys.graph.values)
    return dataclasses.replace(
        dump,
        agreed=Agreement(keys.agreed_alternatives, keys.transport),
        plan=_plan(dump.plan, keys.plan.schedule),
        graph=dataclasses.replace(dump.graph, values=values, alternatives=alternatives),
    )


def _values(values: Sequence[Value], keys: Sequence[_ValueKeys]) -> tuple[Value, ...]:
    return tuple(
        dataclasses.replace(value, is_dense=own.dense or own.packable, is_mask=own.mask)
        for value, own in zip(values, keys, strict=True)
    )


def _plan(plan: Plan, keys: _ScheduleKeys) -> Plan:
    def with_method(save: PlannedTensor) -> PlannedTensor:
        return dataclasses.replace(save, save_method=save.save_method or DEFAULT_SAVE_METHOD) if save.packed else save

    methods = keys.save_methods or (DEFAULT_SAVE_METHOD,) * len(keys.packed)
    if len(methods) != len(keys.packed):
        raise ValueError("its plan does not name one save method for each stored value")
    stored = tuple(zip(keys.packed, methods, strict=True))
    schedule = dataclasses.replace(plan.schedule, stored=stored, loads=keys.unpacks)
    return dataclasses.replace(plan, saved=tuple(map(with_method, plan.saved)), schedule=schedule)
