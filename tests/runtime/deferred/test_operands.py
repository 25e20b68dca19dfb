"""A write to a tensor that deferred logits come from gives the plain results or an error."""

import copy

import pytest
import torch
import torch.nn.functional as F

import recut
from tests.passes.rewrites.heads import VOCAB, Language, batch, cross_entropy
from tests.runtime.deferred.support import Ending, assert_matches, set_up


class Changing(Language):
    """`change(tensor)` is called on one of the tensors that the logits come from, before the loss or after it."""

    def __init__(self, which, change, is_early):
        super().__init__(head="biased")
        self.which, self.change, self.is_early = which, change, is_early
        self.register_buffer("prior", torch.linspace(0, 3, VOCAB))
        self.register_buffer("table", torch.randn(*batch()[0].shape, VOCAB))

    def forward(self, tokens, labels):
        hidden = self.blocks[1](self.blocks[0](self.embed(tokens)))
        logits = self.head(hidden) + self.prior + self.table
        read = {"hidden": hidden, "prior": self.prior, "table": self.table, **dict(self.head.named_parameters())}
        if self.is_early:
            self.change(read[self.which])
        loss = cross_entropy(logits, labels, reduction="none").square().mean()
        if not self.is_early:
            self.change(read[self.which])
        return loss


CHANGES = {
    "replaced": lambda tensor: setattr(tensor, "data", tensor.data.flip(-1) * 0.9),
    "written through data": lambda tensor: tensor.data.mul_(0.5),
    "written in part": lambda tensor: tensor.data[..., ::2].zero_(),
    "given as out": lambda tensor: torch.neg(tensor.data, out=tensor.data),
    "written with others": lambda tensor: torch._foreach_mul_([tensor.data], 0.5),
}


READ = ["hidden", "weight", "bias", "prior", "table"]


@pytest.mark.parametrize("which", READ)
@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_that_changes_before_the_loss_is_read_as_it_was(which, change):
    def train(model):
        losses.append(model(*batch()))
        losses[-1].backward()

    losses = []
    assert_matches(Changing(which, CHANGES[change], is_early=True), train)
    torch.testing.assert_close(losses[1::2], losses[::2])


@pytest.mark.parametrize("which", READ)
@pytest.mark.parametrize("change", ["replaced", "written through data"])
@pytest.mark.parametrize("creates_graph", [False, True])
def test_a_change_after_the_loss_does_not_reach_the_logits_that_backward_computes(which, change, creates_graph):
    reference = copy.deepcopy(model := Changing(which, CHANGES[change], is_early=False))
    reference.change = lambda tensor: None
    set_up(model)
    got, expected = (
        torch.autograd.grad(one(*batch()), list(one.parameters()), create_graph=creates_graph)
        for one in (model, reference)
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("which", ["bias", "prior", "table"])
def test_a_tensor_that_autograd_does_not_save_may_be_written_in_place(which):
    assert_matches(Changing(which, torch.no_grad()(lambda tensor: tensor.mul_(0.5)), is_early=True))


def test_a_write_to_a_saved_weight_is_autograds_own_error():
    model = Changing("weight", torch.no_grad()(lambda tensor: tensor.mul_(0.5)), is_early=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        set_up(model)(*batch()).backward()


def test_a_write_that_changes_an_inputs_history_is_an_error_and_not_a_wrong_gradient():
    with pytest.raises(recut.ReplayError, match='rewrites="none"'):
        set_up(Changing("hidden", lambda tensor: tensor.mul_(2), is_early=True))(*batch())


@pytest.mark.parametrize("which", ["hidden", "weight", "table"])
@pytest.mark.parametrize("is_early", [True, False], ids=["before the loss", "after it"])
def test_a_write_that_is_no_operator_is_an_error_and_not_a_wrong_loss(which, is_early):
    model = Changing(which, lambda tensor: tensor.detach().numpy().__imul__(0.5), is_early)
    with pytest.raises(recut.ReplayError, match="from which the logits come"):
        set_up(model)(*batch()).backward()


def hidden_written_after_the_loss(model, hidden, labels):
    loss = F.cross_entropy(model.head(hidden := hidden * 1), labels)
    hidden += 1
    return loss + hidden.square().mean()


def test_a_write_to_what_no_backward_reads_may_follow_a_tiled_loss():
    def train(model):
        loss = model(*batch())
        with torch.no_grad():
            model.head.bias.add_(1)
        loss.backward()

    assert assert_matches(Ending(hidden_written_after_the_loss, "frozen")) == 1
    assert assert_matches(Language(head="biased"), train) == 1
