"""Measures recut beside its peers, each at that peer's own peak, and draws added time against measured peak."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import recut
from benchmarks import meter
from benchmarks.launch import is_rank, join, launch
from benchmarks.peers import HEADS, RECIPES, compile_peer
from benchmarks.subjects import SUBJECTS

PEERS = [*RECIPES, "knapsack=0.5", *(f"{head}+per_block" for head in HEADS), "by_hand+save_list"]
SHAPE = {"vocab": 3136}  # the reference run's ratio of vocabulary to width
IMBALANCE = 1.05  # the reference batch is close to balanced, and a peer's peak carries no margin either


class Comparison:
    """One model's variants, measured in one process so that their times compare."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.group = args, join(args.device)
        self.rows: list[dict[str, Any]] = []
        self.runs: list[meter.Run] = []

    def add(self, name: str, options: dict[str, Any] | None = None, **fields: Any) -> dict[str, Any]:
        """Measures a peer, or recut if there are options. A variant that fails keeps its row, with the error."""
        subject = SUBJECTS[self.args.models[0]](self.args.device, self.group, SHAPE | self.args.shape)
        if options is None:
            call = compile_peer(subject, name)
        else:
            options = {**options, "imbalance": IMBALANCE, "outputs": ["loss"]}
            call = torch.compile(subject.model, backend="recut", options=options, fullgraph=True)
        run = meter.Run(subject.model, lambda: subject.loss(call))
        row = {"variant": name, "tool": "peer" if options is None else "recut", **fields}
        try:
            run.step()
        except Exception as error:
            row["error"] = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:160]}"
        else:
            flops, row["all_to_alls"] = meter.work(run)
            # A peer's peak becomes recut's budget, which a late free must not raise.
            peak_bytes = meter.highest_peak_bytes(run) if "budget" in (options or {}) else meter.peak_bytes(run)
            row |= {"peak_bytes": peak_bytes, "gflop": round(flops / 1e9, 2)}
            if options is not None:
                row["predicted_bytes"] = recut.plans(subject.model)[-1].peak_bytes
            self.runs.append(run)
        self.rows.append(row)
        if dist.get_rank() == 0:
            print(json.dumps(row), flush=True)
        return row

    def measure(self) -> list[dict[str, Any]]:
        ceiling = self.add("none")["peak_bytes"]
        peers = [self.add(name) for name in self.args.peers]
        self.add("recut", {})
        budgets = [ceiling]
        for peer in peers:
            # Peers whose peaks are within 3% of each other are matched once.
            if "error" not in peer and all(abs(peer["peak_bytes"] / it - 1) > 0.03 for it in budgets):
                budgets.append(peer["peak_bytes"])
                self.add(f"recut at {peer['variant']}", {"budget": peer["peak_bytes"]}, against=peer["variant"])
        self.add("recut min", {"budget": "min"})
        if self.args.packed:
            packed = {"save_format": "mxfp8"}
            self.add("recut packed", packed, lossy=True)
            self.add("recut packed min, never", packed | {"budget": "min", "replay_transport": "never"}, lossy=True)
        seconds = meter.step_seconds(self.runs, self.args.rounds)
        for row, own in zip((row for row in self.rows if "error" not in row), seconds, strict=True):
            ratio, error = meter.time_ratio(own, seconds[0])
            row |= {"added_time": round(ratio - 1, 3), "time_error": round(error, 3)}
        return self.rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=SUBJECTS, default=list(SUBJECTS), help="none: only draw")
    parser.add_argument("--peers", nargs="+", default=PEERS)
    parser.add_argument("--packed", action="store_true", help="add MXFP8 saves, which are lossy")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--ranks", type=int, help="for the reference model (default: 2, or 1 with a single GPU)")
    parser.add_argument("--shape", type=json.loads, default={}, help="fields of model.Shape, as JSON")
    parser.add_argument("--rounds", type=int, default=31, help="timed steps for each variant")
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), default="benchmarks/results")
    args = parser.parse_args()

    if is_rank():
        rows = Comparison(args).measure()
        if dist.get_rank() == 0:
            record = {"model": args.models[0], "device": args.device, "ranks": dist.get_world_size()}
            record |= {"torch": torch.__version__, "shape": SHAPE | args.shape, "rounds": args.rounds, "rows": rows}
            (args.out / f"{args.models[0]}.json").write_text(json.dumps(record, indent=1) + "\n")
        dist.destroy_process_group()
        return

    from benchmarks.picture import draw, tabulate

    args.out.mkdir(parents=True, exist_ok=True)
    ranks = args.ranks or (min(2, torch.cuda.device_count()) if args.device == "cuda" else 2)
    for model in args.models:
        arguments = [*sys.argv[1:], "--out", str(args.out), "--models", model]
        launch("benchmarks.compare", arguments, ranks if model == "reference" else 1)
    records = [json.loads(path.read_text()) for name in SUBJECTS if (path := args.out / f"{name}.json").exists()]
    print(*map(tabulate, records), sep="\n\n")
    draw(records, args.out / "frontier.png")


if __name__ == "__main__":
    main()
