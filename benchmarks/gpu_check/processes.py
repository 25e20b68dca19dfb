"""Runs the rows of a check in a child process, so that an error, a crash or a hang costs only the row that it is in.

Rows share a process, and so its imports and its reference run, until one raises, dies or hangs. The rest then get a new
one, since the CUDA context may be lost. Only the standard library is imported here.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

# A row's figures, with its "status" and, unless it passed, a "reason".
Result = dict[str, Any]
PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
ROOT = Path(__file__).parents[2]

_POLL_SECONDS = 0.05
_OUTPUT_CHARACTERS = 8000  # the end of a failed row's output, which holds its traceback


def verdict(problems: Sequence[str]) -> Result:
    """The status of a row that ran to its end."""
    return {"status": FAILED, "reason": "; ".join(problems)} if problems else {"status": PASSED}


def serve(run_row: Callable[[str], Result]) -> NoReturn:
    """The child's side. Its last two arguments are the file for its results and the names of its rows."""
    results, names = sys.argv[-2:]
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    for name in json.loads(names):
        try:
            result = run_row(name)
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            result = {"status": FAILED, "reason": f"{type(error).__name__}: {first_line}", "raised": True}
        with open(results, "a") as file:
            print(json.dumps(result), file=file)
        if result.get("raised"):
            break
    os._exit(0)  # an orderly exit could hang on a lost context


def run_rows(
    arguments: Sequence[str], names: Sequence[str], row_seconds: float, deadline: float
) -> Iterator[tuple[str, Result]]:
    """Each row's result, from a Python with these arguments that calls `serve`. `deadline` is on `time.monotonic`."""
    waiting = list(names)
    while waiting and time.monotonic() < deadline:
        with _started(arguments, waiting) as child:
            while waiting:
                began = time.monotonic()
                result, may_go_on = child.next_result(min(began + row_seconds, deadline))
                yield waiting.pop(0), result | {"wall_seconds": round(time.monotonic() - began, 1)}
                if not may_go_on:
                    break
    for name in waiting:
        yield name, {"status": FAILED, "reason": "not run, because the time was up"}


class _Child:
    """A running process, and the files that it writes."""

    def __init__(self, process: subprocess.Popen[bytes], results: Path, output: Path) -> None:
        self._process, self._results, self._output = process, results, output
        self._taken = 0

    def next_result(self, limit: float) -> tuple[Result, bool]:
        """Waits for a row. Returns its result, and whether the process will run another."""
        while True:
            code = self._process.poll()
            *lines, _ = self._results.read_text().split("\n")
            if len(lines) > self._taken:
                result = json.loads(lines[self._taken])
                self._taken += 1
                return (self._with_output(result), False) if result.pop("raised", False) else (result, True)
            if code is not None:
                how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                return self._with_output(verdict([f"its process died ({how})"])), False
            if time.monotonic() > limit:
                self._process.send_signal(signal.SIGUSR1)  # for the stack of every thread
                time.sleep(0.5)
                return self._with_output(verdict(["it ran out of time, and was stopped"])), False
            time.sleep(_POLL_SECONDS)

    def _with_output(self, result: Result) -> Result:
        return result | {"output": self._output.read_text(errors="replace")[-_OUTPUT_CHARACTERS:]}


@contextlib.contextmanager
def _started(arguments: Sequence[str], names: Sequence[str]) -> Iterator[_Child]:
    with tempfile.TemporaryDirectory() as folder:
        results, output = Path(folder, "results"), Path(folder, "output")
        results.touch()
        with output.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, "-u", *arguments, str(results), json.dumps(names)],
                cwd=ROOT,
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            yield _Child(process, results, output)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Inductor's compile workers too
            with contextlib.suppress(subprocess.TimeoutExpired):  # a hung driver can keep a process from dying
                process.wait(10)
