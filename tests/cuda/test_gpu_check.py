"""`make gpu-check`: it runs on the rig, its verdicts can fail, and it goes on past a failure."""

import importlib.metadata
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import recut
from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import replays, sizes, training
from benchmarks.gpu_check.checks import CHECKS, Check, Compiled, SetUp
from benchmarks.gpu_check.processes import run_rows
from benchmarks.gpu_check.worker import Request
from tests import rig
from tests.support import ROOT

on_the_rig = pytest.mark.skipif(rig.has_gpu(), reason="with a GPU, run make gpu-check itself")
FAULTY = ["-m", "tests.cuda.faulty_rows"]


@pytest.mark.slow
@on_the_rig
def test_the_command_on_the_rig(tmp_path):
    arguments = f"ARGS=--rig --checks dense --output {tmp_path}/report.json"
    make = ["make", "gpu-check", f"PYTHON={sys.executable}", arguments]
    done = subprocess.run(make, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "THE RIG, NOT A GPU" in done.stdout, done.stdout + done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["ran_on"], report["is_complete"], report["machine"]["torch"]) == ("rig", True, torch.__version__)
    rows = {row["name"]: row for row in report["rows"]}
    assert tuple(rows) == CHECKS["dense"].rows
    assert not any("step_seconds" in row or "median_seconds" in row for row in rows.values())
    assert rows["tight"]["peak_bytes"] < rows["stock checkpointing"]["peak_bytes"] < rows["no recompute"]["peak_bytes"]
    assert rows["auto"]["peak_bytes"] <= rows["auto"]["predicted_bytes"] and rows["per_block, offload"]["host_bytes"]


@pytest.mark.slow
def test_a_compiled_moe_is_timed_and_passes():
    with mock.patch.multiple(training, WARM_UPS=1, TIMED_STEPS=1):
        row = training.Job(sizes.TINY["moe"], Compiled.LAYERS, has_values=True, is_gpu=True).run(SetUp.OFFLOAD)
    assert row["status"] == "passed" and row["median_seconds"] == row["step_seconds"][1], row


@pytest.mark.parametrize(("factor", "shown"), [(1.1, r"off by (9|10)\.\d+%"), (float("nan"), "off by inf%")])
def test_a_wrong_gradient_in_the_first_step_alone_fails(factor, shown):
    def apply_with_a_fault(model, **options):
        factors = iter([factor])
        model.model.layers[1].mlp.up_proj.weight.register_hook(lambda gradient: gradient * next(factors, 1))
        return real(model, **options)

    real, job = recut.apply, training.Job(sizes.TINY["dense"], Compiled.NOTHING, has_values=True, is_gpu=False)
    with mock.patch.object(recut, "apply", apply_with_a_fault):
        row = job.run(SetUp.AUTO)
    assert row["status"] == "failed" and re.search(f"layers.1.mlp.up_proj.weight is {shown}", row["reason"])


def test_a_peak_above_the_prediction_fails():
    plan = mock.Mock(peak_bytes=1000)
    assert training.judge_plan(plan, 1040, 0)[1] == []
    assert training.judge_plan(plan, 1100, 40)[1] == ["the peak is 10.0% above the prediction"]


def test_the_rows_that_need_a_gpu_are_skipped_without_one():
    is_gpu = rig.has_gpu()
    rows = [replays.cuda_graph(0.1, is_gpu, capture) for capture in (False, True)]
    rows.append(replays.atomic_adds(torch.bfloat16, is_gpu))
    assert [row["status"] for row in rows] == ["passed" if is_gpu else "skipped"] * 3, rows


def test_a_changed_global_passes_only_if_it_is_refused():
    assert replays.changed_global()["status"] == "passed"
    with mock.patch.object(recut, "apply", lambda model, **options: model):
        assert replays.changed_global()["status"] == "failed"


def is_running(process):
    status = Path(f"/proc/{process}/stat")
    return status.exists() and ") Z " not in status.read_text()


def test_it_goes_on_past_every_kind_of_failure(tmp_path, capsys):
    names = ("first", "is wrong", "raises", "second", "crashes", "hangs", "third")
    machine = {"card": "a card", "free_bytes": 0, "torch": "", "transformers": ""}
    path, saved = tmp_path / "report.json", []

    def show_row(row, rows):
        saved.append(json.loads(path.read_text()))
        return real(row, rows)

    real = command.table.show_row
    with (
        mock.patch.dict(CHECKS, {"faulty": Check(names)}, clear=True),
        mock.patch.object(Request, "arguments", FAULTY),
        mock.patch.object(command, "find_machine", return_value=(machine, Request("faulty", True, None))),
        mock.patch.object(command.table, "show_row", show_row),
        mock.patch.object(command, "ROW_SHARE", 0.04),
    ):
        assert command.main(["--output", str(path), "--seconds", "100"]) == 1
    assert "3 passed, 4 failed, 0 skipped" in capsys.readouterr().out
    assert [(len(report["rows"]), report["is_complete"]) for report in saved] == [(n, False) for n in range(1, 8)]
    first, wrong, raises, second, crashes, hangs, third = json.loads(path.read_text())["rows"]
    assert first["process"] == wrong["process"] != second["process"] != third["process"]
    assert "illegal memory access" in raises["reason"] and "Traceback" in raises["output"]
    assert "Aborted" in crashes["reason"] and "in run_row" in crashes["output"]
    assert "out of time" in hangs["reason"] and "in run_row" in hangs["output"]
    assert not is_running(re.search(r"worker (\d+)", hangs["output"])[1])


def test_rows_after_the_deadline_fail_as_not_run():
    began = time.monotonic()
    rows = dict(run_rows(FAULTY, ["hangs", "last"], row_seconds=600, deadline=began + 1))
    assert time.monotonic() - began < 30
    assert "out of time" in rows["hangs"]["reason"] and "not run" in rows["last"]["reason"]


@pytest.mark.slow
@on_the_rig
def test_with_no_gpu_it_says_so(tmp_path, capsys):
    assert command.main(["--output", str(tmp_path / "report.json")]) == 2
    assert "sees no GPU" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_it_names_the_packages_that_are_missing_or_old(capsys):
    def version(name):
        if name == "msgspec":
            raise importlib.metadata.PackageNotFoundError(name)
        return "2.9.1+cu128" if name == "torch" else real(name)

    real = importlib.metadata.version
    with mock.patch.object(importlib.metadata, "version", version):
        assert command.main([]) == 2
    assert capsys.readouterr().err.endswith("pip install 'torch>=2.11' 'msgspec>=0.19'\n")
    declared = (ROOT / "pyproject.toml").read_text()
    assert all(f'"{name}>={".".join(map(str, oldest))}"' in declared for name, oldest in command.NEEDED.items())


@pytest.mark.parametrize(("free_gib", "tier"), [(5.9, None), (7.2, 6), (23.1, 21), (78.6, 70), (139.2, 120)])
def test_each_card_gets_the_largest_models_that_fit(free_gib, tier):
    assert sizes.for_card(int(free_gib * 2**30)) is sizes.BY_FREE_GIB.get(tier)
