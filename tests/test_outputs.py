"""What a training step does not read comes back as None, through every way in, and is never made."""

import collections
import copy
import dataclasses

import pytest
import torch
import transformers

import recut
from benchmarks import meter
from tests.distributed.ranks import assert_passes
from tests.passes.rewrites.heads import Language, batch, cross_entropy, forms
from tests.support import compiled, worst_error

Named = collections.namedtuple("Named", "loss logits")


@dataclasses.dataclass
class Fields:
    loss: torch.Tensor
    logits: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Checked:
    loss: torch.Tensor
    logits: torch.Tensor

    def __post_init__(self):
        assert self.logits.dim() == 3


class Plain:
    def __init__(self, loss, logits):
        self.loss, self.logits = loss, logits


# Each kind of result: how to build it, the key of its loss, and how to read both fields.
KINDS = {
    "tuple": (lambda loss, logits: (loss, logits), 0, tuple),
    "list": (lambda loss, logits: [loss, logits], -2, tuple),
    "dict": (dict, "loss", lambda result: tuple(result.values())),
    "namedtuple": (Named, "loss", tuple),
    "dataclass": (Fields, "loss", lambda result: (result.loss, result.logits)),
    "frozen dataclass": (Checked, "loss", lambda result: (result.loss, result.logits)),
    "object": (Plain, "loss", lambda result: (result.loss, result.logits)),
    "transformers": (transformers.modeling_outputs.CausalLMOutput, "loss", lambda result: (result[0], result.logits)),
}
WAYS = {
    "backend": compiled,
    "apply": lambda model, options: recut.apply(model, **options),
    "apply, then compile": lambda model, options: compiled(recut.apply(model, **options)),
    "inside a compiled step": lambda model, options: compiled(calling(recut.apply(model, **options))),
}


def calling(model):
    return lambda *inputs: model(*inputs)


def returning(kind):
    return Language(lambda logits, labels: kind(loss=cross_entropy(logits, labels), logits=logits))


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *((name, way) for name in KINDS for way in ("backend", "apply", "inside a compiled step")),
        *((name, "apply, then compile") for name in ("tuple", "transformers")),
    ],
)
def test_only_a_training_step_loses_its_logits(name, way):
    if (name, way) == ("object", "inside a compiled step") and torch.__version__ < "2.12":
        pytest.skip("this release's Dynamo cannot list the attributes of a plain object")
    kind, key, read = KINDS[name]
    reference = copy.deepcopy(model := returning(kind))
    call = WAYS[way](model, {"outputs": [key], "rewrites": "tile_loss"})
    expected, (loss, logits) = read(reference(*batch())), read(call(*batch()))
    torch.autograd.backward([loss, expected[0]])
    assert logits is None and worst_error(model, reference) < 1e-5
    with torch.no_grad():
        torch.testing.assert_close(read(call(*batch())), expected)
    model.eval()
    torch.testing.assert_close(read(call(*batch())), expected)
    model.train()
    assert read(call(*batch()))[1] is None


@pytest.mark.parametrize("way", ["backend", "apply", "apply, then compile"])
def test_a_name_that_the_result_lacks_is_an_error_that_lists_its_fields(way):
    with pytest.raises(ValueError, match=r"outputs names 'los'.*'loss', 'logits'"):
        WAYS[way](returning(dict), {"outputs": "los"})(*batch())


def test_a_tensor_that_the_model_also_keeps_is_still_made():
    class Keeping(Language):
        def forward(self, tokens, labels):
            result = super().forward(tokens, labels)
            self.last = result["logits"]
            return result

    model = Keeping(returning(dict).loss)
    compiled(model, {"outputs": "loss"})(*batch())["loss"].backward()
    assert model.last.shape[:2] == batch()[0].shape


def test_only_a_graph_needs_outputs_if_the_logits_would_hold_the_floor():
    options, inputs = {"budget": 256 * 4 * 300 * 4}, batch(256)  # one copy of the logits
    with pytest.raises(recut.BudgetError, match=r'outputs=\["loss"\]'):
        WAYS["backend"](returning(dict), options)(*inputs)
    torch.compiler.reset()
    WAYS["backend"](returning(dict), options | {"outputs": ["loss"]})(*inputs)["loss"].backward()
    WAYS["apply"](returning(dict), options)(*inputs)["loss"].backward()


@pytest.mark.parametrize("way", ["backend", "apply"])
def test_a_result_with_no_loss_is_returned_whole(way):
    model = Language(lambda logits, labels: {"logits": logits})
    assert WAYS[way](model, {"outputs": ["loss"]})(*batch())["logits"].requires_grad


SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
ROUTED = SMALL | {"num_key_value_heads": 2, "num_experts_per_tok": 2, "output_router_logits": True}
ROUTED |= {"experts_implementation": "grouped_mm"}
# Each has its real vocabulary.
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SMALL, vocab_size=128256),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(**ROUTED, num_experts=4, moe_intermediate_size=32, head_dim=16),
    "mixtral": lambda: transformers.MixtralConfig(**ROUTED, num_local_experts=4),
    "gpt2": lambda: transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
}


def trains_within_half_of_the_logits(name, way):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).train()
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(model.config.vocab_size, (2, 256))
    model(input_ids=tokens, labels=tokens).loss.backward()  # transformers installs its hooks on the first call
    expected = [weight.grad for weight in model.parameters()]
    budget = sum(gradient.nbytes for gradient in expected) + 4 * tokens.numel() * model.config.vocab_size // 2
    options = {"budget": budget, "outputs": ["loss"]}
    call = (
        recut.apply(model, **options, capture=way == "apply")
        if way in ("apply", "wrappers")
        else compiled(model, options, way)
    )
    for _ in range(2):
        model.zero_grad()
        assert meter.peak_of(lambda: call(input_ids=tokens, labels=tokens).loss.backward()) <= budget
        for weight, gradient in zip(model.parameters(), expected, strict=True):
            assert (weight.grad - gradient).norm() <= 1e-4 * gradient.norm()
    assert forms(model, "tile_loss") == ["makes the head's gradients in forward"]


PEAK_WAYS = {
    "llama": ("apply", "eager"),
    "qwen3_moe": ("wrappers", "eager"),
    "mixtral": ("wrappers", "inductor"),
    "gpt2": ("wrappers", "eager"),
}
PEAKS = [("trains_within_half_of_the_logits", name, way) for name, ways in PEAK_WAYS.items() for way in ways]


@pytest.mark.parametrize("case", PEAKS, ids=str)
def test_transformers_models_with_real_vocabularies(case):
    assert_passes(__name__, PEAKS, case, ranks=1)
