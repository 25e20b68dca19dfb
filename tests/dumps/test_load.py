"""Files as people save them open alike, and every bad one gets a line that names it and the cause."""

import json

import pytest

from recut.dumps import load
from tests.offline.support import GOLDEN, PROFILE, answer, edited, recut, refusal

TEXT = GOLDEN.read_text()
SAVED_AGAIN = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: json.dumps(json.loads(text), indent=2).replace("\n", "\r\n"),
    "both": lambda text: "\ufeff" + json.dumps(json.loads(text), indent="\t").replace("\n", "\r\n") + "\r\n",
    "sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True),
    "blank lines": lambda text: f"\n\n{text}\n\n",
    "a later key": lambda text: json.dumps({**json.loads(text), "added_later": [1]}),
}


@pytest.mark.parametrize("save", SAVED_AGAIN.values(), ids=SAVED_AGAIN)
def test_a_dump_or_a_profile_saved_again_gives_the_same_answer(tmp_path, save):
    dump, profile = tmp_path / "my dump é.json", tmp_path / "profile.json"
    dump.write_bytes(save(TEXT).encode())
    profile.write_bytes(save(PROFILE.read_text()).encode())
    assert load.load(dump) == load.load(GOLDEN)
    question = ("--policy", "per_block", "--hardware")
    assert answer("plan", tmp_path, *question, profile) == answer("plan", GOLDEN, *question, PROFILE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (TEXT[:20].encode(), "is not whole JSON"),
        (TEXT[:-100].encode(), "is not whole JSON"),
        (TEXT.encode() * 2, "is not whole JSON"),
        (b"[1, 2]", "is not a recut dump"),
        (b'{"traceEvents": []}', "is not a recut dump"),
        (PROFILE.read_bytes(), "is not a recut dump"),
        (b"\x80\x04\x95 a pickle", "is not UTF-8"),
        (TEXT.encode("utf-16"), "save it as UTF-8"),
        (
            b'{"format": "recut-dump", "version": 5, "graph": "unlike ours"}',
            "format version 5; this recut reads up to 4",
        ),
        (b'{"format": "recut-dump", "version": true}', "its version"),
        (b'{"format": "recut-dump", "version": 1}', "missing required field"),
        (b'{"x": ' + b"[" * 1_000_000, "nested too deeply"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
@pytest.mark.parametrize("command", ["inspect", "plan", "diff", "report"])
def test_a_bad_file_gets_one_line_with_its_name_and_cause(tmp_path, monkeypatch, command, content, cause):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "bad.json").write_bytes(content)
    line = refusal(command, path)
    assert str(path) in line and cause in line
    assert list(tmp_path.iterdir()) == [path]


def setting(*path, to):
    def change(document):
        for key in path[:-1]:
            document = document[key]
        document[path[-1]] = to

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (setting("graph", "ops", 0, "inputs", to=[10**6]), "refers to value 1000000"),
        (setting("graph", "ops", 0, "inputs", to=[-1]), "refers to value -1"),
        (setting("graph", "ops", 0, "inputs", to=[11]), "before it is written"),
        (setting("graph", "ops", 1, "outputs", to=[10]), "write the same value"),
        (setting("graph", "ops", 0, "backward", to=True), "follows a backward op"),
        (setting("graph", "ops", 0, "kernel", to="warp"), "$.graph.ops[0].kernel"),
        (setting("graph", "calls", 0, "parent", to=0), "does not come after its parent"),
        (setting("graph", "calls", to=[{"path": "a", "kind": "A", "parent": n - 1} for n in range(201)]), "200 deep"),
        (setting("graph", "values", 10, "bytes", to=-4), "out of range"),
        (setting("graph", "values", 10, "bytes", to="9**9**9"), "is not whole numbers"),
        (setting("graph", "values", 10, "bytes", to="open('ran', 'w')"), "is not whole numbers"),
        (setting("graph", "symbols", 2, "size", to="u0"), "unknown symbol 'u0'"),
        (setting("plan", "schedule", "steps", to=[10**6]), "refers to op"),
        (setting("plan", "sizes", to=[]), "unknown symbol"),
        *((setting("plan", key, to=10**400), "out of range") for key in ("peak_bytes", "replay_ns", "replay_flops")),
        (setting("options", "in_flight", to=0), "out of range"),
        (setting("options", "hardware", "memory_bytes_per_s", to=0), "memory_bytes_per_s"),
        (setting("transport", to=[99]), "refers to collective 99"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_dump_that_contradicts_itself_is_refused(tmp_path, monkeypatch, change, cause):
    monkeypatch.chdir(tmp_path)
    line = refusal("inspect", path := edited(tmp_path, change))
    assert f"{path} is not a valid dump" in line and cause in line
    assert list(tmp_path.iterdir()) == [path]


def test_limits_are_met_before_anything_is_built(tmp_path, monkeypatch):
    with (huge := tmp_path / "huge.json").open("wb") as file:
        file.truncate(load.MAX_FILE_BYTES + 1)
    assert "over 512 MiB, the limit" in refusal("inspect", huge)
    many = {"format": "recut-dump", "version": 1, "plan": {"peak_bytes": 1}, "graph": {"values": [], "ops": "OPS"}}
    huge.write_text(json.dumps(many).replace('"OPS"', "[" + "{}," * load.MAX_NODES + "{}]"))
    assert "over 1,000,000 ops" in refusal("inspect", huge)


def test_a_folder_may_hold_other_files_but_no_broken_dump(tmp_path):
    assert "No such file" in refusal("inspect", tmp_path / "absent")
    (tmp_path / "config.json").write_text('{"lr": 1}')
    (tmp_path / "._rank0.json").write_bytes(b"\0\5\26\7")
    assert "holds no dumps" in refusal("inspect", tmp_path)
    (tmp_path / "rank0.json").write_text(TEXT)
    assert recut("inspect", tmp_path).stdout == recut("inspect", GOLDEN).stdout
    (tmp_path / "rank1.json").write_text(TEXT[:-100])  # it could be the rank that ran out of memory
    assert "rank1.json is not whole JSON" in refusal("inspect", tmp_path)
