import dataclasses
import json
import os

import pytest
import torch

import recut
from recut.dumps.format import NEWEST_VERSION, encode_dump
from recut.dumps.load import load, survey
from recut.dumps.write import save, write_file
from recut.ir.hardware import encode_hardware, load_hardware
from recut.offline.replan import replan
from recut.partitioner.check import check
from tests.offline.support import GOLDEN, PROFILE, answer
from tests.support import Residual, Stack, compiled


def assert_holds(new, old, path="$"):
    """Everything in `old` is in `new`, which may have more keys."""
    if isinstance(old, dict):
        for key in old:
            assert key in new, f"{path}.{key} is lost"
            assert_holds(new[key], old[key], f"{path}.{key}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{path}[{index}]")
    else:
        assert new == old, path


def release_and_name(path):
    return f"{path.parent.name}-{path.stem}"


@pytest.mark.parametrize("path", sorted(GOLDEN.parent.parent.glob("*/dump*.json")), ids=release_and_name)
def test_a_released_dump_opens_whole(path):
    written, dump = json.loads(path.read_text()), load(path)
    assert_holds(json.loads(encode_dump(dump)), written | {"version": NEWEST_VERSION})
    assert answer("inspect", path)["peak_bytes"] == written["plan"]["peak_bytes"]
    check(dump.graph, replan(dump, {}).plan)


def test_a_released_profile_opens_whole():
    assert_holds(json.loads(encode_hardware(load_hardware(PROFILE))), json.loads(PROFILE.read_text()))


def run(folder, rows=32, **options):
    model = Stack(Residual)
    compiled(model, {"dump": folder, **options}, dynamic=False)(torch.randn(rows, 16)).backward()
    return model


@pytest.mark.parametrize("options", [{}, {"policy": "per_block", "in_flight": 3}, {"budget": "min"}], ids=str)
def test_replanning_gives_the_plan_that_ran(tmp_path, options):
    model = run(tmp_path, **options)
    (entry,) = survey(tmp_path)
    assert [load(entry.path).plan] == [replan(load(entry.path), {}).plan] == recut.plans(model)


def test_a_failed_budget_is_dumped_with_its_lowest_plan(tmp_path):
    with pytest.raises(recut.BudgetError) as caught:
        run(tmp_path, budget=100)
    found = answer("inspect", tmp_path)
    assert (found["fits"], found["error"], found["budget"]) == (False, str(caught.value), 100)
    assert found["peak_bytes"] == caught.value.minimum_bytes
    assert answer("plan", tmp_path, status=1)["error"] == str(caught.value)
    assert answer("plan", tmp_path, "--budget", found["peak_bytes"])["fits"]


def test_graphs_and_ranks_never_overwrite_each_other(tmp_path):
    run(tmp_path, rows=32)
    run(tmp_path, rows=48)
    save(dataclasses.replace(load(survey(tmp_path)[0].path), rank=1), tmp_path)
    assert [entry.rank for entry in survey(tmp_path)] == [0, 0, 1]
    assert len(os.listdir(tmp_path)) == 3


def test_a_warm_cache_writes_the_same_dump(tmp_path, monkeypatch):
    run(tmp_path / "cold", policy="per_block")
    torch.compiler.reset()
    monkeypatch.setattr("recut.backend.compile.make_plan", None)
    run(tmp_path / "warm", policy="per_block")
    assert os.listdir(tmp_path / "warm") == os.listdir(tmp_path / "cold") != []


def test_a_dump_holds_no_weights_or_data(tmp_path):
    for seed in range(2):
        torch.compiler.reset()
        torch.manual_seed(seed)
        run(tmp_path)
    assert len(os.listdir(tmp_path)) == 1  # files are named by their content


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "old.json").write_text("old")
    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises(ValueError, match=r"cannot write .*old.json: No space left"):
        write_file(tmp_path / "old.json", b"new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old.json", "old")]


def test_a_dump_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"cannot write .*file"):
        run(tmp_path / "file")
