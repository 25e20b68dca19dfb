"""transformers' Trainer, PEFT and a pretrained model, each against itself with no recompute."""

import pytest
import torch

import recut
from tests.stacks.support import applied, assert_same_training, both, by_block, whole

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

from examples.stacks import distilgpt2, trainer  # noqa: E402


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("options", [{"policy": "per_block"}, {"policy": "moe_expert"}, {"budget": "min"}], ids=str)
def test_a_trainer_run(options, lora):
    assert_same_training(trainer.train, applied(**options), lora)


def test_a_trainer_run_with_lora_as_one_graph():
    assert_same_training(trainer.train, whole(budget="min"), True)


def test_a_trainer_run_with_compiled_blocks():
    assert_same_training(trainer.train, both(applied(policy="per_block"), by_block("model.layers")), False)


@pytest.mark.parametrize(
    "prepare",
    [applied(policy="per_block"), applied(policy="attention"), applied(budget="1GiB"), whole(False, budget="1GiB")],
    ids=["per_block", "attention", "budget", "backend"],
)
def test_the_trainers_own_checkpointing_is_never_added(prepare):
    with pytest.raises(ValueError, match=r"model\.layers\.0 .*gradient_checkpointing_disable"):
        trainer.train(prepare, gradient_checkpointing=True)


def test_a_fine_tune_of_pretrained_distilgpt2():
    try:
        transformers.AutoConfig.from_pretrained(distilgpt2.NAME)
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    models = []
    assert_same_training(distilgpt2.train, lambda it: models.append(it) or recut.apply(it, policy="per_block"))
    text = transformers.AutoTokenizer.from_pretrained(distilgpt2.NAME)("A class is an object.", return_tensors="pt")
    with torch.no_grad():
        assert models[0].eval()(**text, labels=text.input_ids).loss < 8  # chance is 10.8
