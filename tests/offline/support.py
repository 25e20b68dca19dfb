"""What the offline tests share: the golden dump, and the command run in this process."""

import json
from pathlib import Path

from typer.testing import CliRunner

from recut.offline.cli import app

# Two expert-parallel blocks, written by release 0.1. It is never written again: it stands for users' old dumps.
GOLDEN = Path(__file__).parent.parent / "released" / "fa6c9ab" / "dump_expert_parallel.json"
PROFILE = GOLDEN.with_name("hardware.json")
# Text that means something to a terminal, to rich, to HTML, to a script or to Graphviz.
MARKUP = '</script><img src=x onerror="window.ran=1">[bold]{{7*7}}\\N&amp;\\"];x->y\x1b[2J\n<!--\\'


def recut(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def recut_survives(*arguments):
    """The command answers, or refuses in its own words."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code in (0, 1) or (result.exit_code == 2 and "recut: " in result.stderr), result.stderr


def answer(*arguments, status=0):
    return json.loads(recut(*arguments, "--json", status=status).stdout)


def refusal(*arguments):
    """The one line with which a command refuses, after any progress."""
    result = recut(*arguments, status=2)
    assert result.stdout == ""
    *progress, line = result.stderr.splitlines()
    assert line.startswith("recut: ") and all(
        step.startswith(("planning", "Of ", "importing", "building", "tracing")) for step in progress
    )
    return line


def edited(folder, change, name="edited.json"):
    """A copy of the golden dump after `change` has had its JSON."""
    document = json.loads(GOLDEN.read_text())
    change(document)
    (folder / name).write_text(json.dumps(document))
    return folder / name


def mark_up(document):
    """Puts MARKUP into every name, path, reason and message of a dump."""
    graph, plan = document["graph"], document["plan"]
    for item in [*graph["values"], *graph["ops"], *graph["calls"], *plan["saved"], *plan["replayed"]]:
        for key in item.keys() & {"name", "path", "module", "source", "reason", "target", "op", "dtype"}:
            item[key] = MARKUP + item[key]
    document["error"] = plan["peak_place"] = document["options"]["hardware"]["name"] = MARKUP
    document["options"] |= {"policy": ["per_block"], "blocks": [], "structure": {}}
