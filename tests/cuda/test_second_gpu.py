"""A rank that never calls `set_device` leaves GPU 0 alone."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests import rig
from tests.cuda.second_gpu import WAYS
from tests.support import ROOT


@pytest.mark.slow
def test_ranks_meet_on_the_gpu_that_holds_their_model():
    if rig.has_gpu() and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs, or the rig")
    command, environment = [sys.executable, "-m", "tests.cuda.second_gpu"], os.environ | {"RIG_GPUS": "2"}
    printed = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(printed.splitlines()[-1]) == {"allocations": dict.fromkeys(WAYS, 0), "groups met": 4}
