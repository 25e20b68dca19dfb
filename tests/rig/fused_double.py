"""Test doubles of the CUDA operators whose CPU kernel is missing, or returns other types or layouts."""

import functools

import torch

aten = torch.ops.aten


def _wide(tensor):
    """The tensor in the type that CUDA kernels accumulate in."""
    return None if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _scores(query, key, attn_bias, is_causal, scale):
    scores = _wide(query) @ _per_query_head(key, query).mT * scale
    if attn_bias is not None:
        scores = scores + attn_bias
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores


def _per_query_head(tensor, query):
    return _wide(tensor).repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _dropout_scale(shape, probability, seed, offset):
    """Like a fused kernel's mask, this depends only on the Philox state that forward returns."""
    generator = torch.Generator().manual_seed(hash((seed, offset)) % 2**32)
    return (torch.rand(shape, generator=generator) >= probability) / (1 - probability)


def _philox_cells(seed, offset):
    """Flash attention keeps both numbers in its first tensor."""
    return tuple(seed.view(torch.int64)) if seed.numel() == 2 else (seed, offset)


def _attention(state_at, results, philox, query, key, value, dropout_p, is_causal, scale, attn_bias=None, **_):
    scores = _scores(query, key, attn_bias, is_causal, scale or query.shape[-1] ** -0.5)
    weights = scores.softmax(-1).nan_to_num(0) if attn_bias is not None else scores.softmax(-1)
    if dropout_p:
        philox = philox[0] % 2**63, philox[1]
        for cell, number in zip(_philox_cells(*results[state_at : state_at + 2]), philox, strict=True):
            cell.fill_(number)
        weights = weights * _dropout_scale(weights.shape, dropout_p, *philox)
    results[0].copy_(weights @ _per_query_head(value, query))
    if results[1].numel():  # efficient attention pads the last dimension, or leaves the tensor empty
        results[1].fill_(torch.inf)[..., : scores.shape[-2]] = scores.logsumexp(-1).nan_to_num(torch.nan, neginf=0)


def _attention_backward(results, _, query, key, value, out, logsumexp, dropout_p, is_causal, scale, **more):
    """Reads every saved tensor that the real kernel reads, so that a wrong one shows."""
    grad, scale = _wide(more.get("grad_out", more.get("grad_out_"))), scale or query.shape[-1] ** -0.5
    scores = _scores(query, key, more.get("attn_bias"), is_causal, scale)
    weights, kept = (scores - logsumexp[..., : scores.shape[-2], None]).exp(), 1
    if dropout_p:
        philox = (cell.item() for cell in _philox_cells(more["philox_seed"], more["philox_offset"]))
        kept = _dropout_scale(weights.shape, dropout_p, *philox)
    grad_scores = weights * (grad @ _per_query_head(value, query).mT * kept - (grad * out).sum(-1, keepdim=True))
    results[0].copy_(grad_scores @ _per_query_head(key, query) * scale)
    for result, per_head in zip(
        results[1:3], (grad_scores.mT @ _wide(query) * scale, (weights * kept).mT @ grad), strict=True
    ):
        result.copy_(per_head.unflatten(1, (key.shape[1], -1)).sum(2))
    if len(results) > 3 and results[3] is not None:
        results[3].copy_(grad_scores)


def _in_wide_types(op):
    """Computes `op` on widened inputs. On CUDA a norm's statistics stay wide, and each result has its own type."""

    def fill(results, _, **named):
        wide = {name: _wide(it) if torch.is_tensor(it) else it for name, it in named.items()}
        for result, value in zip(results, op(**wide), strict=True):
            if result is not None and value is not None:
                result.copy_(value.view(result.shape))

    return fill


def _rms_norm(input, normalized_shape, weight, eps):
    dims = list(range(-len(normalized_shape), 0))
    rstd = (input.square().mean(dims, keepdim=True) + (torch.finfo(input.dtype).eps if eps is None else eps)).rsqrt()
    return input * rstd * (1 if weight is None else weight), rstd


def _rms_norm_backward(grad_out, input, normalized_shape, rstd, weight, output_mask):
    dims = list(range(-len(normalized_shape), 0))
    normal, grad = input * rstd, grad_out * (1 if weight is None else weight)
    grad_input = (grad - normal * (grad * normal).mean(dims, keepdim=True)) * rstd
    return grad_input, (grad_out * normal).sum_to_size(normalized_shape)


def _softmax(op, x, dim, half_to_float):
    return op(x.float() if half_to_float else x, dim, False)


def _softmax_backward(op, grad, output, dim, input_dtype):
    return op(grad, output, dim, grad.dtype).to(input_dtype)


def _grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    """Rows beyond the last offset are left unwritten on a GPU, so here they are NaN."""
    result = aten._grouped_mm(a, b, offs, bias, out_dtype)
    if a.dim() == 2 and b.dim() == 3:
        result[offs[-1] :] = torch.nan
    return result


def _addmm_dtype(total, left, right, out_dtype, *, out, **scales):
    assert total.dtype == out.dtype == out_dtype == torch.float32 and left.dtype == right.dtype == torch.bfloat16
    return torch.addmm(total, left.float(), right.float(), out=out, **scales)


def _histc(x, *args, **kwargs):
    return aten.histc(x if x.is_floating_point() else x.double(), *args, **kwargs).to(x.dtype)


# Each takes the results that CUDA's host code allocated, the Philox state before the call, and the named arguments.
INTO_RESULTS = {
    aten._scaled_dot_product_flash_attention.default: functools.partial(_attention, 6),
    aten._scaled_dot_product_efficient_attention.default: functools.partial(_attention, 2),
    aten._scaled_dot_product_flash_attention_backward.default: _attention_backward,
    aten._scaled_dot_product_efficient_attention_backward.default: _attention_backward,
    aten.native_layer_norm.default: _in_wide_types(aten.native_layer_norm.default),
    aten.native_layer_norm_backward.default: _in_wide_types(aten.native_layer_norm_backward.default),
    aten._fused_rms_norm.default: _in_wide_types(_rms_norm),
    aten._fused_rms_norm_backward.default: _in_wide_types(_rms_norm_backward),
}
# Each stands in for the operator's CPU kernel.
ON_CPU = {
    **{op: functools.partial(_softmax, op) for op in (aten._softmax.default, aten._log_softmax.default)},
    **{
        op: functools.partial(_softmax_backward, op)
        for op in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
    },
    aten._grouped_mm.default: _grouped_mm,
    aten.addmm.dtype_out: _addmm_dtype,
    aten.remainder.Tensor: torch.remainder,
    aten.histc.default: _histc,
}
