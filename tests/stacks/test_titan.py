"""torchtitan's debug models on two expert-parallel ranks, with its load-balancing hook."""

import pytest
import torch
import torch.distributed as dist

from examples.stacks import titan
from examples.stacks.common import SHAPE
from tests.distributed.ranks import assert_passes
from tests.stacks.support import applied, assert_same_training, both, by_block, whole, wrapped

pytest.importorskip("torchtitan")
pytestmark = pytest.mark.skipif(torch.__version__ < "2.12", reason="torchtitan 0.3 does not import")

WAYS = {
    "backend": whole(policy="per_block"),
    "backend with a budget": whole(policy="moe_expert", budget="min"),
    "captured": applied(policy="per_block"),
    "wrappers": wrapped(policy="per_block"),
    "experts": wrapped(policy="moe_expert"),
    "compiled blocks": both(applied(budget="1GiB"), by_block("layers", fullgraph=True)),
}


def trains_alike(name, way):
    added = assert_same_training(titan.train, WAYS[way], name, is_captured=way in ("captured", "compiled blocks"))
    assert way != "experts" or not added["all_to_all_single"]


def its_hook_gets_whole_counts():
    model, optimizer = titan.build("deepseek_v3")
    moe, seen, vstack = model.layers["1"].moe, [], torch.vstack
    WAYS["wrappers"](model)(torch.arange(SHAPE.seq)[None] + dist.get_rank()).sum().backward()
    with pytest.MonkeyPatch.context() as patch:  # the hook stacks the counts just after it has halved them
        patch.setattr(torch, "vstack", lambda counts: seen.append(vstack(counts).sum().item()) or vstack(counts))
        optimizer.step()
    assert seen[0] == SHAPE.seq * moe.router.top_k


def its_own_wrapper_is_refused():
    from torchtitan.distributed.activation_checkpoint import FullAC

    model, _ = titan.build("qwen3")
    FullAC.Config().build(dump_folder="").apply(model)
    with pytest.raises(ValueError, match="would halve token counts"):
        WAYS["wrappers"](model)
    with pytest.raises(ValueError, match="would halve token counts"):
        by_block("layers", fullgraph=True)(model)(torch.arange(SHAPE.seq)[None])


CASES = [
    *(("trains_alike", "deepseek_v3", way) for way in ("backend", "wrappers", "experts", "compiled blocks")),
    *(("trains_alike", "qwen3", way) for way in ("backend with a budget", "captured")),
    ("its_hook_gets_whole_counts",),
    ("its_own_wrapper_is_refused",),
]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)
