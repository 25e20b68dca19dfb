"""A slice of the sweep over transformers' causal language models. `python -m tests.stacks.sweep` runs all of it."""

import random

import pytest

import recut

pytest.importorskip("transformers")

from tests.distributed.ranks import in_processes
from tests.stacks import sweep
from tests.stacks.architectures import tiny_model

pytestmark = pytest.mark.slow
# Their layers fill a cache in place, or hand state to one another.
HYBRID = (
    "bailing_hybrid bamba falcon_h1 gemma3n_text granitemoehybrid jamba lfm2 lfm2_moe mamba mamba2 minimax nemotron_h "
    "olmo_hybrid qwen3_5_text qwen3_5_moe_text qwen3_next qwen4_exp_text recurrent_gemma rwkv zamba2 zaya"
)
ROUTED = "deepseek_v3 ernie4_5_moe glm4_moe glm_moe_dsa gpt_oss jetmoe llama4_text longcat_flash mixtral qwen3_moe"
DENSE = "bert bloom codegen cohere2 falcon gemma2 gpt2 gpt_neox granite llama mistral mpt olmo2 opt phi3 qwen3 xglm"
SLICE = [*HYBRID.split(), *ROUTED.split(), *random.Random(0).sample(DENSE.split(), 4)]


@pytest.mark.parametrize("name", SLICE)
def test_an_architecture_with_wrappers(name):
    sweep.CHECKS["wrappers"](name)


def test_an_architecture_is_captured_with_its_cache():
    assert sweep.CHECKS["per_block"]("gemma2") == []


def test_an_architecture_is_captured_at_a_peak_below_checkpointings():
    assert in_processes(sweep.CHECKS["min"], "mixtral", ranks=1) == [[]]


def test_the_sweep_notices_a_wrong_gradient(monkeypatch):
    def spoiling(model, apply=recut.apply, **options):
        model.model.norm.weight.register_hook(lambda gradient: gradient * 1.001)
        return apply(model, **options)

    monkeypatch.setattr(recut, "apply", spoiling)
    with pytest.raises(AssertionError, match=r"model\.norm\.weight is off"):
        sweep.CHECKS["wrappers"]("llama")


def test_a_large_model_is_not_built():
    with pytest.raises(MemoryError):
        tiny_model("llama", vocab_size=10**9)
