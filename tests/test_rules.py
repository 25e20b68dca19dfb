"""Shows that the tests can fail: each replay rule is switched off in turn, and a test from elsewhere catches it."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch

import recut
from recut.ir.graph import Work
from recut.partitioner.analysis.replay_rules import replay_rules
from recut.runtime.replay.replay_pass import ReplayPass
from tests import test_unusual_use
from tests.backend import test_compile, test_expert_parallel, test_faults
from tests.distributed import test_agreement
from tests.distributed.ranks import assert_passes
from tests.integrations import test_deepep
from tests.partitioner import test_planner
from tests.passes.rewrites import test_extrema
from tests.runtime.replay import test_value_check, test_wrapper
from tests.runtime.snapshot import test_state

REGION = {"policy": "per_block"}
SAVE = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE


def returning(value):
    return lambda *_, **__: value


def of_known_cost(graph, *rest, settle=replay_rules):
    ops = tuple(dataclasses.replace(op, work=Work.MATMUL) if op.work is Work.UNKNOWN else op for op in graph.ops)
    return settle(dataclasses.replace(graph, ops=ops), *rest)


def with_forwards_order(self, seen, call=ReplayPass._call):
    return call(self, seen._replace(depends=False))


FAILURES = (AssertionError, recut.ReplayError, StopIteration, pytest.fail.Exception)
NOTHING = returning(contextlib.nullcontext())
# Each rule: what to replace, its replacement, and the test that must then fail, with its arguments.
RULES = {
    "a graph saves routes": (
        ("passes.pins._decides", returning(False)),
        (test_faults.test_backward_uses_forwards_routes, REGION, "topk", "eager"),
    ),
    "a graph saves draws": (
        ("passes.pins._draws", returning(False)),
        (test_faults.test_random_draws_and_generator_state_are_unchanged, REGION, "eager", "aot_eager"),
    ),
    "a graph copies state": (
        ("passes.lower.SMALL_BYTES", 0),
        (test_faults.test_replay_sees_the_state_that_its_forward_saw, REGION, "eager", "caller"),
    ),
    "a graph runs effects once": (
        ("passes.pins._is_effect", returning(False)),
        (test_faults.test_a_replay_reads_what_an_effect_wrote_without_repeating_it, REGION),
    ),
    "a graph finds a maximum afresh": (
        ("passes.pipeline.recompute_extrema", returning(None)),
        (test_extrema.test_its_gradient_survives_a_kernel_whose_last_bits_vary, "amax", "eager"),
    ),
    "a graph obeys the user's saves": (
        ("passes.pins._SAVED", ()),
        (test_compile.test_a_users_selective_checkpoint_saves_what_it_says_and_replays_the_rest, {}, SAVE),
    ),
    "a graph drops the router's cast": (
        ("partitioner.analysis.replay_rules._is_router_cast", returning(False)),
        (test_compile.test_the_routers_fp32_cast_is_never_saved, {}),
    ),
    "a budget saves ops of unknown cost": (
        ("partitioner.prepare.replay_rules", of_known_cost),
        (test_planner.test_an_op_of_unknown_cost_is_replayed_by_a_region_and_not_by_a_budget,),
    ),
    "a wrapper answers for orderings": (
        ("runtime.replay.region_pass.RegionPass._uses_recorded_result", returning(False)),
        (test_wrapper.test_backward_uses_forwards_routes, "topk", "eager", "eager"),
    ),
    "a wrapper answers for comparisons": (
        ("runtime.replay.region_pass.is_discrete", returning(False)),
        (test_wrapper.test_backward_uses_forwards_routes, "threshold", "eager", "eager"),
    ),
    "a wrapper rewinds generators": (
        ("runtime.snapshot.generator_states.set_generator_state", returning(None)),
        (test_wrapper.test_other_generators_draw_the_same, "eager"),
    ),
    "a wrapper repeats each draw": (
        ("runtime.snapshot.generator_states.GeneratorStates.repeat_draw", lambda _, generators, call, *rest: call()),
        (test_unusual_use.test_threads_may_draw_from_one_generator, "wrappers"),
    ),
    "a wrapper restores autocast": (
        ("runtime.snapshot.modes.ThreadModes.restored", NOTHING),
        (test_wrapper.test_autocast_with_a_shared_weight_and_eval_before_backward, "eager"),
    ),
    "a wrapper rewinds tensors": (
        ("runtime.snapshot.resident.ResidentTensors.restored", NOTHING),
        (test_wrapper.test_replay_sees_the_state_that_its_forward_saw, "eager", "forward"),
    ),
    "a wrapper rewinds attributes": (
        ("runtime.snapshot.python_state.ReachableState._module", returning(())),
        (test_wrapper.test_effects_happen_once_and_show_after_forward, "eager", "eager"),
    ),
    "a wrapper rewinds a leaf's hooks": (
        ("runtime.snapshot.leaves.LeafState.restored", NOTHING),
        (test_state.test_a_hook_after_accumulation_runs_once, "eager"),
    ),
    "a wrapper checks its replay's values": (
        ("runtime.replay.value_check.ValueCheck.conclude", returning(None)),
        (test_value_check.test_a_global_that_changes_before_backward_is_refused, "eager", "number"),
    ),
    "a wrapper skips marked effects": (
        ("runtime.replay.replay_pass.ReplayPass.effect", lambda _, function, args, kwargs: function(*args, **kwargs)),
        (test_wrapper.test_a_marked_effect_runs_once_and_its_writes_still_show, "eager"),
    ),
}


def no_added_transport(choice):
    assert test_expert_parallel.train([choice], "eager")[choice][2] == 0


ACROSS_RANKS = {
    "transport stays outside a sub-block region": (
        ("partitioner.analysis.regions._without_transport", lambda graph, structure, ops: ops),
        (no_added_transport, "users_checkpoint"),
    ),
    "ranks agree": (("backend.variants.agree", returning(None)), (test_agreement.ranks_replay_alike,)),
    "an opaque transport's rows are sorted afresh": (
        ("runtime.replay.replay_pass.ReplayPass._call", with_forwards_order),
        (test_deepep.matches_no_recompute, "two_functions", "eager"),
    ),
}


def is_caught(rule):
    (name, replacement), (test, *arguments) = (RULES | ACROSS_RANKS)[rule]
    # A cache's key covers recut's source, and so would not see the replacement.
    uncached = torch._inductor.config.patch(force_disable_caches=True)
    with uncached, mock.patch(f"recut.{name}", replacement), pytest.raises(FAILURES):
        test(*arguments)


@pytest.mark.parametrize("rule", RULES)
def test_a_test_catches_each_rule_being_off(rule):
    is_caught(rule)


@pytest.mark.parametrize("rule", ACROSS_RANKS)
def test_so_does_one_on_two_ranks(rule):
    assert_passes(__name__, [("is_caught", name) for name in ACROSS_RANKS], ("is_caught", rule))
