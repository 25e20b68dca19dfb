"""A replay on another thread sees what forward's thread held."""

import contextlib
import contextvars
import sys
import threading
import types

import pytest
import torch
from torch.overrides import TorchFunctionMode

import recut
from tests.backend.test_faults import batch
from tests.runtime.paths import around, assert_matches, every_path
from tests.runtime.threads import backward_elsewhere

# The scale is a tensor, so that nothing but the gradient shows a replay that missed it.
ONE = torch.ones(())
LOCAL = threading.local()
VARIABLE = contextvars.ContextVar("scale", default=ONE)
LIBRARY = """
import threading

class Defaults(threading.local):
    def __init__(self):
        self.stack = []

class Manager:
    shared = threading.local()

    def __init__(self):
        self.own = threading.local()

def make():
    hidden = threading.local()
    return lambda: hidden

plain, subclass, manager, table, closure = threading.local(), Defaults(), Manager(), {"a": threading.local()}, make()
"""
PLACES = ["plain", "subclass", "Manager.shared", "manager.own", "table['a']", "closure()"]


@contextlib.contextmanager
def scaled(local):
    local.scale = 3 * ONE
    yield
    del local.scale


def train_under(context):
    def train(module):
        with context():
            loss = module(batch())
        backward_elsewhere(loss)

    return train


@every_path
def test_a_global(path):
    model = around(lambda block, hidden, x: hidden * getattr(LOCAL, "scale", ONE))
    assert_matches(model, train_under(lambda: scaled(LOCAL)), path)


@pytest.mark.parametrize("path", ["eager", "reentrant"])
@pytest.mark.parametrize("place", PLACES)
def test_one_that_another_library_holds(monkeypatch, path, place):
    monkeypatch.setitem(sys.modules, name := f"library_{path}_{PLACES.index(place)}", types.ModuleType(name))
    exec(f"{LIBRARY}\ndef local():\n    return {place}", vars(sys.modules[name]))
    model = around(lambda block, hidden, x: hidden * getattr(sys.modules[name].local(), "scale", ONE))
    assert_matches(model, train_under(lambda: scaled(sys.modules[name].local())), path)


@pytest.mark.parametrize("path", ["eager", "reentrant", "chunk"])
def test_one_in_a_closure_collects_losses_once(path):
    local, lengths = threading.local(), []

    def collecting(block, hidden, x):
        local.losses.append(hidden.square().mean())
        return hidden * len(local.losses)

    def train(module):
        local.losses = []
        backward_elsewhere(module(batch()) + sum(local.losses))
        lengths.append(len(local.losses))

    assert_matches(around(collecting), train, path)
    assert lengths == [2, 2]


def test_the_replays_thread_keeps_its_own_values():
    model = recut.apply(around(lambda block, hidden, x: hidden * LOCAL.scale), policy="per_block")
    with scaled(LOCAL):
        loss = model(batch())
    left = []

    def backward():
        LOCAL.other = 1
        loss.backward()
        left.append(dict(vars(LOCAL)))

    (thread := threading.Thread(target=backward)).start()
    thread.join()
    assert left == [{"other": 1}]


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return 2 * result if function is torch.Tensor.tanh else result


@pytest.mark.parametrize("path", ["eager", "reentrant"])
def test_context_variables_modes_and_autocast(path):
    @contextlib.contextmanager
    def context():
        token = VARIABLE.set(3 * ONE)
        with Doubling(), torch.autocast("cpu"):
            yield
        VARIABLE.reset(token)

    assert_matches(around(lambda block, hidden, x: hidden * VARIABLE.get()), train_under(context), path)
