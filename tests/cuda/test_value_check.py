"""The check by value, on CUDA tensors."""

import contextlib
import sys
from unittest import mock

import pytest
import torch
from torch.autograd import set_multithreading_enabled

import recut
from tests import rig
from tests.backend.test_faults import batch
from tests.generated.perturbed import check, generate
from tests.runtime.paths import around, set_up
from tests.runtime.replay.doubles import from_the_start, last_bits

SETTINGS = {"scale": 1.0}


def scaled(block, hidden, x):
    return last_bits(hidden) * SETTINGS["scale"]


def on_a_side_stream(block, hidden, x):
    side = block.streams[0]
    side.wait_stream(torch.cuda.current_stream())
    with side:
        result = scaled(block, hidden, x).sin()
    torch.cuda.current_stream().wait_stream(side)
    return result


@pytest.mark.parametrize("path", ["eager", "reentrant", "chunk", "budget"])
@pytest.mark.parametrize("function", [scaled, on_a_side_stream])
def test_noise_passes_and_a_change_is_refused(path, function):
    model = around(function).cuda()
    for block in model.blocks:
        block.streams = [torch.cuda.Stream()]
    set_up(model, path)(batch().cuda()).backward()
    loss = model(batch().cuda())
    with mock.patch.dict(SETTINGS, scale=1.1), pytest.raises(recut.ReplayError, match=r"blocks\.\d differs"):
        loss.backward()


@pytest.mark.parametrize("path", ["eager", "reentrant", "chunk", "budget"])
def test_a_backward_waits_for_the_device_once(path):
    model, x = set_up(around(lambda _, hidden, x: hidden.sin()).cuda(), path), batch().cuda()
    model(x).backward()
    loss = model(x) + model(x)
    waits = []

    def note_wait(frame, event, function):
        waits.extend([function] if event == "c_call" and function.__name__ == "synchronize" else [])

    # The profile function sees one thread, so backward must run on this one.
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True)
    with profile, set_multithreading_enabled(False):
        sys.setprofile(note_wait)
        try:
            loss.backward()
        finally:
            sys.setprofile(None)
    copies = [event for event in profile.events() if event.name == "aten::_to_copy"]
    copies = [event for event in copies if len(event.input_shapes[0]) == 1]  # the rig makes copies of its own
    assert len(waits) == 1
    assert copies and all(event.concrete_inputs[5] is True for event in copies)  # non_blocking
    assert "aten::_local_scalar_dense" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_assertion_of_a_captured_step_is_one_that_cuda_can_launch(dtype):
    model, x = set_up(around(lambda _, hidden, x: hidden.sin()).to("cuda", dtype), "eager"), batch().to("cuda", dtype)
    real_host_code = contextlib.nullcontext() if rig.has_gpu() else rig.without_arithmetic()
    with mock.patch("recut.runtime.replay.value_check.is_capturing", return_value=True), real_host_code:
        profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        with profile, set_multithreading_enabled(False):
            model(x).backward()
    names = [event.name for event in profile.events()]
    assert names.count("aten::_assert_async") == len(model.blocks)
    assert "aten::_local_scalar_dense" not in names


@pytest.mark.parametrize("seed", range(6))
@from_the_start()
def test_a_generated_program(seed):
    assert check(generate(seed, device="cuda")) != "missed in FP32"
