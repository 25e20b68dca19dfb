"""The CUDA rig: runs the CUDA build of PyTorch on a machine with no GPU. See docs/contributing.md."""

import contextlib
import ctypes
import functools
import importlib.util
import os
from unittest import mock

import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir

from tests.rig import cuda_double

_overrides = []  # the library that overrides ATen's CUDA kernels, while it does


def why_unavailable():
    """The reason that this environment can run neither a GPU nor the rig, or None."""
    if torch.version.cuda is None or importlib.util.find_spec("triton") is None:
        return f"needs Triton and the CUDA build of PyTorch, not {torch.__version__}; see docs/contributing.md"
    if _count_gpus() == 0:
        return "needs a GPU or no CUDA driver at all, and this machine has a driver that shows no GPU"
    return None


@functools.cache
def _count_gpus():
    """None with no driver. PyTorch is not asked, since it would keep its answer after the double is installed."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def has_gpu():
    """Whether "cuda" is a real GPU."""
    return bool(_count_gpus())


@functools.cache
def install():
    """Makes "cuda" work for the rest of the process. Call it before anything asks PyTorch for a GPU."""
    if reason := why_unavailable():
        raise RuntimeError(f"The rig {reason}")
    # What is cached under the rig carries its figures, and was never timed, so no other process may find it.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(cache_dir(), "gpu" if has_gpu() else "rig")
    if not has_gpu():
        _install_doubles()
    from tests.rig import observe

    observe.record_moved_bytes()


def _install_doubles():
    cuda_double.load()
    import torch._inductor.config as inductor

    from tests.rig import triton_double

    triton_double.install()
    _set_computing(True)
    # cuDNN has no double, so attention is flash or efficient attention.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    inductor.compile_threads = 1  # a worker process would not have the doubles
    inductor.shape_padding = False  # it pads a matmul only where that times faster
    inductor.triton.autotune_pointwise = False


def _set_computing(computing):
    from tests.rig import aten_double

    cuda_double.load().set_computing(computing)
    if computing:
        _overrides.append(aten_double.register())
    else:
        _overrides.pop()._destroy()


@contextlib.contextmanager
def without_arithmetic():
    """Runs ATen's own CUDA host code and skips every kernel, so that real sizes cost no time and no memory.

    Tensors that are made or written inside hold no meaningful values, so the check by value takes its samples and
    judges none, and a loss skips no row. On a real GPU this changes nothing.
    """
    install()
    if not _overrides:
        yield
        return
    torch.cuda.empty_cache()  # fresh pages read as zero, which host code accepts as an index or an offset
    for block in (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]):
        if block["state"] == "inactive":  # so must the free blocks of segments that are still in use
            ctypes.memset(block["address"], 0, block["size"])
    _set_computing(False)
    try:
        with (
            mock.patch("recut.runtime.replay.value_check._Comparison.failure", return_value=None),
            mock.patch("recut.passes.loops.needed_rows.NeededRows.find", return_value=None),
        ):
            yield
    finally:
        torch.cuda.empty_cache()
        _set_computing(True)
