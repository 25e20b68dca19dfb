"""A replay sees the class attributes and globals that its forward saw, and its own writes to them do not last."""

import types
from typing import ClassVar
from unittest import mock

import pytest
import torch

import recut
from tests.backend.test_faults import batch
from tests.runtime.paths import around, assert_matches, one_step
from tests.support import Residual, Stack

paths = pytest.mark.parametrize("path", ["eager", "reentrant", "chunk"])
ORDER, CALLS, LATEST, HANDLE, MADE = None, 0, None, None, []
settings = types.ModuleType("settings")
settings.order = None


class Recorded:
    order, calls, latest = None, 0, None
    by_layer: ClassVar = {}

    @classmethod
    def get(cls):
        return cls.order

    @property
    def present(self):
        return Recorded.order


class Derived(Recorded):
    pass


def helper():
    return ORDER


def with_closure():
    order = None

    def put(value):
        nonlocal order
        order = value

    return lambda: order, put


get_enclosed, put_enclosed = with_closure()


def setter(owner, name):
    return lambda value: setattr(owner, name, value)


# How a block reads an order, and how the caller sets it.
PLACES = {
    "class": (lambda _: Recorded.order, setter(Recorded, "order")),
    "base class": (lambda _: Derived.order, setter(Recorded, "order")),
    "class method": (lambda _: Derived.get(), setter(Recorded, "order")),
    "property of an attribute": (lambda block: block.recorded.present, setter(Recorded, "order")),
    "dict in a class": (lambda _: Recorded.by_layer[0], lambda value: Recorded.by_layer.update({0: value})),
    "module's class": (lambda block: block.order, lambda value: setattr(Reordering, "order", value)),
    "global": (lambda _: ORDER, lambda value: globals().update(ORDER=value)),
    "global of a helper": (lambda _: helper(), lambda value: globals().update(ORDER=value)),
    "global of another module": (lambda _: settings.order, setter(settings, "order")),
    "closure of a helper": (lambda _: get_enclosed(), put_enclosed),
}


class Reordering(Residual):
    def __init__(self, read):
        super().__init__()
        self.read, self.recorded = read, Recorded()

    def forward(self, x):
        return x + self.down(self.up(x)[:, self.read(self)].tanh())


@pytest.mark.parametrize("path", ["eager", "reentrant", "chunk", "breaks"])
@pytest.mark.parametrize(("read", "put"), PLACES.values(), ids=PLACES)
def test_a_tensor_that_is_replaced_before_backward(path, read, put):
    def train(module):
        losses = []
        for _ in range(2):
            put(order := torch.randperm(64))
            losses.append(module(batch()))
        sum(losses).backward()
        assert read(module.blocks[0]) is order

    assert_matches(Stack(lambda: Reordering(read), count=2), train, path)


@paths
@pytest.mark.parametrize("name", ["class", "dict in a class", "global"])
def test_a_small_tensor_that_is_overwritten_before_backward(path, name):
    read, put = PLACES[name]

    def train(module):
        put(order := torch.randperm(64))
        loss = module(batch())
        order.copy_(torch.randperm(64))
        loss.backward()

    assert_matches(Stack(lambda: Reordering(lambda block: read(block) + 0), count=2), train, path)


@paths
def test_counts_are_made_once_and_stashes_keep_their_gradients(path):
    def counting(block, hidden, x):
        global CALLS, LATEST
        CALLS += 1
        Recorded.calls += 2
        LATEST, Recorded.latest = hidden.sin().mean(), hidden.cos().mean()
        return hidden * torch.tensor(CALLS + Recorded.calls)

    def train(module):
        globals()["CALLS"] = Recorded.calls = 0
        (module(batch()) + LATEST + Recorded.latest).backward()
        assert (CALLS, Recorded.calls) == (2, 4)

    assert_matches(around(counting), train, path)


@paths
def test_a_method_that_is_patched_for_forward_alone(path):
    def train(module):
        with mock.patch.object(Recorded, "get", lambda: 2):
            loss = module(batch())
        loss.backward()

    assert_matches(around(lambda _, hidden, x: hidden * Recorded.get()), train, path)


def test_a_handle_that_forward_makes_is_made_once():
    def lazy(x):
        global HANDLE
        if HANDLE is None:
            MADE.append(HANDLE := torch.Stream("cpu"))
        return x.sin()

    one_step(lambda x: recut.checkpoint(lazy, x.requires_grad_()).sum())
    assert len(MADE) == 1
