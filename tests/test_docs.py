"""The manual's examples run, its links lead somewhere, and its table of releases is the one that recut warns by."""

import copy
import dataclasses
import json
import logging
import re
import shlex

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import recut
from recut.compat import releases
from recut.ir.hardware import PROFILES
from recut.options import Options
from tests.offline.support import GOLDEN, answer
from tests.offline.support import recut as command
from tests.support import ROOT, TINY, routed, worst_error

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHAPE = dataclasses.replace(TINY, blocks=2)
JOB = "# job.py"
GUIDE = ROOT / "docs" / "guide.md"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


PYTHON = {
    f"{page.name} {number}": code
    for page in PAGES
    for number, code in enumerate(examples(page, "python"))
    if page != GUIDE and not code.startswith(JOB)
}
# The examples in one section of the guide build on each other. Blocks of text are output, and are not run.
GUIDE_SECTIONS = {
    section.partition("\n")[0]: blocks
    for section in GUIDE.read_text().split("\n## ")
    if (blocks := [block for block in re.findall(r"```(\w*)\n(.*?)```", section, re.DOTALL) if block[0] != "text"])
}
AUTO = '"auto", device_memory="24GiB"'  # a CPU has to be told its size
TRAINER, TRL, PEFT, FSDP = "transformers' Trainer", "TRL", "PEFT and QLoRA", "Accelerate and FSDP2"


@pytest.fixture
def group(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("code", PYTHON.values(), ids=PYTHON)
def test_a_python_example_leaves_a_model_that_trains_alike(code, group):
    model, (tokens, targets) = routed(SHAPE)
    reference = copy.deepcopy(model)
    schedule = Schedule1F1B(PipelineStage(routed(SHAPE)[0], 0, 1, torch.device("cpu")), 2, loss_fn=torch.sub)
    names = {"torch": torch, "nn": nn, "recut": recut, "logger": logging.getLogger(), "MyBuffer": type("My", (), {})}
    names |= {"model": model, "tokens": tokens, "targets": targets, "schedule": schedule, "group": group}
    names |= {"function": torch.masked_select, "x": torch.ones(2, requires_grad=True), "mask": torch.tensor(True)}
    names |= {"slots": 2, "rows": 4, "width": 8, "device": "cpu"}
    exec(code.replace('budget="auto")', f"budget={AUTO})"), names)
    if "options" in names:
        recut.apply(model, **names["options"])
    for module, call in ((model, names.get("step", model)), (reference, reference)):
        module.zero_grad()
        call(tokens, targets).backward()
    assert worst_error(model, reference) < (0.1 if "mxfp8" in code else 1e-4)


def run_guide_section(title, names, budget="24GiB"):
    names |= {"torch": torch, "recut": recut}
    for language, code in GUIDE_SECTIONS[title]:
        if language == "python":
            exec(code.replace('"auto"', AUTO if budget == "24GiB" else '"24GiB"').replace("24GiB", budget), names)
        else:
            assert language == "sh"
            for line in code.splitlines():
                assert command(*shlex.split(line, comments=True)[1:]).output
    return names


def trainer_inputs(folder):
    """A tiny Qwen3-MoE, and the other names that the guide's Trainer example takes as given."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 4, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes))
    settings = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "use_cpu": True}
    dataset = [{"input_ids": row, "labels": row} for row in torch.randint(64, (16, 32))]
    return {"model": model, "args": transformers.TrainingArguments(folder, **settings), "dataset": dataset}


# These models fit in the guide's budget with no recompute, so "min" is what makes them replay.
either_budget = pytest.mark.parametrize("budget", ["24GiB", "min"])


@pytest.mark.slow
@either_budget
def test_the_guide_with_the_trainer(budget, tmp_path):
    names = run_guide_section(TRAINER, trainer_inputs(tmp_path), budget)
    plain = trainer_inputs(tmp_path)
    names["Trainer"](plain["model"], plain["args"], train_dataset=plain["dataset"]).train()
    torch.testing.assert_close(names["model"].state_dict(), plain["model"].state_dict())
    assert bool(recut.plans(names["model"])[-1].replay_flops) == (budget == "min")


@pytest.mark.slow
def test_the_guide_with_trl(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from examples.jobs import common

    def inputs():
        args = trl.SFTConfig(**common.trainer_arguments(2, output_dir=str(tmp_path), optim="sgd", learning_rate=0.1))
        dataset = datasets.Dataset.from_dict({"text": common.texts(32)})
        return {"model": common.language_model(), "args": args, "dataset": dataset, "tokenizer": common.tokenizer()}

    names = run_guide_section(TRL, inputs(), "min")
    plain, args, dataset, tokenizer = inputs().values()
    trl.SFTTrainer(plain, args, train_dataset=dataset, processing_class=tokenizer).train()
    torch.testing.assert_close(names["model"].state_dict(), plain.state_dict())
    assert recut.plans(names["model"])[-1].replay_flops


@pytest.mark.slow
def test_the_guide_with_peft(tmp_path):
    pytest.importorskip("peft")
    model = run_guide_section(PEFT, trainer_inputs(tmp_path), "min")["model"]
    plain, tokens = recut.remove(copy.deepcopy(model)), torch.randint(64, (2, 32))
    for module in (model, plain):
        module(tokens, labels=tokens).loss.backward()
    torch.testing.assert_close(*([weight.grad for weight in module.parameters()] for module in (model, plain)))
    assert recut.plans(model)[-1].replay_flops


@pytest.mark.slow
@either_budget
def test_the_guide_with_fsdp(budget, group):
    model, (tokens, targets) = routed(SHAPE)
    reference = copy.deepcopy(model)
    run_guide_section(FSDP, {"model": model, "tokens": tokens, "targets": targets}, budget)
    reference(tokens, targets).backward()
    for sharded, plain in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(sharded.grad.full_tensor(), plain.grad)
    assert bool(recut.plans(model)[-1].replay_flops) == (budget == "min")


@pytest.mark.slow
@pytest.mark.parametrize("title", [title for title in GUIDE_SECTIONS if title not in (TRAINER, TRL, PEFT, FSDP)])
def test_the_rest_of_the_guide(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, (tokens, targets) = routed(SHAPE)
    reference = copy.deepcopy(model)
    names = {"model": model, "tokens": tokens, "targets": targets}
    run_guide_section(title, names)
    if any("lowest" in code for _, code in GUIDE_SECTIONS[title]):  # the guide says that this budget is accepted
        options = {"budget": names["lowest"]}
        if "step" in names:
            names["step"] = torch.compile(model, backend="recut", options=options, fullgraph=True)
        else:
            recut.apply(model, **options)
    for module, call in ((model, names.get("step", model)), (reference, reference)):
        module.zero_grad()
        call(tokens, targets).backward()
    assert worst_error(model, reference) < 1e-4


def test_the_commands_for_dumps(tmp_path, monkeypatch):
    page = ROOT / "docs" / "dumps.md"
    (job,) = (code for code in examples(page, "python") if code.startswith(JOB))
    preamble = f"import torch\nfrom benchmarks.model import LanguageModel, Shape\nconfig = {SHAPE!r}\n"
    (tmp_path / "job.py").write_text(preamble + job)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    reading, (tracing,) = (code.splitlines() for code in examples(page, "sh"))
    command(*shlex.split(tracing)[1:])
    (dump,) = (tmp_path / "dumps").iterdir()
    dump.with_name("other.json").write_text(json.dumps(json.loads(dump.read_text()) | {"rank": 3}))
    for line in reading:
        assert command(*shlex.split(line, comments=True)[1:]).output


def keys(document):
    if isinstance(document, dict):
        return set(document) | keys(list(document.values()))
    return {key for item in document for key in keys(item)} if isinstance(document, list) else set()


def test_every_key_of_the_json_answers_and_of_a_profile_is_documented():
    answers = answer("inspect", GOLDEN, "blocks.0") | answer("plan", GOLDEN, "--compare", "--policy", "none")
    del answers["held_at_peak"], answers["stored_bytes"]  # their keys are kinds of tensor and save methods
    manual = (ROOT / "docs" / "dumps.md").read_text()
    assert {key for key in keys([answers, dataclasses.asdict(PROFILES["cpu"])]) if f"`{key}`" not in manual} == set()


def test_every_option_is_documented():
    manual = (ROOT / "docs" / "options.md").read_text()
    undocumented = {field.name for field in dataclasses.fields(Options) if f"`{field.name}`" not in manual}
    assert undocumented == {"marks"}  # those come from the graph, not from the user


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings]


def test_the_code_names_only_pages_that_exist():
    files = (file for folder in ("recut", "benchmarks", "examples", "tests") for file in (ROOT / folder).rglob("*.py"))
    named = {path for file in files for path in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_demo_installs_the_pytorch_that_development_uses():
    (pin,) = re.findall(r"^DEMO_TORCH := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert re.search(rf'^dev = .*"{re.escape(pin)}"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)


def test_only_a_release_outside_the_table_gets_a_warning(recwarn):
    for version in re.findall(r"^\| (\d+\.\d+\.\d+) \|", (ROOT / "docs" / "contributing.md").read_text(), re.MULTILINE):
        releases.warn_if_untested(f"{version}+cpu")
    releases.warn_if_untested("2.130.0")
    (warning,) = recwarn
    assert re.search(r"not been tested on PyTorch 2\.130\.0.*recut\.verify", str(warning.message))
