"""Whether a share holds through a long fine-tune: python -m benchmarks.long_run, in the CUDA environment.

A model of Llama-3.2-1B's shape trains with LoRA on batches of changing length and padding, with an evaluation halfway.
With no GPU it runs on the rig, which skips every kernel.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import sys
import warnings
from unittest import mock

import torch
from torch import Tensor, nn

from tests import rig

GIB = 2**30
_SHAPE = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True}
_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}


class Lora(nn.Module):
    """A frozen layer with an FP32 adapter, as PEFT makes it."""

    def __init__(self, base: nn.Linear, rank: int = 16) -> None:
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, rank, False), nn.Linear(rank, base.out_features, False)

    def forward(self, x: Tensor) -> Tensor:
        result = self.base(x)
        return (result + self.up(self.down(x.float()))).to(result.dtype)


class MaskedOnlyIfPadded(nn.Module):
    """transformers asks the device whether a batch is padded. The rig cannot answer, so the host does here."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, mask: Tensor) -> object:
        return self.model(tokens, attention_mask=None if mask.all() else mask.cuda(), labels=tokens)


def build(layers: int, rank: int = 16, **changes: object) -> nn.Module:
    import transformers

    with torch.device("cuda"):
        config = transformers.LlamaConfig(num_hidden_layers=layers, **_SHAPE | _HEADS | changes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
        for parent in list(model.model.layers.modules()):
            for name, child in list(parent.named_children()):
                if isinstance(child, nn.Linear):
                    setattr(parent, name, Lora(child, rank))
    return MaskedOnlyIfPadded(model).train()


def without_packing() -> contextlib.AbstractContextManager[object]:
    """The rig has no values, so it cannot tell transformers that each row holds one sequence."""
    return mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda positions: None)


def make_batch(generator: random.Random, may_pad: bool, longest: int) -> tuple[Tensor, Tensor]:
    length = generator.randrange(longest // 8, longest + 1)
    mask = torch.ones(4, length, dtype=torch.long)
    if may_pad and generator.random() < 0.5:
        mask[0, length // 2 :] = 0
    return torch.ones(4, length, dtype=torch.long).cuda(), mask


def train(batches: int, layers: int, longest: int, device_bytes: int) -> None:
    import recut

    model, generator = recut.apply(build(layers), budget="auto", device_memory=device_bytes), random.Random(0)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    with without_packing(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", recut.BudgetWarning)
        for index in range(batches):
            model(*make_batch(generator, index >= batches // 10, longest)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            for _ in range(8 if index == batches // 2 else 0):
                with torch.no_grad():
                    model.eval()(*make_batch(generator, True, longest))
                model.train()
    peak_bytes, share_bytes = torch.cuda.max_memory_allocated(), 0.9 * device_bytes
    print(f"allocated: at most {peak_bytes / GIB:.2f} GiB of a share of {share_bytes / GIB:.2f}")
    print(f"plans: {len(recut.plans(model))}")
    print(*(f"warning: {one.message}" for one in caught if one.category is recut.BudgetWarning), sep="\n")
    sys.exit(peak_bytes > share_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"batches": 300, "layers": 16, "longest": 4096, "device-gib": 24}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    rig.install()
    with rig.without_arithmetic():
        train(options.batches, options.layers, options.longest, options.device_gib * GIB)


if __name__ == "__main__":
    main()
