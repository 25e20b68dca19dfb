"""Each example job with the one line, against the same job with its library's own checkpointing."""

import pytest

pytest.importorskip("trl")
pytest.importorskip("diffusers")

from benchmarks import jobs
from examples.jobs import NAMES
from tests.distributed.ranks import assert_passes

pytestmark = pytest.mark.slow
STEPS = 3


def fits_where_checkpointing_does(name, names_outputs=False):
    stock = jobs.train(name, STEPS)
    device_bytes = int(1.1 * stock.peak_bytes)
    ours = jobs.train(name, STEPS, device_bytes, outputs=["loss"] if names_outputs else None)
    assert ours.peak_bytes <= device_bytes
    assert len(ours.gradients) == STEPS and ours.error(stock) <= 1e-4
    assert ours.plans


# TRL's trainers also take the `outputs` that would hide what they read.
UNDER_TRL = ("sft", "dpo", "grpo", "distillation")
ALONE = [("fits_where_checkpointing_does", name, name in UNDER_TRL) for name in NAMES if name != "fsdp2"]


@pytest.mark.parametrize("case", ALONE, ids=str)
def test_on_one_rank(case):
    assert_passes(__name__, ALONE, case, ranks=1)


def test_on_two_ranks():
    assert_passes(__name__, [case := ("fits_where_checkpointing_does", "fsdp2")], case)
