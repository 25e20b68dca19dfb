"""A forward may register a parametrization and remove it again, as PEFT's adapters on stacked experts do."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import recut
from recut.compat.tensors import set_version_counter, version_of
from tests.backend.test_faults import batch
from tests.runtime.paths import around, assert_matches, assert_same, set_up


class Scaled(nn.Module):
    """It saves the weight itself for backward."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, weight):
        return weight * self.scale


def adapted(block, hidden, x):
    parametrize.register_parametrization(block.up, "weight", Scaled(block.up.bias[:, None].exp()))
    with parametrize.cached():
        hidden = hidden * block.up(x)
    parametrize.remove_parametrizations(block.up, "weight", leave_parametrized=False)
    return hidden


def shifted(block, hidden, x):
    """As in PEFT, the parametrization adds to the weight, and is removed even if the call raises."""
    shift = nn.Identity()
    shift.forward = lambda weight: weight + block.down.bias[:, None]
    parametrize.register_parametrization(block.down, "weight", shift)
    try:
        return hidden * block.down(hidden).mean()
    finally:
        parametrize.remove_parametrizations(block.down, "weight", leave_parametrized=False)


@pytest.mark.parametrize("path", ["eager", "reentrant", "chunk", "budget"])
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("version", [0, 5])
def test_forwards_that_parametrize_a_weight_are_replayed(path, is_frozen, version):
    def train(module):
        for weight in module.parameters():
            set_version_counter(weight, version)
        for _ in range(2):
            loss = module(batch()) + module(batch(seed=2))
            loss.backward(retain_graph=True)
            loss.backward()

    model = around(shifted)
    for block in model.blocks:
        block.down.weight.requires_grad_(not is_frozen)
    reference = copy.deepcopy(model)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda it: it):  # so that no version is checked
        train(reference)
    train(set_up(model, path))
    assert_same(model, reference)
    assert {version_of(block.down.weight) for block in model.blocks} == {version}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_replay_that_stops_before_the_removal_leaves_the_module_as_it_was(reentrant):
    def region(x):
        return adapted(block, 1, x)

    block, x = around(adapted).blocks[0], torch.randn(8, 16)
    weights = list(block.up.parameters())
    expected = torch.autograd.grad(region(x).sum(), weights)
    got = torch.autograd.grad(recut.checkpoint(region, x, use_reentrant=reentrant).sum(), weights)
    torch.testing.assert_close(got, expected)
    assert type(block.up) is nn.Linear and set(block.up.state_dict()) == {"weight", "bias"}


@pytest.mark.parametrize("path", ["eager", "reentrant"])
def test_a_parametrization_that_comes_after_forward_stays_out_of_the_replay(path):
    def train(module):
        loss = module(batch())
        parametrize.register_parametrization(module.blocks[0].up, "bias", nn.Tanh())
        original = module.blocks[0].up.parametrizations.bias.original
        set_version_counter(original, version_of(original) - 1)  # or the replay would be refused
        loss.backward()
        assert torch.equal(module.blocks[0].up.bias, original.tanh())

    assert_matches(around(lambda block, hidden, x: hidden), train, path)


@pytest.mark.parametrize("before", [False, True])
def test_a_real_write_to_a_parametrized_weight_is_still_refused(before):
    model = set_up(around(shifted), "eager")
    loss = model(batch())
    events = [lambda: model.blocks[0].down.weight.detach().add_(1), lambda: model(batch())]
    for event in events if before else reversed(events):
        event()
    with pytest.raises(recut.ReplayError, match="modified in place"):
        loss.backward()


def test_a_call_without_gradients_before_backward_is_refused_with_its_cause():
    model = set_up(around(shifted), "eager")
    loss = model(batch())
    with torch.no_grad():
        model(batch())
    with pytest.raises(recut.ReplayError, match=r"Registering a parametrization .* without gradients"):
        loss.backward()


def lora_on_stacked_experts():
    """Two copies of a model with an adapter on every linear layer."""
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "moe_intermediate_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 4, "num_experts_per_tok": 2}
    base = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, use_cache=False))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    return copy.deepcopy(model), model


def assert_trains_alike(model, reference):
    tokens = torch.arange(32).view(2, 16)
    for module in (reference, model):
        for _ in range(3):
            module(input_ids=tokens, labels=tokens).loss.backward()
    assert_same(model, reference)


@pytest.mark.parametrize("options", [{"policy": "per_block"}, {"policy": "moe_expert"}, {"budget": "min"}], ids=str)
def test_lora_on_every_linear_layer_of_a_model_with_stacked_experts(options):
    reference, model = lora_on_stacked_experts()
    assert_trains_alike(recut.apply(model, **options), reference)


def test_a_compiled_block_is_replayed_if_the_code_that_parametrizes_is_left_uncompiled():
    reference, model = lora_on_stacked_experts()
    for module in model.modules():
        if type(module).__name__ == "ParamWrapper":
            module.forward = torch.compiler.disable(module.forward)
    for layer in recut.apply(model, policy="per_block").get_base_model().model.layers:
        layer.compile(backend="recut", options={"compiler": "eager"})
    assert_trains_alike(model, reference)
