import pytest
import torch

import recut
from recut.options import parse_options
from tests.support import Residual, Stack, compiled


@pytest.mark.parametrize(
    ("typed", "count"),
    [
        ("24GiB", 24 << 30),
        (" 24 gib ", 24 << 30),
        ("24\u00a0GiB", 24 << 30),
        ("24Gi", 24 << 30),
        ("24 GB", 24 * 10**9),
        ("1.5 MiB", 3 << 19),
        ("1_000 bytes", 1000),
        ("4096", 4096),
        (2.4e10, 24 * 10**9),
        ("MIN", "min"),
    ],
)
def test_budgets_as_people_type_them(typed, count):
    assert parse_options({"budget": typed}).budget == count


@pytest.mark.parametrize("typed", ["24G", "1,5 GiB", "24 gallons", "", "-1", 0, 0.5, True, float("nan"), [1]])
def test_a_wrong_or_ambiguous_budget_says_what_to_give(typed):
    with pytest.raises(ValueError, match=r"budget=.* is not valid: give"):
        parse_options({"budget": typed})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"polcy": "chunk"}, "Did you mean 'policy'"),
        ({"policy": "perblock"}, "Did you mean 'per_block'"),
        ({"replay_transport": "nver"}, "Did you mean 'never'"),
        ({"hardware": "h10"}, "Did you mean 'h100'"),
        ({"structure": {"expert": "x"}}, "Did you mean 'experts'"),
        ({"policy": ["chunk", "per_block"]}, "chunk and per_block cannot combine"),
        ({"policy": "per_block", "two_batch_overlap": True}, "two_batch_overlap rules out per_block"),
        ({"policy": "selected_blocks"}, "needs keys"),
        ({"blocks": [0]}, "only applies to selected_blocks"),
        ({"in_flight": 0}, "1 or more"),
        ({"imbalance": 0.5}, "1 or more"),
        ({"mode": "max-autotune"}, "passed to Inductor"),
        ({"compiler": "inductor", "mode": "max_autotune"}, "Did you mean 'max-autotune'"),
        ({"compiler": "inductor", "inductor": {"max_autotun": True}}, "Did you mean 'max_autotune'"),
        ({"policy": "selected_blocks", "blocks": ["block.1"]}, "Did you mean 'blocks.1'"),
        ({"policy": "selected_blocks", "blocks": [3]}, "unknown block 3"),
        ({"policy": "moe_expert"}, "matches nothing.*the policies that match are per_block"),
        ({"policy": "attention", "structure": {"attention": "upp"}}, "unknown module for attention"),
    ],
)
def test_a_bad_option_is_a_value_error_at_the_first_call(options, message):
    step = compiled(Stack(Residual), options)
    with pytest.raises(ValueError, match=message):
        step(torch.randn(4, 16))


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_an_impossible_budget_keeps_its_type_on_every_call(compiler):
    step = compiled(Stack(Residual), {"budget": 100}, compiler)
    for _ in range(2):
        with pytest.raises(recut.BudgetError, match="It holds") as refusal:
            step(torch.randn(64, 16))
        assert refusal.value.minimum_bytes > 100
