"""Imports run one way, private PyTorch names stay in one package, and the public names are the documented ones."""

import ast
import re
import subprocess
import sys

import pytest

import recut
from tests.support import ROOT

# Lowest first. A module belongs to its longest prefix here, and may import only its own layer and those before it.
LAYERS = [
    ["errors"],
    ["options", "partitioner"],
    ["compat"],
    ["ops"],
    ["passes"],
    ["integrations"],
    ["runtime"],
    ["offline.dump"],
    ["backend"],
    ["runtime.verify", "offline"],
]
FILES = sorted(set((ROOT / "recut").rglob("*.py")) - {ROOT / "recut" / "__init__.py"})
OPTIONAL = ("transformers", "peft", "accelerate", "torchtitan", "olmo_core", "deep_ep", "megatron", "torchao")


def layer(name):
    found = [
        (len(it), level) for level, some in enumerate(LAYERS) for it in some if f"{name}.".startswith(f"recut.{it}.")
    ]
    return max(found, default=(0, -1))[1]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)


def name_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts)


def test_imports_run_one_way():
    assert all(layer(name_of(file)) >= 0 for file in FILES)
    assert [(name_of(it), name) for it in FILES for name in imports(it) if layer(name) > layer(name_of(it))] == []


def test_the_partitioner_imports_no_torch():
    below = (file for file in FILES if layer(name_of(file)) < layer("recut.compat"))
    assert [name for file in below for name in imports(file) if name.startswith("torch")] == []


def test_private_pytorch_names_are_in_compat_alone():
    private = re.compile(r"(torch|dist|fx|nn)(\.\w+)*(?<!\.aten)\._[a-zA-Z]")
    for file in (file for file in FILES if "compat" not in file.parts):
        used = [ast.unparse(node) for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Attribute)]
        assert list(filter(private.match, [*used, *imports(file)])) == [], file


def test_no_training_stack_is_imported():
    code = "import recut, recut.backend, sys; [getattr(recut, it) for it in recut.__all__]; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in loaded and not set(OPTIONAL).intersection(loaded)


@pytest.mark.parametrize("name", recut.__all__)
def test_each_public_name_is_documented(name):
    assert any(re.search(rf"[`.]{name}\b", page.read_text()) for page in (ROOT / "docs").glob("*.md"))
