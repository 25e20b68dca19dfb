import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from recut.dumps.load import load
from recut.ir.hardware import PROFILES, load_hardware
from recut.offline import replan
from recut.offline.cli import app
from recut.offline.summary import fold
from recut.offline.timeline import timeline_of
from tests.offline.support import GOLDEN, answer, edited, mark_up, recut, refusal
from tests.support import ROOT

WRITTEN = json.loads(GOLDEN.read_text())["plan"]


def test_inspect_shows_the_peak_and_every_table():
    shown = recut("inspect", GOLDEN).stdout
    assert "27.17 KiB predicted, in the backward of blocks.1" in shown
    rows = [line.split() for line in shown.splitlines()]
    assert ["blocks.0", "1", "selected_blocks"] in rows and ["blocks.0", "1", "per_block"] in rows
    assert ["blocks.{0-1}", "2", "aten::copy_", "-", "no", "model.py:11"] in rows
    assert ["blocks.0", "1", "_c10d_functional::all_to_all_single", "2", "KiB", "yes", "model.py:14"] in rows


@pytest.mark.parametrize("command", ["inspect", "plan", "diff", "report"])
def test_an_internal_error_is_not_taken_for_an_answer(command, monkeypatch):
    monkeypatch.setattr("recut.offline.cli.survey", lambda _: 1 / 0)
    assert "ZeroDivisionError" in recut(command, GOLDEN, status=3).stderr


def test_the_modules_and_the_holders_add_up():
    found = answer("inspect", GOLDEN)
    assert sum(module["count"] * module["saved_bytes"] for module in found["modules"]) == WRITTEN["saved_bytes"] + 4
    assert sum(found["held_at_peak"].values()) == found["peak_bytes"] == WRITTEN["peak_bytes"]
    assert max(kernel.bytes for kernel in timeline_of(load(GOLDEN)).peak.kernels) == WRITTEN["peak_bytes"]


def test_only_equal_facts_about_numbered_blocks_fold():
    facts = [(f"layers.{n}.mlp", n == 3) for n in range(6)] + [("head", False), ("conv1", False), ("conv2", False)]
    assert [(path, count) for path, count, _ in fold(facts)] == [
        *[("layers.{0-2,4-5}.mlp", 5), ("layers.3.mlp", 1)],
        *[("head", 1), ("conv1", 1), ("conv2", 1)],
    ]


def test_a_tensor_or_a_module_gives_its_reason_and_source():
    shown = recut("inspect", GOLDEN, "getitem_1").stdout
    assert "getitem_1 is saved: a route is never decided again." in shown and "model.py:9" in shown
    for query, modules in [("blocks.0.experts", {"blocks.0.experts"}), ("*.1.router", {"blocks.1.router"})]:
        assert {row["module"] for row in answer("inspect", GOLDEN, query)["tensors"]} == modules
    assert "inside the selected_blocks region" in recut("inspect", GOLDEN, "blocks.0").stdout
    assert "Did you mean 'blocks.0'?" in refusal("inspect", GOLDEN, "block.0")


def test_plan_changes_only_what_is_named():
    found = answer("plan", GOLDEN, "--policy", "Per_Block", "--hardware", "H100", "--seq", 32)
    assert [found[key] for key in ("policy", "budget", "hardware", "seq")] == [["per_block"], None, "h100", 32]
    assert [found[key] for key in ("in_flight", "imbalance", "batch")] == [2, 1.25, 4]
    assert answer("plan", GOLDEN, "--budget", "1.5 MB")["budget"] == 1_500_000
    assert answer("plan", GOLDEN, "--blocks", "1")["regions"][0]["module"] == "blocks.1"


def test_the_peak_follows_the_microbatches_in_flight():
    two, three = (answer("plan", GOLDEN, "--policy", "none", "--in-flight", count) for count in (2, 3))
    assert three["peak_bytes"] - two["peak_bytes"] == pytest.approx(two["saved_bytes"], abs=16)


def test_the_balanced_peak_is_that_of_an_imbalance_of_one():
    padded, even = (answer("plan", GOLDEN, "--policy", "per_block", "--imbalance", ratio) for ratio in (1.5, 1))
    assert padded["peak_bytes"] > padded["balanced_peak_bytes"] == even["peak_bytes"] == even["balanced_peak_bytes"]


def test_the_comparison_has_what_each_policy_gives_alone():
    rows = {row["name"]: row for row in answer("plan", GOLDEN, "--compare")["comparison"]}
    assert "attention" not in rows and {"budget=min", "selected_blocks", "this plan"} < set(rows)
    for policy in ("none", "per_block", "chunk", "moe_expert"):
        assert rows[policy]["peak_bytes"] == answer("plan", GOLDEN, "--policy", policy)["peak_bytes"]
    assert rows["none"]["added_time"] == 0 < rows["per_block"]["added_time"]
    assert "Policies (all modelled)" in recut("plan", GOLDEN, "--compare", "--policy", "none").stdout


@pytest.mark.parametrize("budget", ["100KiB", "50MiB"])
def test_a_large_batch_takes_few_plans_to_find(budget):
    dump, planned = load(GOLDEN), []
    batch, found = replan.largest_batch(dump, {"budget": budget}, progress=planned.append)
    assert found.error is None and replan.replan(dump, {"budget": budget}, batch + 1).error is not None
    assert len(planned) <= 12


def test_the_largest_batch_fits_and_the_next_does_not():
    largest = answer("plan", GOLDEN, "--budget", "30KiB", "--largest-batch")
    assert largest["peak_bytes"] <= 30 * 1024 and largest["batch"] == largest["largest_batch"] > 1
    assert not answer("plan", GOLDEN, "--budget", "30KiB", "--batch", largest["batch"] + 1, status=1)["fits"]
    assert "Not even a batch of 1" in recut("plan", GOLDEN, "--budget", "100", "--largest-batch", status=1).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--policy per-blok", "Did you mean 'per_block'?"),
        ("--policy attention", "matches nothing"),
        ("--blocks 7", "unknown block"),
        ("--budget 24G", "they differ"),
        ("--hardware h10", "Did you mean 'h100'?"),
        ("--in-flight 0", "1 or more"),
        (f"--in-flight {10**30}", "out of range"),
        ("--imbalance nan", "1 or more"),
        (f"--seq {10**30}", "Change them"),
        (f"--seq {10**13}", "out of range"),
        ("--option compiler=eager", "make a new dump"),
        ("--option budget", "NAME=VALUE"),
        ("--budget min --largest-batch", "needs a budget in bytes"),
        ("--batch 2 --largest-batch", "Drop --batch"),
        ("--rank 3", "Its ranks are: 0"),
    ],
)
def test_a_question_with_no_answer_is_refused(arguments, cause):
    assert cause in refusal("plan", GOLDEN, *arguments.split())


def test_diff_names_the_cause_and_its_effects(tmp_path):
    assert "the same options, graph and plan" in recut("diff", GOLDEN, GOLDEN).stdout
    recut("plan", GOLDEN, "--policy", "none", "-o", tmp_path)
    rows = [line.split() for line in recut("diff", GOLDEN, tmp_path, status=1).stdout.splitlines()]
    assert ["policy", '["selected_blocks"]', "[]"] in rows and ["replayed", "collectives", "2", "0"] in rows
    assert any(row[:2] == ["blocks.0", "saves"] for row in rows)


def test_a_key_that_an_older_release_left_out_is_no_difference(tmp_path):
    older = edited(tmp_path, lambda document: document["options"].pop("reentrant"))
    assert "the same options" in recut("diff", older, GOLDEN).stdout


def test_a_folder_stands_for_its_worst_rank_and_ranks_can_be_compared(tmp_path):
    edited(tmp_path, lambda document: None, "a.json")
    edited(tmp_path, lambda document: document.update(rank=1), "b.json")
    edited(tmp_path, lambda document: document.update(rank=2, error="no plan fits"), "c.json")
    assert [answer("inspect", tmp_path, *choice)["rank"] for choice in ((), ("--rank", 1))] == [2, 1]
    recut("diff", tmp_path)
    assert "within its budget" in recut("diff", tmp_path, "--ranks", 0, 2, status=1).stdout


def test_a_dumps_text_cannot_steer_the_terminal(tmp_path):
    path = edited(tmp_path, mark_up)
    for arguments, status in [(["inspect", path], 0), (["inspect", path, "*"], 0), (["diff", path, GOLDEN], 1)]:
        shown = recut(*arguments, status=status).stdout
        assert "[bold]{{7*7}}" in shown and "\\x1b[2J" in shown and "\x1b" not in shown


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_names_that_the_output_cannot_encode_are_spelled_out(tmp_path, encoding):
    path = edited(tmp_path, lambda document: document["options"]["hardware"].update(name="层"))
    assert "hardware \\u5c42" in CliRunner(encoding).invoke(app, ["inspect", str(path)]).stdout


def test_reading_a_dump_never_imports_torch(tmp_path):
    commands = [["inspect"], ["plan"], ["diff", str(GOLDEN)], ["report"], ["report", "-o", "plan.dot"]]
    script = f"""
import sys
from recut.offline import replan
from recut.offline.cli import app
for name, *rest in {commands}:
    assert not app([name, {str(GOLDEN)!r}, *rest], standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[0] = {str(ROOT)!r}{script}"], check=True, cwd=tmp_path)


@pytest.mark.parametrize("command", ["fit", "trace", "inspect", "plan", "diff", "report", "calibrate"])
def test_help_lists_and_explains_every_command(command):
    assert f"  {command}  " in recut("--help").stdout
    assert "Options:" in recut(command, "-h").stdout


def test_calibrate_writes_a_profile_that_plan_reads(tmp_path, monkeypatch):
    monkeypatch.setattr("recut.offline.calibrate._REPEATS", 1)
    result = recut("calibrate", "--device", "cpu", "-o", profile := tmp_path / "here.json")
    assert "no link to time" in result.stderr and "timing attention" in result.stderr
    assert load_hardware(profile).matmul_fp32_flops != PROFILES["cpu"].matmul_fp32_flops
    assert answer("plan", GOLDEN, "--hardware", profile)["hardware"] == "cpu"
    assert "no device 'tpu'" in refusal("calibrate", "--device", "tpu")
