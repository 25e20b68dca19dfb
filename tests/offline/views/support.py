"""What the tests of the views share."""

import ast
import shutil

import pytest

from recut.dumps.load import load
from recut.offline.replan import replan
from recut.offline.timeline import timeline_of
from recut.options import parse_options
from tests.offline.support import GOLDEN

RELEASED = sorted(GOLDEN.parent.parent.glob("*/dump_*.json"))
OVER_BUDGET = GOLDEN.with_name("dump_over_budget.json")


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not installed")


def pasted(keywords):
    """The options that text from the page gives when it is pasted into a call."""
    return {it.arg: ast.literal_eval(it.value) for it in ast.parse(f"apply({keywords})", mode="eval").body.keywords}


def advice(page):
    """Each change's title, and its options."""
    return {
        item.locator("b").text_content(): "".join(item.locator("code").all_text_contents())
        for item in page.locator("#advice li:has(b)").all()
    }


def assert_each_row_is_what_its_options_give(page, path):
    dump = load(path)
    base_ns = timeline_of(replan(dump, {"policy": "none"})).step_ns
    rows = [row.locator("code, .number").all_text_contents() for row in page.locator("#plans tr:has(code)").all()]
    assert any(keywords.startswith("budget") for keywords, _, _ in rows)
    for keywords, peak, time in rows:
        found = replan(dump, pasted(keywords))
        assert found.error is None, keywords
        assert 1 <= parse_options({"budget": peak}).budget / found.plan.peak_bytes < 1.01, keywords
        assert float(time[:-1]) == pytest.approx(100 * (timeline_of(found).step_ns / base_ns - 1), abs=0.051), keywords
    offered = [keywords for keywords in advice(page).values() if keywords.startswith(("budget", "policy"))]
    assert set(offered) <= {keywords for keywords, _, _ in rows}
