"""Test doubles of GPU libraries' operators: their names and schemas, over CPU bodies."""

import itertools

import torch
from torch import Tensor


def _weights(q, k, dropout_p, seed):
    weights = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1)).softmax(-1)
    kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(seed)) >= dropout_p
    return weights, kept / (1 - dropout_p)


@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
def flash_attention_double(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, causal: bool) -> tuple[Tensor, Tensor]:
    """Takes (batch, sequence, heads, width). With dropout it draws a seed, and carries no tag that says so."""
    seed = int(torch.randint(1 << 30, ())) if dropout_p else 0
    weights, kept = _weights(q, k, dropout_p, seed)
    return (weights * kept @ v.transpose(1, 2)).transpose(1, 2).contiguous(), torch.tensor([seed, 0])


@torch.library.custom_op("doubles::attention_backward", mutates_args=())
def _attention_backward(grad: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor, p: float) -> list[Tensor]:
    weights, kept = _weights(a, b, p, int(state[0]))
    grad, q, k, v = (tensor.transpose(1, 2) for tensor in (grad, a, b, c))
    scores = weights * ((kept_grad := grad @ v.mT * kept) - (kept_grad * weights).sum(-1, keepdim=True))
    return [it.transpose(1, 2).contiguous() for it in (scores @ k, scores.mT @ q, (weights * kept).mT @ grad)]


def _save_attention(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.dropout_p = inputs[3]


flash_attention_double.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(2, dtype=torch.long)))
_attention_backward.register_fake(lambda grad, *_: [grad.new_empty(grad.shape) for _ in range(3)])
flash_attention_double.register_autograd(
    lambda ctx, grad, _: (*_attention_backward(grad, *ctx.saved_tensors, ctx.dropout_p), None, None),
    setup_context=_save_attention,
)


def permute_double(name, order_of=lambda routes: routes.flatten().argsort(stable=True), padding=0):
    """An operator that returns rows sorted by expert, beside the map that sorted them, whose padding is garbage."""
    garbage = itertools.count()

    @torch.library.custom_op(name, mutates_args=())
    def permute(x: Tensor, routes: Tensor) -> tuple[Tensor, Tensor]:
        order = order_of(routes)
        return x[order // routes.shape[1]], torch.cat([order, order.new_full((padding,), next(garbage))])

    def save(ctx, inputs, output):
        ctx.save_for_backward(output[1])
        ctx.shape, ctx.top_k = inputs[0].shape, inputs[1].shape[1]

    permute.register_fake(
        lambda x, routes: (x.new_empty(routes.numel(), x.shape[1]), routes.new_empty(routes.numel() + padding))
    )
    permute.register_autograd(
        lambda ctx, grad, _: (
            grad.new_zeros(ctx.shape).index_add(0, ctx.saved_tensors[0][: len(grad)] // ctx.top_k, grad),
            None,
        ),
        setup_context=save,
    )
    return permute


def rotating_dispatch_double(name, style="plain"):
    """A transport that returns one of two buffers in turn, and so overwrites what it returned two calls ago.

    By `style`, it also writes an argument, or is a registered effect, or delivers only when it is waited for.
    """
    buffers, pending, sent = [torch.zeros(256, 64) for _ in range(2)], [], torch.zeros(())

    @torch.library.custom_op(name, mutates_args=["count"] if style == "writes" else ())
    def dispatch(x: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        buffers.reverse()
        pending.append(x.clone())
        if not style.startswith("waits"):
            buffers[0].data.copy_(pending.pop())
        return buffers[0], torch.ones(())

    @torch.library.custom_op(f"waits::{name.replace('::', '_')}", mutates_args=())
    def wait(handle: Tensor) -> Tensor:
        buffers[0].data.copy_(pending.pop())
        return torch.ones(())

    dispatch.register_fake(lambda x, count: (torch.empty_like(x), x.new_empty(())))
    wait.register_fake(lambda handle: handle.new_empty(()))
    if style == "effect":
        torch.library._register_effectful_op(dispatch._opoverload, torch.library.EffectType.ORDERED)

    class Exchange(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            rows, handle = dispatch(x, sent)
            view = rows.view(x.shape)
            if style.startswith("waits"):
                return view, wait(rows if style == "waits on rows" else handle)
            return view, handle

        @staticmethod
        def backward(ctx, grad, _):
            return grad

    return dispatch, lambda x: torch.mul(*Exchange.apply(x))
