"""Trains the demo's model on its text with exact and with packed saves, from the same seeds, and draws both losses."""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.progress import track

from benchmarks.model import LanguageModel
from examples.demo import SHAPE, batch

_WINDOW = 20  # steps in a running mean


def train(options: dict[str, str], seeds: int, steps: int) -> list[list[float]]:
    """Each seed's losses. A seed fixes the initial weights and the order of the batches."""
    model, curves = LanguageModel(SHAPE), []
    call = torch.compile(model, backend="recut", options=options, fullgraph=True)
    for seed in range(seeds):
        torch.manual_seed(seed)
        model.load_state_dict(LanguageModel(SHAPE).state_dict())
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        curves.append([])
        for step in track(range(steps), f"{options or 'exact'}, seed {seed}"):
            optimizer.zero_grad()
            loss = call(*batch(seed * steps + step))
            loss.backward()
            optimizer.step()
            curves[-1].append(loss.item())
    return curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/loss.png"))
    args = parser.parse_args()
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    smooth = {}
    for name, options, style in (("exact", {}, "C0-"), ("packed (lossy)", {"save_format": "mxfp8"}, "C1--")):
        curves = train(options, args.seeds, args.steps)
        print(f"{name}: mean loss over the last 50 steps", [round(statistics.mean(c[-50:]), 4) for c in curves])
        smooth[name] = torch.tensor(curves).unfold(1, _WINDOW, 1).mean(-1).T
        losses.plot(range(_WINDOW, args.steps + 1), smooth[name], style, linewidth=1)[0].set_label(name)
    gaps.plot(range(_WINDOW, args.steps + 1), smooth["packed (lossy)"] - smooth["exact"], "C2", linewidth=1)
    losses.set(xlabel="step", ylabel=f"training loss, mean of {_WINDOW} steps", title=f"{args.seeds} seeds")
    gaps.set(xlabel="step", title="packed minus exact, for each seed")
    losses.legend()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
