"""Adapters on weights that bitsandbytes has quantized, each against itself with no recompute."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import recut
from tests.runtime.capture.support import assert_captured
from tests.stacks.engine_support import SETUPS, assert_same_history, batch
from tests.support import worst_error

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
bitsandbytes = pytest.importorskip("bitsandbytes")

from tests.stacks.architectures import tiny_model  # noqa: E402

pytestmark = pytest.mark.slow
QUANTIZED = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "nf4_single": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "int8": {"load_in_8bit": True},
}
# DoRA on 8-bit weights fails in bitsandbytes on a CPU, with no recompute too.
JOBS = {"nf4_lora": ("nf4", False), "nf4_dora": ("nf4", True), "int8_lora": ("int8", False)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model("llama", num_hidden_layers=2).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def adapted(folder, quantized, use_dora=False):
    config = transformers.BitsAndBytesConfig(**QUANTIZED[quantized])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    assert isinstance(model.model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit | bitsandbytes.nn.Linear8bitLt)
    torch.manual_seed(0)
    adapters = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1, use_dora=use_dora
    )
    return peft.get_peft_model(model, adapters).train()


def train(model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, history = torch.optim.SGD(weights, 0.1), []
    for step in range(3):
        torch.manual_seed(step)
        (loss := model(**batch(step)).loss).backward()
        history.append([loss.detach(), *(weight.grad for weight in weights)])
        optimizer.step()
        optimizer.zero_grad()
    return history


@functools.cache
def plain(*job):
    return train(adapted(*job))


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(("quantized", "use_dora"), JOBS.values(), ids=JOBS)
def test_adapters_on_quantized_weights(folder, quantized, use_dora, setup):
    history = train(model := recut.apply(adapted(folder, quantized, use_dora), **SETUPS[setup]))
    assert_same_history(history, plain(folder, quantized, use_dora))
    if setup == "captured" and quantized == "nf4" and not use_dora:  # Dynamo cannot trace how DoRA dequantizes
        assert_captured(model)


STORED = {
    "double quantization": QUANTIZED["nf4"],
    "fp4": {"load_in_4bit": True},
    "in floats, for FSDP": QUANTIZED["nf4_single"] | {"bnb_4bit_quant_storage": torch.float32},
}


@pytest.mark.parametrize("stored", STORED)
def test_tiles_cross_4_bit_layers(tmp_path, stored):
    """Qwen2's attention has biases."""

    def model():
        config = transformers.BitsAndBytesConfig(**STORED[stored])
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
        torch.manual_seed(0)
        return peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).train()

    source = tiny_model("qwen2", intermediate_size=512)
    for bias in (weight for name, weight in source.named_parameters() if name.endswith("bias")):
        torch.nn.init.normal_(bias)
    source.save_pretrained(tmp_path)
    reference, tiled = model(), recut.apply(model(), budget="min", rewrites=["tile_rows"])
    for length in (256, 256, 250):
        for call in (reference, tiled):
            call(**batch(0, length), use_cache=False).loss.backward()
    assert_captured(tiled)
    assert worst_error(tiled, reference) < 1e-4
    products = [one for one in recut.plans(tiled)[-1].replayed if one.op == "bitsandbytes::gemm_4bit"]
    assert any("tile" in one.reason and one.module.endswith("1.mlp.up_proj.base_layer") for one in products)


def test_the_scales_of_a_4_bit_weight_are_not_copied(folder):
    """Double quantization gives each weight five small tensors in place of two."""

    def clones(model):
        with torch.profiler.profile() as profile:
            model(**batch(0), use_cache=False).loss.backward()
        return sum(event.name == "aten::clone" for event in profile.events())

    def added_clones(quantized):
        stock = adapted(folder, quantized)
        for layer in stock.get_base_model().model.layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        return clones(recut.apply(adapted(folder, quantized), policy="per_block", capture=False)) - clones(stock)

    assert added_clones("nf4") == added_clones("nf4_single")
