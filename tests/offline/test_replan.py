"""Options that `recut plan` must apply to a dump's sizes, or refuse."""

import pytest

from tests.offline.support import GOLDEN, answer, refusal


def test_largest_plans_for_the_length_that_it_names():
    found = answer("plan", GOLDEN, "--option", 'largest={"seq": 64}')
    assert (found["seq"], found["peak_bytes"]) == (64, answer("plan", GOLDEN, "--seq", 64)["peak_bytes"])


@pytest.mark.parametrize("option", ['outputs=["loss"]', "accumulate=true"])
def test_an_option_that_changes_the_graph_needs_a_new_dump(option):
    assert "make a new dump" in refusal("plan", GOLDEN, "--option", option)
