"""The host time that a wrapper takes for each operator, beside `torch.utils.checkpoint`.

The tensors are so small that kernels take next to no time, as when a GPU waits for launches. The "floor" is
`torch.utils.checkpoint` with a dispatch mode that does nothing in both passes, which no wrapper can go below by much.
"""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import recut
from benchmarks.model import LanguageModel, Shape
from recut.compat.modes import ObserverMode

SHAPE = Shape(blocks=8, width=16, heads=2, experts=4, top_k=2, vocab=16, batch=1, seq=8)
VARIANTS = ("none", "checkpoint", "floor", "recut")


class _Counter(ObserverMode):
    count = 0

    def handle(self, op, args, kwargs):
        self.count += 1
        return op(*args, **kwargs)


class _Empty(TorchDispatchMode):
    """The least that it costs to see each operator in Python."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # as a wrapper's mode does

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def _under_empty_mode(function, *args):
    with _Empty():
        return function(*args)


def build(variant: str) -> Callable[[], torch.Tensor]:
    """The reference model's forward, with every block replayed unless the variant is "none"."""
    torch.manual_seed(0)
    model, tokens = LanguageModel(SHAPE), torch.randint(SHAPE.vocab, (SHAPE.batch, SHAPE.seq))
    if variant == "recut":
        recut.apply(model, policy="per_block")
    for block in model.blocks if variant in ("checkpoint", "floor") else ():
        forward = functools.partial(_under_empty_mode, block.forward) if variant == "floor" else block.forward
        block.forward = functools.partial(checkpoint, forward, use_reentrant=False)
    return functools.partial(model, tokens, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()
    torch.set_num_threads(1)
    forwards, best = {variant: build(variant) for variant in VARIANTS}, dict.fromkeys(VARIANTS, float("inf"))
    with _Counter() as operators:
        forwards["none"]()
    for _ in range(args.rounds):
        for variant, forward in forwards.items():
            began = time.process_time()
            forward().backward()
            best[variant] = min(best[variant], time.process_time() - began)
    for variant, seconds in best.items():
        added = (seconds - best["none"]) / operators.count
        print(
            f"{variant}: a step takes {seconds * 1e3:.1f} ms, and adds {added * 1e6:.0f} µs for each forward operator"
        )


if __name__ == "__main__":
    main()
