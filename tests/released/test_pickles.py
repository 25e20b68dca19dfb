"""Models that a release pickled open and run as they did, and today's pickles name no internal class."""

import io
import json
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import recut
from recut import pickling
from recut.runtime.setup.install import applied_options
from tests.released.models import Model, batch
from tests.released.write import OPTIONS, set_up_models, work_of_a_step
from tests.support import ROOT, compiled, worst_error

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/models.pt"))
CASES = [(release, name) for release in RELEASES for name in json.loads((release / "work.json").read_text())]
CASE_IDS = [f"{release.name}-{name}" for release, name in CASES]


def load(release):
    return torch.load(release / "models.pt", weights_only=False)


def names_in(content):
    return {name for op, name, _ in pickletools.genops(content) if op.name == "GLOBAL" and name.startswith("recut")}


@pytest.mark.parametrize(("release", "name"), CASES, ids=CASE_IDS)
@pytest.mark.parametrize("pickled_again", [False, True])
def test_a_released_model_replays_what_it_did_and_has_the_right_gradients(release, name, pickled_again):
    model = load(release)[name]
    if pickled_again:
        model = pickle.loads(pickle.dumps(model))
    assert work_of_a_step(model) == json.loads((release / "work.json").read_text())[name]
    plain = Model().blocks[0] if name == "block_alone" else Model()
    plain.load_state_dict(model.state_dict())
    plain(batch()).sum().backward()
    assert worst_error(model, plain) < (0.1 if name == "packed" else 1e-5)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_released_model_compiles_and_its_set_up_can_be_removed(release):
    models = load(release)
    compiled(models["per_block"])(batch()).backward()
    assert [kind for kind, _ in recut.plans(models["per_block"])[-1].regions] == ["per_block"] * 3
    assert work_of_a_step(recut.remove(models["chunk"])) == work_of_a_step(Model())
    assert models["own_attributes"].checkpoint is recut.checkpoint
    assert models["own_attributes"].pool.acquire().tensor.shape == (2, 2)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_released_model_opens_in_a_process_that_has_not_imported_recut(release):
    code = "import sys, torch; print(len(torch.load(sys.argv[1], weights_only=False)))"
    command = [sys.executable, "-c", code, release / "models.pt"]
    assert int(subprocess.run(command, capture_output=True, check=True, cwd=ROOT).stdout) == len(load(release))


def test_a_pickle_names_only_what_will_stay():
    assert names_in(pickle.dumps([set_up_models(), *map(load, RELEASES)], protocol=2)) == {
        "recut.pickling load_config",
        "recut.pickling load_forward",
        "recut.pickling load_root",
        "recut BufferPool",
        "recut.api checkpoint",
    }


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_survives_a_pickle(name):
    model = recut.apply(Model(), **OPTIONS[name])
    assert applied_options(pickle.loads(pickle.dumps(model))) == applied_options(model) != []


def test_a_pickle_from_a_later_release_asks_for_an_upgrade(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickling, "VERSION", pickling.VERSION + 1)
        torch.save(recut.apply(Model(), policy="per_block"), file := io.BytesIO())
    with pytest.raises(pickle.UnpicklingError, match="Upgrade recut"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)
