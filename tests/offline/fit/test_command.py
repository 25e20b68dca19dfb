"""`recut fit` from end to end. Sizes are checked by arithmetic, and advice by taking it."""

import functools
import json
import sys

import pytest
import torch
from torch import nn

from benchmarks.fit import SMALL
from recut import apply, plans
from recut.offline.fit.advice import largest
from recut.offline.fit.cards import find_card
from recut.offline.fit.command import estimating
from recut.offline.fit.job import Job, Quantization, parse_card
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


def test_a_config_gives_the_line_that_can_be_pasted_and_says_first_what_it_leaves_out(tmp_path):
    config = SMALL["llama"] | {"num_hidden_layers": 2, "attn_implementation": "someone/kernel"}
    packed = config | {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(packed), encoding="utf-16")
    lines = recut("fit", tmp_path, "--memory", "1GiB", "--seq", "1k", "--grad-accum", 2).stdout.splitlines()
    stock_mib = next(float(line.split()[2]) for line in lines if "Stock checkpointing" in line)
    assert 12 < stock_mib * 2**20 / (1024 * 4096) < 16  # three FP32 copies of the logits, and little else
    assert lines[0].startswith("It fits on one GPU") and "batch 1 x 1,024 tokens" in lines[1]
    assert "counted in bf16, not quantized" in lines[2] and '  recut.apply(model, budget="auto")' in lines
    assert any("only 8,192 positions" in line for line in lines)


def test_offload_and_recompute_each_allow_a_longer_sequence():
    command = ("fit", f"{__name__}:narrow", "--memory", "1GiB", "--seq", "128k")
    plain, offloading = answer(*command, status=1), answer(*command, "--offload", "4GiB")
    input_bytes = 256 * 2  # of one block, for each token
    assert plain["stock_longest_seq"] <= plain["longest_seq"] < plain["usable_bytes"] / (12 * input_bytes)
    assert offloading["longest_seq"] > 1.3 * plain["longest_seq"] and offloading["options"]["offload"] == "4GiB"
    assert offloading["stock_peak_bytes"] == plain["stock_peak_bytes"] > 12 * input_bytes << 17
    assert plain["host_bytes"] == 0 < offloading["host_bytes"] <= 4 << 30


def narrow():
    return Stack(lambda: Residual(256), 12), torch.randn(1, 16, 256)


@pytest.mark.parametrize(("kind", "has_tiles"), [("nf4", True), ("int8", False), ("fp8", False)])
def test_on_a_gpu_tiles_cross_only_the_quantized_layers_that_they_do_in_training(tmp_path, kind, has_tiles):
    pytest.importorskip("peft")
    folder = written(tmp_path, SMALL["llama"] | {"num_hidden_layers": 1, "intermediate_size": 4096})
    job = Job(parse_card("h100", "1MiB"), seq=8192, lora=4, quantize=Quantization(kind))
    with estimating(str(folder), job, lambda what: None) as estimate:
        hidden_bytes = 8192 * 4096 * 2  # of one of the MLP's wide tensors
        assert (estimate.outcome().plan.peak_bytes < hidden_bytes) == has_tiles


def test_bitsandbytes_jobs_say_that_peft_may_widen_the_other_weights():
    pytest.importorskip("peft")
    command = ("fit", MLP, "--gpu", "h100", "--lora", 4, "--quantize", "nf4")
    narrow, wide = answer(*command), answer(*command, "--precision", "mixed")
    assert "prepare_model_for_kbit_training" in narrow["omissions"][0] and not wide["omissions"]
    assert narrow["weight_bytes"] < wide["weight_bytes"]


def masked():
    class Attending(Residual):
        def forward(self, x, mask):
            return super().forward((x @ x.mT + mask).softmax(-1) @ x)

    class Masked(Stack):
        def forward(self, x, mask):
            return functools.reduce(lambda x, block: block(x, mask), self.blocks, x).square().mean()

    return Masked(lambda: Attending(16), 8), (torch.randn(1, 128, 16, requires_grad=True), torch.randn(1, 128, 128))


def test_the_lowest_peak_is_that_of_training_where_each_block_copies_a_small_mask():
    model, inputs = masked()
    apply(model, budget="min")(*inputs).backward()
    found = answer("fit", f"{__name__}:masked", "--gpu", "cpu", "--memory", "512KiB", "--precision", "fp32", status=1)
    assert found["step_peak_bytes"] == pytest.approx(plans(model)[-1].peak_bytes, rel=0.02)


def test_a_reference_adds_its_weights_unless_it_is_the_model_under_its_adapters():
    command = ("fit", MLP, "--memory", "64MiB", "--reference", "self")
    assert answer(*command)["weight_bytes"] == 2 * 2 * WEIGHTS
    adapted = answer(*command, "--lora", 4)
    assert adapted["reference_bytes"] == 0 and "with the adapters off" in adapted["omissions"][-1]


def test_an_internal_error_is_not_taken_for_an_answer(monkeypatch):
    monkeypatch.setattr("recut.offline.fit.command.fit_job", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in recut("fit", MLP, "--gpu", "h100", status=3).stderr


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
    _, gpu, _, memory = answer(*command, status=1)["suggestions"][-1]["flags"].split()
    assert not find_card(gpu).is_before_ampere and parse_card(gpu, memory).memory_bytes == find_card(gpu).memory_bytes


def deep():
    """3.2 billion weights: 24 GiB with AdamW, 18 GiB with its 8-bit form, and 12 GiB on each of two GPUs."""
    return Stack(lambda: Residual(8192), 6), torch.randn(1, 16, 8192)


@pytest.mark.parametrize("peak_at", [lambda n: 7 * n, lambda n: n * n + 3 * n, lambda n: max(995, 100 + 40 * n)])
def test_the_search_finds_what_trying_every_size_does(peak_at):
    sizes = range(1, 500)
    expected = max(size for size in sizes if peak_at(size) <= 1000)
    for start in (2, 499):
        assert largest(sizes, start, 1000, peak_at, trust=0) == expected
        assert largest(sizes, start, 1000, peak_at, trust=0.25) == pytest.approx(expected, rel=0.25)


class Reporting(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return {"loss": logits.square().mean(), "logits": logits}


def reporting():
    return Reporting(4, 64), torch.randn(8, 4)


def test_a_compiled_function_whose_model_returns_a_loss_among_other_things_is_asked_for_it_alone():
    found = answer("fit", f"{__name__}:reporting", "--memory", "1GiB", "--compile")
    assert (found["options"]["outputs"], found["batch"], found["seq"]) == (["loss"], 8, None)
    assert "no sequence dimension" in refusal("fit", f"{__name__}:reporting", "--memory", "1GiB", "--seq", 8)


def test_remote_code_is_never_run(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}, "trust_remote_code": True}
    assert "needs remote code" in refusal("fit", written(tmp_path, {"model_type": "mine", **code}), "--gpu", "h100")
    known = SMALL["llama"] | {"num_hidden_layers": 1} | code
    assert "takes no images" in refusal("fit", written(tmp_path, known), "--gpu", "h100", "--images", 1)  # it was built
    assert not (tmp_path / "ran").exists()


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
        (SMALL["llama"], "--ep 2", "has no stacked experts"),
        (SMALL["llama"], "--images 1", "takes no images"),
        (SMALL["llama"], "--lora 4 --quantize mxfp4", "no weight that it packs"),
        (SMALL["mixtral"], "--ep 3", "does not divide the model's 4 experts"),
        (SMALL["mixtral"], "--lora 4 --lora-targets all-linear --quantize fp8", "adapters to quantized experts"),
        (SMALL["qwen3_vl"], "--images 2 --seq 2k", "takes 2,051 tokens"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, config, flags, cause):
    folder = tmp_path if config is None else written(tmp_path, config)
    assert cause in refusal("fit", folder, "--gpu", "h100", *flags.split())


def test_a_model_that_does_not_trace_as_one_graph_is_refused_only_if_it_is_compiled():
    command = ("fit", f"{__name__}:breaking", "--gpu", "h100")
    line = refusal(*command, "--compile")
    assert "cannot trace the model as one graph" in line and "test_command.py:" in line
    omissions = " ".join(answer(*command)["omissions"])
    assert "could not be captured" in omissions and "were taken to be zero" in omissions


class Branching(Residual):
    def forward(self, x):
        return x if x.isnan().any() else super().forward(x)


def breaking():
    return Stack(Branching, 2), torch.randn(1 << 14, 16)
