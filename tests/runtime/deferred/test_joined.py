"""Results for each row that meet, as a label's logit and a logsumexp do, share their loops."""

import copy

import pytest
import torch

from tests.passes.rewrites.heads import Language, batch
from tests.runtime.deferred.support import assert_matches, set_up
from tests.support import worst_error

SKIPPING = {"policy": "none", "rewrites": "skip_rows"}


def parts(logits, labels):
    return logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0], logits.logsumexp(-1)


def ratio(logits, labels):
    """As in PPO, the loss is not linear in the log-probabilities."""
    return (torch.sub(*parts(logits, labels)) + 4).exp().mean()


def with_a_part_read_again(logits, labels):
    picked, partition = parts(logits, labels)
    return (picked - partition + 4).exp().mean() + partition.square().mean()


def with_a_hook_on_a_part(logits, labels):
    picked, partition = parts(logits, labels)
    joined = picked - partition
    partition.register_hook(lambda gradient: gradient * 2)
    return joined.exp().mean()


def with_a_part_written_afterwards(logits, labels):
    picked, partition = parts(logits, labels)
    joined = picked - partition
    picked.mul_(3)
    return joined.exp().mean() + picked.mean()


def viewed_then_written(logits, labels, is_read_first=False):
    joined = logits.gather(-1, labels.clamp(min=0)[..., None])
    joined -= logits.logsumexp(-1, keepdim=True)
    flat = joined.view(-1)
    first = flat.exp().mean() if is_read_first else 0
    joined *= 0.5
    return first + flat.exp().mean()


def viewed_read_then_written(logits, labels):
    return viewed_then_written(logits, labels, is_read_first=True)


@pytest.mark.parametrize("loss", [viewed_then_written, viewed_read_then_written])
def test_a_write_reaches_a_view_of_them(loss):
    assert assert_matches(Language(loss), **SKIPPING)


def test_they_take_one_loop_in_each_pass():
    assert assert_matches(Language(ratio), **SKIPPING) == 2


@pytest.mark.parametrize("loss", [with_a_part_read_again, with_a_hook_on_a_part, with_a_part_written_afterwards])
def test_each_part_is_still_a_tensor_of_its_own(loss):
    assert assert_matches(Language(loss), **SKIPPING)


def test_in_bf16_the_heads_gradient_is_rounded_no_more_often():
    errors = torch.zeros(2)
    for seed in range(8):
        torch.manual_seed(seed)
        exact = Language(lambda logits, labels: ratio(logits.float(), labels)).bfloat16().float()
        plain, model = (copy.deepcopy(exact).bfloat16() for _ in range(2))
        for each in (exact, plain, set_up(model, **SKIPPING)):
            each(*batch()).backward()
        errors += torch.tensor([worst_error(each.head, exact.head) for each in (model, plain)])
    assert errors[0] <= 1.01 * errors[1]
