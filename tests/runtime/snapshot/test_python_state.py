"""The search for state runs no `__getattr__` of the objects that it meets, which may load, warn or raise anything."""

import collections
import threading

import pytest

from tests.backend.test_faults import batch
from tests.runtime.paths import around, assert_matches, one_step


def refuse(self, name="items"):
    raise KeyError(name)


def touchy(*bases, **members):
    return type("Touchy", bases, {"__getattr__": refuse, **members})


OBJECTS = {
    "object": touchy(),
    "unset slot": touchy(__slots__=("unset",)),
    "no dict": touchy(__slots__=()),
    "proxy": touchy(__class__=property(lambda self: dict)),
    "dict": touchy(dict, __slots__=()),
    "ordered dict": touchy(collections.OrderedDict, items=refuse),
    "list": touchy(list, __slots__=()),
    "tuple": touchy(tuple),
    "thread's local": touchy(threading.local),
}


@pytest.mark.parametrize("path", ["eager", "reentrant", "chunk", "budget"])
@pytest.mark.parametrize("kind", OBJECTS)
def test_an_attribute_that_raises_for_unknown_names(path, kind):
    def stashing(block, hidden, x):
        block.stash = hidden  # so the snapshot searches the block's attributes for tensors with a graph
        return hidden

    def train(module):
        for block in module.blocks:
            vars(block)["touchy"] = OBJECTS[kind]()
            if issubclass(OBJECTS[kind], dict):
                block.touchy["key"] = 1
        (module(batch()) + module(batch(seed=2))).backward()

    assert_matches(around(stashing), train, path)


def test_the_slots_of_such_an_object_are_still_restored():
    def counting(block, hidden, x):
        block.touchy.count += 1
        return hidden * block.touchy.count

    def train(module):
        for block in module.blocks:
            block.touchy = touchy(__slots__=("count", "unset"))()
            block.touchy.count = 0
        one_step(module)
        assert module.blocks[0].touchy.count == 1

    assert_matches(around(counting), train, "eager")
