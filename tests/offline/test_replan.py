"""Options that `recut plan` must apply to a dump's sizes, or refuse."""

import pytest

from tests.offline.support import GOLDEN, answer, recut, refusal


def test_largest_plans_for_the_length_that_it_names():
    found = answer("plan", GOLDEN, "--option", 'largest={"seq": 64}')
    assert (found["seq"], found["peak_bytes"]) == (64, answer("plan", GOLDEN, "--seq", 64)["peak_bytes"])


def test_save_exact_steers_the_packing_that_a_dump_already_has(tmp_path):
    recut("plan", GOLDEN, "--option", "save_format=mxfp8", "-o", tmp_path)
    assert answer("plan", tmp_path, "--option", "save_exact=*")["packed_bytes"] == 0
    assert "add save_format" in refusal("plan", GOLDEN, "--option", "save_exact=*")


@pytest.mark.parametrize("option", ['outputs=["loss"]', "accumulate=true"])
def test_an_option_that_changes_the_graph_needs_a_new_dump(option):
    assert "make a new dump" in refusal("plan", GOLDEN, "--option", option)
