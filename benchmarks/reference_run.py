"""Models a published four-GPU run at full size, on fake tensors. docs/reference-run.md has the assumptions."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.model import LanguageModel, Shape
from recut.dumps.dump import Dump, make_dump
from recut.dumps.load import load
from recut.dumps.write import save
from recut.offline.replan import compare, replan
from recut.offline.timeline import timeline_of
from recut.offline.trace import Machine, trace
from recut.offline.views import text
from recut.options import parse_options

GIB = 2**30
# The run's description gives every figure here but the heads and the vocabulary.
SHAPE = Shape(blocks=8, width=4096, heads=32, experts=32, top_k=4, vocab=100_352, batch=2, seq=8192)
MACHINE = Machine("cuda", world_size=4)
OPTIONS = {"hardware": "b300", "imbalance": 1.0}
# One way, at 0.7 of the peak: NVLink 5, and one 400 Gb/s adapter for each GPU.
INTERCONNECTS, HOST_LINK = {"NVLink": 630e9, "Across nodes": 35e9}, 50e9
MEASURED_FREED_GIB, MEASURED_ADDED_TIME = 26.13, 0.265


def build() -> tuple[nn.Module, tuple[Tensor, ...]]:
    """The model and a microbatch, as `recut trace` takes them."""
    model = LanguageModel(SHAPE, dist.group.WORLD).to(torch.bfloat16)
    return model, tuple(torch.randint(SHAPE.vocab, (SHAPE.batch, SHAPE.seq)) for _ in range(2))


def with_resident_gradients(dump: Dump) -> Dump:
    """The same step when each gradient is added to a resident buffer as soon as it is computed, and then freed."""
    return make_dump(dataclasses.replace(dump.graph, gradients=()), dump.options)


def added_time(dump: Dump) -> float:
    """The modelled time of a whole step, over that of one with no recompute on the same hardware."""
    plain = make_dump(dump.graph, dataclasses.replace(dump.options, budget=None, offload=None))
    return timeline_of(dump).step_ns / timeline_of(plain).step_ns - 1


def print_budgets(dump: Dump) -> None:
    """With and without the rewrites, for the backend's own `accumulate=True`."""
    print("\n| Budget (modelled) | Rewrites | Peak GiB | Added time | Added TFLOP | Replayed collectives |")
    print("|---|---|--:|--:|--:|--:|")
    for budget, rewrites in itertools.product(("14GiB", "min"), ("none", "auto")):
        plan = (planned := replan(dump, {"budget": budget, "rewrites": rewrites})).plan
        cost = f"{added_time(planned):.1%} | {plan.replay_flops / 1e12:.1f} | {plan.replayed_transport}"
        print(f"| {budget} | {rewrites} | {plan.peak_bytes / GIB:.2f} | {cost} |")
        text.note(str(plan))


def print_hiding(dump: Dump) -> None:
    """At 14 GiB with the rewrites: overlap alone and with offload, over each interconnect, and with slower links."""
    print("\n| Interconnect (modelled) | Host link GB/s | No overlap | Overlap | And offload | On the host, GiB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, link in INTERCONNECTS.items():
        for link_share, host_share in ((1, 1), (0.5, 1), (1, 0.5)):
            rates = {"link_bytes_per_s": link * link_share, "host_bytes_per_s": HOST_LINK * host_share}
            hardware = dataclasses.replace(dump.hardware, **rates)
            options = dataclasses.replace(dump.options, hardware=hardware)
            serial = dataclasses.replace(options, hardware=dataclasses.replace(hardware, overlap_share=0))
            ways = serial, options, dataclasses.replace(options, offload=64 * GIB)
            dumps = [make_dump(dump.graph, it) for it in ways]
            shares = " | ".join(f"{added_time(it):.1%}" for it in dumps)
            links = f"{name}, {rates['link_bytes_per_s'] / 1e9:g} GB/s | {rates['host_bytes_per_s'] / 1e9:g}"
            print(f"| {links} | {shares} | {dumps[-1].plan.host_bytes / GIB:.1f} |", flush=True)


def print_table(title: str, dump: Dump) -> None:
    """Every policy, and the budget that equals per_block's peak."""
    budget = replan(dump, {"policy": "per_block"}).plan.peak_bytes
    rows = compare(replan(dump, {"budget": budget}), text.note)
    print(
        f"\n{title}\n\n| Plan (modelled) | Peak GiB | Freed GiB | Added time | Replayed TFLOP | Replayed collectives |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for row in rows:
        name = "budget = per_block's peak" if row is rows[-1] else row.name
        memory = f"{row.peak_bytes / GIB:.2f} | {(rows[0].peak_bytes - row.peak_bytes) / GIB:.2f}"
        print(
            f"| {name} | {memory} | {row.added_time:.1%} | {row.replay_flops / 1e12:.1f} | {row.replayed_transport} |"
        )
    per_block = next(row for row in rows if row.name == "per_block")
    freed, added = (rows[0].peak_bytes - per_block.peak_bytes) / GIB, per_block.added_time
    print(
        f"\nper_block frees {freed:.2f} GiB modelled and {MEASURED_FREED_GIB} measured "
        f"({freed / MEASURED_FREED_GIB - 1:+.1%}); it adds {added:.1%} modelled and {MEASURED_ADDED_TIME:.1%} measured "
        f"({added / MEASURED_ADDED_TIME - 1:+.1%}), to a modelled microbatch of {text.show_time(rows[0].step_ns)}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="keep the dump here")
    parser.add_argument("--dump", type=Path, metavar="FILE", help="use a kept dump, and do not trace")
    args = parser.parse_args()
    if args.dump:
        dump = replan(load(args.dump), {"policy": "none"})
    else:
        dump = trace(build, parse_options(OPTIONS), MACHINE, symbolic=True, progress=text.note)
    if args.output:
        text.note(f"Wrote {save(dump, args.output)}")
    print_table("With gradients in resident buffers, as the run counts memory:", with_resident_gradients(dump))
    print_table("With fresh gradients, as a budget counts memory:", dump)
    accumulating = parse_options(OPTIONS | {"accumulate": True, "budget": "14GiB"})
    dump = trace(build, accumulating, MACHINE, symbolic=False, progress=text.note)
    print_budgets(dump)
    print_hiding(dump)


if __name__ == "__main__":
    main()
