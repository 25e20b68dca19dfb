"""A forward with no backward frees everything, and one whose backward is still to come loses nothing."""

import collections
import dataclasses
import gc
import types
import weakref

import pytest

import recut
from tests.backend.test_faults import batch
from tests.runtime.paths import around, assert_matches, set_up
from tests.support import Residual, Stack

paths = pytest.mark.parametrize("path", ["eager", "reentrant", "chunk"])
ALIVE = weakref.WeakSet()  # the storages of the activations that were left somewhere


@dataclasses.dataclass(slots=True)
class Slotted:
    latest: object = None


def watched(hidden):
    ALIVE.add((activation := hidden.sin()).untyped_storage())
    return activation


def enclosing():
    kept = []
    return lambda it: kept.append(it)


# How to make what a block is given, and how the block leaves an activation in it.
COLLECTORS = {
    "list": (list, list.append),
    "deque": (collections.deque, collections.deque.append),
    "dict of tuples": (dict, lambda given, it: given.update({len(given): (it, "tag")})),
    "new list in a dict": (dict, lambda given, it: given.setdefault("losses", []).append(it)),
    "object": (types.SimpleNamespace, lambda given, it: setattr(given, "latest", it)),
    "slots": (Slotted, lambda given, it: setattr(given, "latest", it)),
    "closure": (enclosing, lambda given, it: given(it)),
}


class Collecting(Residual):
    def forward(self, x, given, leave):
        leave(given, watched(hidden := self.up(x)))
        return x + self.down(hidden.tanh())


class Collects(Stack):
    def forward(self, x, *rest):
        for block in self.blocks:
            x = block(x, *rest)
        return x.square().mean()


@pytest.fixture(autouse=True)
def collector_off():
    gc.collect()
    ALIVE.clear()
    gc.disable()
    yield
    gc.enable()


@paths
@pytest.mark.parametrize(("make", "leave"), COLLECTORS.values(), ids=COLLECTORS)
def test_what_a_block_was_given_is_freed(path, make, leave):
    model = set_up(Collects(Collecting), path)
    model(batch(), make(), leave)
    gc.collect()
    assert not ALIVE


def test_nothing_piles_up_with_the_collector_off():
    region = recut.recompute(lambda x, losses: losses.append(watched(x)) or x.cos())
    for _ in range(40):
        region(batch().requires_grad_(), [])
    assert len(ALIVE) <= 2


STASHES = {
    "attribute": lambda block, hidden, x: setattr(block, "kept", watched(hidden)) or hidden,
    "new list": lambda block, hidden, x: setattr(block, "kept", [watched(hidden)]) or hidden,
    "old list": lambda block, hidden, x: block.kept.append(watched(hidden)) or hidden,
}


@paths
@pytest.mark.parametrize("stash", STASHES.values(), ids=STASHES)
def test_a_model_that_keeps_activations_is_freed(path, stash):
    model = set_up(around(stash, kept=[]), path)
    gc.collect()  # the set-up's own garbage refers to the model
    for _ in range(3):
        model(batch())
    block = weakref.ref(model.blocks[0])
    del model
    gc.collect()
    assert not ALIVE and block() is None


@paths
@pytest.mark.parametrize("keeps", [False, True])
def test_a_collection_before_backward_or_in_a_replay_changes_nothing(path, keeps):
    def leave(given, activation):
        given.append(activation + sum(given))
        gc.collect()

    def train(module):
        loss, losses = module(batch(), losses := [], leave), losses if keeps else []
        gc.collect()
        (loss + sum(it.mean() for it in losses)).backward()

    assert_matches(Collects(Collecting, count=2), train, path)
