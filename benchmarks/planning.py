"""Times recut's passes and planner on the reference model's joint graph, beside PyTorch's own partitioner.

Tracing is not timed: both partitioners pay for it alike. Nothing is compiled or run.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import signal
import time
import tracemalloc
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.model import LanguageModel, Shape
from recut.compat.compilers import PartitionFn, compile_with_inductor
from recut.compat.dynamo import copy_graph
from recut.partitioner.frontier import _segment_menu


class Done(BaseException):
    """Ends a compile. Dynamo would wrap an Exception."""


def seconds(work: Callable[[], object], limit_s: int) -> str:
    def stop(*_: object) -> None:
        raise Done

    gc.collect()  # what tracing left behind is no partitioner's doing
    signal.signal(signal.SIGALRM, stop)
    signal.alarm(limit_s)
    start = time.process_time()
    try:
        work()
    except Done:
        return f"over {limit_s}"
    except Exception as error:
        return f"fails: {type(error).__name__}"
    finally:
        signal.alarm(0)
    return f"{time.process_time() - start:.2f}"


def measure(blocks: int, limit_s: int) -> None:
    """Prints one row. The budget is "min", which searches both with and without replayed transport."""

    def timed(ours: PartitionFn, joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> None:
        def on_copy(partition: PartitionFn) -> Callable[[], object]:
            _segment_menu.cache_clear()  # each figure is for a first plan
            return functools.partial(partition, copy_graph(joint), *args, **kwargs)

        row = [blocks, len(joint.graph.nodes), seconds(on_copy(ours), 0)]
        again = on_copy(ours)
        tracemalloc.start()
        again()
        row.append(round(tracemalloc.get_traced_memory()[1] / 1e6))
        tracemalloc.stop()
        for fraction in (1.0, 0.5) if limit_s else ():
            with torch._functorch.config.patch(activation_memory_budget=fraction):
                row.append(seconds(on_copy(min_cut_rematerialization_partition), limit_s))
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
        raise Done

    def intercept(graph: Any, inputs: Any, partition: PartitionFn, *rest: Any) -> Any:
        return compile_with_inductor(graph, inputs, functools.partial(timed, partition), *rest)

    shape = Shape(blocks=blocks)
    model, tokens = LanguageModel(shape, dist.group.WORLD), torch.zeros(shape.batch, shape.seq, dtype=torch.long)
    torch.compiler.reset()
    with mock.patch("recut.backend.compile.compile_with_inductor", intercept), contextlib.suppress(Done):
        torch.compile(model, backend="recut", options={"budget": "min"}, fullgraph=True)(tokens, tokens.clone())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="+", default=[8, 18, 180])
    parser.add_argument("--limit", type=int, default=120, help="seconds after which stock is stopped; 0 skips it")
    args = parser.parse_args()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    torch._inductor.config.force_disable_caches = True
    print("| Blocks | Nodes | recut, s | recut, MB | Stock, s | Stock with a budget, s |\n|--:|--:|--:|--:|--:|--:|")
    for blocks in args.blocks:
        measure(blocks, args.limit)


if __name__ == "__main__":
    main()
