"""Equal segments are searched once, within a plan and from one plan to the next."""

import dataclasses
from unittest import mock

import pytest

from benchmarks.graphs import UNIT, residual_stack
from recut.ir.graph import Symbol
from recut.options import Options
from recut.partitioner import frontier
from recut.partitioner.planner import make_plan

LOWEST = Options(budget="min")


@pytest.fixture
def searches():
    frontier._segment_menu.cache_clear()
    with mock.patch.object(frontier, "build_menu", wraps=frontier.build_menu) as build_menu:
        yield build_menu


def with_a_symbol_for_each_op(graph):
    """The same sizes, as routed blocks write them."""
    ops = tuple(dataclasses.replace(op, target="aten::op") for op in graph.ops)
    values, symbols = list(graph.values), []
    for index, op in enumerate(ops):
        symbols.append(Symbol(f"u{index}", 1))
        for value in op.outputs:
            values[value] = dataclasses.replace(values[value], bytes=f"{values[value].bytes}*u{index}")
    return dataclasses.replace(graph, ops=ops, values=tuple(values), symbols=tuple(symbols))


def with_larger_loss(graph):
    (loss,) = graph.outputs
    values = (*graph.values[:loss], dataclasses.replace(graph.values[loss], bytes=UNIT), *graph.values[loss + 1 :])
    return dataclasses.replace(graph, values=values)


def test_blocks_that_differ_only_in_their_symbols_share_a_menu(searches):
    make_plan(with_a_symbol_for_each_op(residual_stack(30)), LOWEST)
    assert searches.call_count <= 4  # the first block, the last, those between them and the loss


def test_a_change_to_one_segment_searches_no_repeated_block_again(searches):
    graph = residual_stack(30)
    make_plan(graph, LOWEST)
    most_trials = max(call.args[2] for call in searches.call_args_list)
    searches.reset_mock()
    make_plan(with_larger_loss(graph), LOWEST)
    assert searches.called
    assert all(call.args[2] < most_trials / 10 for call in searches.call_args_list)


def test_a_plan_does_not_depend_on_what_was_planned_before(searches):
    graph = residual_stack(30, transport=True)
    first = make_plan(graph, LOWEST)
    frontier._segment_menu.cache_clear()
    make_plan(with_larger_loss(graph), LOWEST)
    make_plan(residual_stack(40, transport=True), Options(budget=100 * UNIT, in_flight=2))
    assert make_plan(graph, LOWEST) == first
