"""Runs many cases in one set of ranks, since starting a rank costs more than a case does."""

import functools
import importlib
import traceback

import pytest
import torch

from tests.support import in_processes


def _run_all(module, cases):
    results = {}
    for name, *arguments in cases:
        torch.compiler.reset()
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), name)(*arguments)
            results[(name, *arguments)] = None
        except (Exception, pytest.fail.Exception):
            results[(name, *arguments)] = traceback.format_exc()
            break  # another rank may be inside a collective
    return results


@functools.cache
def _results(module, cases, metered, ranks):
    return in_processes(_run_all, module, cases, metered=metered, ranks=ranks)


def assert_passes(module, cases, case, metered=False, ranks=2):
    """`cases` holds tuples of a function's name and its arguments; all of them run when the first is asked for."""
    for results in _results(module, tuple(cases), metered, ranks):
        failure = results.get(case, "not reached, because an earlier case failed")
        assert failure is None, failure
