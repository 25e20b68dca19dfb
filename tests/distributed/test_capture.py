"""Captured blocks with collectives: ranks run the same ones in the same order, or all fall back together."""

import copy
import dataclasses

import pytest
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives

import recut
from benchmarks import meter
from recut.compat.nodes import op_name
from tests.backend.test_faults import batch
from tests.distributed.ranks import assert_passes
from tests.runtime.capture.support import assert_captured
from tests.runtime.paths import assert_same
from tests.support import TINY, Count, Residual, Stack, routed

OPTIONS = {"policy": {"policy": "per_block"}, "budget": {"budget": "min"}}


class Order(Count):
    """The names of the operators that run, in order."""

    def __init__(self):
        super().__init__()
        self.names = []

    def handle(self, op, args, kwargs):
        self.names.append(op_name(op).partition("::")[2])
        return super().handle(op, args, kwargs)


class Exchanging(Residual):
    """It exchanges rows over each of its groups."""

    prints = False
    groups = ()

    def forward(self, x):
        hidden = self.up(x).tanh()
        for group in self.groups:
            hidden = collectives.all_to_all_single_autograd(hidden, None, None, group).sin()
        if self.prints:
            print(end="")
        return x + self.down(hidden)


def exchanging(option):
    reference = Stack(Exchanging, count=3)
    return recut.apply(copy.deepcopy(reference), **OPTIONS[option]), reference


def assert_step_matches(model, reference, *inputs):
    """Returns the operators of the model's backward."""
    for module in (reference, model):
        module.zero_grad()
        loss = module(*inputs)
        with Order() as order:
            loss.backward()
    assert_same(model, reference, 1e-4)
    return order


def one_rank_cannot_capture(option, fails_from, exchanges_from, group_count):
    model, reference = exchanging(option)
    groups = [dist.group.WORLD, dist.new_group()][:group_count]
    for step in range(4):
        for block in (*model.blocks, *reference.blocks):
            block.prints = step >= fails_from and dist.get_rank() == 1
            block.groups = groups if step >= exchanges_from else ()
        assert_step_matches(model, reference, batch(seed=dist.get_rank()))
    notes = [note for plan in recut.plans(model) for note in plan.notes]
    assert any(("print", "another rank")[1 - dist.get_rank()] in note or "builtin" in note for note in notes), notes


def a_frozen_block_leaves_the_others_captured():
    model, reference = exchanging("budget")
    for module in (model, reference):
        module.blocks[0].requires_grad_(False)
        for block in module.blocks:
            block.groups = [dist.group.WORLD]
    for _ in range(2):
        assert_step_matches(model, reference, batch(seed=dist.get_rank()))
    assert_captured(model)


def routed_pair(shape):
    reference, inputs = routed(shape, dist.group.WORLD, seed=dist.get_rank())
    return routed(shape, dist.group.WORLD)[0], reference, inputs


def ranks_with_different_sizes_share_a_budget():
    """Only rank 1 must replay, and rank 0 follows its rewrite. A batch of one gives rank 0 a graph of another form."""
    model, reference, inputs = routed_pair(dataclasses.replace(TINY, width=128, batch=1 + 7 * dist.get_rank(), seq=128))
    budget = int(0.45 * max(meter.across_ranks(meter.peak_of(lambda: reference(*inputs).backward()))))
    recut.apply(model, budget=budget)
    assert meter.peak_of(lambda: model(*inputs).backward()) <= budget
    order = assert_step_matches(model, reference, *inputs)
    assert len(set(meter.across_ranks(order.ops["all_to_all_single"]))) == 1
    model.zero_grad()
    assert meter.peak_of(lambda: model(*inputs).backward()) <= budget
    assert_captured(model)
    plan = recut.plans(model)[-1]
    assert bool(plan.replay_flops) == bool(dist.get_rank())
    assert not dist.get_rank() or "expert_gradient" in {name for name, _, _ in plan.rewrites}, plan


def replays_run_under_collectives():
    model, reference, inputs = routed_pair(dataclasses.replace(TINY, batch=4, seq=128))
    plain = meter.peak_of(lambda: reference(*inputs).backward())
    recut.apply(model, budget=plain // 2, rewrites="none", hardware="h100")(*inputs).backward()
    names = assert_step_matches(model, reference, *inputs).names
    assert_captured(model)
    plan = recut.plans(model)[-1]
    launches = [at for at, name in enumerate(names) if name == "all_to_all_single"]
    covered = [name for at in launches for name in names[at + 1 : names.index("wait_tensor", at)]]
    assert plan.hidden_ns and any("mm" in name for name in covered), (plan, covered)


def the_lowest_peak_replays_collectives():
    model, reference = exchanging("budget")
    for block in (*model.blocks, *reference.blocks):
        block.groups = [dist.group.WORLD]
    for _ in range(2):
        order = assert_step_matches(model, reference, batch(2048, seed=dist.get_rank()))
    assert_captured(model)
    replayed = recut.plans(model)[-1].replayed_transport
    assert replayed and order.ops["all_to_all_single"] == len(model.blocks) + replayed


CASES = [
    # The step from which one rank prints, that from which blocks exchange rows, and the number of groups.
    *(("one_rank_cannot_capture", option, *steps) for option in OPTIONS for steps in ((0, 0, 2), (2, 0, 1), (0, 2, 1))),
    ("a_frozen_block_leaves_the_others_captured",),
    ("the_lowest_peak_replays_collectives",),
    ("ranks_with_different_sizes_share_a_budget",),
    ("replays_run_under_collectives",),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)
