"""What the table says about an operator, and what `declare_op` accepts."""

import pytest
import torch
from torch import Tensor

import recut
from recut import ops
from recut.ir.graph import Work
from tests.ops.doubles import flash_attention_double

aten = torch.ops.aten


@torch.library.custom_op("facts::sort_rows", mutates_args=["counts"])
def sort_rows(x: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    return x.clone(), x.argsort()


@torch.library.custom_op("facts::dispatch_pool_attention_mm", mutates_args=())
def misleading(x: Tensor) -> Tensor:
    return x.clone()


def test_a_name_decides_nothing():
    facts = ops.facts_of(torch.ops.facts.dispatch_pool_attention_mm.default)
    assert (facts.work, facts.transport, facts.draws, facts.is_known) == (Work.UNKNOWN, None, ops.RngUse.MAYBE, False)


def test_record_stream_writes_nothing():
    assert not ops.facts_of(aten.record_stream.default).written


@pytest.mark.parametrize(
    "spelling",
    [sort_rows, torch.ops.facts.sort_rows, torch.ops.facts.sort_rows.default, "facts::sort_rows", " facts.sort_rows"],
    ids=str,
)
def test_an_operator_is_declared_however_it_is_spelled(spelling):
    recut.declare_op("torch.ops.facts.sort_rows.default")
    assert not ops.facts_of(torch.ops.facts.sort_rows.default).is_known
    recut.declare_op(spelling, results=["value", "route", "route"])
    assert [kind.value for kind in ops.facts_of(torch.ops.facts.sort_rows.default).results] == ["value", *2 * ["route"]]


@pytest.mark.parametrize(
    ("op", "keywords", "message"),
    [
        ("facts::missing", {}, "no registered operator"),
        ("", {}, "no registered operator"),
        (torch.sin, {}, "no registered operator"),
        (aten.mm, {}, "PyTorch's own"),
        (sort_rows, {"results": "rout"}, "route"),
        (sort_rows, {"results": ["value", "route"]}, "one for each tensor"),
        (sort_rows, {"flops": -1}, "from 0 up"),
        (sort_rows, {"scratch_bytes": "1GiB"}, "from 0 up"),
        (sort_rows, {"flops": float("nan")}, "from 0 up"),
    ],
)
def test_a_bad_declaration_names_its_fix(op, keywords, message):
    with pytest.raises(ValueError, match=message):
        recut.declare_op(op, **keywords)


BYTES_PER_ROW = 8


def test_the_cache_key_follows_the_numbers_that_a_formula_reads(monkeypatch):
    def key(formula):
        recut.declare_op(sort_rows, scratch_bytes=formula)
        return ops.declarations_key()

    def from_global(x, counts):
        return BYTES_PER_ROW * len(x)

    first, second, again = (key(lambda x, counts, size=size: size * len(x)) for size in (8, 16, 8))
    assert first == again != second
    before = key(from_global)
    monkeypatch.setitem(globals(), "BYTES_PER_ROW", 16)
    assert key(from_global) != before


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def flops(op, args, results, **kwargs):
    call = ops.OpCall(op, args, kwargs, results, ops.tensors_in(args), results)
    return torch.tensor([1.0, *map(float, ops.flop_factors(call, ops.facts_of(op).work))], dtype=torch.double).prod()


def test_attention_costs_the_same_in_either_layout():
    batch, heads, tokens, width = 2, 4, 1024, 64
    full = 4 * batch * heads * tokens * tokens * width
    by_heads, by_tokens = meta(batch, heads, tokens, width), meta(batch, tokens, heads, width)
    sdpa, flash = aten._scaled_dot_product_flash_attention.default, flash_attention_double._opoverload
    assert flops(sdpa, 3 * [by_heads], [by_heads]) == flops(flash, [*3 * [by_tokens], 0.0, False], [by_tokens]) == full
    assert flops(sdpa, 3 * [by_heads], [by_heads], is_causal=True) == full / 2


def test_packed_sequences_cost_by_the_longest_and_a_window_by_its_width():
    rows, offsets = meta(8192, 4, 64), meta(9, dtype=torch.int32)
    args = [rows, rows, rows, offsets, offsets, 1024, 1024, 0.0, False, False]
    op = aten._flash_attention_forward.default
    assert flops(op, args, [rows]) == 4 * rows.numel() * 1024
    assert flops(op, args, [rows], window_size_left=127, window_size_right=0) == 4 * rows.numel() * 128


@torch.library.custom_op("facts::windowed", mutates_args=())
def windowed(
    q: Tensor, k: Tensor, v: Tensor, window_size: list[int], cu_seqlens_q: Tensor | None, max_seqlen_k: Tensor | None
) -> Tensor:
    return q.clone()


@pytest.mark.parametrize("window", [[], [7], [7, 7, 7], [-1, -1]], ids=str)
def test_attention_arguments_of_another_meaning_are_ignored(window):
    rows, offsets, op = meta(512, 4, 64), meta(9, dtype=torch.int32), torch.ops.facts.windowed.default
    assert flops(op, [rows, rows, rows, window, offsets, meta()], [rows]) == 4 * rows.numel() * 512


@pytest.mark.parametrize(
    ("name", "way"),
    [("dispatch", "DISPATCH"), ("combine", "COMBINE"), ("dispatch_bwd", "COMBINE"), ("combine_bwd", "DISPATCH")],
)
def test_a_gradient_travels_the_other_way(name, way):
    @torch.library.custom_op(f"transformer_engine_ep::{name}", mutates_args=())
    def transport_double(x: Tensor) -> Tensor:
        return x.clone()

    assert ops.transport_of(getattr(torch.ops.transformer_engine_ep, name).default) is ops.TransportKind[way]


@pytest.mark.parametrize("name", ["_scaled_mm", "_scaled_mm_v2"])
def test_an_fp8_product_is_a_matmul(name):
    left, right = meta(128, 64, dtype=torch.float8_e4m3fn), meta(64, 32, dtype=torch.float8_e4m3fn)
    assert flops(getattr(aten, name).default, [left, right, meta(), meta()], [meta(128, 32)]) == 2 * 128 * 64 * 32


def test_a_convolution_is_priced_by_pytorchs_registry():
    args = [meta(1, 8, 100), meta(16, 8, 3), None, [1], [0], [1], False, [0], 1]
    call = ops.OpCall(aten.convolution.default, args, {}, result := meta(1, 16, 98), args[:2], [result])
    assert ops.flop_factors(call, Work.MATMUL) == [2 * 16 * 98 * 8 * 3]
