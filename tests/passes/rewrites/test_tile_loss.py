"""A tiled loss gives the gradients of a whole one, in a graph."""

import copy

import pytest
import torch

import recut
from recut.dumps.load import load, survey
from recut.passes.rewrites.tile_loss import IN_FORWARD, REPLAYED
from tests.passes.rewrites.heads import LOSSES, VOCAB, Language, batch, cross_entropy, forms, log_probabilities
from tests.support import assert_matches, compiled, worst_error

TILED = {"rewrites": "tile_loss"}


def scaled_step(*inputs):
    return lambda call, module: (3 * call(*inputs)).backward()


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_takes_its_form_or_says_why_not(name, tmp_path):
    loss, form = LOSSES[name]
    model = Language(loss, "biased")
    assert_matches(model, scaled_step(*batch()), TILED | {"dump": tmp_path})
    assert forms(model, "tile_loss") == ([form] if form else [])
    declined = load(survey(tmp_path)[0].path).graph.declined
    assert {(rewrite, path) for rewrite, path, _ in declined} == (
        set() if form == IN_FORWARD else {("tile_loss", "head")}
    )


@pytest.mark.parametrize("head", ["linear", "tied", "functional", "frozen"])
def test_each_kind_of_head(head):
    model = Language(head=head)
    assert_matches(model, scaled_step(*batch()), TILED)
    assert forms(model, "tile_loss") == [IN_FORWARD]


@pytest.mark.parametrize("name", ["shifted", "z-loss", "preference"])
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_one_graph_serves_every_length(name, compiler):
    def train(call, module):
        for length in (35, 50, 9, 129):
            call(*batch(length)).backward()

    model = Language(LOSSES[name][0], "biased")
    # The preference loss subtracts two sums of about 700, so their order of summation alone gives 2e-5.
    assert_matches(model, train, TILED, compiler, 1e-4 if name == "preference" else 1e-5, dynamic=True)
    assert (len(recut.plans(model)), forms(model, "tile_loss")) == (1, [LOSSES[name][1]])


def test_a_batch_whose_labels_are_all_ignored_gives_zeros():
    tokens, labels = batch()
    compiled(model := Language(), TILED)(tokens, torch.full_like(labels, -100)).backward()
    assert all(not weight.grad.any() for weight in model.parameters())


def test_results_for_each_token_and_returned_logits_keep_their_gradients():
    def train(call, module):
        picked, logits = call(*batch())
        (picked.exp().sum() + logits[:, 3].sin().sum()).backward()

    model = Language(lambda x, y: (log_probabilities(x, y), x))
    assert_matches(model, train, TILED)
    assert forms(model, "tile_loss") == [REPLAYED]


def test_a_retained_graph_and_autograd_grad_work():
    def train(call, module):
        loss = call(*batch())
        (first,) = torch.autograd.grad(2 * loss, module.head.weight, retain_graph=True)
        loss.backward(retain_graph=True)
        loss.backward()
        module.head.weight.grad += first

    assert_matches(Language(), train, TILED)


def flops_of(call):
    """The profiler sees the products inside a loop too."""
    call(*batch()).backward()
    with torch.profiler.profile(record_shapes=True) as profile:
        call(*batch()).backward()
    first = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
    shapes = [it.input_shapes[first[it.name] :] for it in profile.events() if it.name in first]
    return sum(2 * left[0] * left[1] * right[1] for left, right, *_ in shapes)


@pytest.mark.parametrize(("name", "heads"), [("plain", 0), ("preference", 1)])
def test_the_plan_states_the_flops_that_it_adds(name, heads):
    model, one_head = Language(LOSSES[name][0]), 2 * batch()[0].numel() * 16 * VOCAB
    plain = flops_of(model)
    assert flops_of(compiled(model, TILED)) - plain == heads * one_head == recut.plans(model)[0].replay_flops


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize("length", [16, 256], ids=["4 tiles", "8 tiles"])
def test_bf16_is_no_further_from_fp32_than_it_was(compiler, length):
    exact = Language(head="biased").bfloat16().float()
    stock, model = copy.deepcopy(exact).bfloat16(), copy.deepcopy(exact).bfloat16()
    inputs = batch(length)
    for call in (exact, stock, compiled(model, TILED, compiler)):
        call(*inputs).backward()
    assert forms(model, "tile_loss") == [IN_FORWARD]
    assert worst_error(model, exact) <= 1.05 * worst_error(stock, exact)


def test_fp16_waits_for_the_loss_scale():
    def train(call, module):
        with torch.autocast("cpu", torch.float16):
            loss = call(*batch())
        (1024 * loss).backward()

    model = Language(lambda x, y: 1e-3 * cross_entropy(x, y))
    assert_matches(model, train, TILED, tolerance=2e-3)
    assert forms(model, "tile_loss") == [REPLAYED]


def tiles_under(options):
    torch.compiler.reset()
    compiled(model := Language(), options)(*batch(256)).backward()
    (plan,) = recut.plans(model)
    return plan, [int(it.split()[-2]) for name, _, it in plan.rewrites if name == "tile_loss"]


def test_a_budget_takes_no_more_tiles_than_it_needs():
    whole, none = tiles_under({"budget": 1 << 40})
    (_, few), (_, many) = (tiles_under({"budget": whole.peak_bytes // share}) for share in (2, 6))
    assert none == [] and few[0] < many[0]
    assert tiles_under({"policy": "per_block"})[1] == []
    with pytest.raises(recut.BudgetError):
        tiles_under({"budget": whole.peak_bytes // 6, "rewrites": "none"})


def test_a_loop_in_bf16_is_priced_in_bf16():
    def added_ns(dtype):
        torch.compiler.reset()
        model = Language(LOSSES["preference"][0]).to(dtype)
        compiled(model, TILED | {"hardware": "cpu"})(*batch(2048)).backward()
        return recut.plans(model)[0].replay_ns

    assert added_ns(torch.bfloat16) < added_ns(torch.float32)
