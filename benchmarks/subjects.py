"""The models that the comparison runs on, with the module names that hand recipes need."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.model import LanguageModel, Shape

HeadLoss = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Subject:
    """`attention` and `feed_forward` are paths within a block; the latter holds no transport."""

    model: nn.Module
    blocks: nn.ModuleList
    attention: str
    feed_forward: tuple[str, ...]
    loss: Callable[[Callable[..., Any]], Tensor]
    # A forward that gives its head's input, weight and targets to a loss, in place of making the logits.
    forward_with: Callable[[HeadLoss], Callable[..., Any]]


def _tokens(vocab: int, batch: int, seq: int, device: str) -> Tensor:
    generator = torch.Generator().manual_seed(1 + dist.get_rank())
    return torch.randint(vocab, (2, batch, seq), generator=generator).to(device)


def _dtype(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32  # many CPUs emulate BF16 matmul


def reference(device: str, group: dist.ProcessGroup | None, sizes: dict[str, int]) -> Subject:
    """The reference model, expert-parallel over the group."""
    shape = Shape(**sizes)
    torch.manual_seed(0)
    model = LanguageModel(shape, group).to(device, _dtype(device))
    tokens, targets = _tokens(shape.vocab, shape.batch, shape.seq, device)

    def forward(loss: HeadLoss, tokens: Tensor, targets: Tensor) -> Tensor:
        x = model.embed(tokens)
        for block in model.blocks:
            x = block(x)
        return loss(model.norm(x).flatten(0, 1), model.head.weight, targets.flatten())

    parts = model.blocks, "attention", ("ffn.experts", "ffn.shared")
    return Subject(model, *parts, lambda call: call(tokens, targets), lambda loss: functools.partial(forward, loss))


def mixtral(device: str, group: dist.ProcessGroup | None, sizes: dict[str, int]) -> Subject:
    """transformers' Mixtral, unedited, with random weights."""
    import transformers

    shape = Shape(**{"blocks": 4, "experts": 8, "top_k": 2, **sizes})
    config = transformers.MixtralConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.width,
        intermediate_size=2 * shape.width,
        num_hidden_layers=shape.blocks,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.heads // 2,
        num_local_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        use_cache=False,
        experts_implementation="grouped_mm",
    )
    torch.manual_seed(0)
    model = transformers.MixtralForCausalLM(config).to(device, _dtype(device))
    return _causal_subject(model, "mlp.experts", shape, device)


def llama(device: str, group: dist.ProcessGroup | None, sizes: dict[str, int]) -> Subject:
    """transformers' Llama, a dense model, unedited, with random weights."""
    import transformers

    shape = Shape(**{"blocks": 4, **sizes})
    config = transformers.LlamaConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.width,
        intermediate_size=4 * shape.width,
        num_hidden_layers=shape.blocks,
        num_attention_heads=shape.heads,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).to(device, _dtype(device))
    return _causal_subject(model, "mlp", shape, device)


def _causal_subject(model: nn.Module, feed_forward: str, shape: Shape, device: str) -> Subject:
    tokens = _tokens(shape.vocab, shape.batch, shape.seq, device)[0]

    def forward(loss: HeadLoss, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        hidden = model.model(input_ids=input_ids).last_hidden_state
        return {"loss": loss(hidden[:, :-1].flatten(0, 1), model.lm_head.weight, labels[:, 1:].flatten())}

    def loss(call: Callable[..., Any]) -> Tensor:
        return call(input_ids=tokens, labels=tokens)["loss"]

    parts = model.model.layers, "self_attn", (feed_forward,)
    return Subject(model, *parts, loss, lambda head_loss: functools.partial(forward, head_loss))


SUBJECTS = {"reference": reference, "mixtral": mixtral, "llama": llama}
