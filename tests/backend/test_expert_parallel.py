"""The reference model on two ranks, with its experts split between them."""

import copy
import dataclasses
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import recut
from benchmarks import meter
from tests.distributed.ranks import in_processes
from tests.support import POLICIES, TINY, compiled, routed, worst_error

SHAPE = dataclasses.replace(TINY, blocks=2)
CHOICES = POLICIES | {
    "min": {"budget": "min"},
    "min, never": {"budget": "min", "replay_transport": "never"},
    "users_checkpoint": {},
}


def train(choices, compiler):
    """For each choice: the gradient error, whether the metric matches, and the added all-to-alls."""
    warnings.simplefilter("ignore", recut.BudgetWarning)
    reference, batch = routed(SHAPE, dist.group.WORLD, seed=dist.get_rank())
    plain = meter.work(meter.Run(reference, lambda: reference(*batch)))[1]
    load = copy.deepcopy(reference.blocks[1].ffn.router.load)
    results = {}
    for choice in choices:
        torch.compiler.reset()
        model, _ = routed(SHAPE, dist.group.WORLD)
        if choice == "users_checkpoint":
            ffn = model.blocks[1].ffn
            ffn.forward = functools.partial(checkpoint, ffn.forward, use_reentrant=False)
        run = meter.Run(model, functools.partial(compiled(model, CHOICES[choice], compiler), *batch))
        run.step()
        counted_once = torch.equal(model.blocks[1].ffn.router.load, load)
        results[choice] = worst_error(model, reference), counted_once, meter.work(run)[1] - plain
    return results


@pytest.mark.parametrize(
    ("compiler", "choices"),
    [
        ("eager", [choice for choice in CHOICES if choice not in ("per_block", "selected_blocks")]),
        ("inductor", ["per_block"]),
    ],
    ids=str,
)
def test_gradients_metrics_and_transport(compiler, choices):
    for results in in_processes(train, choices, compiler):
        for choice, (error, counted_once, added) in results.items():
            assert error < 1e-4, choice
            assert counted_once, choice
            # A block policy repeats both payloads, and never the exchange of counts.
            allowed = {"per_block": [2], "chunk": [2], "selected_blocks": [2], "min": [0, 1, 2]}.get(choice, [0])
            assert added in allowed, choice
