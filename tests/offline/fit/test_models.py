"""The models that `recut fit` builds from a config. Their sizes are checked by arithmetic."""

import json

import pytest
import torch

from benchmarks.fit import SMALL
from recut.integrations.transformers_models import example_inputs
from recut.offline.fit.job import Job, parse_card
from recut.offline.fit.models import open_model

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

ATTENTION, EXPERTS = 2 * 128 * (128 + 64), 4 * 3 * 128 * 448  # the weights of one layer of the small Mixtral
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def built(folder, config, **fields):
    (folder / "config.json").write_text(json.dumps(config))
    return open_model(str(folder)).build(Job(parse_card("h100", None), **fields))


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.module.parameters())


@pytest.mark.parametrize(
    ("settings", "packed", "bits"),
    [
        (NF4, ATTENTION, 4.5),
        (NF4 | {"bnb_4bit_use_double_quant": True}, ATTENTION, 4.127),
        (NF4 | {"llm_int8_skip_modules": ["o_proj"]}, ATTENTION - 128 * 128, 4.5),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, ATTENTION, 8.016),
        ({"quant_method": "mxfp4"}, EXPERTS, 4.25),
        ({"quant_method": "fp8"}, ATTENTION + EXPERTS, 8.002),
    ],
)
def test_a_checkpoint_stays_packed_under_adapters(tmp_path, settings, packed, bits):
    config = SMALL["mixtral"] | {"num_hidden_layers": 1}
    plain, quantized = (built(tmp_path, config | {"quantization_config": one}, lora=4) for one in (None, settings))
    assert weight_bytes(plain) - weight_bytes(quantized) == pytest.approx(packed * (16 - bits) / 8, rel=1e-3)
    assert quantized.parameters == plain.parameters


def test_a_gpu_holds_its_share_of_the_experts_and_the_count_is_the_whole_models(tmp_path):
    config = SMALL["mixtral"] | {"num_hidden_layers": 1}
    whole, split = built(tmp_path, config), built(tmp_path, config, gpus=4, ep=4)
    assert weight_bytes(whole) - weight_bytes(split) == 2 * EXPERTS * 3 // 4
    assert split.parameters == split.trained_parameters == whole.parameters


def test_a_real_model_accepts_the_images_that_are_made_for_it():
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(SMALL["qwen3_vl"])))
    config.text_config.num_hidden_layers = 2
    model = transformers.AutoModelForImageTextToText.from_config(config)
    inputs = example_inputs(model, batch=1, seq=1030, images=1)
    with torch.no_grad():
        assert model(**inputs | {"pixel_values": torch.zeros(inputs["pixel_values"].shape)}).loss.isfinite()
    assert (inputs["input_ids"] == config.image_token_id).sum() == 1024
