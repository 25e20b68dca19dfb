"""A budget that wrappers hold. test_peaks.py measures the peaks; these are its decisions."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import recut
from recut.dumps.load import load, survey
from tests.backend.test_faults import batch
from tests.offline.support import answer
from tests.offline.support import recut as command
from tests.passes.rewrites.experts import COMBINES, Routed
from tests.runtime.paths import assert_same, compile_blocks, held_bytes
from tests.support import Count, Residual, Stack, compiled, worst_error


def test_larger_inputs_are_learned_again_and_smaller_ones_are_not():
    model, kept = recut.apply(Stack(Residual), budget="1GiB"), []
    for rows in (256, 256, 128, 512, 512):
        x = batch(rows)
        held, loss = held_bytes(lambda x=x: model(x))
        loss.backward()
        kept.append(held > 10 * x.nbytes)
    assert kept == [False, True, True, False, True]
    assert len(recut.plans(model)) == 2


@pytest.mark.parametrize("looks", [[0], [0, 1, 2, 3]], ids=["once", "before each step"])
def test_a_kept_output_that_gets_no_backward_does_not_hold_up_the_plan(looks):
    reference = copy.deepcopy(model := Stack(Residual))
    recut.apply(model, budget="1GiB")
    kept, matmuls = [], []
    for step in range(4):
        kept += [model(batch())] if step in looks else []
        for module in (model, reference):
            with Count() as count:
                module(batch()).backward()
            matmuls.append(count.matmuls)
    assert matmuls[0] > matmuls[1] and matmuls[2::2] == matmuls[3::2]
    kept[0].backward()
    reference(batch()).backward()
    assert_same(model, reference)


def test_growth_that_the_inputs_do_not_show_is_reported():
    class Repeats(Stack):
        def forward(self, x, times):
            return super().forward(x.repeat(times, 1))

    model = recut.apply(Repeats(Residual), budget="1GiB")
    model(batch(), 1).backward()
    with pytest.warns(recut.BudgetWarning, match=r"blocks\.0 was given more"):
        model(batch(), 2).backward()
    model(batch(), 2).backward()
    assert recut.plans(model)[-1].saved_bytes > 2 * 15 * batch().nbytes


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_compiled_block_warns_of_a_size_that_is_more_than_was_assumed(is_recorded):
    class Repeats(Residual):
        def forward(self, x):
            torch._check((count := self.count.sum().item()) > 0)
            return super().forward(x) + self.up(x[torch.arange(count) % len(x)]).tanh().sum(0)[:16] / 256

    def step(module, count):
        for block in module.blocks:
            block.count = torch.tensor([count])
        module(batch()).backward()

    model = Stack(Repeats)
    reference, counts = copy.deepcopy(model), [] if is_recorded else [100, 100]
    for block in recut.apply(model, budget="1GiB").blocks:
        block.compile(backend="recut", options={"compiler": "eager"}, fullgraph=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", recut.BudgetWarning)
        for count in counts:
            step(model, count)
    with pytest.warns(recut.BudgetWarning, match="data-dependent size took"):
        step(model, 5000)
    for count in (*counts, 5000):
        step(reference, count)
    assert_same(model, reference)


def test_the_plan_counts_the_replayed_work():
    model = recut.apply(Stack(Residual), budget="min")
    model(batch()).backward()
    assert recut.plans(model)[-1].replay_flops == 3 * (2 * 256 * 16 * 64)  # a replay stops before the second matmul


def test_a_model_with_no_blocks_is_still_held_to_its_budget():
    with pytest.raises(recut.BudgetError, match="lowest peak"):
        recut.apply(nn.Linear(16, 16), budget=1000)(batch())


def test_in_one_graph_the_planner_holds_the_budget():
    model = recut.apply(Stack(Residual), budget="min")
    step = compiled(model, fullgraph=False)
    for _ in range(2):
        step(batch()).backward()
    (plan,) = recut.plans(model)
    assert not plan.regions
    assert any("mm" in tensor.op for tensor in plan.replayed)


def test_a_graph_that_ends_at_a_break_does_not_take_the_budget_for_itself():
    class Growing(Stack):
        def forward(self, x, times):
            return super().forward(x) + x.repeat(times, 1).mean()

    model = recut.apply(compile_blocks(Growing(Residual), broken=True), budget="1MiB")
    for _ in range(2):
        model(batch(), 1).backward()
    *graphs, step = recut.plans(model)
    assert graphs and not step.regions
    assert [plan.budget_bytes for plan in graphs] == [None] * len(graphs)
    with pytest.warns(recut.BudgetWarning, match="larger than those that were recorded"):  # it is still watched
        model(batch(), 100).backward()


def test_another_backend_in_one_graph_cannot_hold_a_budget():
    model = recut.apply(Stack(Residual), budget="min")
    with pytest.raises(Exception, match="Compile without fullgraph"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(batch())


def roomy_budgets(model, x, shares):
    """Budgets between the lowest peak and that of no recompute."""
    peaks = []
    for budget in ("min", "1GiB"):
        recut.apply(model, budget=budget)(x).backward()
        peaks.append(recut.plans(model)[-1].peak_bytes)
    model.zero_grad()
    return [int(peaks[0] + share * (peaks[1] - peaks[0])) for share in shares]


class Gated(nn.Module):
    """Its matmul's result is a small share of what it saves, so a wrapper does well to keep that."""

    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(16, 1024), nn.Linear(1024, 16)

    def forward(self, x):
        return x + self.narrow(self.wide(x).tanh().sin()).tanh()


def test_a_wrapper_keeps_the_results_that_its_plan_chose():
    model, x = Stack(Gated), batch()
    reference = copy.deepcopy(model)
    recut.apply(model, budget=roomy_budgets(model, x, [0.1])[0])
    matmuls = []
    for module in (model, model, reference, reference):
        with Count() as count:
            module(x).backward()
        matmuls.append(count.matmuls)
    assert_same(model, reference)
    assert len(recut.plans(model)[-1].regions) == 2
    assert [it - matmuls[-1] for it in matmuls[:2]] == [6, 2]


def test_like_blocks_compile_one_variant_for_each_choice():
    model, x = compile_blocks(Stack(Gated, count=8), broken=False), batch()
    reference = Stack(Gated, count=8)
    reference.load_state_dict(model.state_dict())
    recut.apply(model, budget=roomy_budgets(model, x, [0.5])[0])
    before = counters["aot_autograd"]["total"]
    for module in (model, model, reference, reference):
        module(x).backward()
    assert_same(model, reference)
    step = recut.plans(model)[-1]
    assert step.replayed and not step.regions
    assert 0 < counters["aot_autograd"]["total"] - before < 6


def test_a_block_with_symbolic_sizes_is_compiled_again_for_its_schedule():
    """A later trace has fewer checks on sizes, and so numbers its nodes differently."""
    reference = copy.deepcopy(model := Stack(lambda: Routed(COMBINES["squashed"][0]), count=2))
    for block in recut.apply(model, budget="1GiB", rewrites="none").blocks:
        block.compile(backend="recut", options={"compiler": "inductor"}, fullgraph=True, dynamic=True)
    for x in (torch.randn(400, 16) for _ in range(3)):
        torch.autograd.backward([model(x), reference(x)])
    assert worst_error(model, reference) < 1e-4


def test_a_block_that_reads_a_scalar_input_is_compiled_again_for_its_schedule():
    class Truncates(Residual):
        length = torch.tensor(100)

        def forward(self, x):
            torch._check((length := self.length.item()) > 0)
            return super().forward(x) + self.up(x[torch.arange(length)]).tanh().sum(0)[:16] / 256

    model = Stack(Truncates)
    reference = copy.deepcopy(model)
    for block in recut.apply(model, budget="1GiB").blocks:
        block.compile(backend="recut", options={"compiler": "eager"}, fullgraph=True)
    for module in (model, model, reference, reference):
        module(batch()).backward()
    assert_same(model, reference)


@pytest.mark.parametrize("compiles", [False, True])
def test_packing_is_weighed_against_replay(compiles):
    model, x = Stack(lambda: Residual(256), count=6), torch.randn(2048, 256)
    reference = copy.deepcopy(model)
    (budget,), flops = roomy_budgets(compile_blocks(model, broken=False) if compiles else model, x, [0.4]), []
    for options in ({}, {"save_format": "mxfp8"}):
        recut.apply(model, budget=budget, hardware="a100", **options)
        for _ in range(2):
            model.zero_grad()
            model(x).backward()
        flops.append(recut.plans(model)[-1].replay_flops)
    reference(x).backward()
    assert any(tensor.packed for tensor in recut.plans(model)[-1].saved)
    assert flops[1] < flops[0] and 0 < worst_error(model, reference) < 0.1


def test_many_microbatches_in_flight_make_a_chunk():
    model, x = Stack(Residual, count=8), batch()
    reference = copy.deepcopy(model)
    recut.apply(model, budget="min", in_flight=16)
    for module in (model, reference):
        module(x).backward()
        held, loss = held_bytes(lambda module=module: module(x))
        loss.backward()
        assert (held < 2 * x.nbytes) == (module is model)
    assert_same(model, reference)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_recorded_step_is_dumped_for_the_offline_commands(tmp_path, compiles):
    model, x = compile_blocks(Stack(Gated), broken=False) if compiles else Stack(Gated), batch()
    low, high = roomy_budgets(model, x, [0.1, 0.9])
    recut.apply(model, budget=low, dump=tmp_path)(x).backward()
    (path,) = [it.path for it in survey(tmp_path) if load(it.path).graph.blocks]
    plan = recut.plans(model)[-1]
    assert load(path).plan == plan
    assert answer("inspect", path)["peak_bytes"] == answer("plan", path)["peak_bytes"] == plan.peak_bytes
    assert answer("plan", path, "--budget", high)["replay_ns"] < plan.replay_ns
    assert answer("plan", path, "--compare")
    command("report", path, "--output", tmp_path / "report.html")
    assert "blocks.1" in (tmp_path / "report.html").read_text()


def test_an_edit_to_the_options_dict_reaches_the_next_compile():
    model, options = Stack(Gated), {"budget": "1GiB", "compiler": "eager"}
    for options["budget"] in ("1GiB", "min"):
        torch.compile(model, backend="recut", options=options)(batch()).backward()
    assert [bool(plan.replayed) for plan in recut.plans(model)] == [False, True]


def test_a_budget_is_not_lost_past_the_recompile_limit():
    call = compiled(Stack(Residual, count=1), {"budget": "1GiB"}, dynamic=False, fullgraph=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        for rows in (8, 9):
            call(batch(rows)).backward()
        with pytest.raises(Exception, match="recompile"):
            call(batch(10))


def test_a_plan_cache_that_cannot_be_written_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "recut").touch()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    compiled(model := Stack(Residual), {"budget": "min"})(batch()).backward()
    assert recut.plans(model)[0].replayed


def test_a_backward_that_creates_a_graph_takes_the_lowest_peak():
    model, x = recut.apply(Stack(Gated), budget="1GiB"), batch().requires_grad_()
    model(x).backward()
    assert not recut.plans(model)[-1].regions
    with pytest.warns(recut.BudgetWarning, match="creates a graph"):
        torch.autograd.grad(model(x), x, create_graph=True)[0].square().sum().backward()
    assert len(recut.plans(model)[-1].regions) == 3


class Differentiating(Gated):
    def forward(self, x):
        hidden = super().forward(x)
        return hidden + torch.autograd.grad(hidden.sum(), self.narrow.bias, retain_graph=True)[0] / 256


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = Gated(), Gated()

    def forward(self, x):
        return self.left(x[0]).topk(16)[0], self.right(x[1]).topk(16)[0]


class Towers(Stack):
    def forward(self, x):
        pair = x, x
        for block in self.blocks:
            pair = block(pair)
        return [it.square().mean() for it in pair]


@pytest.mark.parametrize("build", [lambda: Stack(Differentiating), lambda: Towers(TwoBranches)], ids=["inner", "two"])
def test_a_block_that_is_replayed_twice_does_not_run_out_of_kept_results(build):
    def step(module):
        result = module(batch())
        for loss in result if isinstance(result, list) else [result]:
            loss.backward()

    model = build()
    reference = copy.deepcopy(model)
    step(recut.apply(model, budget="min"))
    recut.apply(model, budget=int(1.2 * recut.plans(model)[-1].peak_bytes))
    model.zero_grad()
    for module in (model, model, reference, reference):
        step(module)
    assert any("mm" in tensor.op for tensor in recut.plans(model)[-1].saved)
    assert_same(model, reference)


def test_a_compiled_variant_is_not_taken_for_growth():
    model, x = compile_blocks(Stack(Gated, count=4), broken=False), batch()
    for budget in roomy_budgets(model, x, [0.5, 0.8]):
        recut.apply(model, budget=budget)(x).backward()
        recut.apply(model, budget=recut.plans(model)[-1].peak_bytes)(x).backward()
        with warnings.catch_warnings():
            warnings.simplefilter("error", recut.BudgetWarning)
            model(x).backward()
        assert not recut.plans(model)[-1].regions
