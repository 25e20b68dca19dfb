"""The manual's examples run, its links lead somewhere, and its table of releases is the one that recut warns by."""

import copy
import dataclasses
import json
import logging
import re
import shlex

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import recut
from recut.compat import releases
from tests.offline.support import recut as command
from tests.support import ROOT, TINY, routed, worst_error

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHAPE = dataclasses.replace(TINY, blocks=2)
JOB = "# job.py"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


PYTHON = {
    f"{page.name} {number}": code
    for page in PAGES
    for number, code in enumerate(examples(page, "python"))
    if not code.startswith(JOB)
}


@pytest.fixture
def group(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("code", PYTHON.values(), ids=PYTHON)
def test_a_python_example_leaves_a_model_that_trains_alike(code, group):
    model, (tokens, targets) = routed(SHAPE)
    reference = copy.deepcopy(model)
    schedule = Schedule1F1B(PipelineStage(routed(SHAPE)[0], 0, 1, torch.device("cpu")), 2, loss_fn=torch.sub)
    names = {"torch": torch, "nn": nn, "recut": recut, "logger": logging.getLogger(), "MyBuffer": type("My", (), {})}
    names |= {"model": model, "tokens": tokens, "targets": targets, "schedule": schedule, "group": group}
    names |= {"function": torch.masked_select, "x": torch.ones(2, requires_grad=True), "mask": torch.tensor(True)}
    names |= {"slots": 2, "rows": 4, "width": 8, "device": "cpu"}
    exec(code, names)
    if "options" in names:
        recut.apply(model, **names["options"])
    for module, call in ((model, names.get("step", model)), (reference, reference)):
        module.zero_grad()
        call(tokens, targets).backward()
    assert worst_error(model, reference) < (0.1 if "mxfp8" in code else 1e-4)


def test_the_commands_for_dumps(tmp_path, monkeypatch):
    page = ROOT / "docs" / "dumps.md"
    (job,) = (code for code in examples(page, "python") if code.startswith(JOB))
    preamble = f"import torch\nfrom benchmarks.model import LanguageModel, Shape\nconfig = {SHAPE!r}\n"
    (tmp_path / "job.py").write_text(preamble + job)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    reading, (tracing,) = (code.splitlines() for code in examples(page, "sh"))
    command(*shlex.split(tracing)[1:])
    (dump,) = (tmp_path / "dumps").iterdir()
    dump.with_name("other.json").write_text(json.dumps(json.loads(dump.read_text()) | {"rank": 3}))
    for line in reading:
        assert command(*shlex.split(line, comments=True)[1:]).output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings]


def test_only_a_release_outside_the_table_gets_a_warning(recwarn):
    for version in re.findall(r"^\| (\d+\.\d+\.\d+) \|", (ROOT / "docs" / "contributing.md").read_text(), re.MULTILINE):
        releases.warn_if_untested(f"{version}+cpu")
    releases.warn_if_untested("2.130.0")
    (warning,) = recwarn
    assert re.search(r"not been tested on PyTorch 2\.130\.0.*recut\.verify", str(warning.message))
