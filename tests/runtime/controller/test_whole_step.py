"""A share covers what runs outside the model. Each case has a process of its own, whose tensors the meter counts."""

import contextlib
import gc
import io
import re
import warnings

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import recut
from benchmarks import meter
from tests.distributed.ranks import assert_passes
from tests.passes.rewrites.heads import Language, batch, cross_entropy
from tests.support import Residual, Stack, compiled

MIB = 2**20
WAYS = {"apply": lambda model, options: recut.apply(model, **options), "backend": compiled}
UNDER_DDP = {"ddp": lambda model, options: DistributedDataParallel(recut.apply(model, **options))}


class Backbone(Stack):
    def __init__(self):
        super().__init__(lambda: Residual(128), count=8)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def wide_loss(hidden):
    return hidden.repeat(1, 8).log_softmax(-1).mean()


def with_a_teacher(hidden):
    with torch.no_grad():
        target = hidden.repeat(1, 12).sin().view(len(hidden), 12, -1).mean(1)
    return (hidden - target).square().mean()


def held_through_backward(hidden):
    loss = hidden.square().mean()
    loss.kept = torch.ones(4 * MIB)
    return loss


LOSSES = {loss.__name__: loss for loss in (wide_loss, with_a_teacher, held_through_backward)}


class Job:
    """Trains a step at a time. `peaks` are of all the process's tensors."""

    def __init__(self, way, device_bytes, loss=wide_loss, optimizer=torch.optim.AdamW):
        gc.collect()
        self.model, self.loss, self.peaks = Backbone(), loss, []
        options = {"budget": "auto", "device_memory": device_bytes} if device_bytes else {"budget": "min"}
        self.call = (WAYS | UNDER_DDP)[way](self.model, options)
        self.optimizer, self.x = optimizer(self.model.parameters()), torch.randn(2048, 128)

    def _step(self):
        self.loss(self.call(self.x)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps):
        for _ in range(steps):
            self.peaks.append(meter.live_bytes() + meter.peak_of(self._step))
        return self


@contextlib.contextmanager
def no_budget_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [str(one.message) for one in caught if one.category is recut.BudgetWarning] == []


def an_outer_loss_is_counted_and_the_rest_is_spent(way, name):
    with no_budget_warning():
        job = Job(way, 64 * MIB, LOSSES[name]).train(4)
    assert max(job.peaks) <= 64 * MIB and job.peaks[-1] > job.peaks[0] + 8 * MIB, job.peaks
    assert recut.plans(job.model)[-1].replay_flops


def room_is_given_back_when_the_job_grows(way):
    job = Job(way, 80 * MIB).train(3)
    ballast = torch.ones(4 * MIB)
    assert job.peaks[-1] + ballast.nbytes > 80 * MIB
    assert max(job.train(2).peaks) <= 80 * MIB


def a_job_within_the_margin_is_warned_and_not_refused(way):
    lowest_bytes = max(Job(way, None).train(3).peaks)
    torch.compiler.reset()
    with pytest.warns(recut.BudgetWarning, match="in a step, where their share is"):
        Job(way, int(1.05 * lowest_bytes)).train(3)


class Hungry(torch.optim.SGD):
    def step(self):
        torch.ones(32 * MIB)


def an_optimizer_that_exceeds_the_share_is_named():
    with pytest.warns(recut.BudgetWarning, match="between two steps"):
        Job("apply", 80 * MIB, optimizer=Hungry).train(2)


def one_line_says_what_was_measured(way):
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        job = Job(way, 64 * MIB).train(7)
    (peak,) = re.findall(
        r"steady\. The process peaks at ([\d.]+) MiB of the device's 64 MiB.* m?s, against", printed.getvalue()
    )
    assert float(peak) * MIB == pytest.approx(job.peaks[-1], rel=0.02)


def an_evaluation_is_tiled_only_if_it_must_be(mode, is_tight):
    torch.manual_seed(0)
    model, inputs = Language(lambda logits, labels: (cross_entropy(logits, labels), logits)), batch(512)
    with torch.no_grad():
        expected, plain_bytes = model(*inputs)[0], meter.peak_of(lambda: model(*inputs))
    device_bytes = meter.live_bytes() + (plain_bytes // 2 if is_tight else 4 * plain_bytes)
    recut.apply(model.eval(), budget="auto", device_memory=device_bytes)
    with getattr(torch, mode)():
        peak_bytes = meter.live_bytes() + meter.peak_of(lambda: torch.testing.assert_close(model(*inputs)[0], expected))
        loss, logits = model(*inputs)
    assert is_tight or loss == expected
    torch.testing.assert_close(cross_entropy(logits, inputs[1]), expected)
    del logits
    assert peak_bytes <= device_bytes and (is_tight or peak_bytes >= meter.live_bytes() + plain_bytes)


def a_head_that_cannot_be_tiled_is_named_in_the_refusal():
    model = recut.apply(Language(), budget="auto", device_memory="1MiB", capture=False)
    refused = pytest.raises(recut.BudgetError, match="head could not be tiled: it runs under a checkpoint")
    with refused:
        torch.utils.checkpoint.checkpoint(model, *batch(512), use_reentrant=False)
    model.head.register_forward_hook(lambda *_: None)
    with pytest.raises(recut.BudgetError, match="head could not be tiled: it has hooks"):
        model(*batch(512))


CASES = [("an_outer_loss_is_counted_and_the_rest_is_spent", "apply", name) for name in LOSSES]
CASES += [("an_outer_loss_is_counted_and_the_rest_is_spent", way, "wide_loss") for way in ("backend", "ddp")]
CASES += [
    (name, way)
    for name in (
        "room_is_given_back_when_the_job_grows",
        "a_job_within_the_margin_is_warned_and_not_refused",
        "one_line_says_what_was_measured",
    )
    for way in WAYS
]
CASES += [("an_optimizer_that_exceeds_the_share_is_named",), ("a_head_that_cannot_be_tiled_is_named_in_the_refusal",)]
CASES += [
    ("an_evaluation_is_tiled_only_if_it_must_be", *case)
    for case in (("no_grad", True), ("inference_mode", True), ("no_grad", False))
]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_in_a_process_of_its_own(case):
    assert_passes(__name__, CASES, case, ranks=1)
