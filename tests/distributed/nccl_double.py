"""A test double that gives gloo on a CPU three habits of NCCL on a GPU.

A collective with `async_op=False` returns a null Work, backward runs on another thread, and a synchronous or functional
collective holds no tensor once it has been waited for. It shows how recut treats those, and nothing about NCCL's
streams or kernels.
"""

import contextlib
import functools
import threading
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.autograd import Variable


def synchronous_collectives():
    """Every c10d operator that takes `async_op`."""
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::"))
    operators = (getattr(torch.ops.c10d, name.removeprefix("c10d::")).default for name in sorted(names))
    return [op for op in operators if any(formal.name == "async_op" for formal in op._schema.arguments)]


def _is_busy_gloo_worker(thread):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the thread has ended
        name, _, fields = (thread / "stat").read_text().rpartition(") ")
        return name.endswith("(pt_gloo_runloop") and not fields.startswith("S")
    return False


def _wait_for_idle_workers():
    """A gloo worker wakes the caller and only then drops its collective's tensors, which on a busy machine is late."""
    while any(map(_is_busy_gloo_worker, Path("/proc/self/task").iterdir())):
        time.sleep(1e-4)


def _wait_tensor(keys, tensor):
    result = torch.ops._c10d_functional.wait_tensor.default.redispatch(
        keys.remove(torch.DispatchKey.BackendSelect), tensor
    )
    _wait_for_idle_workers()
    return result


def _with_null_work(op, position, keys, *args):
    """A BackendSelect kernel, which runs below every dispatch mode and just above gloo."""
    result = op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)
    if position >= len(args) or args[position] or not keys.has(torch.DispatchKey.CPU):  # async by default
        return result
    *tensors, work = result if isinstance(result, tuple) else [result]
    work.wait()
    _wait_for_idle_workers()
    null = dist.Work.boxed(None)
    return (*tensors, null) if tensors else null


class _Nest(torch.autograd.Function):
    @staticmethod
    def forward(ctx, leaf, callback):
        ctx.callback = callback
        return leaf.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.callback()
        return None, None


class _EngineOnAnotherThread:
    """Nests empty backward calls until the engine hands one to a thread of its pool, and runs the real one there.

    So the engine itself carries dispatch modes, autocast and the profiler across, as it does to a device's thread,
    and leaves Python's thread locals and context variables behind.
    """

    def __init__(self, engine):
        self._engine, self._job = engine, None
        self._root = _Nest.apply(torch.empty(0, requires_grad=True), self._next)
        self._seed = torch.empty(0)

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run_backward(self, *args, **kwargs):
        backward = functools.partial(self._engine.run_backward, *args, **kwargs)
        if torch._C._current_graph_task_id() >= 0 or not torch.autograd.is_multithreading_enabled():
            return backward()  # a nested backward stays on its thread, and so does one that a compiler traces
        outcome = {}
        self._job = threading.get_ident(), backward, outcome
        self._next()
        if "error" in outcome:
            raise outcome.pop("error")
        return outcome["result"]

    def _next(self):
        caller, backward, outcome = self._job
        if threading.get_ident() == caller:
            self._engine.run_backward((self._root,), (self._seed,), True, False, (), True, True)
            return
        self._job = None
        try:
            outcome["result"] = backward()
        except BaseException as error:
            outcome["error"] = error


@contextlib.contextmanager
def like_nccl():
    """Puts the habits in force, for one thread that calls backward."""
    with (
        torch.library._scoped_library("c10d", "IMPL") as library,
        torch.library._scoped_library("_c10d_functional", "IMPL") as functional,
    ):
        functional.impl("wait_tensor", _wait_tensor, "BackendSelect", with_keyset=True)
        for op in synchronous_collectives():
            position = [formal.name for formal in op._schema.arguments].index("async_op")
            library.impl(op, functools.partial(_with_null_work, op, position), "BackendSelect", with_keyset=True)
        with mock.patch.object(Variable, "_execution_engine", _EngineOnAnotherThread(Variable._execution_engine)):
            yield
