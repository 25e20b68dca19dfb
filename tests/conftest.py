import collections
import logging
import os
import re
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or each process probes the compiler, in more processes

import pytest
import torch

from tests.distributed import ranks

collect_ignore = ["cuda"]  # `pytest tests/cuda` runs those, in a process of their own
# These run many full garbage collections, each of which is slower once other tests have filled the heap.
COLLECTING = ("test_abandoned.py", "test_unusual_use.py")
logging.getLogger("torch.__trace").disabled = True  # or pytest captures thousands of empty records


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    slow = re.compile("|".join(line for line in lines if line and not line.startswith("#")))
    for item in items:
        if slow.search(item.nodeid):
            item.add_marker(pytest.mark.slow)
    # A file runs on one worker. Those with the most slow tests go first, so that the workers end together.
    slow_counts = collections.Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (item.path.name not in COLLECTING, -slow_counts[item.path], item.path))


def pytest_collection_finish(session):
    cases = ((item, item.callspec.params.get("case")) for item in session.items if hasattr(item, "callspec"))
    ranks.selected.update((item.module.__name__, case) for item, case in cases if isinstance(case, tuple))


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
