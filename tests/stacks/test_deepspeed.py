"""DeepSpeed's ZeRO on two ranks, against itself with no recompute."""

import functools
import importlib.util
import os

import pytest
import torch
import torch.distributed as dist

import recut
from recut.runtime.replay.wrapper import calls_wrapped
from tests.distributed.ranks import assert_passes
from tests.stacks.engine_support import SETUPS, assert_same_history, batch

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")]
STEPS = 4  # ZeRO-3 records the order of its modules in an early step, and prefetches by it afterwards
# By default ZeRO-3 would keep all of so small a model gathered.
RELEASING = {
    "stage3_param_persistence_threshold": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 10_000,
}
ZERO = {"zero2": {"stage": 2}, "zero3": {"stage": 3, **RELEASING}, "zero3_default": {"stage": 3}}


def engine_for(zero, lora, before=None, after=None):
    """`before` and `after` are options for recut, on either side of `deepspeed.initialize`."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()), RANK=str(dist.get_rank()), WORLD_SIZE="2")
    import deepspeed
    import peft

    from tests.stacks.architectures import tiny_model

    deepspeed.comm.torch.build_shm_op = lambda: None  # or it compiles an all-reduce of its own, in place of gloo's
    model = tiny_model("llama", num_hidden_layers=2)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    if before:
        recut.apply(model, **before)
    buckets = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": ZERO[zero] | buckets,
    }
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if after:
        recut.apply(model, **after)
    return engine


def train(engine, lengths=(32, 32)):
    """Each step's loss and whole gradients, and the number of blocks that the last one wrapped."""
    from deepspeed.utils import safe_get_full_grad

    weights, history = [weight for weight in engine.parameters() if weight.requires_grad], []
    for step in range(STEPS):
        wrapped = calls_wrapped()
        engine.backward(loss := engine(**batch(2 * step + dist.get_rank(), lengths[dist.get_rank()])).loss)
        history.append([loss.detach(), *(safe_get_full_grad(weight).clone() for weight in weights)])
        engine.step()
    gathered = [weight.numel() for weight in engine.parameters()]
    engine.destroy()
    return history, gathered, calls_wrapped() - wrapped


@functools.cache
def plain(zero, lora, lengths=(32, 32)):
    return train(engine_for(zero, lora), lengths)


def same_training(zero, lora, setup, when):
    history, gathered, wrapped = train(engine_for(zero, lora, **{when: SETUPS[setup]}))
    assert_same_history(history, plain(zero, lora)[0])
    assert gathered == plain(zero, lora)[1], "a weight was left gathered"
    assert (wrapped == 0) == (setup in ("roomy", "auto") or (setup, zero) == ("captured", "zero2"))


def ranks_replay_the_same_blocks():
    """A replay gathers weights again, so a rank with room to spare must replay with the other."""
    lengths = 32, 256
    history, _, wrapped = train(engine := engine_for("zero3", False, before={"budget": "6MiB"}), lengths)
    assert (recut.plans(engine.module)[-1].replay_flops > 0) == (dist.get_rank() == 1)
    assert_same_history(history, plain("zero3", False, lengths)[0])
    dist.all_gather_object(counts := [None, None], wrapped)
    assert counts[0] == counts[1] > 0


CASES = [
    *(("same_training", zero, False, setup, "before") for zero in ("zero2", "zero3") for setup in SETUPS),
    ("same_training", "zero2", True, "min", "after"),
    ("same_training", "zero3", False, "min", "after"),
    ("same_training", "zero3", True, "per_block", "after"),
    ("same_training", "zero3", True, "min", "before"),
    ("same_training", "zero3_default", False, "per_block", "before"),
    ("same_training", "zero3_default", False, "roomy", "before"),
    ("ranks_replay_the_same_blocks",),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)
