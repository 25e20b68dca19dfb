"""The guide's line under the Trainer, on a tiny model of SmolLM2's kind, with a batch that has no labels."""

import copy

import pytest
import torch

import recut
from tests.support import Count

transformers = pytest.importorskip("transformers")

from examples.stacks import smollm  # noqa: E402


def loops_of(step):
    with Count() as count:
        step()
    return count.ops["tiled"]


@pytest.mark.slow
def test_a_batch_with_no_labels_leaves_the_weights_of_a_run_without_recut():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=4096, tie_word_embeddings=True, use_cache=False, **sizes)
    reference = copy.deepcopy(model := transformers.LlamaForCausalLM(config))
    recut.apply(model, budget="auto", device_memory="10MiB")
    batches = list(torch.randint(config.vocab_size, (5, 2, 96)))
    ours, plain = (smollm.train(one, batches, loops_of, disable_tqdm=True) for one in (model, reference))
    assert len(ours.readings) == len(batches) and all(ours.readings)
    assert plain.losses.isnan().tolist() == [step == smollm.UNLABELLED_STEP for step in range(len(batches))]
    torch.testing.assert_close(ours.losses, plain.losses, equal_nan=True)
    torch.testing.assert_close(ours.weights, plain.weights, rtol=0, atol=1e-6)
