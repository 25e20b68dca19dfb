"""TRL, Lightning and Accelerate, each against itself with no recompute."""

import contextlib
import functools
import gc
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import recut
from benchmarks import meter
from examples.stacks.common import SHAPE, worst_error
from tests.distributed.ranks import in_processes
from tests.support import Count

trl = pytest.importorskip("trl")
pytest.importorskip("lightning")

from accelerate.state import AcceleratorState, GradientState  # noqa: E402
from lightning.pytorch.loops.optimization.automatic import Closure  # noqa: E402

from examples.stacks import accelerate_loop, fine_tuning, lightning_module, trl_dpo, trl_sft  # noqa: E402


@dataclass(frozen=True)
class Example:
    train: Callable
    step: tuple[object, str]  # the owner and the name of what runs one microbatch's forward and backward


EXAMPLES = {
    "sft": Example(trl_sft.train, (trl.SFTTrainer, "training_step")),
    "dpo": Example(trl_dpo.train, (trl.DPOTrainer, "training_step")),
    "dpo_lora": Example(functools.partial(trl_dpo.train, lora=True), (trl.DPOTrainer, "training_step")),
    "lightning": Example(lightning_module.train, (Closure, "closure")),
    "accelerate": Example(accelerate_loop.train, (accelerate_loop, "forward_and_backward")),
}
each_example = pytest.mark.parametrize("name", EXAMPLES)
WRAPPED = {"policy": "per_block", "capture": False}
each_wrapper = pytest.mark.parametrize("options", [WRAPPED, {"budget": "min", "capture": False}], ids=str)


@dataclass(frozen=True)
class Training:
    history: list  # losses, gradients and the final weights
    readings: list  # one for each microbatch
    plans: list


@contextlib.contextmanager
def own_accelerate_state():
    """Accelerate keeps its precision for the whole process, and refuses a second one."""

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    with mock.patch.dict(os.environ), contextlib.ExitStack() as stack:
        reset()
        stack.callback(reset)
        yield


def run(name, measure, **options):
    """Trains an example, under recut if there are options. `measure` calls each microbatch and returns a reading."""
    example, readings, models = EXAMPLES[name], [], []
    step = getattr(*example.step)

    def measured_step(*args, **kwargs):
        results = []
        readings.append(measure(lambda: results.append(step(*args, **kwargs))))
        return results.pop()

    def prepare(model):
        models.append(model)
        return recut.apply(model, **options) if options else model

    with own_accelerate_state(), mock.patch.object(*example.step, measured_step):
        history = example.train(prepare)
    assert len(readings) == fine_tuning.ROWS // fine_tuning.MICROBATCH
    return Training(history, readings, recut.plans(models[0]))


def matmuls_of(step):
    with Count() as count:
        step()
    return count.matmuls


@functools.cache
def counted(name, **options):
    return run(name, matmuls_of, **options)


def added_matmuls(name, **options):
    """For each microbatch."""
    pairs = zip(counted(name, **options).readings, counted(name).readings, strict=True)
    return [ours - plain for ours, plain in pairs]


@each_example
@each_wrapper
def test_wrappers_give_the_same_losses_gradients_and_final_weights(name, options):
    expected = counted(name).history
    assert sum("loss" in entry for entry in expected) > 1
    torch.testing.assert_close(counted(name, **options).history, expected, rtol=0, atol=0)


@each_example
def test_so_do_captured_blocks(name):
    """A graph may add a tensor's gradients in another order, which BF16 rounds."""
    training = counted(name, budget="1GiB")
    assert training.plans and not training.plans[-1].notes, training.plans[-1].notes
    assert worst_error(training.history, counted(name).history) <= 2e-2


@each_example
@each_wrapper
def test_every_microbatch_replays(name, options):
    # A layer's attention has four projections. The lowest peak may leave the last layer alone.
    layers = fine_tuning.LAYERS if "policy" in options else fine_tuning.LAYERS - 1
    assert min(added_matmuls(name, **options)) >= 4 * layers


@each_example
def test_a_roomy_budget_replays_only_until_it_has_a_plan(name):
    added = added_matmuls(name, budget="1GiB")
    # In an FP32 graph, transformers calls a grouped matmul of its own, whose backward counts as one product for two.
    assert added[0] > 0 and set(added[fine_tuning.ACCUMULATION :]) <= {0, -2 * fine_tuning.LAYERS}, added
    assert counted(name, budget="1GiB").plans[-1].replay_flops == 0


@dataclass(frozen=True)
class Peaks:
    """Measured bytes. The budget is halfway between the other two bounds."""

    floor: int  # with every block replayed
    ceiling: int  # with no recompute
    budget: int
    microbatches: list[int]  # under that budget
    plans: list


CAPTURED_PEAKS = "sft", "dpo_lora"  # the others measure wrappers


def measure_peaks(name):
    floor, ceiling = (max(run(name, meter.peak_of, **options).readings) for options in (WRAPPED, {}))
    budget = (floor + ceiling) // 2
    training = run(name, meter.peak_of, budget=budget, capture=name in CAPTURED_PEAKS)
    return Peaks(floor, ceiling, budget, training.readings, training.plans)


def measure_all_peaks():
    """Each example's peaks, or its traceback. They share a process, because the imports take longer than they do."""
    # TRL scores tokens in a buffer as wide as 32,768 words whatever the vocabulary, which would dwarf this model.
    trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = SHAPE.vocab
    results = {}
    for name in EXAMPLES:
        gc.freeze()  # or the meter's collection before each microbatch walks every imported library
        try:
            results[name] = measure_peaks(name)
        except Exception:
            results[name] = traceback.format_exc()
    return results


@pytest.fixture(scope="module")
def all_peaks():
    return in_processes(measure_all_peaks, ranks=1)[0]


@each_example
def test_every_microbatch_peaks_within_a_budget(name, all_peaks):
    peaks = all_peaks[name]
    assert isinstance(peaks, Peaks), peaks
    assert 0 < 1.5 * peaks.floor < peaks.ceiling
    assert max(peaks.microbatches) <= peaks.budget
    # Replaying every block would fit too, without a look at the budget.
    assert peaks.plans, "the budget was never planned"
    assert peaks.plans[-1].peak_bytes <= peaks.budget
    if name in CAPTURED_PEAKS:
        assert peaks.floor < peaks.plans[-1].peak_bytes and peaks.plans[-1].replayed
    else:
        assert 0 < len(peaks.plans[-1].regions) < fine_tuning.LAYERS
