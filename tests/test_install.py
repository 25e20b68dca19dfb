"""Installed outside the checkout, recut is found by name and trains a model."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

TRAIN = """
import sys, torch
model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()) for _ in range(3)))
step = torch.compile(model, backend="recut", options={"policy": "per_block", "compiler": "eager"}, fullgraph=True)
optimizer, x, losses = torch.optim.SGD(model.parameters(), lr=0.5), torch.randn(16, 8), []
for _ in range(5):
    optimizer.zero_grad()
    losses.append(step(x).square().mean())
    losses[-1].backward()
    optimizer.step()
assert losses[-1] < losses[0] and len(sys.modules["recut"].plans(model)[0].regions) == 3
print(sys.modules["recut"].__file__)
"""


def run(*command, **settings):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=300, **settings).stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_trains(tmp_path, way):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "recut", source / "recut", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
        (package,) = (source / "dist").iterdir()
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
            run("git", *command.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    pip = (sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation")
    run(*pip, "--target", site, package)
    assert run(sys.executable, "-c", TRAIN, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}).startswith(str(site))
    packaged = {path.relative_to(source) for path in (source / "recut").rglob("*") if path.is_file()}
    assert all((site / path).exists() for path in packaged)
