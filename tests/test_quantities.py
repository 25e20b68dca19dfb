"""Figures as messages write them, from a toy model's to a full-size job's."""

import re

import pytest

from recut.quantities import show_flops, show_parameters, show_time


@pytest.mark.parametrize(
    ("show", "number", "text"),
    [
        (show_time, 0, "0 ms"),
        (show_time, 50, "0.00005 ms"),
        (show_time, 30_400_000, "30.4 ms"),
        (show_time, 999_700_000, "1 s"),
        (show_time, 1_234_000_000_000, "1,230 s"),
        (show_flops, 0, "0 FLOP"),
        (show_flops, 1_770_000_000, "1.77 GFLOP"),
        (show_flops, 999_990_000_000, "1 TFLOP"),
        (show_flops, 5 * 10**18, "5,000 PFLOP"),
        (show_parameters, 800, "800"),
        (show_parameters, 999_885_952, "1B"),
        (show_parameters, 8_030_261_248, "8.03B"),
    ],
)
def test_a_figure_takes_the_unit_that_suits_it(show, number, text):
    assert show(number) == text


@pytest.mark.parametrize("show", [show_time, show_flops, show_parameters])
def test_no_figure_has_an_exponent(show):
    texts = [show(10**power + offset) for power in range(22) for offset in (-1, 0, 1)]
    assert [text for text in texts if not re.fullmatch(r"[\d,]+(\.\d*[1-9])? ?[A-Za-z]*", text)] == []
