"""The ways in: apply and remove, the decorator and checkpoint, in eager and under each way of compiling."""

import collections
import copy
import dataclasses
import functools
import inspect
import pickle
import subprocess
import sys
import types

import pytest
import torch
from torch import nn

import recut
from benchmarks.model import Block, LanguageModel
from tests.backend.test_faults import batch
from tests.runtime.paths import assert_same, compile_blocks, held_bytes
from tests.support import POLICIES, ROOT, TINY, Residual, Stack, compiled, routed

SMALL = dataclasses.replace(TINY, blocks=2)
ran = collections.Counter()


def matmuls(call, *inputs):
    """The products that a step runs, after a first step that compiles it."""
    call(*inputs).backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call(*inputs).backward()
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm", "aten::_grouped_mm")]
    return sum(not any(child.name == "PythonDispatchMode" for child in event.cpu_children) for event in products)


def blockwise(model, fullgraph=True):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = compiled(block, fullgraph=fullgraph)
    return model


WAYS = {
    "eager": lambda model: model,
    "whole": compiled,
    "inside_a_function": lambda model: compiled(lambda *args: model(*args) * 1),
    "block_by_block": blockwise,
    "breaks": compile_blocks,
    "whole_with_breaks": lambda model: compiled(compile_blocks(model), fullgraph=False),
    "other_backend": lambda model: torch.compile(model, backend="aot_eager"),
    "other_backend_in_one_graph": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "no_partitioner_in_one_graph": lambda model: torch.compile(model, backend="eager", fullgraph=True),
}


@pytest.mark.parametrize(
    ("policy", "way"),
    [
        *((policy, "wrappers") for policy in POLICIES),
        *((policy, "eager") for policy in ("attention", "moe_expert")),
        *((policy, "whole") for policy in ("chunk", "moe_expert")),
        *((policy, "breaks") for policy in ("attention", "moe_expert")),
        ("attention", "other_backend_in_one_graph"),
    ],
)
def test_each_policy_replays_and_changes_nothing(policy, way):
    model, inputs = routed(SMALL)
    reference = copy.deepcopy(model)
    plain = matmuls(reference, *inputs)
    recut.apply(model, **POLICIES[policy], capture=way != "wrappers")
    work = matmuls(model if way == "wrappers" else WAYS[way](model), *inputs)
    assert_same(model, reference, 1e-4)
    assert work == plain if policy == "unpermute" else work > plain


@pytest.mark.parametrize(
    ("way", "order"),
    [
        *((way, "apply_first") for way in WAYS),
        *((way, "compile_first") for way in ("whole", "block_by_block", "breaks")),
    ],
)
def test_selected_blocks_in_either_order(way, order):
    model = Stack(Residual)
    reference, options = copy.deepcopy(model), {"policy": "selected_blocks", "blocks": [1]}
    plain = matmuls(reference, batch())
    if order == "apply_first":
        call = WAYS[way](recut.apply(model, **options))
    else:
        (call := WAYS[way](model))(batch()).backward()
        model.zero_grad()
        recut.apply(model, **options)
    assert plain < matmuls(call, batch()) <= plain + 2
    assert_same(model, reference)
    recut.remove(model)
    assert matmuls(call, batch()) == plain


@pytest.mark.parametrize("policy", ["per_block", "unpermute"])
def test_in_one_graph_a_region_is_the_backends_own(policy):
    plans = []
    for given, applied in ((POLICIES[policy], {}), ({}, POLICIES[policy])):
        model, inputs = routed(SMALL)
        compiled(recut.apply(model, **applied) if applied else model, given)(*inputs)
        plans += recut.plans(model)
    assert plans[0].regions == plans[1].regions
    assert (plans[0].saved_bytes, plans[0].replay_flops) == (plans[1].saved_bytes, plans[1].replay_flops)


def test_the_backends_options_add_to_those_of_apply():
    model, inputs = routed(SMALL)
    compiled(recut.apply(model, policy="attention", budget="1GiB"), {"policy": "moe_expert"})(*inputs).backward()
    (plan,) = recut.plans(model)
    assert ({kind for kind, _ in plan.regions}, plan.budget_bytes) == ({"attention", "moe_expert"}, 2**30)


def test_a_blocks_own_compile_can_add_a_region_inside_it():
    model, inputs = routed(SMALL)
    for block in recut.apply(model, policy="selected_blocks", blocks=[0]).blocks:
        block.compile(backend="recut", options={"compiler": "eager", "policy": "attention"})
    model(*inputs).backward()
    assert [[kind for kind, _ in plan.regions] for plan in recut.plans(model)] == [[], ["attention"]]


def test_a_budget_reaches_a_graph_that_holds_the_models_call():
    model = recut.apply(Stack(Residual), budget="1GiB")
    compiled(lambda x: model(x).exp())(batch()).backward()
    assert [(plan.budget_bytes, plan.regions) for plan in recut.plans(model)] == [(2**30, ())]


def test_like_blocks_share_their_graph():
    model, inputs = routed(dataclasses.replace(TINY, blocks=3))
    compile_blocks(recut.apply(model, policy="attention"), broken=False)(*inputs)
    assert [[kind for kind, _ in plan.regions] for plan in recut.plans(model)] == [["attention"]] * 2


def test_two_models_with_one_graph_keep_their_own_plans():
    models = [recut.apply(Stack(Residual), budget=budget) for budget in ("min", "1GiB", "min")]
    work = [matmuls(compiled(model), batch()) for model in models]
    assert work[0] == work[2] > work[1]
    assert [len(recut.plans(model)) for model in models] == [1, 1, 1]


def test_blocks_from_pytorchs_own_library_stay_compiled():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = recut.apply(Stack(lambda: nn.Sequential(nn.Linear(16, 16), nn.Tanh())), policy="per_block")
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend=backend)
    model(batch()).backward()
    assert len(graphs) == 2  # the first block's input needs no gradient


def test_eight_blocks_over_eight_microbatches():
    class Counted(Block):
        def forward(self, x):
            ran["blocks"] += 1
            return super().forward(x)

    for options, forwards in (({}, 64), ({"policy": "per_block", "capture": False}, 128)):
        model, inputs = routed(dataclasses.replace(TINY, blocks=8, seq=8))
        for block in model.blocks:
            block.__class__ = Counted
        recut.apply(model, **options)
        ran.clear()
        for _ in range(8):
            model(*inputs).backward()
        assert ran["blocks"] == forwards
        assert [block.ffn.router.load.sum() for block in model.blocks[1:]] == [8 * inputs[0].numel() * TINY.top_k] * 7


def test_the_model_shows_no_trace():
    model, x = Stack(Residual), batch().requires_grad_()
    before = list(model.state_dict()), str(model), inspect.signature(model.forward), set(vars(model.blocks[0]))
    plain = held_bytes(lambda: model(x))[0]
    assert recut.apply(recut.apply(model, policy="chunk"), budget="min") is model
    model(x).backward()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert (list(twin.state_dict()), str(twin), inspect.signature(twin.forward)) == before[:3]
        assert type(twin.blocks[0]) is Residual
        twin.zero_grad()
        held, loss = held_bytes(functools.partial(twin, x))
        loss.backward()
        assert held < plain / 4
        assert_same(twin, model)
    assert set(vars(recut.remove(model).blocks[0])) == before[3]
    assert held_bytes(lambda: model(x))[0] == plain


def test_a_block_is_copied_alone_and_a_rebound_forward_still_works():
    model, x = recut.apply(Stack(Residual), policy="per_block"), batch()
    assert len(pickle.dumps(model.blocks[0])) < len(pickle.dumps(model)) / 2
    twin = copy.deepcopy(model)
    twin.forward = types.MethodType(
        torch.autocast("cpu", enabled=False)(twin.forward.__func__), twin
    )  # as accelerate does
    twin(x).backward()
    assert model.blocks[0].up.weight.grad is None
    recut.remove(model)(x).backward()
    assert_same(twin, model)


def test_inference_is_not_wrapped():
    model = recut.apply(Stack(Residual), budget=1)
    with torch.no_grad():
        expected = model(batch())
    with torch.inference_mode():
        assert model(batch()) == expected


@recut.recompute
class DecoratedClass(Residual):
    pass


class DecoratedForward(Residual):
    @recut.recompute()
    def forward(self, x):
        return super().forward(x)


@recut.recompute
def through(up, down, x):
    return x + down(up(x).tanh())


class DecoratedFunction(Residual):
    def forward(self, x):
        return through(self.up, self.down, x=x)


class Checkpointed(Residual):
    def forward(self, x):
        return recut.checkpoint(super().forward, x, use_reentrant=False, preserve_rng_state=False)


class Nested(DecoratedClass):
    @recut.recompute
    def forward(self, x):
        return recut.checkpoint(lambda: DecoratedClass.forward(self, x))


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *((kind, "eager") for kind in (DecoratedClass, DecoratedForward, DecoratedFunction, Checkpointed, Nested)),
        *((kind, way) for kind in (DecoratedFunction, Nested) for way in ("whole", "breaks")),
        (Checkpointed, "other_backend_in_one_graph"),
    ],
)
def test_each_spelling_of_a_region_replays_once(kind, way):
    model, reference = Stack(kind, count=2), Stack(Residual, count=2)
    reference.load_state_dict(model.state_dict())
    plain = matmuls(reference, batch())
    assert plain + 2 <= matmuls(WAYS[way](model), batch()) <= plain + 4
    assert_same(model, reference)
    assert pickle.loads(pickle.dumps(kind()))(batch()).requires_grad


@pytest.mark.parametrize("way", ["eager", "whole"])
def test_a_decorator_with_a_sub_block_policy(way):
    model, inputs = routed(SMALL)
    reference = copy.deepcopy(model)
    model.blocks[1].__class__ = recut.recompute(policy="moe_expert")(type("Routed", (Block,), {}))
    assert matmuls(WAYS[way](model), *inputs) == matmuls(reference, *inputs) + 2 * (1 + SMALL.experts)
    assert_same(model, reference, 1e-4)


def test_a_decorated_model_with_a_budget():
    model = recut.recompute(budget="min")(type("Budgeted", (Stack,), {}))(Residual)
    model(batch()).backward()
    assert {tensor.module for tensor in recut.plans(model)[0].replayed} >= {"blocks.0.up", "blocks.1.up"}


def test_a_closure_replays_with_the_variables_that_it_had():
    model = Stack(Residual)
    reference, x = copy.deepcopy(model), batch()
    reference(x).backward()
    for block in model.blocks:
        x = recut.checkpoint(lambda: block(x))  # noqa: B023
    x.square().mean().backward()
    assert_same(model, reference)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: recut.apply(Stack(Residual), polcy="chunk"), ValueError, "Did you mean 'policy'"),
        (lambda: recut.apply(Stack(Residual), policy="attention"), ValueError, "matches nothing.*per_block"),
        (lambda: recut.apply(Stack(Residual), policy="selected_blocks", blocks=["blcks.1"]), ValueError, r"blocks\.1"),
        (lambda: recut.apply(torch.tanh), TypeError, r"recut\.recompute"),
        (lambda: recut.recompute("chunk"), TypeError, "policy='chunk'"),
        (lambda: recut.recompute(policy="attention")(torch.tanh)(batch()), ValueError, "no module's forward"),
        (lambda: recut.checkpoint(torch.tanh, batch(), context_fn=tuple), ValueError, "two context managers"),
        (lambda: recut.checkpoint(batch(), torch.tanh), TypeError, "function or a module first"),
        (lambda: recut.effect(None), TypeError, "takes a function"),
    ],
)
def test_bad_input_is_named(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_a_failed_apply_leaves_the_earlier_one():
    model = recut.apply(LanguageModel(SMALL), policy="per_block")
    forward = model.blocks[0].forward
    with pytest.raises(ValueError, match="unknown block"):
        recut.apply(model, policy="selected_blocks", blocks=[9])
    assert model.blocks[0].forward is forward


def test_names_load_on_first_use_even_inside_a_graph():
    script = """
import sys, recut
assert "torch" not in sys.modules
import torch
step = torch.compile(lambda x: recut.checkpoint(torch.sin, x), backend="eager", fullgraph=True)
step(torch.ones(2, requires_grad=True)).sum().backward()
assert all(getattr(recut, name) for name in recut.__all__)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, timeout=200).returncode == 0
