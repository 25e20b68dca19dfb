"""A captured block computes what its Python does, and capture leaves no mark on the rest of the program."""

import gc
import logging
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import recut
from tests.runtime.capture.support import assert_captured, assert_matches, notes_of, rows, step, traces
from tests.runtime.paths import around, held_bytes
from tests.support import Residual, Stack, routed


class Noisy(Residual):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)

    def forward(self, x):
        hidden = F.dropout(F.gelu(self.up(self.norm(x))), 0.3) + torch.randn_like(x).repeat(1, 4)
        heads = hidden.view(1, -1, 4, 16).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1, is_causal=True)
        return x + self.down(mixed.transpose(1, 2).reshape(hidden.shape))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "autocast"])
def test_forward_is_the_eager_one_bit_for_bit(precision):
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = Stack(Noisy, 2).to(dtype)

    def train(module):
        seen = []
        module.blocks[-1].register_forward_hook(lambda block, args, result: seen.append(result))
        with torch.autocast("cpu", enabled=precision == "autocast"):
            loss = module(rows().to(dtype))
        loss.backward()
        return seen[0]

    _, results = assert_matches(model, train, 1e-5 if precision == "fp32" else 3e-2)
    assert torch.equal(*results)
    assert_captured(model)


def asking_if_traced(block, hidden, x):
    return hidden * (1 if torch.compiler.is_compiling() else 2)


def catching(block, hidden, x):
    def scale():
        return {}["scale"]

    try:
        return hidden * scale()
    except KeyError:
        return hidden


COLLECTORS = {"off": (0, 0, 0), "ageing every object at once": (1, 0, 1 << 30)}


@pytest.mark.parametrize("thresholds", COLLECTORS.values(), ids=COLLECTORS)
@pytest.mark.parametrize("options", [{"policy": "per_block"}, {"budget": "min"}], ids=str)
@pytest.mark.parametrize("function", [asking_if_traced, catching])
def test_a_trace_that_raises_holds_none_of_the_callers_tensors(function, options, thresholds):
    model, made, usual = recut.apply(around(function), **options), [], gc.get_threshold()
    model.register_forward_hook(lambda module, args, result: made.append(weakref.ref(result)))
    gc.set_threshold(*thresholds)
    try:
        model(rows())
        assert made[0]() is None and gc.isenabled()
    finally:
        gc.set_threshold(*usual)


def test_a_replay_draws_again_and_holds_no_mask():
    model, x = recut.apply(Stack(Noisy, 2), policy="per_block"), rows(512)
    model(x).backward()
    held, _ = held_bytes(lambda: model(x))
    # A copy of the small input, the blocks' results, and two RNG states for each draw.
    assert held < 3 * x.nbytes + 12 * (1 << 14) + 1024


class DropsAView(Residual):
    def __init__(self, view):
        super().__init__()
        self.view = view

    def forward(self, x):
        dropped = torch.nn.functional.dropout(self.view(self.up(x).unflatten(-1, (4, 16))))
        return x + dropped.square().sum((0, 1)).mean() * dropped.cumsum(0).mean()


@pytest.mark.parametrize(
    "view", [lambda x: x.transpose(0, 1), lambda x: x.permute(2, 0, 1)[::2], lambda x: x[:, :1].expand(-1, 3, -1)]
)
def test_dropout_draws_the_eager_mask_whatever_the_strides(view):
    model = Stack(lambda: DropsAView(view), 1)
    assert_matches(model, lambda module: module(rows(24)).backward())
    assert_captured(model)


def test_routes_and_counts_are_those_of_a_plain_step():
    model, batch = routed()
    assert_matches(model, lambda module: module(*batch).backward())
    assert_captured(model)


def test_equal_blocks_share_one_trace_at_every_length():
    model, before = Stack(Residual, 6), traces()
    assert_matches(model, lambda module: [module(rows(count)).backward() for count in (16, 5, 64, 300, 7)])
    assert traces() - before == 1


def test_the_instances_of_a_decorated_class_share_one_trace():
    model, before = Stack(recut.recompute(type("Decorated", (Residual,), {})), 4), traces()
    step(model)
    assert traces() - before == 1


def test_capture_false_traces_nothing():
    before = traces()
    assert_matches(Stack(Residual, 2), policy="per_block", capture=False)
    assert traces() == before


def _hooked(model):
    model.blocks[1].up.register_forward_hook(lambda module, args, result: 2 * result)


def _replaced(model):
    model.blocks[1].up.forward = lambda x, up=model.blocks[1].up: 3 * F.linear(x, up.weight, up.bias)


CHANGES = {
    "a forward hook": _hooked,
    "a backward hook": lambda model: model.blocks[1].up.register_full_backward_hook(lambda _, got, __: (2 * got[0],)),
    "a replaced forward": _replaced,
    "a number": lambda model: setattr(model.blocks[1], "scale", 0.25),
    "a frozen weight": lambda model: model.blocks[1].up.weight.requires_grad_(False),
    "a thawed weight": lambda model: model.blocks[1].down.weight.requires_grad_(True),
    "a new weight": lambda model: setattr(model.blocks[1].up, "bias", nn.Parameter(torch.ones(64))),
    "evaluation": lambda model: model.eval(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_step_takes_effect(change):
    model = around(lambda block, hidden, x: hidden * block.scale * (2 if block.training else 1), scale=0.5)
    for block in model.blocks:
        block.down.weight.requires_grad_(False)
    assert_matches(model, lambda module: (step(module), step(module), CHANGES[change](module), step(module)))


def test_a_hook_on_all_modules_runs_for_each_submodule():
    def train(module):
        step(module)
        called = []
        with nn.modules.module.register_module_forward_hook(lambda inner, *_: called.append(type(inner))):
            step(module)
        return called

    _, (expected, got) = assert_matches(Stack(Residual, 2), train)
    assert got == expected


def test_a_block_that_breaks_gets_a_wrapper_and_the_others_do_not(capfd):
    class Branching(Residual):
        def forward(self, x):
            return super().forward(x) if x.sum() > -1e9 else x

    kinds = iter([Residual, Branching, Residual])
    model = Stack(lambda: next(kinds)(), 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_matches(model)
    assert notes_of(model).startswith("blocks.1 could not be captured, because it does not trace")
    assert "test_blocks.py" in notes_of(model)
    assert capfd.readouterr() == ("", "")


def test_a_counter_that_the_block_reads_ends_in_a_wrapper():
    def counting(block, hidden, x):
        block.calls += 1
        return hidden / block.calls

    model, before = Stack(lambda: around(counting, calls=0).blocks[0], 1), traces()
    options = {"policy": "per_block", "structure": {"blocks": "blocks.*"}}
    reference, _ = assert_matches(model, lambda module: [step(module) for _ in range(12)], **options)
    assert model.blocks[0].calls == reference.blocks[0].calls == 12
    assert traces() - before <= 8
    assert "keeps changing" in notes_of(model)


def test_a_models_own_error_is_raised_as_it_is():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        recut.apply(Stack(Residual, 2), policy="per_block")(torch.randn(4, 7))


def test_dynamo_is_left_as_it_was():
    def state():
        settings = torch._dynamo.config, torch._functorch.config, torch.fx.experimental._config
        caches = torch._dynamo.eval_frame._debug_get_cache_entry_list(Residual.forward.__code__)
        return [one.get_config_copy() for one in settings], caches, logging.root.manager.disable

    before, model = state(), Stack(Residual, 2)
    assert_matches(model)
    assert_captured(model)
    assert state() == before


@pytest.mark.parametrize("part", ["block", "submodule", "function"])
def test_a_users_own_compile_wins(part):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    activation = torch.compile(lambda x: x.sin(), backend=backend) if part == "function" else torch.sin
    model = recut.apply(around(lambda block, hidden, x: activation(hidden)), policy="per_block")
    for block in model.blocks if part != "function" else ():
        if part == "block":
            block.compile(backend=backend)
        else:
            block.up = torch.compile(block.up, backend=backend)
    step(model)
    assert graphs


def test_a_captured_model_is_freed():
    model = recut.apply(Stack(Residual, 2), policy="per_block")
    step(model)
    weights = [weakref.ref(weight) for weight in model.parameters()]
    del model
    gc.collect()
    gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_layers_that_fill_a_cache_share_one_trace():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, **sizes))
    tokens, before = torch.randint(32, (2, 6)), traces()

    def train(module):
        result = module(input_ids=tokens, labels=tokens, use_cache=True)
        result.loss.backward()
        return [(layer.keys, layer.values) for layer in result.past_key_values.layers]

    _, caches = assert_matches(model, train)
    torch.testing.assert_close(*caches, rtol=0, atol=0)
    assert_captured(model)
    assert traces() - before == 1
