"""transformers' Trainer, PEFT and a pretrained model, each against itself with no recompute."""

import pytest
import torch

import recut
from examples.stacks.common import batch, fit
from tests.stacks.support import applied, assert_same_training, both, by_block, whole, wrapped

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from examples.stacks import distilgpt2, fine_tuning, trainer  # noqa: E402


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("options", [{"policy": "per_block"}, {"policy": "moe_expert"}, {"budget": "min"}], ids=str)
def test_a_trainer_run_with_wrappers(options, lora):
    assert_same_training(trainer.train, wrapped(**options), lora)


def test_a_trainer_run_with_lora_and_an_auxiliary_loss():
    assert_same_training(trainer.train, applied(budget="1GiB"), True, is_captured=True)


def test_lora_on_stacked_experts():
    def train(prepare):
        stacked = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        adapters = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=stacked, init_lora_weights=False)
        model, losses = prepare(peft.get_peft_model(fine_tuning.build_model(), adapters)).train(), []

        def step(index):
            output = model(input_ids=batch(index)[0], labels=batch(index)[0])
            output.loss.backward()
            losses.append({"loss": output.loss.detach(), "aux_loss": output.aux_loss.detach()})

        return fit(model, step) + losses

    assert_same_training(train, applied(policy="per_block"), is_captured=True)


def test_a_trainer_run_with_lora_as_one_graph():
    assert_same_training(trainer.train, whole(budget="min"), True)


def test_a_trainer_run_with_compiled_blocks():
    prepare = both(applied(policy="per_block"), by_block("model.layers"))
    assert_same_training(trainer.train, prepare, False, is_captured=True)


def test_the_backend_alone_refuses_the_trainers_own_checkpointing():
    with pytest.raises(ValueError, match=r"model\.layers\.0 .*recut\.apply, which takes it over"):
        trainer.train(whole(False, budget="1GiB"), gradient_checkpointing=True)


def test_a_fine_tune_of_pretrained_distilgpt2():
    try:
        transformers.AutoConfig.from_pretrained(distilgpt2.NAME)
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    models = []
    assert_same_training(distilgpt2.train, lambda model: models.append(model) or recut.apply(model, policy="per_block"))
    text = transformers.AutoTokenizer.from_pretrained(distilgpt2.NAME)("A class is an object.", return_tensors="pt")
    with torch.no_grad():
        assert models[0].eval()(**text, labels=text.input_ids).loss < 8  # chance is 10.8
