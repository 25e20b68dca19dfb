"""Under a budget for a step of blocks, ranks stay in step or fail by name, whatever one of them does alone."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives

import recut
from tests.backend.test_faults import batch
from tests.distributed.ranks import assert_passes
from tests.runtime.paths import assert_same
from tests.support import Count, Residual, Stack, compiled


class Synced(Residual):
    is_on = True
    fails = ""  # the pass in which it runs out of memory, after its collective

    def forward(self, x):
        hidden = self.up(x)
        if self.fails == "backward":
            hidden.register_hook(out_of_memory)
        if self.training and self.is_on:
            hidden = hidden - collectives.all_reduce(hidden.mean(0), "sum", dist.group.WORLD) / 2
        if self.fails == "forward":
            out_of_memory()
        return x + self.down(hidden.tanh())


def out_of_memory(*_):
    raise torch.OutOfMemoryError


def uneven(way):
    """A model, its copy, and a batch for which only rank 1 must replay."""
    model, x = Stack(Synced, 4), batch(2048 if dist.get_rank() else 64, seed=dist.get_rank())
    return recut.apply(copy.deepcopy(model), budget="3MiB", capture=way == "captured"), model, x


def assert_step_matches(model, reference, x):
    for module in (model, reference):
        module.zero_grad()
        module(x).backward()
    assert_same(model, reference, 1e-4)


def a_collective_starts_after_warm_up(way):
    model, reference, x = uneven(way)
    for step in range(5):
        for block in (*model.blocks, *reference.blocks):
            block.is_on = step >= 2
        assert_step_matches(model, reference, x)
    assert bool(recut.plans(model)[-1].replayed) == bool(dist.get_rank())


def one_rank_evaluates_with_gradients_enabled(way):
    model, reference, x = uneven(way)
    for _ in range(3):
        assert_step_matches(model.train(), reference, x)
        if dist.get_rank() == 0:
            model.eval()(x)
        dist.barrier()


def one_rank_runs_out_of_memory_and_all_skip_the_step(where, step, way):
    """It fails once the step's own collectives are done, since otherwise no trainer could go on either."""
    model, reference, x = uneven(way)
    for at in range(4):
        if at == int(step):
            last = model.blocks[-1 if where == "forward" else 0]
            last.fails = where if dist.get_rank() else ""
            with pytest.raises(torch.OutOfMemoryError) if last.fails else contextlib.nullcontext():
                loss = model(x)
                if where == "backward":
                    loss.backward()
            last.fails = loss = ""
            dist.barrier()
        assert_step_matches(model, reference, x)


def kept_collectives_are_not_repeated(way):
    model, reference, x = uneven(way)
    assert_step_matches(model, reference, x)
    counts = []
    for module in (model, reference):
        with Count() as count:
            module(x).backward()
        counts.append(count.ops["all_reduce"])
    assert counts[0] == counts[1] > 0


def one_rank_passes_the_recompile_limit(option, value):
    call = compiled(Stack(Synced, 1), {option: value}, dynamic=False, fullgraph=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        for step in range(2):
            call(batch(64 + step * dist.get_rank())).backward()
        with pytest.raises(Exception, match="recompile"):
            call(batch(64 + 2 * dist.get_rank()))


CASES = [
    *(
        (name, way)
        for name in (
            "a_collective_starts_after_warm_up",
            "one_rank_evaluates_with_gradients_enabled",
            "kept_collectives_are_not_repeated",
        )
        for way in ("wrappers", "captured")
    ),
    *(
        ("one_rank_runs_out_of_memory_and_all_skip_the_step", where, step, "wrappers")
        for where in ("forward", "backward")
        for step in "02"
    ),
    ("one_rank_runs_out_of_memory_and_all_skip_the_step", "forward", "2", "captured"),
    ("one_rank_passes_the_recompile_limit", "budget", "1GiB"),
    ("one_rank_passes_the_recompile_limit", "policy", "per_block"),
    ("one_rank_passes_the_recompile_limit", "replay_transport", "if_cheaper"),
]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)
