"""A loop's calls take no page faults, wherever the caller's stack happens to end."""

import resource

from recut.partitioner.frame_stack import in_one_stack_chunk

CALLS = 2000


def page_faults(depth):
    if depth:
        return page_faults(depth - 1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(CALLS):
        identity(0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def identity(value):
    return value


def test_no_depth_makes_each_call_fault():
    assert max(map(in_one_stack_chunk(page_faults), range(400))) < CALLS // 10


def test_arguments_and_the_name_pass_through():
    wrapped = in_one_stack_chunk(identity)
    assert (wrapped(1), wrapped(value=2), wrapped.__name__) == (1, 2, "identity")
