"""Products that meet, writes in place, a loss outside the model and saved-tensor hooks all leave the logits unmade."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import recut
from tests.generated.heads import Case, Generated
from tests.passes.rewrites.heads import VOCAB, Language, batch, cross_entropy, forms, log_probabilities
from tests.runtime.deferred.support import Ending, assert_matches, scaled_step, set_up
from tests.support import Count, worst_error


def count_of(model):
    """The operators of a step, other than those inside a loop."""
    with Count() as count:
        scaled_step(model)
    return count.ops


def generated(head="plain", *steps):
    return Generated(Case(0, head, steps, "ignored", "mean", {}, "inside"))


@pytest.mark.parametrize(
    "names",
    [
        *[(head,) for head in ("adapter", "adapter in place", "teacher", "two heads of one weight", "its own teacher")],
        ("plain", "divided", "scaled", "capped"),
        ("plain", "through a view", "an older view"),
        ("plain", "one column set", "some columns set", "some rows set"),
    ],
    ids=", ".join,
)
def test_products_that_meet_and_writes_in_place_take_one_loop_in_each_pass(names):
    assert assert_matches(model := generated(*names)) == 2 and len(forms(model, "tile_loss")) == 1
    assert not count_of(model)["_log_softmax"]


def test_a_slice_that_is_all_that_is_left_may_be_divided_in_place():
    def loss(model, hidden, labels):
        logits = model.head(hidden)[3:]
        logits /= 0.7
        return F.cross_entropy(logits, labels[3:])

    assert assert_matches(Ending(loss)) == 1


def test_a_teacher_that_runs_before_the_students_blocks_is_read_as_it_was():
    class Distilled(Language):
        def forward(self, tokens, labels):
            with torch.no_grad():
                taught = self.teacher(self.blocks[1](self.embed(tokens))).log_softmax(-1)
            logits = self.head(self.blocks[0](self.embed(tokens)))
            self.teacher.weight.data.mul_(0.9)
            return F.kl_div(logits.log_softmax(-1), taught, log_target=True, reduction="batchmean")

    model = Distilled()
    model.teacher = copy.deepcopy(model.head).requires_grad_(False)
    assert assert_matches(model) == 1
    assert not count_of(model)["_log_softmax"]


def returning_logits(**options):
    return Language(lambda logits, labels: logits, **options)


def own_loss(model):
    tokens, labels = batch()
    cross_entropy(model(tokens, labels)[:, :-1].div(0.9), labels[:, 1:], label_smoothing=0.1).backward()


@pytest.mark.parametrize("head", ["biased", "tied", "frozen"])
def test_a_loss_outside_the_model_runs_in_tiles_and_is_in_the_plan(head):
    assert assert_matches(model := returning_logits(head=head), own_loss) == 1 and forms(model, "tile_loss")


def test_with_room_the_logits_for_such_a_loss_are_real():
    assert assert_matches(model := returning_logits(), own_loss, budget="1GiB") == 0
    assert type(model(*batch())) is torch.Tensor


def test_such_a_loss_reads_its_own_tensors_as_they_were():
    def train(model):
        tokens, labels = batch()
        logits = model(tokens, labels) + (table := torch.linspace(0, 9, labels.numel() * VOCAB).view(4, -1, VOCAB))
        table.zero_()
        cross_entropy(logits, labels).backward()

    assert assert_matches(returning_logits(), train) == 1


def test_a_caller_that_needs_them_whole_gets_real_logits_from_then_on():
    def train(model):
        kinds.append(type(logits := model(*batch())))
        cross_entropy(logits.cumsum(1), batch()[1]).backward()

    kinds = []
    with warnings.catch_warnings():
        warnings.simplefilter("error", recut.BudgetWarning)
        assert assert_matches(returning_logits(), train) == 0
    assert [kind is torch.Tensor for kind in kinds[1::2]] == [False, True]


def test_logits_that_are_kept_for_a_metric_hold_no_graph():
    assert type(set_up(returning_logits())(*batch()).detach()) is torch.Tensor


def copying_hooks():
    return saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor)


@pytest.mark.parametrize("hooks", [copying_hooks, save_on_cpu])
def test_hooks_around_the_model_leave_the_head_in_tiles(hooks):
    def train(model):
        with hooks():
            loss = model(*batch())
        loss.backward()

    assert assert_matches(Language(), train) == 1


def test_a_head_that_an_offloader_exempts_by_hooks_of_its_own_is_tiled():
    """As TRL's and torchtune's do."""

    def pack(tensor):
        return tensor.detach()

    def leave(module, args, result):
        exempt.__exit__()

    pack.__module__ = leave.__module__ = "stack.activation_offloading"
    model, exempt = Language(), saved_tensors_hooks(pack, pack)
    model.head.register_forward_pre_hook(lambda module, args: exempt.__enter__())
    model.head.register_forward_hook(leave)
    assert assert_matches(model) == 1


def test_hooks_that_may_be_a_checkpoints_leave_the_head_whole():
    def under_unknown_hooks(model, hidden, labels):
        with copying_hooks():
            return F.cross_entropy(model.head(hidden), labels)

    assert assert_matches(Ending(under_unknown_hooks)) == 0
    train = lambda model: checkpoint(model, *batch(), use_reentrant=False).backward()  # noqa: E731
    assert assert_matches(Language(), train, policy="none", rewrites="tile_loss") == 0


def test_results_for_each_row_that_outlive_their_masked_sum_have_their_values_and_their_gradient():
    def loss(logits, labels):
        return ((rows := -log_probabilities(logits, labels)) * (labels >= 0)).sum(), rows

    reference = copy.deepcopy(model := Language(loss))
    set_up(model, policy="none", rewrites="skip_rows")
    results = [one(*batch()) for one in (model, reference)]
    assert type(results[0][1]) is torch.Tensor
    torch.testing.assert_close(*((rows, *torch.autograd.grad(loss, rows)) for loss, rows in results))


@pytest.mark.parametrize("head", ["plain", "adapter", "teacher"])
def test_bf16_is_no_further_from_fp32_than_it_was(head):
    exact = generated(head).bfloat16().float()
    stock, model = copy.deepcopy(exact).bfloat16(), copy.deepcopy(exact).bfloat16()
    for call in (exact, stock, set_up(model, policy="none", rewrites="skip_rows")):
        call(*batch(256)).backward()
    assert worst_error(model, exact) <= 1.05 * worst_error(stock, exact)
