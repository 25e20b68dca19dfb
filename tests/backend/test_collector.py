"""Planning pauses Python's cyclic collector, and leaves it as it was."""

import gc
import weakref

from recut.backend.compile import _without_collector


class Cycle:
    def __init__(self):
        self.itself = self


def test_a_cycle_that_planning_leaves_is_still_collected():
    with _without_collector():
        assert not gc.isenabled()
        cycle = weakref.ref(Cycle())
    assert gc.isenabled()
    gc.collect()
    assert cycle() is None


def test_what_the_user_has_frozen_stays_frozen():
    cycle = Cycle()
    gc.freeze()
    try:
        cycle = weakref.ref(cycle)
        with _without_collector():
            pass
        gc.collect()
        assert cycle() is not None
    finally:
        gc.unfreeze()
