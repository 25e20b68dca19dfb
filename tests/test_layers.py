"""The package's layout: imports run one way, and private or foreign names each stay in one package."""

import ast
import collections
import graphlib
import re
import subprocess
import sys

import pytest

import recut
from recut import integrations
from tests.support import ROOT

# Lowest first. A module belongs to its longest prefix here, and may import only from that and from earlier lines.
LAYERS = [
    "errors",
    "quantities",
    "ir",
    "save_methods",
    "options",
    "outputs",
    "partitioner.analysis",
    "partitioner",
    "dumps",
    "registry",
    "scope",
    "compat",
    "integrations",
    "ops",
    "passes",
    "distributed",
    "runtime.saved_tensors",
    "runtime.offloads",
    "runtime.snapshot",
    "runtime.replay",
    "runtime",
    "runtime.controller",
    "runtime.capture",
    "runtime.deferred",
    "runtime.recording",
    "runtime.setup",
    "backend",
    "pickling",
    "api",
    "old_pickles",
    "verification",
    "offline",
]
PACKAGE = ROOT / "recut"
FILES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})
OPTIONAL = ("transformers", "peft", "accelerate", "torchtitan", "olmo_core", "deep_ep", "megatron", "torchao")


def layer(name):
    found = [(len(it), level) for level, it in enumerate(LAYERS) if f"{name}.".startswith(f"recut.{it}.")]
    return max(found, default=(0, -1))[1]


def nodes(file):
    return ast.walk(ast.parse(file.read_text()))


def imports(file):
    """Every name that a file imports, inside functions and for type checking too."""
    for node in nodes(file):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)


def name_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def outside(package):
    return [file for file in FILES if package not in file.relative_to(PACKAGE).parts]


def test_imports_run_one_way():
    assert all(layer(name_of(file)) >= 0 for file in FILES)
    assert [(name_of(it), name) for it in FILES for name in imports(it) if layer(name) > layer(name_of(it))] == []


def test_no_modules_import_each_other_in_a_cycle():
    modules = set(map(name_of, FILES))
    sources = {
        name_of(it): {name if name in modules else name.rpartition(".")[0] for name in imports(it)} for it in FILES
    }
    order = list(graphlib.TopologicalSorter(sources).static_order())
    assert order.index("recut.ir.graph") < order.index("recut.api")


def test_the_planner_and_the_dumps_run_without_torch():
    below = [name_of(file) for file in FILES if layer(name_of(file)) < layer("recut.compat")]
    code = "import importlib, sys; list(map(importlib.import_module, sys.argv[1:])); print('torch' in sys.modules)"
    command = [sys.executable, "-c", code, *(name for name in below if not name.endswith("_kernels"))]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "False\n"


def test_private_pytorch_names_are_in_compat_alone():
    private = re.compile(r"(torch|dist|fx|nn)(\.\w+)*(?<!\.aten)\._[a-zA-Z]")
    for file in outside("compat"):
        used = [ast.unparse(node) for node in nodes(file) if isinstance(node, ast.Attribute)]
        assert list(filter(private.match, [*used, *imports(file)])) == [], file
        assert re.findall(r'\.meta(?:\[|\.get\()".*', file.read_text()) == [], file


def test_only_the_integrations_name_other_libraries_classes_and_operators():
    known = {name for table in vars(integrations).values() if isinstance(table, frozenset) for name in table}
    assert len(known) > 30
    for file in outside("integrations"):
        assert known.isdisjoint(node.value for node in nodes(file) if isinstance(node, ast.Constant)), file
        assert not [name for name in imports(file) if re.match(r"recut\.integrations\.(?!base\.)[a-z_]+\.", name)], file


def test_no_two_classes_share_a_name():
    names = collections.Counter(
        it.name.lstrip("_") for file in FILES for it in nodes(file) if isinstance(it, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_no_module_hides_a_public_name():
    """Importing `recut.verify` as a module would replace the function of that name."""
    assert {path.stem for path in PACKAGE.iterdir()}.isdisjoint(recut.__all__)


def test_no_training_stack_is_imported():
    code = "import recut, recut.backend, sys; [getattr(recut, it) for it in recut.__all__]; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in loaded and not set(OPTIONAL).intersection(loaded)


@pytest.mark.parametrize("name", recut.__all__)
def test_each_public_name_is_documented(name):
    assert any(re.search(rf"[`.]{name}\b", page.read_text()) for page in (ROOT / "docs").glob("*.md"))
