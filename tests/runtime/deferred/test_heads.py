"""Uncompiled, the logits are deferred, and every program computes what it did without that."""

import contextlib
import copy
import gc
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import recut
from recut.compat.deferring import without_torch_function
from recut.compat.modes import dispatch_mode_count
from tests.distributed.ranks import assert_passes
from tests.passes.rewrites.heads import LOSSES, VOCAB, WIDTH, Clip, Language, batch, cross_entropy, forms
from tests.runtime.paths import compile_blocks, held_bytes
from tests.support import Count, Residual, worst_error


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


def test_a_head_that_has_no_tiles_is_not_kept_alive_by_the_reason():
    def loss(logits, labels):
        scores = logits.softmax(1)
        made.append(weakref.ref(scores))
        return cross_entropy(scores, labels)

    made, model = [], recut.apply(Language(loss), budget="min")
    gc.disable()
    try:
        model(*batch()).backward()
        assert [reference() for reference in made] == [None]
    finally:
        gc.enable()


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


def returning_views(logits, labels):
    flat = logits.flatten(0, 1)
    return cross_entropy(logits, labels) + F.cross_entropy(flat, labels.flatten().clamp(min=0)), logits, flat


def returning_scaled(logits, labels):
    scaled = logits.tanh() * 3
    return cross_entropy(scaled, labels) + squared_partition(logits), logits, scaled


# Each gives a loss, and then tensors that it was computed from.
RETURNING = {
    "one loss": lambda x, y: (cross_entropy(x, y), x),
    "two in tiles": lambda x, y: (LOSSES["z-loss"][0](x, y), x),
    "one in tiles and one whole": lambda x, y: (cross_entropy(x, y) + 0.01 * x.std(), x),
    "one in a Function": lambda x, y: (cross_entropy(x, y) + Clip.apply(x).square().mean(), x),
    "for each token": lambda x, y: (LOSSES["preference"][0](x, y), x),
    "views": returning_views,
    "scaled": returning_scaled,
}


@pytest.mark.parametrize("name", RETURNING)
def test_returned_logits_get_their_whole_gradient_however_it_is_asked_for(name):
    def by_grad(loss, returned):
        return torch.autograd.grad(loss, returned)

    def by_inputs(loss, returned):
        loss.backward(inputs=returned)
        return [logits.grad for logits in returned]

    def by_hooks(loss, returned):
        for logits in returned:
            logits.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
            logits.retain_grad()
        (loss + returned[0].square().mean()).backward()
        return [logits.grad for logits in returned]

    reference = copy.deepcopy(model := Language(RETURNING[name]))
    recut.apply(model, budget="min")
    for ask in (by_grad, by_inputs, by_hooks):
        got, expected = (ask(loss, returned) for loss, *returned in (model(*batch()), reference(*batch())))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-7)
    assert worst_error(model, reference) <= 1e-5 and forms(model, "tile_loss")


def test_a_write_to_returned_logits_reaches_their_views_and_the_gradient():
    def train(model):
        loss, logits, flat = model(*batch())
        flat[:9] *= 3
        (loss + logits.square().mean()).backward()

    assert assert_matches(Language(returning_views), train) == 2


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
    recut.apply(model, budget="min")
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
        recut.apply(model, budget="min")(*batch()).backward()


def test_a_write_that_changes_an_inputs_history_is_an_error_and_not_a_wrong_gradient():
    with pytest.raises(recut.ReplayError, match='rewrites="none"'):
        recut.apply(Changing("hidden", lambda tensor: tensor.mul_(2), is_early=True), budget="min")(*batch())


@pytest.mark.parametrize("which", ["hidden", "weight", "table"])
@pytest.mark.parametrize("is_early", [True, False], ids=["before the loss", "after it"])
def test_a_write_that_is_no_operator_is_an_error_and_not_a_wrong_loss(which, is_early):
    model = Changing(which, lambda tensor: tensor.detach().numpy().__imul__(0.5), is_early)
    with pytest.raises(recut.ReplayError, match="from which the logits come"):
        recut.apply(model, budget="min")(*batch()).backward()


@pytest.mark.parametrize("reader", ["a graph", "a pointer"])
def test_a_reader_that_needs_real_logits_is_told_how_to_get_them(reader):
    def by_pointer(logits, labels):
        with without_torch_function():  # as in C++
            assert logits.data_ptr()
        return cross_entropy(logits, labels)

    loss = by_pointer if reader == "a pointer" else torch.compile(cross_entropy, backend="aot_eager", fullgraph=True)
    with pytest.raises(recut.ReplayError, match=r"logits\.view_as\(logits\)"):
        recut.apply(Language(loss), budget="min")(*batch())
    assert_matches(Language(lambda x, y: loss(x.view_as(x), y)))


class Projected(Language):
    """A product that is as wide as a head comes before block number `position`."""

    def __init__(self, position):
        super().__init__()
        self.position, self.project = position, nn.Linear(2, WIDTH)

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        for number, block in enumerate(self.blocks):
            x = block(self.project(x[..., :2]).tanh() if number == self.position else x)
        return self.loss(self.head(x), labels)


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("options", [{"budget": "min"}, {"policy": "none", "rewrites": "tile_loss"}], ids=str)
def test_only_a_product_after_the_last_block_stays_deferred(position, options):
    reference = copy.deepcopy(model := Projected(position))
    for block in recut.apply(model, **options).blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    for one in (reference, model):
        with Count() as count:
            scaled_step(one)
    assert worst_error(model, reference) <= 1e-5 and count.ops["tiled"] == 1


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_head_follows_blocks_that_ran_inside_a_graph(is_frozen):
    class Backbone(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Residual(WIDTH) for _ in range(2))

        def forward(self, x):
            return self.blocks[1](self.blocks[0](x))

    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.backbone, self.head = nn.Linear(2, WIDTH), Backbone(), nn.Linear(WIDTH, VOCAB)

        def forward(self, tokens, labels):
            return cross_entropy(
                self.head(self.backbone(self.project(torch.stack([tokens, labels], -1) / 300))), labels
            )

    model = Whole()
    model.backbone.requires_grad_(not is_frozen)
    reference = copy.deepcopy(model)
    recut.apply(model, budget="min").backbone.compile(backend="recut", options={"compiler": "eager"}, fullgraph=True)
    for one in (reference, model):
        scaled_step(one)
    assert worst_error(model, reference) <= 1e-5
    assert [path for _, path, _ in recut.plans(model)[-1].rewrites] == ["head"]


def test_a_chain_that_reads_each_result_twice_is_recorded_in_linear_time():
    def loss(logits, labels):
        for _ in range(20):
            logits = logits + 0.1 * logits.tanh()
        return cross_entropy(logits, labels)

    assert assert_matches(Language(loss)) == 1


KEPT = {
    "a loss": cross_entropy,
    "losses for each token": LOSSES["preference"][0],
    "a loss in a Function": lambda x, y: cross_entropy(Clip.apply(x), y),
    "a loss and the logits": RETURNING["scaled"],
}


@pytest.mark.parametrize("name", KEPT)
def test_kept_results_hold_nothing_after_backward(name):
    def step(model):
        result = model(*batch())
        (result[0] if isinstance(result, tuple) else result).backward()
        model.zero_grad()
        return result

    reference = copy.deepcopy(model := Language(KEPT[name]))
    recut.apply(model, budget="min")
    expected, _ = held_bytes(lambda: step(reference))
    for _ in range(2):
        assert held_bytes(lambda: step(model))[0] <= expected


def test_an_error_before_the_loss_leaves_nothing_behind():
    def loss(logits, labels):
        raise KeyError(logits.tanh().shape)

    def step():
        with contextlib.suppress(KeyError):
            model(*batch())

    model = recut.apply(Language(loss), policy="none", rewrites="tile_loss")
    assert held_bytes(step)[0] == 0 and dispatch_mode_count() == 0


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


class Ending(Language):
    """`loss(model, hidden, labels)` is the head and all that follows it."""

    def forward(self, tokens, labels):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.loss(self, hidden.flatten(0, 1), labels.flatten())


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


ENDINGS_WITH_NO_STORAGE = {
    "sparse": lambda model, hidden, labels: F.cross_entropy(model.head(hidden.relu().to_sparse()), labels),
    "vmap": lambda model, hidden, labels: torch.vmap(lambda rows: F.cross_entropy(model.head(rows), labels))(
        torch.stack([hidden, 2 * hidden])
    ).sum(),
}


@pytest.mark.parametrize("ending", ENDINGS_WITH_NO_STORAGE)
def test_a_head_whose_input_has_no_storage_is_left_alone(ending):
    assert assert_matches(Ending(ENDINGS_WITH_NO_STORAGE[ending])) == 0
