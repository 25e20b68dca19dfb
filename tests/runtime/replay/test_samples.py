"""Which elements a sample takes."""

import math

import pytest
import torch

from recut.runtime.replay.samples import SAMPLE_SIZE, Sample, data_of


def numbered(shape):
    return torch.arange(math.prod(shape)).view(shape)


@pytest.mark.parametrize("shape", [(), (1,), (7,), (256,), (3, 5), (16, 16), (2, 3, 4, 5), (1, 100, 1)], ids=str)
def test_a_small_tensor_is_taken_whole(shape):
    assert Sample.of(numbered(shape)).values.unique().tolist() == list(range(math.prod(shape)))


@pytest.mark.parametrize("shape", [(200, 77), (256, 256), (4, 64, 100), (3, 31, 255)], ids=str)
def test_every_row_and_column_of_a_middling_tensor_is_met(shape):
    values = Sample.of(numbered(shape)).values
    assert len((values // shape[-1]).unique()) == math.prod(shape[:-1])
    assert len((values % shape[-1]).unique()) == shape[-1]


def test_successive_samples_cover_the_rows_of_a_large_tensor():
    tensor = numbered((4, 1000, 300))
    values = torch.cat([Sample.of(tensor).values.flatten() for _ in range(20)])
    assert len(values) == 20 * SAMPLE_SIZE
    assert len((values // 300).unique()) > 0.95 * 4000


LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "part of a wider one": lambda x: torch.cat([-x, x, -x], dim=1)[:, 300:600],
    "every other row": lambda x: x.repeat_interleave(2, dim=0)[1::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_do_not_matter(layout):
    tensor = numbered((500, 300))
    sample = Sample.of(tensor)
    assert torch.equal(sample.retake(LAYOUTS[layout](tensor)), sample.values)


def test_what_has_no_readable_elements_has_no_sample():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    unreadable = [freed, torch.ones(0, 3), torch.ones(3, device="meta"), torch.eye(3).to_sparse()]
    assert [data_of(tensor) for tensor in unreadable] == [None] * 4
