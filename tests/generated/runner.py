"""Runs many seeds in one warm process, and starts another if a seed kills it."""

import argparse
import collections
import gc
import multiprocessing
import os
import time
import traceback

import torch

from tests.generated import cases

TIMEOUT_S = 600


def _prepare(args):
    import torch._inductor.config as inductor

    from tests.generated import cpp_batch

    torch.set_num_threads(1)
    inductor.compile_threads = 1
    if args.device == "cuda":
        from tests import rig

        rig.install()
    if not args.stock_builds:
        cpp_batch.install()
    # The compilers make many objects that live long, and the default thresholds would walk them over and over.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def _work(args, seeds, parent):
    _prepare(args)
    for seed in seeds:
        case = cases.generate(seed, args.compiler, args.device)
        try:
            parent.send((cases.check(case), ""))
        except Exception as error:
            shrunk = cases.shrink(case, error) if args.shrink else case
            parent.send(("failed", f"{shrunk}\n{''.join(traceback.format_exception(error, limit=-3))}"))


def _outcomes(args):
    """Yields each seed, its outcome and the details of a failure."""
    context = multiprocessing.get_context("fork")  # safe, since this process runs no backward and touches no GPU
    seeds = collections.deque(range(args.first, args.last + 1))
    while seeds:
        results, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(args, list(seeds), sender), daemon=True)
        worker.start()
        sender.close()
        try:
            while seeds and results.poll(None if args.shrink else TIMEOUT_S):
                outcome = results.recv()
                yield seeds.popleft(), *outcome
            reason = f"no result in {TIMEOUT_S} s"
        except EOFError:
            worker.join()
            reason = f"the process died with exit code {worker.exitcode}"
        worker.kill()
        worker.join()
        if seeds:
            seed = seeds.popleft()
            yield seed, "failed", f"{cases.generate(seed, args.compiler, args.device)}\n{reason}\n"


def main():
    parser = argparse.ArgumentParser(description=cases.__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--compiler", choices=["none", "eager", "inductor"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda is a GPU, or else the rig")
    parser.add_argument("--shrink", action="store_true")
    parser.add_argument("--stock-builds", action="store_true", help="let Inductor build each C++ kernel by itself")
    args, counts = parser.parse_args(), collections.Counter()
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or Inductor probes the compiler, in more processes
    start = last = time.monotonic()
    for seed, outcome, details in _outcomes(args):
        counts[outcome] += 1
        case, now = cases.generate(seed, args.compiler, args.device), time.monotonic()
        print(f"seed {seed}: {outcome} in {now - last:.1f} s; {', '.join(case.way)}; {case.options}; {case.use}")
        print(details, end="", flush=True)
        last = now
    print(f"{counts.total()} programs in {last - start:.0f} s: {dict(counts)}")
    raise SystemExit(bool(counts["failed"]))
