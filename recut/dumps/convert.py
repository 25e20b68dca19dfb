"""Converts between a dump in memory and the file's schema.

A key is copied from the field of the same name unless it is given here. So to rename or reshape a field of the graph,
the plan or the options, map it here, and the file stays as it was.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from recut.dumps.dump import Dump
from recut.ir import dump_schema as schema
from recut.ir.graph import Alternative, Graph, Kernel, ModuleCall, Op, Owner, Pin, RecordedBlock, Symbol, Value, Work
from recut.ir.plan import Agreement, Plan, PlannedTensor, Schedule
from recut.options import Compiler, Mark, Names, Options, Policy, ReplayTransport
from recut.save_methods import SAVE_METHODS

_Target = TypeVar("_Target")


def dump_to_json(dump: Dump) -> schema.DumpJson:
    """The document for a dump."""
    return _copy(
        dump,
        schema.DumpJson,
        format=schema.FORMAT,
        version=schema.NEWEST_VERSION,
        options=_options_to_json(dump.options),
        transport=dump.agreed.replayed,
        agreed_alternatives=dump.agreed.alternatives,
        plan=_plan_to_json(dump.plan),
        graph=_graph_to_json(dump.graph),
    )


def dump_from_json(document: schema.DumpJson) -> Dump:
    """The dump in a document, or a ValueError. Its positions and sizes have yet to be validated."""
    return _copy(
        document,
        Dump,
        options=_options_from_json(document.options),
        agreed=Agreement(document.agreed_alternatives, document.transport),
        plan=_plan_from_json(document.plan),
        graph=_graph_from_json(document.graph),
    )


def _copy(source: object, target: type[_Target], **given: Any) -> _Target:
    kind: type = target
    return target(**{name: given[name] if name in given else getattr(source, name) for name in _fields(kind)})


@functools.cache
def _fields(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind).parameters)


def _graph_to_json(graph: Graph) -> schema.GraphJson:
    default_method = SAVE_METHODS[schema.DEFAULT_SAVE_METHOD]

    def value(it: Value) -> schema.ValueJson:
        extras = {"packable": default_method.suits(it), "dense": it.is_dense, "mask": it.is_mask}
        return _copy(it, schema.ValueJson, owner=it.owner.value, **extras)

    def op(it: Op) -> schema.OpJson:
        return _copy(it, schema.OpJson, kernel=it.kernel.value, work=it.work.value, pin=it.pin and it.pin.value)

    return _convert_graph(
        graph, schema.GraphJson, schema.CallJson, schema.SymbolJson, schema.AlternativeJson, schema.BlockJson, value, op
    )


def _graph_from_json(graph: schema.GraphJson) -> Graph:
    def value(it: schema.ValueJson) -> Value:
        return _copy(it, Value, owner=Owner(it.owner), is_dense=it.dense or it.packable, is_mask=it.mask)

    def op(it: schema.OpJson) -> Op:
        return _copy(it, Op, kernel=Kernel(it.kernel), work=Work(it.work), pin=it.pin and Pin(it.pin))

    return _convert_graph(graph, Graph, ModuleCall, Symbol, Alternative, RecordedBlock, value, op)


def _convert_graph(
    graph: Graph | schema.GraphJson,
    target: type[_Target],
    call_class: type,
    symbol_class: type,
    alternative_class: type,
    block_class: type,
    convert_value: Callable[[Any], object],
    convert_op: Callable[[Any], object],
) -> _Target:
    def alternative(it: Alternative | schema.AlternativeJson) -> object:
        replacements = tuple((position, tuple(map(convert_op, ops))) for position, ops in it.replacements)
        return _copy(it, alternative_class, replacements=replacements, values=tuple(map(convert_value, it.values)))

    return _copy(
        graph,
        target,
        values=tuple(map(convert_value, graph.values)),
        ops=tuple(map(convert_op, graph.ops)),
        calls=tuple(_copy(it, call_class) for it in graph.calls),
        symbols=tuple(_copy(it, symbol_class) for it in graph.symbols),
        alternatives=tuple(map(alternative, graph.alternatives)),
        blocks=None if graph.blocks is None else tuple(_copy(it, block_class) for it in graph.blocks),
    )


def _plan_to_json(plan: Plan) -> schema.PlanJson:
    methods = tuple(name for _, name in plan.schedule.stored)
    schedule = _copy(
        plan.schedule,
        schema.ScheduleJson,
        packed=tuple(value for value, _ in plan.schedule.stored),
        save_methods=() if set(methods) <= {schema.DEFAULT_SAVE_METHOD} else methods,
        unpacks=plan.schedule.loads,
    )
    saved, replayed = (tuple(_copy(it, schema.TensorJson) for it in some) for some in (plan.saved, plan.replayed))
    return _copy(plan, schema.PlanJson, saved=saved, replayed=replayed, schedule=schedule)


def _plan_from_json(plan: schema.PlanJson) -> Plan:
    def tensor(it: schema.TensorJson) -> PlannedTensor:
        method = it.save_method or (schema.DEFAULT_SAVE_METHOD if it.packed else None)
        return _copy(it, PlannedTensor, save_method=method)

    values = plan.schedule.packed
    methods = plan.schedule.save_methods or (schema.DEFAULT_SAVE_METHOD,) * len(values)
    if len(methods) != len(values):
        raise ValueError("its plan does not name one save method for each stored value")
    schedule = _copy(
        plan.schedule, Schedule, stored=tuple(zip(values, methods, strict=True)), loads=plan.schedule.unpacks
    )
    saved, replayed = tuple(map(tensor, plan.saved)), tuple(map(tensor, plan.replayed))
    return _copy(plan, Plan, saved=saved, replayed=replayed, schedule=schedule)


def _options_to_json(options: Options) -> schema.OptionsJson:
    return _copy(
        options,
        schema.OptionsJson,
        policy=tuple(policy.value for policy in options.policy),
        replay_transport=options.replay_transport.value,
        structure=_copy(options.structure, schema.StructureJson),
        compiler=options.compiler.value,
        marks=tuple(_copy(mark, schema.MarkJson, policy=mark.policy.value) for mark in options.marks),
    )


def _options_from_json(options: schema.OptionsJson) -> Options:
    return _copy(
        options,
        Options,
        policy=tuple(map(Policy, options.policy)),
        replay_transport=ReplayTransport(options.replay_transport),
        structure=_copy(options.structure, Names),
        compiler=Compiler(options.compiler),
        marks=tuple(_copy(mark, Mark, policy=Policy(mark.policy)) for mark in options.marks),
    )
