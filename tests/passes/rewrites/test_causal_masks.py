"""Masks that are only causal, and their near misses, against the same model run uncompiled."""

import copy

import pytest
import torch
import transformers

import recut
from recut.compat.modes import ObserverMode
from recut.compat.nodes import op_name
from tests.passes.rewrites.masked import MaskedAttention
from tests.support import compiled, worst_error

LENGTH = 12


class Masks(ObserverMode):
    """Notes, for each call of attention's kernel whether it is given a mask."""

    def __init__(self):
        super().__init__()
        self.given = []

    def handle(self, op, args, kwargs):
        if "scaled_dot_product" in op_name(op):
            self.given.append(kwargs.get("attn_mask") is not None)
        return op(*args, **kwargs)


def has_masks(model, call, *args, **kwargs):
    """Runs a step, which must match the uncompiled one. Returns whether attention had a mask."""
    model.zero_grad()
    reference = copy.deepcopy(model)
    expected, loss = (getattr(result, "loss", result) for result in (reference(*args, **kwargs), call(*args, **kwargs)))
    expected.backward()
    with Masks() as masks:
        loss.backward()
    torch.testing.assert_close(loss, expected)
    assert worst_error(model, reference) < 1e-4
    (answer,) = set(masks.given)
    return answer


def ones(keys):
    return torch.ones(keys.shape[1], keys.shape[1], dtype=torch.bool)


def written(queries, keys, _):
    mask = keys <= queries
    mask[:, :3] = True
    return mask


def written_through_data(queries, keys, _):
    keys = keys + 0
    keys.data[0, 5] = 0
    return keys <= queries


CAUSAL = {
    "le": lambda queries, keys, _: keys <= queries,
    "ge": lambda queries, keys, _: (queries >= keys)[None, None].expand(2, 1, -1, -1),
    "tril": lambda queries, keys, _: ones(keys).tril(),
}
NEAR_MISSES = {
    "window": lambda queries, keys, _: (keys <= queries) & (keys > queries - 4),
    "chunks": lambda queries, keys, _: (keys <= queries) & (keys // 4 == queries // 4),
    "prefix": lambda queries, keys, _: (keys <= queries) | (keys < 3),
    "one ahead": lambda queries, keys, _: keys <= queries + 1,
    "one behind": lambda queries, keys, _: keys <= queries - 1,
    "by pairs": lambda queries, keys, _: keys // 2 <= queries // 2,
    "backwards": lambda queries, keys, _: queries <= keys,
    "transposed": lambda queries, keys, _: (keys <= queries).mT,
    "everything": lambda queries, keys, _: (keys >= 0).expand(LENGTH, LENGTH),
    "a later diagonal": lambda queries, keys, _: ones(keys).tril(1),
    "a bias": lambda queries, keys, _: (keys <= queries).to(torch.float32),
    "written": written,
    "written through data": written_through_data,
}


@pytest.mark.parametrize("name", CAUSAL | NEAR_MISSES)
def test_only_a_causal_mask_is_dropped(name):
    model = MaskedAttention((CAUSAL | NEAR_MISSES)[name])
    assert has_masks(model, compiled(model), torch.randn(2, LENGTH, 8), None) == (name in NEAR_MISSES)


def test_a_query_that_is_shorter_than_the_keys_keeps_its_mask():
    model = MaskedAttention(CAUSAL["le"], queries=slice(4, None))
    assert has_masks(model, compiled(model), torch.randn(2, LENGTH, 8), None)


def test_a_mask_that_is_causal_only_at_some_lengths_comes_back():
    model = MaskedAttention(NEAR_MISSES["chunks"])
    call = compiled(model, dynamic=True)
    assert [has_masks(model, call, torch.randn(2, length, 8), None) for length in (3, 4, 5)] == [False, False, True]


@pytest.mark.parametrize(("options", "reads"), [({"budget": "1GiB"}, True), ({"policy": "none"}, False)])
def test_an_input_is_read_at_every_call_and_only_under_a_budget(options, reads):
    model = MaskedAttention(lambda queries, keys, given: (keys <= queries) & given.bool()[:, None, None])
    call, x, padding = compiled(model, options), torch.randn(2, LENGTH, 8), torch.ones(2, LENGTH)
    assert has_masks(model, call, x, padding) != reads
    padding.numpy()[1, -1] = 0  # the same tensor, with the same version
    assert has_masks(model, call, x, padding)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, use_cache=False, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).train()


@pytest.mark.parametrize(
    ("name", "plain", "other"),
    [
        ("attention_mask", lambda n: torch.ones(2, n).long(), lambda n: (torch.arange(2 * n).view(2, n) > 1).long()),
        ("position_ids", lambda n: torch.arange(n)[None], lambda n: torch.arange(n)[None] % 7),
    ],
    ids=["padding", "packing"],
)
def test_a_transformers_model_has_a_mask_only_for_a_batch_that_needs_one(name, plain, other):
    call = compiled(model := llama(), {"budget": "1GiB", "rewrites": "expert_gradient"})
    tokens = torch.randint(16, (2, LENGTH))
    found = [has_masks(model, call, tokens, labels=tokens, **{name: make(LENGTH)}) for make in (plain, other)]
    assert found == [False, True]


def test_the_peak_of_one_graph_is_linear_in_the_length():
    model, peaks = llama(), []
    for length in (1024, 2048):
        tokens = torch.randint(16, (1, length))
        compiled(model, dynamic=False)(tokens, labels=tokens).loss.backward()
        peaks.append(max(plan.peak_bytes for plan in recut.plans(model)))
    assert peaks[0] < peaks[1] < 2.01 * peaks[0]
