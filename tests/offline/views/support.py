"""What the tests of the views share."""

import ast
import shutil

import pytest

from tests.offline.support import GOLDEN

RELEASED = sorted(GOLDEN.parent.parent.glob("*/dump_*.json"))
OVER_BUDGET = GOLDEN.with_name("dump_over_budget.json")


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not installed")


def pasted(keywords):
    """The options that text from the page gives when it is pasted into a call."""
    return {it.arg: ast.literal_eval(it.value) for it in ast.parse(f"apply({keywords})", mode="eval").body.keywords}
