"""A save method that the package does not know works everywhere, once it is listed."""

import copy
import dataclasses

import pytest
import torch

import recut
from benchmarks.graphs import residual_stack
from recut.dumps.load import load, survey
from recut.ir.graph import Value
from recut.ir.sizes import product
from recut.options import Options
from recut.partitioner.planner import make_plan
from recut.save_methods import SAVE_METHODS
from recut.save_methods.base import SaveMethod, StoreCost
from tests.offline.support import answer
from tests.support import Residual, Stack, compiled, worst_error


class HalfDouble(SaveMethod):
    """A test double: keeps FP32 as FP16."""

    name, description, is_lossy = "half", "kept in FP16", True

    def accepts(self, value):
        return value.dtype == "float32"

    def stand_in(self, value):
        return Value(f"{value.name}_half", product(2, *value.shape), "float16", value.shape)

    def cost(self, value, is_compiled):
        return StoreCost(0, 0, 0)

    def store(self, tensor, is_compiled):
        return (tensor.half(),)

    def load(self, parts, like):
        return like.arrange(parts[0])


class ElsewhereDouble(HalfDouble):
    """A test double for the planner alone: an exact method whose stand-in takes no bytes, at a cost."""

    name, description, is_lossy = "elsewhere", "kept elsewhere", False

    def __init__(self, flops):
        self.flops = flops

    def stand_in(self, value):
        return Value(f"{value.name}_elsewhere", 0)

    def cost(self, value, is_compiled):
        return StoreCost(self.flops, 0, 0)


@pytest.fixture(autouse=True)
def half(monkeypatch):
    monkeypatch.setitem(SAVE_METHODS, "half", HalfDouble())


@pytest.mark.parametrize("way", ["eager", "inductor", "wrappers"])
def test_it_is_used_and_loses_no_more_than_its_own_rounding(way):
    reference = copy.deepcopy(model := Stack(Residual))
    call = (
        recut.apply(model, save_format="half") if way == "wrappers" else compiled(model, {"save_format": "half"}, way)
    )
    x = torch.randn(64, 16)
    call(x).backward()
    reference(x).backward()
    assert 1e-6 < worst_error(model, reference) < 2e-3


def test_a_dump_holds_it_and_a_reader_without_it_says_so(tmp_path):
    compiled(model := Stack(Residual), {"save_format": "half", "dump": tmp_path})(torch.randn(64, 16))
    dump = load(survey(tmp_path)[0].path)
    assert [dump.plan] == recut.plans(model)
    assert answer("plan", tmp_path)["stored_bytes"] == {"half": 3 * 64 * 64 * 2}
    del SAVE_METHODS["half"]
    with pytest.raises(ValueError, match="save method 'half', which this release does not have"):
        load(survey(tmp_path)[0].path)


@pytest.mark.parametrize("blocks", [2, 24])  # the smaller is searched whole, and the larger by segments
def test_the_planner_takes_the_cheaper_of_two_methods(monkeypatch, blocks):
    graph = residual_stack(blocks)
    values = tuple(dataclasses.replace(value, is_dense=True) for value in graph.values)
    graph = dataclasses.replace(graph, values=values)
    plain = make_plan(graph, Options())
    dear, cheap = ElsewhereDouble(10**6), ElsewhereDouble(0)
    dear.name = "dear"
    for method in (dear, cheap):
        monkeypatch.setitem(SAVE_METHODS, method.name, method)
    monkeypatch.setattr(Options, "save_methods", (dear, cheap))
    plan = make_plan(graph, Options(budget=plain.peak_bytes * 4 // 5))
    assert {tensor.save_method for tensor in plan.saved} - {None} == {"elsewhere"}
    assert (plan.replay_flops, any(tensor.packed for tensor in plan.saved)) == (0, False)
