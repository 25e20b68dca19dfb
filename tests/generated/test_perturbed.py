"""A seeded slice of the programs that test the check by value."""

import collections

import pytest
import torch

from tests.generated.perturbed import check, generate
from tests.runtime.replay.doubles import from_the_start


@pytest.mark.slow
@from_the_start()
def test_no_program_raises_a_false_alarm_and_every_change_in_fp32_is_caught():
    programs = [generate(seed) for seed in range(40)]
    outcomes = collections.Counter(map(check, programs))
    assert any(program.is_noisy and program.dtype is torch.bfloat16 for program in programs)
    assert outcomes["caught in FP32"] >= 10
    assert not outcomes["missed in FP32"]
