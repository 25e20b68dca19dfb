"""Runs test code on gloo ranks, which have the allocator meter loaded and behave as NCCL's do."""

import datetime
import functools
import gc
import importlib
import multiprocessing.forkserver
import os
import pickle
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.launch import rank_environment
from tests.distributed.nccl_double import like_nccl

# The module and the `case` of each test that this run has selected. conftest.py fills it.
selected = set()


@functools.cache
def _forking():
    """Ranks fork from a process that has imported PyTorch and done nothing else, which saves seconds for each."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "recut.backend", "torch.distributed.fsdp"])
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, rank_environment(Path(folder))):
        multiprocessing.forkserver.ensure_running()
        first = context.Process()
        first.start()  # once that has forked, the meter's file is no longer needed
        first.join()
    return context


def _rank(folder, rank, ranks, function, args):
    del os.environ["LD_PRELOAD"]
    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=ranks, rank=rank)
    with like_nccl():
        Path(folder, str(rank)).write_bytes(pickle.dumps(function(*args)))
    dist.destroy_process_group()


def in_processes(function, *args, ranks=2, timeout=500, statuses=None):
    """Calls a test module's function in fresh processes, one rank each, and returns the survivors' results."""
    statuses = statuses or [0] * ranks
    with tempfile.TemporaryDirectory() as folder:
        processes = [_forking().Process(target=_rank, args=(folder, at, ranks, function, args)) for at in range(ranks)]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(timeout)
            assert [process.exitcode for process in processes] == statuses
        finally:
            for process in processes:
                process.kill()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks) if not statuses[rank]]


def _run_all(module, cases):
    results = {}
    for name, *arguments in cases:
        torch.compiler.reset()
        torch.manual_seed(0)
        try:
            function = getattr(importlib.import_module(module), name)
            gc.collect()
            gc.freeze()  # the meter collects before each peak, which takes far longer than a step if it scans PyTorch
            function(*arguments)
            results[(name, *arguments)] = None
        except (Exception, pytest.fail.Exception):
            results[(name, *arguments)] = traceback.format_exc()
            if dist.get_world_size() > 1:  # another rank may be inside a collective
                break
    return results


@functools.cache
def _results(module, cases, ranks):
    return in_processes(_run_all, module, cases, ranks=ranks)


def assert_passes(module, cases, case, ranks=2):
    """A case is a function's name and its arguments. The selected ones share ranks, and run when one is asked for."""
    wanted = tuple(other for other in cases if other == case or (module, other) in selected)
    for results in _results(module, wanted, ranks):
        failure = results.get(case, "not reached, because an earlier case failed")
        assert failure is None, failure
