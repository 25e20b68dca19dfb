"""What people use today, each as its own users would set it up. A recipe runs uncompiled or under Inductor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from benchmarks.by_hand import TiledLoss, scale_hidden_rows
from benchmarks.subjects import Subject

_KEPT = ("_scaled_dot_product", "topk", "all_to_all_single")


def _checkpoint(module: nn.Module, **settings: Any) -> None:
    module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False, **settings)


def per_block(subject: Subject) -> None:
    """torch.utils.checkpoint around every block."""
    for block in subject.blocks:
        _checkpoint(block)


def _save_list_contexts() -> Any:
    matmuls = {False: 0, True: 0}

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        keep = any(name in op.name() for name in _KEPT)
        if op is torch.ops.aten.mm.default:
            matmuls[context.is_recompute] += 1
            keep = matmuls[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def save_list(subject: Subject) -> None:
    """In torchtitan's manner: keep attention, top-k, all-to-all and every other dense matmul."""
    for block in subject.blocks:
        _checkpoint(block, context_fn=_save_list_contexts)


def module_list(subject: Subject) -> None:
    """In Megatron's manner: checkpoint named modules, here attention and the feed-forward work, but no transport."""
    for block in subject.blocks:
        for path, module in block.named_modules():
            if path in (subject.attention, *subject.feed_forward):
                _checkpoint(module)


def torch_remat(subject: Subject) -> None:
    """torch_remat: a checkpoint around every block, with attention as a saved region."""
    import torch_remat as remat

    def saved(forward: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: remat.region(forward, "attention", recompute=False)(*args, **kwargs)

    def replayed(forward: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: remat.checkpoint()(forward)(*args, **kwargs)

    for block in subject.blocks:
        attention = block.get_submodule(subject.attention)
        attention.forward = saved(attention.forward)
        block.forward = replayed(block.forward)


def by_hand(subject: Subject) -> None:
    """The loss tiled by hand, and in the reference model the routing weights moved before the experts' last product."""
    subject.model.forward = subject.forward_with(TiledLoss.apply)
    scale_hidden_rows(subject.model)


def linear_cross_entropy(subject: Subject) -> None:
    """PyTorch's own chunked head and loss. Under torch.compile it forces this option, with a graph break if unset."""
    loss = functools.partial(F.linear_cross_entropy, options=nn.LinearCrossEntropyOptions(allow_retain_graph=True))
    subject.model.forward = subject.forward_with(loss)


def auto_chunker(subject: Subject) -> None:
    """Inductor's own chunking, which `compile_peer` turns on. It needs a model that does not return its logits."""
    subject.model.forward = subject.forward_with(lambda x, weight, y: F.cross_entropy((x @ weight.T).float(), y))


RECIPES = {"per_block": per_block, "save_list": save_list, "module_list": module_list, "torch_remat": torch_remat}
HEADS = {"by_hand": by_hand, "linear_cross_entropy": linear_cross_entropy, "auto_chunker": auto_chunker}


def compile_peer(subject: Subject, name: str) -> Callable[..., Any]:
    """`name` is "none", a recipe, or "knapsack=F" for PyTorch's activation_memory_budget, perhaps after "HEAD+"."""
    head, _, recipe = name.rpartition("+")
    kind, _, fraction = recipe.partition("=")
    if head:
        HEADS[head](subject)
    chunking = {"auto_chunker.enable": True} if head == "auto_chunker" else {}
    if kind not in ("none", "knapsack"):
        RECIPES[kind](subject)

    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        with (
            torch._functorch.config.patch(activation_memory_budget=float(fraction or 1)),
            torch._inductor.config.patch(chunking),
        ):
            return torch._dynamo.lookup_backend("inductor")(graph, inputs)

    # A transformers block sets a context variable, which Dynamo otherwise refuses inside a checkpoint.
    tolerant = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
    return tolerant(torch.compile(subject.model, backend=backend, fullgraph=True))
