"""The bare backend sees one graph at a time, and says so when a region or a budget needs more."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import recut
from tests.backend.test_faults import batch
from tests.runtime.paths import assert_same, compile_blocks
from tests.support import PATHS, Residual, Stack, compiled

every_path = pytest.mark.parametrize("options", PATHS.values(), ids=PATHS)


class Breaks(Residual):
    def forward(self, x):
        hidden = self.up(x).tanh()
        torch._dynamo.graph_break()
        return x + self.down(hidden)


class BreaksAfter(Stack):
    def forward(self, x):
        loss = super().forward(x)
        torch._dynamo.graph_break()
        return loss.exp()


@every_path
def test_a_break_inside_a_block_names_apply(options):
    with pytest.raises(recut.GraphBreakError, match=r"(?s)spans several graphs.*recut\.apply"):
        compiled(Stack(Breaks), options, fullgraph=False)(batch())


@every_path
def test_inference_and_a_model_with_no_regions_may_break(options):
    model = Stack(Breaks)
    with torch.no_grad():
        torch.testing.assert_close(compiled(model, options, fullgraph=False)(batch()), model(batch()))
    reference = copy.deepcopy(model)
    for call in (reference, compiled(model, fullgraph=False)):
        call(batch()).backward()
    assert_same(model, reference)


def test_a_policy_survives_a_break_outside_the_blocks_and_a_budget_does_not():
    model = BreaksAfter(Residual)
    compiled(model, PATHS["region"], fullgraph=False)(batch()).backward()
    assert len(recut.plans(model)[0].regions) == 3
    with pytest.raises(recut.GraphBreakError, match="the budget spans"):
        compiled(model, PATHS["budget"], fullgraph=False)(batch())


def test_through_apply_a_budget_covers_a_graph_that_holds_the_blocks_and_then_breaks():
    model = recut.apply(BreaksAfter(Residual), budget="1GiB")
    compiled(model, fullgraph=False)(batch()).backward()
    first, *_, step = recut.plans(model)
    assert [kind for kind, _ in first.regions] == ["per_block"] * 3
    assert first.peak_bytes <= step.peak_bytes <= step.budget_bytes == 2**30


@every_path
def test_a_piece_cannot_add_a_budget_or_a_policy_to_a_set_up(options):
    model = compile_blocks(recut.apply(Stack(Residual)), broken=False)
    model.blocks[0].compile(backend="recut", options={"compiler": "eager", **options})
    with pytest.raises(recut.GraphBreakError, match=r"Give them to recut\.apply"):
        model(batch())


@every_path
def test_ddps_optimizer_is_named(options):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = DistributedDataParallel(Stack(lambda: Residual(256), count=2), bucket_cap_mb=1)
        with pytest.raises(recut.GraphBreakError, match=r"(?s)DDPOptimizer.*recut\.apply"):
            compiled(model, options, fullgraph=False)(torch.randn(4, 256))
    finally:
        dist.destroy_process_group()
