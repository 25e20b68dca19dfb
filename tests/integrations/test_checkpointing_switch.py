"""recut takes over the checkpointing of transformers, diffusers and PyTorch's wrapper, and does what it would do."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import recut
from recut.options import Names
from recut.runtime.setup.layout import find_layout
from tests.runtime.paths import assert_same
from tests.support import Count, Residual, Stack

transformers = pytest.importorskip("transformers")
diffusers = pytest.importorskip("diffusers")

TOKENS = torch.arange(32).view(2, 16)
WRAPPERS = {"policy": "per_block", "capture": False}
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **SIZES)).train()


def unet():
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "add_attention": False}
    return diffusers.UNet2DModel(8, 2, 2, block_out_channels=(8,), layers_per_block=1, norm_num_groups=2, **blocks)


def wrap_blocks(model):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block)


# Each library's model, its switch, a step's loss, and an operator that each of its blocks runs.
LIBRARIES = {
    "transformers": (
        llama,
        lambda model: model.activation_checkpointing_enable(),
        lambda model: model(TOKENS, labels=TOKENS).loss,
        "rsqrt",
    ),
    "diffusers": (
        unet,
        lambda model: model.enable_gradient_checkpointing(),
        lambda model: model(torch.ones(1, 2, 8, 8).cumsum(-1), 1).sample.square().mean(),
        "native_group_norm",
    ),
    "wrapper": (lambda: Stack(Residual), wrap_blocks, lambda model: model(torch.ones(4, 16)), "tanh"),
}


def calls_in_a_step(model, library):
    *_, loss, operator = LIBRARIES[library]
    model.zero_grad()
    with Count() as count:
        loss(model).backward()
    return count.ops[operator]


@pytest.mark.parametrize("is_before", [True, False])
@pytest.mark.parametrize("library", LIBRARIES)
def test_it_is_taken_over_once_and_given_back(library, is_before, capsys):
    build, turn_on, *_ = LIBRARIES[library]
    stock = copy.deepcopy(model := build())
    plain_calls = calls_in_a_step(stock, library)
    turn_on(stock)
    stock_calls = calls_in_a_step(stock, library)
    assert stock_calls > plain_calls
    steps = [turn_on, lambda model: recut.apply(model, budget="1GiB", capture=False)]
    for step in steps if is_before else reversed(steps):
        step(model)
    calls = [calls_in_a_step(model, library) for _ in range(3)]
    assert calls[0] <= 2 * plain_calls and calls[-1] == plain_calls
    assert_same(model, stock)
    assert capsys.readouterr().err.count("taken it over") == 1
    assert calls_in_a_step(recut.remove(model), library) == stock_calls


def test_a_switch_that_a_trainer_turns_off_and_on_again_is_taken_over_again():
    model = recut.apply(llama(), budget="1GiB", capture=False)
    plain_calls = calls_in_a_step(llama(), "transformers")
    for _ in range(3):
        model.activation_checkpointing_disable()
        model.activation_checkpointing_enable()
        calls = calls_in_a_step(model, "transformers")
    assert calls == plain_calls and model.is_activation_checkpointing


def test_captured_blocks_under_the_switch_survive_pickling():
    model = recut.apply(llama(), policy="per_block")
    reference = copy.deepcopy(model)
    model.model.layers[0].gradient_checkpointing = True  # as older modelling code has it, with no function
    model.model.layers[1].gradient_checkpointing, model.model.layers[1]._gradient_checkpointing_func = True, print
    calls_in_a_step(model, "transformers")
    calls_in_a_step(recut.remove(reference), "transformers")
    assert_same(model, reference)
    assert not any(plan.notes for plan in recut.plans(model))
    assert pickle.loads(pickle.dumps(model))(TOKENS, labels=TOKENS).loss == reference(TOKENS, labels=TOKENS).loss


def test_the_marked_layers_are_the_blocks():
    blocks = ["down_blocks.0.resnets.0", "up_blocks.0.resnets.0", "up_blocks.0.resnets.1"]
    assert list(find_layout(unet(), Names()).blocks) == [*blocks, "mid_block.resnets.0", "mid_block.resnets.1"]
    wrapped = nn.Sequential(llama().model, llama().model)  # a guess would take each whole model for a block
    assert list(find_layout(wrapped, Names()).blocks) == ["0.layers.0", "0.layers.1", "1.layers.0", "1.layers.1"]


@pytest.mark.parametrize("options", [WRAPPERS, {"budget": "min", "capture": False}], ids=str)
@pytest.mark.parametrize("is_nested", [False, True])
def test_the_cache_is_off_in_training_unless_a_call_asks_for_it(options, is_nested):
    model = llama()
    root = type("Root", (nn.Module,), {"forward": lambda self, *args, **kwargs: self.inner(*args, **kwargs)})()
    root.inner = model
    call = recut.apply(root if is_nested else model, **options)
    assert call(TOKENS, use_cache=True).past_key_values.get_seq_length() == 16
    assert call(TOKENS, past_key_values=None).past_key_values.get_seq_length() == 16
    with torch.no_grad():
        assert call(TOKENS).past_key_values.get_seq_length() == 16
    cache = call(TOKENS).past_key_values
    assert cache is None
    with pytest.raises(ValueError, match="Pass use_cache=True"):
        call(TOKENS, past_key_values=cache)


@pytest.mark.parametrize("given", [{"position_ids": TOKENS % 5}, {"return_dict": False}], ids=["packed", "tuple"])
def test_the_cache_stays_if_the_result_depends_on_it(given):
    expected = (model := llama())(TOKENS, labels=TOKENS, **given)
    result = recut.apply(model, **WRAPPERS)(TOKENS, labels=TOKENS, **given)
    assert len(result) == len(expected) and result[0] == expected[0]


def test_a_captured_model_gives_the_hidden_states_of_chosen_layers():
    model, given = llama(), {"output_hidden_states": [1]}
    expected = model(TOKENS, **given).hidden_states
    torch.testing.assert_close(recut.apply(model, policy="per_block")(TOKENS, **given).hidden_states, expected)


@pytest.mark.parametrize("options", [WRAPPERS, {"budget": "min", "capture": False}], ids=str)
def test_each_stack_that_is_never_called_has_a_warning(options):
    model = Stack(Residual)
    model.encoder, model.decoder = (nn.ModuleList(Residual() for _ in range(2)) for _ in range(2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            (recut.apply(model, **options) if not caught else model)(torch.ones(4, 16)).backward()
    assert [str(one.message).split()[8] for one in caught] == ["encoder.*", "decoder.*"]
