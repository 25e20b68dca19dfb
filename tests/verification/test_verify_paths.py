"""`recut.verify` takes the path that training will: the model's own set-up, compiler and ranks."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import recut
from recut import verify
from recut.runtime.capture.blocks import calls_captured
from tests.distributed.ranks import assert_passes
from tests.integrations.test_megatron import RANDOM, TrackerDouble, forked_dropout, module_double
from tests.runtime.paths import around
from tests.support import Residual, Stack
from tests.verification.test_verify import FAULT, PER_BLOCK, Counting, Impure, faulty

EAGER = {"backend": "recut", "options": {"compiler": "eager"}}
WHOLE = {"backend": "recut", "options": PER_BLOCK, "fullgraph": True}


WRAPPERS = {"policy": "per_block", "capture": False}


def applied(model):
    return recut.apply(model, policy="per_block")


def wrapped(model):
    return recut.apply(model, **WRAPPERS)


def by_method(model, **settings):
    for block in model.blocks:
        block.compile(**settings)
    return model


def by_child(model):
    model.blocks = nn.ModuleList(torch.compile(block, **EAGER) for block in model.blocks)
    return model


def by_forward(model):
    for block in model.blocks:
        block.forward = torch.compile(block.forward, **EAGER)
    return model


def in_place(model):
    model.compile(**WHOLE)
    return model


class Checkpointed(Impure):
    def forward(self, x):
        return recut.checkpoint(super().forward, x)


@recut.recompute
class Decorated(Impure):
    pass


class CompiledClass(Stack):
    @torch.compile(**WHOLE)
    def forward(self, x):
        return super().forward(x)


def as_compiled_class(model):
    model.__class__ = CompiledClass
    return model


# Each one's block, its set-up, and whether that is one graph.
SET_UPS = {
    "apply": (Impure, applied, False),
    "wrappers": (Impure, wrapped, False),
    "budget": (Impure, lambda model: recut.apply(model, budget="min", capture=False), False),
    "decorator": (Decorated, lambda model: model, False),
    "checkpoint": (Checkpointed, lambda model: model, False),
    "backend": (Impure, lambda model: torch.compile(model, **WHOLE), True),
    "backend in place": (Impure, in_place, True),
    "backend on the class": (Impure, as_compiled_class, False),
    "apply, then backend": (Impure, lambda model: torch.compile(applied(model), **EAGER), True),
    "apply, then another backend": (Impure, lambda model: torch.compile(applied(model), backend="aot_eager"), False),
    "one graph of another backend": (
        Impure,
        lambda model: torch.compile(applied(model), backend="aot_eager", fullgraph=True),
        True,
    ),
    "blocks": (Impure, lambda model: by_method(applied(model), **EAGER), False),
    "blocks of another backend": (Impure, lambda model: by_method(applied(model), backend="aot_eager"), False),
    "compiled children": (Impure, lambda model: by_child(applied(model)), False),
    "compiled forwards": (Impure, lambda model: applied(by_forward(model)), False),
}


@pytest.mark.parametrize(("block", "set_up", "one_graph"), SET_UPS.values(), ids=SET_UPS)
def test_a_models_own_set_up_is_what_runs(block, set_up, one_graph):
    x = torch.randn(8, 16)
    model = set_up(faulty(block, lambda x, n: x))
    model(x).backward()
    trained = next(FAULT["calls"])
    FAULT["calls"] = itertools.count()
    assert verify(model, x).one_graph == one_graph
    assert trained == 2 and next(FAULT["calls"]) in (3, 6)  # a forward, its replay and the reference; a budget, twice
    with pytest.raises(AssertionError, match=r"^the gradient of blocks.1.*down.weight"):
        verify(set_up(faulty(block, lambda x, n: x + (n == 1))), x)


@pytest.mark.parametrize("options", [{}, WRAPPERS], ids=["no options", "the same options"])
def test_a_fault_that_only_a_wrapper_has_is_found(options):
    def counting(block, hidden, x):
        return hidden * torch.full((), 1 + (next(FAULT["calls"]) == 2))

    FAULT["calls"] = itertools.count()
    with pytest.raises(AssertionError, match=r"^the gradient of"):
        verify(wrapped(around(counting)), torch.randn(8, 16), **options)


def test_a_replay_that_training_would_refuse_fails_though_its_gradients_match():
    def counting(block, hidden, x):
        return hidden + 0 * (hidden + next(FAULT["calls"])).sin()

    FAULT["calls"] = itertools.count()
    with pytest.raises(AssertionError, match=r"^the replay of blocks\.1 differs from its forward"):
        verify(wrapped(around(counting)), torch.randn(8, 16))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_captured_blocks_run_with_their_own_compiler(is_compiled, monkeypatch):
    class Choosing(Residual):
        def forward(self, x):
            return super().forward(x) * x.gather(1, x.topk(2).indices).mean()

    monkeypatch.setattr("recut.runtime.capture.graph.compile_with_inductor", None)
    model, before = applied(Stack(Choosing, 2)), calls_captured()
    found = verify(by_method(model, **EAGER) if is_compiled else model, torch.randn(8, 16, requires_grad=True))
    assert calls_captured() == before + 2 and found.worst_error < 1e-5


def test_the_users_backend_compiles_both_steps_and_keeps_its_own_graphs():
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model, x = by_method(applied(Stack(Residual)), backend=counting), torch.randn(8, 16, requires_grad=True)
    verify(model, x)
    assert len(graphs) == 2
    model(x).backward()
    assert len(graphs) == 3


def test_options_join_those_of_the_models_own_compile():
    model = torch.compile(faulty(Impure, lambda x, n: x + (n == 1)), backend="recut", options={"policy": "per_block"})
    with pytest.raises(AssertionError, match=r"^the gradient of"):
        verify(model, torch.randn(8, 16), compiler="eager")


def test_uncompiled_code_sets_the_tolerance_and_may_pack():
    model = recut.apply(Stack(lambda: Residual(64)), policy="selected_blocks", blocks=[0], save_format="mxfp8")
    assert 0 < verify(model, torch.randn(256, 64)).worst_error < 0.1
    with torch.autocast("cpu"):
        verify(applied(faulty(Impure, lambda x, n: x + 1e-2 * (n == 1))), torch.randn(8, 16))


def test_both_steps_start_from_the_same_tracker_and_leave_it_alone(monkeypatch):
    module_double(monkeypatch, RANDOM, _CUDA_RNG_STATE_TRACKER=(tracker := TrackerDouble(holds_generators=True)))
    before = tracker.state()
    verify(wrapped(around(forked_dropout)), torch.randn(8, 16))
    assert torch.equal(tracker.state(), before)


class Dropping(Impure):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.5).sin()


@pytest.mark.parametrize("backend", ["recut", "inductor"])
def test_inductor_draws_the_same_masks_in_both_steps(backend):
    model = faulty(Dropping, lambda x, n: x)
    model.blocks[1].compile(backend=backend)
    assert verify(applied(model), torch.randn(8, 16)).worst_error < 1e-5


class Exchanging(Impure):
    """Every rank's replay runs the collective again."""

    def forward(self, x):
        dist.all_reduce(mean := x.detach().mean())
        x = super().forward(x * mean)
        dist.all_reduce(mean := x.detach().mean())
        return x * mean


def on_rank_one(change):
    return lambda x, n: change(x, n) if dist.get_rank() == 1 else x


def a_fault_on_one_rank_fails_all():
    x = torch.randn(8, 16)
    with pytest.raises(AssertionError, match=r"^the gradient of blocks.1.down.weight") as caught:
        verify(applied(faulty(Exchanging, on_rank_one(lambda x, n: x.flip(0) if n == 1 else x))), x)
    assert ("raised on rank 1" in str(caught.value)) == (dist.get_rank() == 0)
    assert verify(applied(faulty(Exchanging, lambda x, n: x)), x).worst_error < 1e-5


def an_error_on_one_rank_stops_all():
    for call in range(3):  # in forward, in the replay and in the reference
        model = wrapped(faulty(Exchanging, on_rank_one(lambda x, n, call=call: {}["absent"] if n == call else x)))
        with pytest.raises(KeyError, match="absent"):
            verify(model, torch.randn(8, 16))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        verify(wrapped(faulty(Exchanging, lambda x, n: x)), torch.randn(8, 16 + dist.get_rank()))


def one_rank_may_verify_a_model_with_no_collectives():
    if dist.get_rank() == 0:
        verify(applied(Stack(Residual)), torch.randn(8, 16))


def a_sharded_model_is_verified_and_left_as_it_was():
    def sharded(model):
        for module in (*applied(model).blocks, model):
            fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
        return model

    model, x = Stack(Counting, 2), torch.randn(8, 16)
    model, untouched = sharded(copy.deepcopy(model)), sharded(model)
    assert verify(model, x).gradients == len(list(model.parameters()))
    left = []
    for each in (model, untouched):
        torch.manual_seed(1)
        each(x).backward()
        left.append(
            [[weight.grad.to_local() for weight in each.parameters()], list(each.buffers()), each.blocks[0].calls]
        )
    torch.testing.assert_close(*left, rtol=0, atol=0)
    with pytest.raises(AssertionError, match=r"^the gradient of"):
        verify(sharded(faulty(Impure, on_rank_one(lambda x, n: x + (n == 1)))), x)


RANKED = [
    ("one_rank_may_verify_a_model_with_no_collectives",),
    ("a_fault_on_one_rank_fails_all",),
    ("an_error_on_one_rank_stops_all",),
    ("a_sharded_model_is_verified_and_left_as_it_was",),
]


@pytest.mark.parametrize("case", RANKED, ids=lambda case: case[0])
def test_ranks(case):
    assert_passes(__name__, RANKED, case)
