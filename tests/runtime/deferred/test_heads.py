"""Uncompiled, the logits are deferred, and every program computes what it did without that."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import recut
from tests.distributed.ranks import assert_passes
from tests.passes.rewrites.heads import LOSSES, Clip, Language, batch, cross_entropy, forms
from tests.runtime.paths import compile_blocks
from tests.support import Count, worst_error


def scaled_step(model):
    (3 * model(*batch())).backward()


def assert_matches(model, train=scaled_step, tolerance=1e-5, **options):
    """Returns how many loops the last step ran."""
    reference = copy.deepcopy(model)
    recut.apply(model, **(options or {"budget": "min"}))
    for _ in range(2):
        for it in (reference, model):
            it.zero_grad()
            with Count() as count:
                train(it)
        assert worst_error(model, reference) <= tolerance
    return count.ops["tiled"]


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_is_right_and_the_usual_ones_are_tiled(name):
    loops = assert_matches(Language(LOSSES[name][0], "biased"))
    # Uncompiled, nothing shows what a Function computes, or that an index counts the rows.
    assert loops > 0 or LOSSES[name][1] is None or name in ("clipped gradient", "offset gradient", "indexed")


@pytest.mark.parametrize("head", ["linear", "tied", "functional", "frozen"])
def test_each_kind_of_head_takes_one_loop(head):
    assert assert_matches(model := Language(head=head)) == 1
    assert forms(model, "tile_loss") == ["makes the head's gradients in forward"]


def written_through_a_view(logits, labels):
    scaled, flat = logits * 2, logits.view(-1, logits.shape[-1])
    flat.mul_(0.5)
    return cross_entropy(logits, labels) + cross_entropy(scaled, labels)


def hooked(logits, labels):
    logits.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    return cross_entropy(logits, labels)


def measured_first(logits, labels):
    with torch.no_grad():
        accuracy = (logits.argmax(-1) == labels).float().mean() + logits.softmax(-1).max()
    return cross_entropy(logits, labels) * (1 + accuracy)


def divided_in_place(logits, labels):
    loss = cross_entropy(logits, labels)
    loss /= 2
    return loss


def written_before_a_function(logits, labels):
    logits.div_(0.5)
    logits[..., 0] = -3
    return cross_entropy(Clip.apply(logits), labels) + checkpoint(cross_entropy, logits, labels, use_reentrant=True)


def hooked_before_a_function(logits, labels):
    logits.register_hook(lambda gradient: gradient * 2)
    return cross_entropy(Clip.apply(logits), labels)


def measured_in_inference_mode(logits, labels):
    with torch.inference_mode():
        confidence = logits.softmax(-1).max().item() + logits.sum().item()
    return cross_entropy(logits, labels) * (1 + confidence / 1e4)


def squared_partition(x):
    return x.logsumexp(-1).square().mean()


def weighted_by_confidence(logits, labels):
    weights = logits.detach().softmax(-1).amax(-1)
    assert not weights.requires_grad
    return (cross_entropy(logits, labels, reduction="none") * weights.flatten()).mean()


def prior_updated_afterwards(logits, labels):
    prior = torch.linspace(0, 3, logits.shape[-1])
    loss = cross_entropy(logits + prior, labels, reduction="none").square().mean()
    prior.mul_(0.5)
    prior.data.neg_()
    return loss


USES = {
    "written before a Function": written_before_a_function,
    "hooked before a Function": hooked_before_a_function,
    "measured in inference mode": measured_in_inference_mode,
    "scripted": lambda x, y: torch.jit.script(squared_partition)(x) + cross_entropy(x, y),
    "weighted by confidence": weighted_by_confidence,
    "prior updated afterwards": prior_updated_afterwards,
    "written through a view": written_through_a_view,
    "hooked": hooked,
    "measured first": measured_first,
    "loss divided in place": divided_in_place,
    "a Function after the loss": lambda x, y: cross_entropy(x, y) + Clip.apply(x.tanh()).sum(),
    "selected by a mask": lambda x, y: torch.nn.functional.cross_entropy(x[y >= 0], y[y >= 0]),
    "one token": lambda x, y: x[:, -1].sin().sum(),
    "read by the host": lambda x, y: cross_entropy(x, y) * abs(x.detach().numpy().max()),
    "detached teacher": lambda x, y: (x.log_softmax(-1) * x.detach().mul(2).softmax(-1)).sum(-1).mean(),
    "checkpointed": lambda x, y: checkpoint(cross_entropy, x, y, use_reentrant=False),
    "checkpointed, reentrant": lambda x, y: checkpoint(cross_entropy, x, y, use_reentrant=True),
    "in a region": lambda x, y: recut.checkpoint(cross_entropy, x, y),
    "compiled": lambda x, y: torch.compile(cross_entropy, backend="aot_eager")(x, y),
    "in a region's closure": lambda x, y: recut.checkpoint(lambda labels: cross_entropy(x, labels), y),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("head", ["linear", "functional"])
def test_any_other_use_gets_the_real_logits(name, head):
    if name == "scripted" and not hasattr(torch.jit, "script"):
        pytest.skip("this release of PyTorch has no torch.jit.script")
    assert_matches(Language(USES[name], head))


def test_returned_and_stored_logits_are_those_of_the_forward():
    def loss(logits, labels):
        kept.append(logits)
        return cross_entropy(logits, labels), logits

    kept, model = [], Language(loss)
    expected = model(*batch())[1]
    _, logits = recut.apply(model, budget="min")(*batch())
    model.head.weight.data.zero_()
    assert type(logits) is torch.Tensor and logits.grad_fn is not None
    assert torch.equal(logits, expected) and torch.equal(kept[-1], expected)


def test_a_caller_that_watches_the_returned_logits_gets_their_gradient():
    def train(model):
        loss, logits = model(*batch())
        logits.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
        logits.retain_grad()
        loss.backward()
        kept.append(logits.grad)

    kept = []
    assert assert_matches(Language(lambda x, y: (cross_entropy(x, y), x)), train) == 1
    torch.testing.assert_close(kept[-1], kept[-2])


@pytest.mark.parametrize("second", ["in the model", "by the caller"])
def test_a_hook_whose_gradient_would_come_in_parts_is_an_error(second):
    inside = LOSSES["z-loss" if second == "in the model" else "plain"][0]
    loss, logits = recut.apply(Language(lambda x, y: (inside(x, y), x)), budget="min")(*batch())
    logits.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    with pytest.raises(recut.ReplayError, match="whole gradient"):
        (loss if second == "in the model" else loss + logits.square().mean()).backward()


def test_a_write_through_a_view_before_a_function_is_an_error():
    def loss(logits, labels):
        logits.narrow(-1, 0, 9).mul_(2)
        return cross_entropy(Clip.apply(logits), labels)

    with pytest.raises(recut.ReplayError, match=r"logits\.clone"):
        recut.apply(Language(loss), budget="min")(*batch()).backward()


def test_a_hook_on_the_head_sees_a_plain_tensor():
    model, seen = Language(), []
    model.head.register_forward_hook(lambda module, args, result: seen.append(type(result)))
    assert assert_matches(model) == 0 and set(seen) == {torch.Tensor}


def test_a_backward_hook_on_the_head_gets_the_logits_gradient():
    model, seen = Language(), []
    model.head.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    assert_matches(model)
    torch.testing.assert_close(seen[-1], seen[-2])


@pytest.mark.parametrize("name", ["plain", "preference"])
def test_second_derivatives_and_retained_graphs(name):
    def train(model):
        loss = model(*batch())
        first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        loss.backward(retain_graph=True)
        sum(it.square().sum() for it in first).backward()

    assert assert_matches(Language(LOSSES[name][0], "tied"), train, policy="none", rewrites="tile_loss")


def test_under_autocast():
    def train(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(*batch())
        loss.backward()

    assert assert_matches(Language(head="biased"), train, tolerance=0.01) == 1


def test_a_budget_with_room_for_the_logits_stops_tiling():
    model = Language(LOSSES["preference"][0])
    assert assert_matches(model, budget="1GiB") == 0 and recut.plans(model)[-1].rewrites == ()


@pytest.mark.parametrize("name", ["plain", "z-loss", "entropy", "preference", "ratio of sums"])
@pytest.mark.parametrize("head", ["biased", "frozen"])
def test_the_minimum_that_is_given_before_any_backward_holds(name, head):
    model = Language(LOSSES[name][0], head)
    with pytest.raises(recut.BudgetError) as refusal:
        recut.apply(copy.deepcopy(model), budget=1)(*batch())
    with warnings.catch_warnings():
        warnings.simplefilter("error", recut.BudgetWarning)
        assert assert_matches(model, budget=refusal.value.minimum_bytes) > 0
    assert recut.plans(model)[-1].peak_bytes > 0.8 * refusal.value.minimum_bytes


def test_an_input_that_is_written_before_the_loss_is_an_error_and_not_a_wrong_loss():
    def loss(logits, labels):
        shifted = logits + (offset := torch.ones(logits.shape[-1]).cumsum(0))
        offset.zero_()
        return cross_entropy(shifted, labels)

    with pytest.raises(recut.ReplayError, match='rewrites="none"'):
        recut.apply(Language(loss), budget="min")(*batch())


def test_with_compiled_blocks():
    assert assert_matches(compile_blocks(Language(), broken=False)) == 1


def sharded(own_unit):
    reference = copy.deepcopy(model := Language())
    recut.apply(model, budget="min")
    for module in (*model.blocks, *([model.head] if own_unit else ()), model):
        fully_shard(module)
    for length in (35, 36):
        (reference(*batch(length)) / 2).backward()
    for _ in range(2):
        model.zero_grad()
        model(*batch(35 + dist.get_rank())).backward()
        for weight, expected in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(weight.grad.full_tensor(), expected.grad)
    assert bool(forms(model, "tile_loss")) != own_unit


CASES = [("sharded", False), ("sharded", True)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)
