"""Checks that the replay of an unknown operator gave rows that go with the integers kept from its forward."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from recut.compat.tensors import fail_if
from recut.errors import ReplayError


def row_sums(results: Sequence[Tensor]) -> Tensor:
    """One number for each row of some results, which tells their order."""
    return torch.cat([result.sum(-1, dtype=torch.float32).reshape(-1) for result in map(_summable, results)])


def _summable(result: Tensor) -> Tensor:
    if result.element_size() == 1:  # FP8 has no sum
        return result.view(torch.uint8)
    return torch.view_as_real(result) if result.is_complex() else result


def check_repeats(
    replayed: Sequence[Tensor], recorded: Sequence[Tensor], rows: Sequence[Tensor], sums: Tensor, name: str
) -> None:
    """Fails unless the integers are forward's or the rows are.

    Either is enough. Rows may differ in their last bits with their input, and a map may have uninitialised entries.
    """
    message = (
        f"the replay of {name} gave other integers than its forward, so its other results may not match them. "
        f'To keep all its results from forward, call recut.declare_op("{name}", results="route").'
    )
    pairs = [*zip(replayed, recorded, strict=True), (row_sums(rows), sums)]
    if any(new.shape != old.shape for new, old in pairs):
        raise ReplayError(message)
    *integers_differ, rows_differ = ((new != old).any().to(sums.device) for new, old in pairs)
    try:
        fail_if(torch.stack(integers_differ).any() & rows_differ, message)
    except AssertionError:
        raise ReplayError(message) from None


@torch.library.custom_op("recut::row_sums", mutates_args=())
def _row_sums(results: list[Tensor]) -> Tensor:
    """No compiler fuses this one way in forward and another in a replay."""
    return row_sums(results)


@torch.library.custom_op("recut::check_repeats", mutates_args=["replayed"])
def _check_repeats(replayed: list[Tensor], recorded: list[Tensor], rows: list[Tensor], sums: Tensor, name: str) -> None:
    """The declared write keeps it alive."""
    check_repeats(replayed, recorded, rows, sums, name)


_row_sums.register_fake(row_sums)
