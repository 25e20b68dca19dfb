"""`recut fit` from end to end. Sizes are checked by arithmetic, and advice by taking it."""

import json
import sys

import pytest
import torch
from torch import nn

import recut as package
from benchmarks.fit import SMALL
from recut.offline.fit.advice import _largest
from recut.offline.fit.cards import find_card
from tests.offline.support import answer, recut, refusal
from tests.support import Residual, Stack

transformers = pytest.importorskip("transformers")

WEIGHTS = 2 * (256 * 1024 + 1024 + 1024 * 256 + 256)
MLP = f"{__name__}:mlp"


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def mlp():
    return Stack(lambda: Residual(256), 2), torch.randn(2, 64, 256)


def written(folder, config):
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("flags", "per_weight"),
    [
        ("", (2, 2, 4)),
        ("--precision mixed --optimizer sgd-momentum", (4, 4, 4)),
        ("--precision fp32 --optimizer sgd --gpus 2 --sharding ddp", (4, 8, 0)),
        ("--gpus 4", (0.5, 0.5, 1)),
        ("--optimizer adamw-8bit", (2, 2, pytest.approx(2.046, abs=0.001))),
    ],
)
def test_the_bytes_for_each_weight(flags, per_weight):
    found = answer("fit", MLP, "--gpu", "h100", *flags.split())
    parts = [found[f"{part}_bytes"] for part in ("weight", "gradient", "optimizer")]
    assert tuple(part / WEIGHTS for part in parts) == per_weight
    assert found["fits"] and found["added_time"] < 0.01 and found["parameters"] == WEIGHTS
    assert sum(parts) + found["activation_bytes"] == found["peak_bytes"] <= found["usable_bytes"]


def test_a_config_gives_a_line_that_can_be_pasted(tmp_path):
    config = SMALL["llama"] | {"num_hidden_layers": 2, "attn_implementation": "someone/kernel"}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-16")
    shown = recut("fit", tmp_path, "--gpu", "H100", "--seq", "1k", "--grad-accum", 2).stdout
    assert shown.startswith("It fits on one h100-80gb") and "batch 1 x 1,024 tokens" in shown
    (line,) = (line.strip() for line in shown.splitlines() if "recut.apply" in line)
    assert 'outputs=["loss"], accumulate=True' in line
    del config["attn_implementation"]
    model, tokens = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)), torch.zeros(1, 64).long()
    exec(line, {"recut": package, "model": model})
    result = model(input_ids=tokens, labels=tokens)
    result.loss.backward()
    assert result.logits is None and model.lm_head.weight.grad is not None


def test_the_advice_fits_when_it_is_taken_and_the_next_batch_does_not():
    command = ("fit", MLP, "--gpu", "cpu", "--memory", "12MiB", "--batch", 64, "--lora", 4, "--optimizer", "sgd")
    found = answer(*command, status=1)
    assert not found["fits"] and found["options"]["budget"] == "min" and found["peak_bytes"] > found["usable_bytes"]
    assert found["trained_parameters"] == 4 * 4 * (256 + 1024)
    batch = found["suggestions"][0]
    taken = answer(*command, *batch["flags"].split())
    assert taken["peak_bytes"] == batch["peak_bytes"] and 1 < taken["batch"] < 64
    assert answer(*command, "--batch", taken["batch"] + 1, status=1)["suggestions"][0] == batch


def test_state_that_does_not_fit_needs_less_state_or_more_gpus():
    shown = recut("fit", f"{__name__}:deep", "--gpu", "4090", status=1).stdout
    assert shown.startswith("It does not fit on one rtx4090-24gb")
    flags = [line.split("  ")[1] for line in shown.splitlines() if line.startswith("  --")]
    assert flags == ["--optimizer adamw-8bit", "--lora 16", "--gpus 2", "--gpu rtx5090-32gb"]


def test_a_larger_card_can_run_the_job_and_replaces_the_size_that_was_given():
    """The job takes 12 GiB. A T4 is the smallest card with that much to use, but it has no BF16."""
    command = ("fit", f"{__name__}:deep", "--gpu", "h100", "--memory", "8GiB", "--optimizer", "sgd")
    flags = answer(*command, status=1)["suggestions"][-1]["flags"].split()
    assert answer(*command, *flags)["fits"] and not find_card(flags[1]).is_before_ampere


def deep():
    """3.2 billion weights: 24 GiB with AdamW, 18 GiB with its 8-bit form, and 12 GiB on each of two GPUs."""
    return Stack(lambda: Residual(4096), 24), torch.randn(1, 16, 4096)


@pytest.mark.parametrize("peak_at", [lambda n: 7 * n, lambda n: n * n + 3 * n, lambda n: max(995, 100 + 40 * n)])
def test_the_search_finds_what_trying_every_size_does(peak_at):
    sizes = range(1, 500)
    expected = max(size for size in sizes if peak_at(size) <= 1000)
    assert _largest(sizes, (500, peak_at(500)), 1000, peak_at, is_exact=True) == expected
    assert 0.8 * expected <= _largest(sizes, (500, peak_at(500)), 1000, peak_at, is_exact=False) <= expected


class Reporting(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return {"loss": logits.square().mean(), "logits": logits}


def reporting():
    return Reporting(4, 64), torch.randn(8, 4)


def test_a_function_whose_model_returns_a_loss_among_other_things_is_asked_for_that_alone():
    found = answer("fit", f"{__name__}:reporting", "--memory", "1GiB")
    assert (found["options"]["outputs"], found["batch"], found["seq"]) == (["loss"], 8, None)
    assert "no sequence dimension" in refusal("fit", f"{__name__}:reporting", "--memory", "1GiB", "--seq", 8)


def test_remote_code_is_never_run(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}, "trust_remote_code": True}
    assert "needs remote code" in refusal("fit", written(tmp_path, {"model_type": "mine", **code}), "--gpu", "h100")
    known = SMALL["llama"] | {"num_hidden_layers": 1} | code
    assert answer("fit", written(tmp_path, known), "--gpu", "h100")["fits"] and not (tmp_path / "ran").exists()


def test_a_hub_name_fetches_only_the_config(tmp_path, monkeypatch):
    asked = []

    def download(name, file):
        asked.append((name, file))
        if name != "someone/model":
            raise OSError("404 Client Error")
        return written(tmp_path, {"model_type": "lama"}) / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert "Did you mean 'llama'?" in refusal("fit", "someone/model", "--gpu", "h100")
    assert "404 Client Error. Check the name" in refusal("fit", "someone/other", "--gpu", "h100")
    for path in ("absent.json", "./absent", tmp_path / "absent"):
        assert "there is no config at" in refusal("fit", path, "--gpu", "h100")
    assert asked == [("someone/model", "config.json"), ("someone/other", "config.json")]


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (None, "", "has no config.json"),
        ('{"model_type": "llama",}', "", "line 1 column"),
        ("[]", "", 'no "model_type"'),
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "", "must be from 1 to 1,024"),
        ({"model_type": "llama", "hidden_size": "wide"}, "", "hidden_size"),
        ({"model_type": "llama", "vocab_size": "4096"}, "", "vocab_size"),
        ({"model_type": "llama", "vocab_size": None}, "", "vocab_size"),
        ({"model_type": "llama", "num_hidden_layers": 2.0}, "", "num_hidden_layers"),
        ({"model_type": "vit"}, "", "module:function"),
        (SMALL["llama"], "--lora 4 --lora-targets qproj", "PEFT cannot add these adapters"),
        (SMALL["mixtral"], "--lora 4 --lora-targets all-linear", "rewrites the experts' weights"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, config, flags, cause):
    folder = tmp_path if config is None else written(tmp_path, config)
    assert cause in refusal("fit", folder, "--gpu", "h100", *flags.split())


def test_a_model_that_cannot_be_traced_is_refused_with_its_line():
    line = refusal("fit", "tests.offline.test_trace:breaking", "--gpu", "h100")
    assert "cannot trace the model as one graph" in line and "test_trace.py:" in line
