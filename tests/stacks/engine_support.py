"""What the tests of bitsandbytes and DeepSpeed share."""

import torch

SETUPS = {
    "captured": {"policy": "per_block"},
    "per_block": {"policy": "per_block", "capture": False},
    "reentrant": {"policy": "per_block", "reentrant": True},
    "min": {"budget": "min", "capture": False},
    "roomy": {"budget": "1GiB", "capture": False},
    "auto": {"budget": "auto", "device_memory": "1GiB", "capture": False},
}


def batch(seed, length=32):
    tokens = torch.randint(3, 256, (2, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": tokens, "labels": tokens}


def assert_same_history(history, expected, tolerance=1e-4):
    """Each step is a list of tensors."""
    assert len(history) > 1
    for step, pair in enumerate(zip(history, expected, strict=True)):
        for got, plain in zip(*pair, strict=True):
            assert (got - plain).norm() <= tolerance * plain.norm(), f"step {step}: {got} is not {plain}"
