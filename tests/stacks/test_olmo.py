"""OLMo-core: its settings, its dense model, and its MoE blocks with doubles for the calls that need a GPU."""

import contextlib
from unittest import mock

import pytest
import torch

import recut
from examples.stacks.common import SHAPE, batch, fit
from tests.distributed.ranks import assert_passes
from tests.stacks.support import applied, assert_same_training, both, by_block, whole, wrapped

pytest.importorskip("olmo_core.config")

from olmo_core.config import DType
from olmo_core.nn.attention import AttentionBackendName
from olmo_core.nn.moe import utils as moe_utils
from olmo_core.nn.moe.v2 import no_ep, qwen, routed_experts

from examples.stacks import olmo

METRICS = ("batch_size_per_expert", "load_balancing_loss", "z_loss")


def permute_double(inp, routing_map, **_):
    order = routing_map.flatten().argsort(stable=True)
    return inp[order // routing_map.shape[1]], order.argsort()


def unpermute_double(inp, row_id_map, merging_probs, **_):
    return (inp[row_id_map].unflatten(0, merging_probs.shape) * merging_probs[..., None]).sum(1).to(inp.dtype)


@pytest.fixture
def cpu_doubles(monkeypatch):
    """For Transformer Engine's two kernels, for CUDA streams, and for a check that counts are on a GPU."""
    monkeypatch.setattr(routed_experts, "requires_host_side_split_sizes", lambda: True)
    monkeypatch.setattr(moe_utils, "moe_permute", permute_double)
    monkeypatch.setattr(moe_utils, "moe_unpermute", unpermute_double)
    monkeypatch.setattr(no_ep, "wait_stream_no_compile", torch.compiler.disable(lambda *_, **__: None))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    with mock.patch("olmo_core.nn.ddp.block.OLMoDDPTransformerBlock.get_dense_stream", lambda self: None):
        yield


def moe_config(own_recompute=False):
    return qwen.build_qwen3_moe_config(
        vocab_size=SHAPE.vocab,
        d_model=SHAPE.width,
        n_layers=2,
        num_attention_heads=2,
        attention_head_dim=16,
        attention_rotary_dim=16,
        num_experts=SHAPE.experts,
        num_experts_per_tok=SHAPE.top_k,
        moe_intermediate_size=SHAPE.width,
        shared_expert_intermediate_size=SHAPE.width,
        layer_types=["full_attention"] * 2,
        dtype=DType.float32,
        attention_backend=AttentionBackendName.torch,
        router_z_loss_weight=0.01,
        compile_friendly_recompute=own_recompute,
    )


def train_moe(prepare, own_recompute=False):
    model, metrics = moe_config(own_recompute).build(), []
    model.init_weights(device=torch.device("cpu"))
    call = prepare(model)

    def step(index):
        tokens, targets = batch(index)
        call(tokens, labels=targets).loss.backward()
        routers = {key: block.routed_experts_router for key, block in model.blocks.items()}
        metrics.append({key + name: getattr(one, name).clone() for key, one in routers.items() for name in METRICS})

    history = fit(model, step)
    assert metrics[0]["0batch_size_per_expert"].sum() == SHAPE.batch * SHAPE.seq * SHAPE.top_k
    return [step | more for step, more in zip(history, metrics, strict=True)]


@pytest.mark.parametrize(
    "prepare",
    [
        wrapped(policy="per_block"),
        applied(policy="per_block", reentrant=True),
        applied(policy="chunk"),
        wrapped(policy=["attention", "moe_expert"]),
        applied(budget="min"),
        both(applied(policy="per_block"), by_block()),
    ],
    ids=["per_block", "reentrant", "chunk", "sub-block", "budget", "compiled"],
)
def test_its_moe_blocks(cpu_doubles, prepare):
    assert_same_training(train_moe, prepare)


def test_its_own_recompute_is_taken_over_and_given_back(cpu_doubles):
    models = []
    ours = assert_same_training(train_moe, wrapped(policy="per_block"))

    has_its_own = iter([False, True])  # the run with no recompute comes first

    def with_its_own(prepare):
        return train_moe(prepare, own_recompute=next(has_its_own))

    def take_over(model):
        models.append(model)
        return recut.apply(recut.apply(model), capture=False)

    assert assert_same_training(with_its_own, take_over)["mm"] == ours["mm"]
    assert not models[0].recompute_each_block
    assert recut.remove(models[0]).recompute_each_block and models[0].blocks["1"].checkpoint_attn


def test_its_dense_model_as_one_graph():
    models, prepare = [], whole(**recut.from_olmo_core(olmo.CONFIG, olmo.CHECKPOINTING))
    assert_same_training(olmo.train, lambda model: models.append(model) or prepare(model))
    assert [path for _, path in recut.plans(models[0])[-1].regions] == ["blocks.0", "blocks.2"]


def dense_and_sharded():
    assert_same_training(olmo.train, applied(budget="min"), is_captured=True)


def test_its_dense_model_under_fsdp():
    assert_passes(__name__, [("dense_and_sharded",)], ("dense_and_sharded",))


def test_a_config_a_dict_and_a_model_read_alike():
    config = moe_config(own_recompute=True)
    expected = {"policy": ["per_block", "attention", "moe_expert", "unpermute"]}
    assert list(map(recut.from_olmo_core, (config, config.as_config_dict(), config.build()))) == [expected] * 3
    assert recut.from_olmo_core(moe_config()) == {}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"recompute_all_blocks_by_chunk": True, "recompute_block_keys": ["0"]}, {"policy": ["chunk"]}),
        (
            {"recompute_block_keys": ["0", "3"], "two_batch_overlap": True},
            {"policy": ["selected_blocks"], "blocks": ["0", "3"], "two_batch_overlap": True},
        ),
        ({"train_module": {"ac_config": {"mode": "full", "block_interval": None}}}, {"policy": ["per_block"]}),
        ({"train_module": {"ac_config": {"mode": "full"}}}, {"policy": ["per_block"]}),
        ({"mode": "selected_modules", "modules": ["blocks.*.attention"]}, {"policy": ["attention"]}),
        ({"mode": "selected_blocks", "block_interval": 2}, "needs the number of blocks"),
        ({"mode": "selected_blocks"}, "needs a block_interval"),
        (
            {"mode": "selected_blocks", "block_interval": 2, "n_layers": 2},
            {"policy": ["selected_blocks"], "blocks": ["0"]},
        ),
        ({"mode": "budget", "activation_memory_budget": 0.5}, "Give its peak as a budget"),
    ],
)
def test_settings(settings, expected):
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            recut.from_olmo_core(settings)
    else:
        assert recut.from_olmo_core(settings) == expected
