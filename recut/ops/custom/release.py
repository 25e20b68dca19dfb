"""The operator with which a graph on the CPU waits for gloo to drop a finished collective's buffers.

A gloo thread wakes the caller first, and drops the buffers only when it next gets a core. On a busy machine they would
outlive their last reader by many kernels. NCCL drops them in the wait itself.
"""

from __future__ import annotations

import time

import torch
from torch import Tensor

from recut.compat.tensors import reference_count

_PAUSE_S = 1e-5  # any sleep gives up the core and the GIL, and gloo's thread needs both
_MOST_PAUSES = 500  # for several of a scheduler's time slices; the graph then goes on, whoever holds the result


@torch.library.custom_op("recut::wait_release", mutates_args=["result"])
def _wait_release(result: Tensor, unshared: Tensor) -> None:
    """`unshared` has the references that any argument has. The declared write keeps the call in its place."""
    for _ in range(_MOST_PAUSES):
        if reference_count(result) <= reference_count(unshared):
            return
        time.sleep(_PAUSE_S)
