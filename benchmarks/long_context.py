"""Whether a plan holds at long context: python -m benchmarks.long_context, in the CUDA environment.

A few layers of Llama-3.1-8B's shape train with LoRA of rank 32 on one long sequence, with their inputs on the host.
With no GPU it runs on the rig, which skips every kernel.
"""

from __future__ import annotations

import argparse
import sys

import torch

from benchmarks import meter
from benchmarks.long_run import GIB, build, without_packing
from tests import rig

_SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "tie_word_embeddings": False}


def measure(layers: int, length: int, budget: str, offload: str) -> bool:
    """Prints each step's peak beside the plan's, and returns whether all the steps were within it."""
    import recut

    model = build(layers, rank=32, **_SHAPE)
    tokens, mask = torch.ones(1, length, dtype=torch.long).cuda(), torch.ones(1, length, dtype=torch.long)
    model(tokens[:, :64], mask[:, :64]).loss.backward()  # cuBLAS takes its workspaces once
    recut.apply(model, budget=budget, offload=offload, hardware="h100")
    peaks = []
    for _ in range(3):
        model.zero_grad()
        peaks.append(meter.peak_of(lambda: model(tokens, mask).loss.backward(), on_gpu=True))
    plan = recut.plans(model)[-1]
    print(plan, f"on the host: {plan.host_bytes / GIB:.2f} GiB", sep="\n")
    print("measured:", ", ".join(f"{peak / GIB:.3f}" for peak in peaks), f"GiB; planned: {plan.peak_bytes / GIB:.3f}")
    return max(peaks[1:]) <= plan.peak_bytes and peaks[0] <= (plan.budget_bytes or peaks[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"layers": 4, "length": 131072, "budget": "min", "offload": "512GiB"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    rig.install()
    with rig.without_arithmetic(), without_packing():
        sys.exit(not measure(options.layers, options.length, options.budget, options.offload))


if __name__ == "__main__":
    main()
