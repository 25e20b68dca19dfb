"""Measures how much replay a slow exchange hides: one plan, with and without its replays under the collectives.

A delay is injected into each exchange of rows: its wait returns no sooner than that long after its launch. That stands
for a slow network, which takes time and no compute.
"""

from __future__ import annotations

import argparse
import dataclasses
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import recut
from benchmarks.launch import is_rank, join, launch
from benchmarks.model import LanguageModel, Shape
from recut.compat.modes import ObserverMode
from recut.ir.hardware import PROFILES, encode_hardware
from recut.ops import name_of
from recut.partitioner import planner


class SlowExchanges(ObserverMode):
    """Delays the waits, and adds up the time that was spent between each launch and its wait."""

    def __init__(self, delay_s: float) -> None:
        super().__init__()
        self.delay_s, self.covered_s, self._launched = delay_s, 0.0, None

    def handle(self, op, args, kwargs):
        if name_of(op).endswith("::wait_tensor") and self._launched is not None:
            passed_s, self._launched = time.perf_counter() - self._launched, None
            self.covered_s += min(passed_s, self.delay_s)
            time.sleep(max(0.0, self.delay_s - passed_s))
        result = op(*args, **kwargs)
        if name_of(op).endswith("::all_to_all_single") and args[0].shape[-1] > 1:
            self._launched = time.perf_counter()
        return result


def measure(args: argparse.Namespace) -> None:
    group, shape = join(), Shape(blocks=args.blocks)
    tokens, targets = (it.clone() for it in torch.randint(shape.vocab, (2, shape.batch, shape.seq)))
    row_bytes = shape.batch * shape.seq * shape.top_k * shape.width * 4
    slow = dataclasses.replace(PROFILES["cpu"], link_bytes_per_s=row_bytes / args.delay_ms * 1e3, overlap_share=1.0)
    with tempfile.NamedTemporaryFile(suffix=".json") as profile:
        Path(profile.name).write_bytes(encode_hardware(slow))
        # With rewrites to choose among, overlap could change the choice, and the two plans would differ.
        options = {"budget": args.budget, "hardware": profile.name, "rewrites": "none", "imbalance": 1.15}
        steps = {}
        for name in ("overlapped", "serial"):
            torch.manual_seed(0)
            model = LanguageModel(shape, group)
            # The mode keeps the two compiles apart, and changes nothing.
            own = options | ({"mode": "default"} if name == "serial" else {})
            call = torch.compile(model, backend="recut", options=own, fullgraph=True)
            overlap = planner.overlap_replays if name == "overlapped" else lambda timed, limit: timed
            with mock.patch.object(planner, "overlap_replays", overlap):
                call(tokens, targets).backward()
            steps[name] = call, recut.plans(model)[-1]
    assert steps["overlapped"][1].schedule.saves == steps["serial"][1].schedule.saves
    seconds, covered = {name: [] for name in steps}, {name: [] for name in steps}
    for _ in range(args.rounds):
        for name, (call, _) in steps.items():
            loss = call(tokens, targets)
            dist.barrier()
            with SlowExchanges(args.delay_ms / 1e3) as exchanges:
                start = time.perf_counter()
                loss.backward()
            seconds[name].append(time.perf_counter() - start)
            covered[name].append(exchanges.covered_s)
    gains = [serial - own for serial, own in zip(seconds["serial"], seconds["overlapped"], strict=True)]
    if dist.get_rank() == 0:
        plan, serial_plan = steps["overlapped"][1], steps["serial"][1]
        could_ms = min(serial_plan.replay_ns / 1e6, 2 * (args.blocks - 1) * args.delay_ms)
        error = statistics.pstdev(gains) / len(gains) ** 0.5
        print(f"backward: {1e3 * statistics.median(seconds['serial']):.0f} ms serial")
        print(f"gain from overlap: {1e3 * statistics.median(gains):.1f} ± {1e3 * error:.1f} ms")
        print(f"replay that ran under an exchange: {1e3 * statistics.median(covered['overlapped']):.1f} ms")
        print(f"modelled: {plan.hidden_ns / 1e6:.1f} ms hidden, of {could_ms:.1f} ms that the delays could cover")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--budget", default="60MiB")
    parser.add_argument("--delay-ms", type=float, default=20.0)
    parser.add_argument("--rounds", type=int, default=41)
    args = parser.parse_args()
    measure(args) if is_rank() else launch("benchmarks.overlap", sys.argv[1:], ranks=2)


if __name__ == "__main__":
    main()
