"""Runs many seeds in one warm process, and starts another if a seed kills it.

`programs` is a module with `generate`, `cross`, `check` and `smaller`: either `cases` or `rewritten`.
"""

import argparse
import collections
import gc
import multiprocessing
import os
import time
import traceback

import torch

from tests.generated import crossing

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


def _case(programs, seed, args):
    return programs.cross(programs.generate(seed, args.compiler, args.device), seed)


def _failure(programs, case):
    try:
        programs.check(case)
    except Exception as error:
        return error
    return None


def _kind(error):
    return type(error), str(error)[:25]


def _shrink(programs, case, error):
    """A case that fails in the same way, and from which nothing more can be taken."""
    while less := next((it for it in programs.smaller(case) if _kind(_failure(programs, it)) == _kind(error)), None):
        case = less
    return case


def _work(programs, args, seeds, parent):
    _prepare(args)
    for seed in seeds:
        case = _case(programs, seed, args)
        crossing.exercised.clear()
        try:
            parent.send((programs.check(case), "", crossing.exercised))
        except Exception as error:
            shrunk = _shrink(programs, case, error) if args.shrink else case
            parent.send(("failed", f"{shrunk}\n{''.join(traceback.format_exception(error, limit=-3))}", ()))


def _outcomes(programs, args):
    """Yields each seed, its outcome, the details of a failure, and what its plans did."""
    context = multiprocessing.get_context("fork")  # safe, since this process runs no backward and touches no GPU
    seeds = collections.deque(range(args.first, args.last + 1))
    while seeds:
        results, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(programs, args, list(seeds), sender), daemon=True)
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
            yield seed, "failed", f"{_case(programs, seed, args)}\n{reason}\n", ()


def main(programs):
    parser = argparse.ArgumentParser(description=programs.__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--compiler", choices=["none", "eager", "inductor"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda is a GPU, or else the rig")
    parser.add_argument("--shrink", action="store_true")
    parser.add_argument("--stock-builds", action="store_true", help="let Inductor build each C++ kernel by itself")
    args, counts, exercised = parser.parse_args(), collections.Counter(), collections.Counter()
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or Inductor probes the compiler, in more processes
    start = last = time.monotonic()
    for seed, outcome, details, done in _outcomes(programs, args):
        counts[outcome] += 1
        exercised.update(done)
        now = time.monotonic()
        print(f"seed {seed}: {outcome} in {now - last:.1f} s; {_case(programs, seed, args).summary}")
        print(details, end="", flush=True)
        last = now
    print(f"{counts.total()} programs in {last - start:.0f} s: {dict(counts)}")
    print(f"Programs that exercised each feature: {dict(exercised)}")
    raise SystemExit(bool(counts["failed"]))
