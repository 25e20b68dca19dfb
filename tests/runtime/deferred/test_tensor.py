"""Whatever a program does with deferred logits, it computes what it did with real ones."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import recut
from recut.compat.deferring import without_torch_function
from tests.passes.rewrites.heads import Clip, Language, batch, cross_entropy
from tests.runtime.deferred.support import assert_matches, set_up, squared_partition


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
    "selected by a mask": lambda x, y: F.cross_entropy(x[y >= 0], y[y >= 0]),
    "given by keyword": lambda x, y: cross_entropy(torch.tanh(input=x), y),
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


def test_a_write_through_a_view_before_a_function_is_an_error():
    def loss(logits, labels):
        logits.narrow(-1, 0, 9).mul_(2)
        return cross_entropy(Clip.apply(logits), labels)

    with pytest.raises(recut.ReplayError, match=r"logits\.clone"):
        set_up(Language(loss))(*batch()).backward()


@pytest.mark.parametrize("reader", ["a graph", "a pointer"])
def test_a_reader_that_needs_real_logits_is_told_how_to_get_them(reader):
    def by_pointer(logits, labels):
        with without_torch_function():  # as in C++
            assert logits.data_ptr()
        return cross_entropy(logits, labels)

    loss = by_pointer if reader == "a pointer" else torch.compile(cross_entropy, backend="aot_eager", fullgraph=True)
    with pytest.raises(recut.ReplayError, match=r"logits\.view_as\(logits\)"):
        set_up(Language(loss))(*batch())
    assert_matches(Language(lambda x, y: loss(x.view_as(x), y)))


def test_a_chain_that_reads_each_result_twice_is_recorded_in_linear_time():
    def loss(logits, labels):
        for _ in range(20):
            logits = logits + 0.1 * logits.tanh()
        return cross_entropy(logits, labels)

    assert assert_matches(Language(loss)) == 1
