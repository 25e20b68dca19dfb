"""How messages, commands and pages write sizes, times and counts."""

from __future__ import annotations

from decimal import Decimal

import humanfriendly

BYTE_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB")  # those that a budget may have


def show_bytes(count: int) -> str:
    """A byte count in binary units."""
    return str(humanfriendly.format_size(count, binary=True))


def show_peak(count: int, round_up: bool = True) -> str:
    """A peak or a budget. It is rounded up, so that a plan fits in the figure that is shown for it."""
    power = min(max(0, count.bit_length() - 1) // 10, len(BYTE_UNITS) - 1)
    hundredths, rest = divmod(100 * count, 1024**power)
    if rest and round_up:
        hundredths += 1
    return f"{hundredths // 100}.{hundredths % 100:02}".removesuffix(".00") + f" {BYTE_UNITS[power]}"


def show_time(ns: float) -> str:
    """A duration, to three digits."""
    ms = _rounded(ns / 1e6, 3)
    return f"{ms:f} ms" if ms < 1000 else f"{ms / 1000:,f} s"


def show_flops(count: int) -> str:
    """An amount of arithmetic, in the unit that suits it."""
    return _scaled(count, 4, [f" {prefix}FLOP" for prefix in ("", "k", "M", "G", "T", "P")])


def show_parameters(count: int) -> str:
    """A number of parameters, as in a model's name."""
    return _scaled(count, 3, ["", "K", "M", "B", "T"])


def _scaled(count: int, digits: int, units: list[str]) -> str:
    rounded = _rounded(count, digits)
    power = min(rounded.adjusted() // 3, len(units) - 1)
    return f"{rounded.scaleb(-3 * power).normalize():,f}{units[power]}"


def _rounded(number: float, digits: int) -> Decimal:
    return Decimal(f"{number:.{digits}g}")
