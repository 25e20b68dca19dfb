"""What the offline tests share: the golden dump, and the command run in this process."""

import json
from pathlib import Path

from typer.testing import CliRunner

from recut.offline.cli import app

# Two expert-parallel blocks, written by release 0.1. It is never written again: it stands for users' old dumps.
GOLDEN = Path(__file__).parent / "golden" / "version1.json"


def recut(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def answer(*arguments, status=0):
    return json.loads(recut(*arguments, "--json", status=status).stdout)


def refusal(*arguments):
    """The one line with which a command refuses, after any progress."""
    result = recut(*arguments, status=2)
    assert result.stdout == ""
    *progress, line = result.stderr.splitlines()
    assert line.startswith("recut: ") and all(
        step.startswith(("planning", "Of ", "building", "tracing")) for step in progress
    )
    return line


def edited(folder, change, name="edited.json"):
    """A copy of the golden dump after `change` has had its JSON."""
    document = json.loads(GOLDEN.read_text())
    change(document)
    (folder / name).write_text(json.dumps(document))
    return folder / name
