"""A budget that no single graph holds. test_peaks.py measures the peaks; these are its decisions."""

import copy
import json
import warnings

import pytest
import torch
from torch import nn

import recut
from recut.dumps.load import load
from tests.backend.test_faults import batch
from tests.offline.support import answer
from tests.offline.support import recut as command
from tests.passes.rewrites.experts import COMBINES, Routed
from tests.runtime.paths import assert_same, compile_blocks, held_bytes
from tests.support import Count, Residual, Stack, compiled, worst_error

both_ways = pytest.mark.parametrize("capture", [True, False], ids=["captured", "wrapped"])


@both_ways
def test_only_inputs_over_twice_as_large_are_learned_again(capture):
    model, kept = recut.apply(Stack(Residual), budget="1GiB", capture=capture), []
    for rows in (256, 256, 128, 512, 768, 768):
        x = batch(rows)
        held, loss = held_bytes(lambda x=x: model(x))
        loss.backward()
        kept.append(held > 10 * x.nbytes)
    assert kept == [False, True, True, True, False, True]
    assert len(recut.plans(model)) == 2


@pytest.mark.parametrize("looks", [[0], [0, 1, 2, 3]], ids=["once", "before each step"])
def test_a_kept_output_that_gets_no_backward_does_not_hold_up_the_plan(looks):
    reference = copy.deepcopy(model := Stack(Residual))
    recut.apply(model, budget="1GiB", capture=len(looks) == 1)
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


class Repeating(Stack):
    def forward(self, x, times):
        return super().forward(x.repeat(times, 1))


def test_captured_blocks_take_growth_that_the_inputs_do_not_show_until_the_budget_is_spent():
    model = recut.apply(Repeating(Residual), budget="4MiB")
    model(batch(), 1).backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error", recut.BudgetWarning)
        held, loss = held_bytes(lambda: model(batch(), 3))
        loss.backward()
    assert held > 3 * 10 * batch().nbytes  # nothing is replayed
    with pytest.warns(recut.BudgetWarning, match="larger than those that were recorded"):
        model(batch(), 64).backward()


def test_wrappers_report_growth_that_the_inputs_do_not_show():
    model = recut.apply(Repeating(Residual), budget="1GiB", capture=False)
    model(batch(), 1).backward()
    with pytest.warns(recut.BudgetWarning, match=r"blocks\.0 was given more"):
        model(batch(), 2).backward()
    model(batch(), 2).backward()
    assert recut.plans(model)[-1].saved_bytes > 2 * 15 * batch().nbytes


def test_a_captured_block_warns_of_a_size_that_is_more_than_was_assumed():
    class Repeats(Residual):
        def forward(self, x):
            torch._check((count := self.count.sum().item()) > 0)
            return super().forward(x) + self.up(x[torch.arange(count) % len(x)]).tanh().sum(0)[:16] / 256

    def step(module, count):
        for block in module.blocks:
            block.count = torch.tensor([count])
        module(batch()).backward()

    reference = copy.deepcopy(model := Stack(Repeats))
    recut.apply(model, budget="16MiB")
    with warnings.catch_warnings():
        warnings.simplefilter("error", recut.BudgetWarning)
        for count in (100, 100):
            step(model, count)
    with pytest.warns(recut.BudgetWarning, match="data-dependent size took"):
        step(model, 5000)
    step(model, 5000)  # it is recorded, and the plan allows for its size
    assert recut.plans(model)[-1].peak_bytes > 5000 * 64 * 4
    with pytest.warns(recut.BudgetWarning, match="larger than those that were recorded"):
        step(model, 100_000)
    for count in (100, 100, 5000, 5000, 100_000):
        step(reference, count)
    assert_same(model, reference)


def test_the_plan_counts_the_replayed_work():
    model = recut.apply(Stack(Residual), budget="min", capture=False)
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
            return (super().forward(x) * x.repeat(times, 1)).mean()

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
    """Budgets between the lowest peak of wrappers and that of no recompute."""
    peaks = []
    for budget in ("min", "1GiB"):
        recut.apply(model, budget=budget, capture=False)(x).backward()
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
    recut.apply(model, budget=roomy_budgets(model, x, [0.1])[0], capture=False)
    matmuls = []
    for module in (model, model, reference, reference):
        with Count() as count:
            module(x).backward()
        matmuls.append(count.matmuls)
    assert_same(model, reference)
    assert len(recut.plans(model)[-1].regions) == 2
    assert [count - matmuls[-1] for count in matmuls[:2]] == [6, 2]


def test_inductor_compiles_a_block_with_symbolic_sizes_for_each_schedule():
    reference = copy.deepcopy(model := Stack(lambda: Routed(COMBINES["squashed"][0]), count=2))
    for block in recut.apply(model, budget="1GiB", rewrites="none").blocks:
        block.compile(backend="recut", options={"compiler": "inductor"}, fullgraph=True, dynamic=True)
    for x in (torch.randn(rows, 16, requires_grad=True) for rows in (400, 400, 300)):
        torch.autograd.backward([model(x), reference(x)])
    assert worst_error(model, reference) < 1e-4
    (plan,) = recut.plans(model)
    assert not plan.regions and not plan.notes and not plan.replay_flops


def test_a_block_that_reads_a_scalar_input_runs_each_schedule():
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


@both_ways
def test_packing_is_weighed_against_replay(capture):
    width, count, rows, share = (256, 6, 2048, 0.4) if capture else (512, 4, 1024, 0.3)  # a wrapper costs host time
    model, x = Stack(lambda: Residual(width), count), torch.randn(rows, width, requires_grad=True)
    reference = copy.deepcopy(model)
    (budget,), flops = roomy_budgets(model, x, [share]), []
    for options in ({}, {"save_format": "mxfp8"}):
        recut.apply(model, budget=budget, hardware="a100", capture=capture, **options)
        for _ in range(2 if options else 1):
            model.zero_grad()
            model(x).backward()
        flops.append(recut.plans(model)[-1].replay_flops)
    reference(x).backward()
    assert any(tensor.packed for tensor in recut.plans(model)[-1].saved)
    assert flops[1] < flops[0] and 0 < worst_error(model, reference) < 0.1


def test_a_captured_block_packs_nothing_whose_width_is_the_length():
    class Scores(torch.nn.Linear):
        def forward(self, x):
            queries = super().forward(x)
            return x + (queries @ queries.mT).tanh() @ x

    model, x = Stack(lambda: Scores(200, 200), count=16), torch.randn(512, 200, requires_grad=True)
    recut.apply(model, budget="24MiB", save_format="mxfp8", rewrites="none")
    for _ in range(2):
        model(x).backward()
    plan = recut.plans(model)[-1]
    assert plan.replayed and not any(tensor.packed for tensor in plan.saved)


def test_many_microbatches_in_flight_make_a_chunk_of_wrappers():
    model, x = Stack(Residual, count=8), batch()
    reference = copy.deepcopy(model)
    recut.apply(model, budget="min", in_flight=16, capture=False)
    for module in (model, reference):
        module(x).backward()
        held, loss = held_bytes(lambda module=module: module(x))
        loss.backward()
        assert (held < 2 * x.nbytes) == (module is model)
    assert_same(model, reference)


@both_ways
def test_a_recorded_step_is_dumped_for_the_offline_commands(tmp_path, capture):
    model, x = Stack(Gated), batch().requires_grad_()
    low, high = roomy_budgets(model, x, [0.1, 0.9])
    recut.apply(model, budget=low // 2 if capture else low, dump=tmp_path, capture=capture)(x).backward()
    (path,), plan = tmp_path.iterdir(), recut.plans(model)[-1]
    assert load(path).plan == plan and bool(plan.rewrites) == capture
    assert [block.is_compiled for block in load(path).graph.blocks] == [capture] * 3
    assert answer("inspect", path)["peak_bytes"] == answer("plan", path)["peak_bytes"] == plan.peak_bytes
    assert answer("plan", path, "--budget", high)["replay_ns"] < plan.replay_ns
    assert answer("plan", path, "--compare")
    command("report", path, "--output", tmp_path / "report.html")
    assert "blocks.1" in (tmp_path / "report.html").read_text()
    if capture:
        document = json.loads(path.read_text())
        document["graph"]["blocks"][0]["is_compiled"] = False
        path.write_text(json.dumps(document))
        with pytest.raises(ValueError, match="lies outside its captured blocks"):
            load(path)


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


@both_ways
def test_a_backward_that_creates_a_graph_takes_the_lowest_peak(capture):
    model, x = recut.apply(Stack(Gated), budget="1GiB", capture=capture), batch().requires_grad_()
    model(x).backward()
    assert not recut.plans(model)[-1].regions
    with pytest.warns(recut.BudgetWarning, match="creates a graph"):
        torch.autograd.grad(model(x), x, create_graph=True)[0].square().sum().backward()
    for _ in range(2 if capture else 0):  # the blocks now have wrappers, so the step is recorded again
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
        return [tower.square().mean() for tower in pair]


@pytest.mark.parametrize("build", [lambda: Stack(Differentiating), lambda: Towers(TwoBranches)], ids=["inner", "two"])
def test_a_block_that_is_replayed_twice_does_not_run_out_of_kept_results(build):
    def step(module):
        result = module(batch())
        for loss in result if isinstance(result, list) else [result]:
            loss.backward()

    model = build()
    reference = copy.deepcopy(model)
    step(recut.apply(model, budget="min", capture=False))
    recut.apply(model, budget=int(1.2 * recut.plans(model)[-1].peak_bytes), capture=False)
    model.zero_grad()
    for module in (model, model, reference, reference):
        step(module)
    assert any("mm" in tensor.op for tensor in recut.plans(model)[-1].saved)
    assert_same(model, reference)


def test_a_plan_with_no_slack_does_not_take_its_own_step_for_growth():
    model, x = Stack(Gated, count=4), batch().requires_grad_()
    recut.apply(model, budget=roomy_budgets(model, x, [0.5])[0])(x).backward()
    recut.apply(model, budget=recut.plans(model)[-1].peak_bytes)(x).backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error", recut.BudgetWarning)
        model(x).backward()
    assert not recut.plans(model)[-1].regions
