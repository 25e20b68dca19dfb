import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

from recut.save_methods import mxfp8_kernels
from recut.save_methods.base import Layout
from recut.save_methods.mxfp8 import Mxfp8

INF, NAN = float("inf"), float("nan")


def pack(x):
    return mxfp8_kernels.pack(x, 32)


def unpack(data, scales, dtype, order):
    return Mxfp8().load((data, scales), Layout(dtype, data.device, order))


def round_trip(x, packer=pack):
    return unpack(*packer(x), x.dtype, tuple(range(x.dim())))


def wide_ranging(dtype):
    """Rows of every magnitude, and rows that hold each special value."""
    x = torch.randn(280, 64) * torch.arange(-155, 125).double().exp2()[:, None].float()
    special = torch.randn(7, 64)
    special[0] = 0
    special[1:, 3] = torch.tensor([INF, -INF, NAN, 448, -0.0, torch.finfo(dtype).max])
    return torch.cat([x, special]).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("compiled", [False, True])
def test_bits_agree_with_torchao(dtype, compiled):
    x = wide_ranging(dtype)
    data, scales = (torch.compile(pack, fullgraph=True) if compiled else pack)(x)
    their_scales, their_data = to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    assert torch.equal(scales, their_scales.view(torch.uint8))
    numbers = ~their_data.float().isnan()  # a NaN's sign is not defined
    assert torch.equal(data.float().isnan(), ~numbers)
    assert torch.equal(data.view(torch.uint8)[numbers], their_data.view(torch.uint8)[numbers])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [32, 96])
def test_the_error_is_within_half_a_step(dtype, width):
    x = torch.randn(5, 7, width).to(dtype)
    data, scales = pack(x)
    assert (data.shape, scales.shape) == (x.shape, (5, 7, width // 32))
    assert ((round_trip(x) - x).float().abs() <= x.float().abs() / 16 + x.float().abs().max() / 2**17).all()


@pytest.mark.parametrize(
    ("value", "restored", "neighbour"),
    [(0.0, 0.0, 1.0), (1e-42, 0.0, 1.0), (INF, INF, 0.0), (-INF, -INF, 0.0), (NAN, NAN, NAN)],
)
def test_a_special_value_touches_only_its_own_block(value, restored, neighbour):
    x = torch.ones(1, 64)
    x[0, 0] = value
    expected = torch.tensor([[restored, *[neighbour] * 31, *[1.0] * 32]])
    torch.testing.assert_close(round_trip(x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("value", [0.0, 1e-42])
def test_a_block_below_every_scale_becomes_zeros(value):
    assert not round_trip(torch.full((2, 32), value)).any()


def test_a_strided_tensor_packs_as_its_copy_does_and_gets_its_layout_back():
    x = torch.randn(4, 64, 6).permute(2, 0, 1)
    restored = unpack(*pack(x), x.dtype, (1, 2, 0))
    assert restored.stride() == x.stride()
    assert torch.equal(restored, round_trip(x.contiguous()))


def same_bits(got, expected):
    numbers = ~expected.isnan()  # a NaN's sign is not defined
    return torch.equal(got.isnan(), ~numbers) and torch.equal(
        *(it[numbers].view(torch.int32) for it in (got, expected))
    )


def test_without_an_e4m3_type_the_bits_are_the_same(monkeypatch):
    """Every E4M3 value, every tie between two, and the FP32 values on either side of each."""
    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    edges = torch.cat([values, (values[1:] + values[:-1]) / 2])
    edges = torch.cat([edges, edges.nextafter(torch.tensor(448.0)), edges.nextafter(torch.tensor(0.0))])
    unscaled = torch.full((2 * len(edges), 64), 448.0)
    unscaled[:, 0] = torch.cat([edges, -edges])
    x = torch.cat([unscaled, wide_ranging(torch.float32)])
    expected, expected_scales = pack(x)
    monkeypatch.setattr(mxfp8_kernels, "_has_e4m3", lambda device: False)
    data, scales = pack(x)
    assert data.dtype is torch.uint8 and torch.equal(scales, expected_scales)
    assert same_bits(data.view(torch.float8_e4m3fn).float(), expected.float())
    assert same_bits(unpack(data, scales, x.dtype, (0, 1)), unpack(expected, scales, x.dtype, (0, 1)))


def test_no_rows():
    assert round_trip(torch.empty(0, 64)).shape == (0, 64)
