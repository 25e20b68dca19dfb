"""Damaged dumps, profiles and sizes get an answer or recut's own error, within a cap on time and memory.

`python -m tests.dumps.test_fuzz COUNT` tries more of each than the test does.
"""

import contextlib
import copy
import json
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from recut.dumps.load import DumpError, load
from recut.errors import OptionError
from recut.ir.graph import Work
from recut.ir.hardware import load_hardware
from recut.ir.sizes import evaluate
from recut.options import DeviceShare, parse_options
from tests.offline.support import GOLDEN, PROFILE, recut_survives

SECONDS, BYTES = 10, 2 << 30  # for each input; and of address space, for the whole process
ODD = [0, 1, -1, 7, 2**31, 2**62, 10**400, 0.5, 1e308, 1e-320, "", "s27", "u0*u0", "\ud800", "[", None, True, [], {}]
WORDS = [
    *"+-*/%(),. \n\0é²'#",
    *("//", "**", "max(", "min(", "ceil(", "floor(", "u0", "s1", "0", "7", "9" * 38, "1e9", "__import__", "lambda"),
    *("GiB", "kb", "min", "(" * 150, "-" * 3000, "*u0" * 700, "9" * 5000),
]


def damaged(document, draw):
    """A few members replaced, repeated or removed, at any depth; or a stretch of the text changed."""
    if draw.random() < 0.2:
        data = json.dumps(document).encode()
        at = draw.randrange(len(data))
        return data[:at] + draw.choice([draw.randbytes(3), b"[" * 5000, data[at : at + 99], b""]) + data[at + 2 :]
    document = copy.deepcopy(document)
    for _ in range(draw.choice([1, 1, 1, 3])):
        holder, key = document, draw.choice([*document, *["graph", "plan", "options"] * 4 * ("plan" in document)])
        holder.setdefault(key, None)
        while isinstance(holder[key], dict | list) and holder[key] and draw.random() < 0.93:
            holder = holder[key]
            key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        old = holder[key]
        alike = {int: draw.randrange(-1, 300), bool: not old, str: expression(draw)}
        if draw.random() < 0.1:
            del holder[key]
        else:
            holder[key] = alike[type(old)] if type(old) in alike and draw.random() < 0.6 else draw.choice(ODD)
    return json.dumps(document).encode()


def expression(draw, depth=4):
    """Often valid, since little else gets past the parser."""
    if draw.random() < 0.1:
        return "".join(draw.choices(WORDS, k=draw.randint(1, 6)))
    if not depth or draw.random() < 0.3:
        return draw.choice(["u0", "s1", "0", "3", "9" * 30])
    form = draw.choice(["({}+{})", "({}-{})", "{}*{}", "({}/{})", "({}//{})", "({}%{})", "max({},{})", "ceil({}/{})"])
    return form.format(expression(draw, depth - 1), expression(draw, depth - 1))


def try_dump(path, draw, golden=json.loads(GOLDEN.read_text())):  # noqa: B008
    path.write_bytes(damaged(golden, draw))
    load(path)
    page = path.with_suffix(draw.choice([".dot"] * 7 + [".html"]))
    commands = [["inspect"], ["plan", "--policy", "per_block"], ["diff", GOLDEN], ["report", "-o", page]]
    command, *rest = draw.choice(commands)
    recut_survives(command, path, *rest)


def try_profile(path, draw):
    path.write_bytes(damaged(json.loads(PROFILE.read_text()), draw))
    hardware = load_hardware(path)
    assert all(hardware.kernel_ns("aten::mm", work, 1 << 60, "float32", 1 << 60, 0) >= 0 for work in Work)


def try_size(_, draw):
    try:
        assert 0 <= evaluate(expression(draw), {"u0": draw.choice([0, 5, 2**61]), "s1": 3}) <= 1 << 128
    except ValueError as error:
        assert re.match("the size ", str(error)), error
        raise OptionError from error


def try_budget(_, draw):
    budget = parse_options({"budget": "".join(draw.choices(WORDS, k=draw.randint(1, 3)))}).budget
    assert budget == "min" or isinstance(budget, DeviceShare) or budget >= 1


def fuzz(count):
    """Prints how many inputs of each kind were accepted. One that takes too long ends the process."""
    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    with tempfile.TemporaryDirectory() as folder:
        for attempt, times in ((try_dump, 1), (try_profile, 10), (try_size, 50), (try_budget, 50)):
            accepted = 0
            for seed in range(count * times):
                signal.setitimer(signal.ITIMER_PROF, SECONDS)  # of CPU time, so a busy machine cannot fail it
                try:
                    with contextlib.suppress(DumpError, OptionError):
                        attempt(Path(folder, "input.json"), random.Random(seed))
                        accepted += 1
                except BaseException as error:
                    raise AssertionError(f"{attempt.__name__} fails at seed {seed}") from error
            print(f"{attempt.__name__}: {accepted} accepted of {count * times}")


def test_every_reader_survives():
    command = [sys.executable, "-m", "tests.dumps.test_fuzz", "20"]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=GOLDEN.parents[3]).stdout
    counts = [tuple(map(int, re.findall(r"\d+", line))) for line in lines.splitlines()]
    assert len(counts) == 4 and all(0 < accepted < tried for accepted, tried in counts)


if __name__ == "__main__":
    fuzz(int(sys.argv[1]))
