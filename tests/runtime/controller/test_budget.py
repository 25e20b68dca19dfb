"""A share of the device holds for the whole process, from the first step on. Peaks are the allocator's own count."""

import contextlib
import copy
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode

import recut
from benchmarks import meter
from recut.options import parse_options
from recut.runtime import progress
from recut.runtime.controller.share import controller_for
from tests.distributed.ranks import assert_passes
from tests.passes.rewrites.heads import Language, batch
from tests.support import Count, Residual, Stack, compiled, routed, worst_error

MIB = 2**20
WAYS = {"apply": lambda model, options: recut.apply(model, **options), "backend": compiled}
WRAPPERS = {"wrappers": lambda model, options: recut.apply(model, **options, capture=False)}
OPTIMIZERS = {
    "adamw": lambda weights: torch.optim.AdamW(weights, foreach=False),
    "sgd": lambda weights: torch.optim.SGD(weights, lr=1e-3),
}


def stack():
    return Stack(lambda: Residual(128), count=8)  # 4 MiB of weights


def held_bytes(model, optimizer, x):
    state = [tensor for own in optimizer.state.values() for tensor in own.values()]
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return sum(tensor.nbytes for tensor in (x, *model.parameters(), *gradients, *state))


def every_step_fits(way, name, microbatches):
    model, x, device_bytes = stack(), torch.randn(2048, 128), 48 * MIB
    call = (WAYS | WRAPPERS)[way](model, {"budget": "auto", "device_memory": device_bytes})
    optimizer, peaks = OPTIMIZERS[name](model.parameters()), []
    for _ in range(3):
        for _ in range(microbatches):
            peaks.append(held_bytes(model, optimizer, x) + meter.peak_of(lambda: call(x).backward()))
        optimizer.step()
        optimizer.zero_grad()
    assert max(peaks) <= device_bytes
    assert recut.plans(model)[-1].replay_flops and peaks[-1] >= 0.7 * device_bytes, peaks


def largest_is_planned_once(way):
    model, budget = stack(), 24 * MIB
    options = {"budget": budget, "largest": {"batch": 4, "seq": 512}}
    call = compiled(model, options, dynamic=True) if way == "backend" else (WAYS | WRAPPERS)[way](model, options)
    for shape in ((2, 100), (3, 300), (4, 512), (2, 64)):
        model.zero_grad()
        x = torch.randn(*shape, 128)
        with warnings.catch_warnings():
            warnings.simplefilter("error", recut.BudgetWarning)
            assert meter.peak_of(lambda x=x: call(x).backward()) <= budget
    assert len(recut.plans(model)) == 1


PEAKS = [("every_step_fits", way, *run) for way in WAYS for run in (("adamw", 1), ("sgd", 2))]
PEAKS += [("every_step_fits", way, "adamw", 3) for way in ("wrappers", "backend")]
PEAKS += [("largest_is_planned_once", way) for way in WAYS | WRAPPERS]


@pytest.mark.parametrize("case", PEAKS, ids=str)
def test_measured_peaks(case):
    assert_passes(__name__, PEAKS, case, ranks=1)


def ranks_with_different_devices_agree(way):
    model, inputs = routed(group=dist.group.WORLD, seed=dist.get_rank())
    reference = copy.deepcopy(model, {id(dist.group.WORLD): dist.group.WORLD})
    reference(*inputs).backward()
    call = WAYS[way](model, {"budget": "100%", "device_memory": 1 << 30 if dist.get_rank() else 1_060_000})
    for _ in range(3):
        model.zero_grad()
        call(*inputs).backward()
        assert worst_error(model, reference) < 1e-5
    assert dist.get_rank() or recut.plans(model)[-1].replay_flops


CASES = [("ranks_with_different_devices_agree", way) for way in WAYS]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)


@pytest.mark.parametrize("way", WAYS)
def test_a_refusal_is_an_out_of_memory_error_that_batch_size_finders_know(way):
    accelerate = pytest.importorskip("accelerate.utils.memory")
    lightning = pytest.importorskip("lightning.pytorch.utilities.memory")
    call, x = WAYS[way](stack(), {"budget": "auto", "device_memory": "12MiB"}), torch.randn(2048, 128)
    with pytest.raises(recut.BudgetError, match=r"The budget is 100% of 12 MiB, less .* resident") as refusal:
        for _ in range(2):
            call(x).backward()
    error = pickle.loads(pickle.dumps(copy.copy(refusal.value)))
    assert isinstance(error, torch.OutOfMemoryError) and error.minimum_bytes == refusal.value.minimum_bytes
    assert accelerate.should_reduce_batch_size(error) and lightning.is_oom_error(error)
    assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize("ending", ["backward", "dropped", "error", "error in backward"])
def test_the_trace_of_allocations_ends_with_the_step(ending):
    model = recut.apply(stack(), budget="auto", device_memory="8GiB", capture=False)
    with contextlib.suppress(RuntimeError, ZeroDivisionError):
        loss = model(torch.randn(8, 7 if ending == "error" else 128))
        assert torch.autograd._profiler_enabled()
        if ending == "error in backward":
            model.blocks[0].up.weight.register_hook(lambda _: 1 / 0)
        if ending == "dropped":
            del loss
        else:
            loss.backward()
    assert not torch.autograd._profiler_enabled()


def shared(model=None, device="8GiB"):
    return recut.apply(model or stack(), budget="auto", device_memory=device, capture=False)


class Nested(torch.optim.SGD):
    """It steps through another optimizer, as ZeroRedundancyOptimizer does."""

    def __init__(self, weights):
        super().__init__(weights := list(weights))
        self.inner = torch.optim.Adam(weights)

    def step(self):
        self.inner.step()


@pytest.mark.parametrize("is_in_backward", [False, True])
def test_an_unusual_optimizer_leaves_no_trace_running(is_in_backward):
    model = shared()
    optimizer = Nested(model.blocks[-1].parameters())
    if is_in_backward:
        model.blocks[0].up.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    for _ in range(5):
        model(torch.randn(8, 128)).backward()
        if not is_in_backward:
            optimizer.step()
        assert not torch.autograd._profiler_enabled()


def test_remove_ends_a_trace():
    loss = (model := shared())(torch.randn(8, 128))
    recut.remove(model)
    assert loss.requires_grad and not torch.autograd._profiler_enabled()


def test_a_model_evaluates_where_a_share_means_nothing():
    model = Language()
    with torch.no_grad():
        expected = model(*batch())
        assert recut.apply(model, budget="auto")(*batch()) == expected


@pytest.mark.filterwarnings("ignore::recut.BudgetWarning")
def test_gradients_that_never_come_refuse_no_job():
    model = stack()
    model.unused = nn.Parameter(torch.zeros(4 * MIB))
    shared(model, "32MiB")
    for _ in range(3):
        model(torch.randn(8, 128)).backward()
    assert model.unused.grad is None


def test_a_warning_that_is_an_error_is_raised_by_the_next_call():
    model, x = shared(device="24MiB"), torch.randn(8, 128)
    with warnings.catch_warnings():
        warnings.simplefilter("error", recut.BudgetWarning)
        (model(x) + torch.ones(8 * MIB).sum()).backward()
        with pytest.raises(recut.BudgetWarning, match="in a step"):
            model(x)


def test_uncompiled_calls_are_measured_after_one_that_was_a_whole_graph():
    model, x = shared(), torch.randn(8, 128)
    for call in (compiled(model), model, model):
        with Count() if call is model else contextlib.nullcontext() as count:
            call(x).backward()
    assert count.ops["tanh"] == 8


def test_a_users_profiler_keeps_its_events_and_the_step_is_measured_after_it():
    model, x = recut.apply(stack(), budget="auto", device_memory="8GiB", capture=False), torch.randn(8, 128)
    with torch.profiler.profile() as profile:
        for _ in range(2):
            model(x).backward()
    assert any(event.name == "aten::tanh" for event in profile.events())
    tanhs = []
    for _ in range(2):
        with Count() as count:
            model(x).backward()
        tanhs.append(count.ops["tanh"])
    assert tanhs == [16, 8]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "auto"}, "device_memory"),
        ({"budget": "120%"}, "up to 100%"),
        ({"budget": "0%"}, "above 0%"),
        ({"budget": "1GiB", "device_memory": "8GiB"}, 'budget="auto"'),
        ({"budget": "auto", "device_memory": "8G"}, "GiB"),
        ({"budget": "min", "largest": {"sequence": 8}}, "Did you mean 'seq'"),
        ({"budget": "min", "largest": {"seq": 0}}, "positive"),
        ({"largest": {"seq": 8}}, "add a budget"),
    ],
    ids=str,
)
def test_wrong_options_say_what_to_change(options, message, way):
    with pytest.raises(ValueError, match=message):
        WAYS[way](stack(), options)(torch.randn(8, 128))


def test_a_share_is_refused_for_a_model_on_several_gpus():
    with FakeTensorMode():
        weights = [nn.Parameter(torch.empty(8, device=f"cuda:{index}"), requires_grad=False) for index in range(2)]
    with pytest.raises(ValueError, match="the model is on several"):
        controller_for(parse_options({"budget": "auto", "device_memory": "1GiB"})).begin_batch(weights)


def test_the_options_survive_pickling():
    options = {"budget": "62.5%", "device_memory": "1GiB", "largest": {"seq": 9}, "outputs": [0], "rewrites": "none"}
    model = pickle.loads(pickle.dumps(recut.apply(stack(), **options)))
    model(torch.randn(2, 8, 128)).backward()
    assert 0 < recut.plans(model)[-1].budget_bytes < 640 * MIB


def test_slow_work_is_noted_until_it_ends(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_PATIENCE_S", 0.01)
    noted = ""
    with progress.noting_if_slow("planning"):
        while not noted:
            noted = capsys.readouterr().err
    assert noted.startswith("recut: planning")
