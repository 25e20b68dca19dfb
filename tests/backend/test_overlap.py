"""Replays run between a collective's launch and its wait, in the code that really runs."""

import copy
import dataclasses

import pytest
import torch.distributed as dist

import recut
from recut.compat.nodes import op_name
from tests.distributed.ranks import assert_passes
from tests.support import TINY, Count, compiled, routed, worst_error


class Order(Count):
    def __init__(self):
        super().__init__()
        self.names = []

    def handle(self, op, args, kwargs):
        self.names.append(op_name(op).partition("::")[2])
        return op(*args, **kwargs)


def the_compiler_keeps_the_order(compiler):
    model, inputs = routed(dataclasses.replace(TINY, seq=128), dist.group.WORLD, seed=dist.get_rank())
    reference = copy.deepcopy(model, {id(dist.group.WORLD): dist.group.WORLD})
    reference(*inputs).backward()
    compiled(model)(*inputs)
    budget = recut.plans(model)[-1].peak_bytes * 3 // 5
    loss = compiled(model, {"budget": budget, "rewrites": "expert_gradient"}, compiler)(*inputs)
    with Order() as order:
        loss.backward()
    launches = [at for at, name in enumerate(order.names) if name == "all_to_all_single"]
    between = [order.names[at : order.names.index("wait_tensor", at)] for at in launches]
    covered = [names[1:] for names in between if names[1:]]
    assert len(covered) == len(recut.plans(model)[-1].schedule.waits), between
    assert any("mm" in name for names in covered for name in names)
    assert worst_error(model, reference) < 1e-5


CASES = [("the_compiler_keeps_the_order", compiler) for compiler in ("eager", "inductor")]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)
