"""Checks recut on one GPU, offline: gradients, peaks and step times, beside no recompute and stock checkpointing.

It exits with 1 if a row failed, and with 2 if this machine cannot run it. docs/contributing.md says when a row fails.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import sizes, table
from benchmarks.gpu_check.checks import CHECKS, Compiled
from benchmarks.gpu_check.processes import FAILED, PASSED, SKIPPED, run_rows
from benchmarks.gpu_check.worker import MACHINE, Request

# What a training step imports, with the oldest releases that have what it needs.
NEEDED = {
    "torch": (2, 11),
    "transformers": (5,),
    "humanfriendly": (10,),
    "msgspec": (0, 19),
    "numpy": (1, 24),
    "scipy": (1, 11),
    "sympy": (1, 13),
}
ROW_SHARE = 0.3  # of the whole time, after which a row is taken to hang; a first compile can take over a minute


class CannotRun(Exception):
    """This machine or this Python lacks something."""


def check_packages() -> None:
    wanted = []
    for name, oldest in NEEDED.items():
        try:
            found = tuple(map(int, re.findall(r"\d+", importlib.metadata.version(name))[:2]))
        except importlib.metadata.PackageNotFoundError:
            found = ()
        if found < oldest:
            wanted.append(f"'{name}>={'.'.join(map(str, oldest))}'")
    if wanted:
        raise CannotRun(
            f"{sys.executable} lacks some packages. Choose another with `make gpu-check PYTHON=...`, or run:\n"
            f"    {sys.executable} -m pip install {' '.join(wanted)}"
        )


def find_machine(args: argparse.Namespace, deadline: float) -> tuple[dict[str, Any], Request]:
    """What the checks will run on, and the request that sizes them for it."""
    check_packages()
    request = Request(MACHINE, args.rig is not None, None)
    [(_, machine)] = run_rows(request.arguments, [MACHINE], args.seconds, deadline)
    if machine.pop("status") != PASSED:
        raise CannotRun(f"{machine['reason']}\n{machine.get('output', '')}".strip())
    uncompiled = [check for check in args.checks if CHECKS[check].compiled is Compiled.NOTHING]
    if uncompiled != args.checks and not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        raise CannotRun("Triton needs a C compiler. Install gcc, or leave the compiled checks out of --checks.")
    free_bytes = (args.rig * sizes.GIB or None) if request.is_rig else machine["free_bytes"]
    request = request._replace(free_bytes=free_bytes)
    if request.sizes is None:
        least = min(sizes.BY_FREE_GIB)
        raise CannotRun(f"{free_bytes / sizes.GIB:.1f} GiB of the GPU is free, and the smallest models need {least}.")
    return machine | {"python": platform.python_version(), "cpus": os.cpu_count()}, request


def _title(machine: dict[str, Any], request: Request) -> str:
    where = f"{machine['card']}, with {machine['free_bytes'] / sizes.GIB:.1f} GiB free"
    if request.is_rig:
        where = "THE RIG, NOT A GPU. Nothing is timed" + ("" if request.has_values else ", and no value is computed")
    return f"{where}. PyTorch {machine['torch']}, transformers {machine['transformers']}."


def _save(report: dict[str, Any], path: Path) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(report, indent=1) + "\n")
    partial.replace(path)


def run(args: argparse.Namespace) -> bool:
    """Runs the checks, and returns whether no row failed."""
    began = time.monotonic()
    machine, request = find_machine(args, began + args.seconds)
    models = {name: dataclasses.asdict(size) for name, size in request.sizes.items()}
    rows: list[dict[str, Any]] = []
    report = {"ran_on": "rig" if request.is_rig else "gpu", "machine": machine, "models": models}
    report |= {"is_complete": False, "rows": rows}
    _save(report, args.output)
    print(_title(machine, request), *(f"{name}: {size}" for name, size in request.sizes.items()), sep="\n")
    print(table.HEADING, flush=True)
    for check in args.checks:
        arguments = request._replace(check=check).arguments
        for name, result in run_rows(arguments, CHECKS[check].rows, ROW_SHARE * args.seconds, began + args.seconds):
            rows.append({"check": check, "name": name, **result})
            _save(report, args.output)
            print(table.show_row(rows[-1], rows), flush=True)
    _save(report | {"is_complete": True}, args.output)
    counts = collections.Counter(row["status"] for row in rows)
    summary = ", ".join(f"{counts[status]} {status}" for status in (PASSED, FAILED, SKIPPED))
    print(f"{summary}, in {time.monotonic() - began:.0f} s. {args.output} has every figure and traceback.")
    return not counts[FAILED]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=560, help="the limit on the whole run (default: 560)")
    on_rig = "use the rig: with tiny models, or with those for GIB of free memory and no arithmetic"
    parser.add_argument("--rig", nargs="?", type=int, const=0, metavar="GIB", help=on_rig)
    try:
        return 0 if run(parser.parse_args(arguments)) else 1
    except CannotRun as error:
        print(f"gpu-check cannot run: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the running child is stopped too
    sys.exit(main())
