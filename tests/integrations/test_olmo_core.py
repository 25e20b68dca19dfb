"""OLMo-core's blocks that its prewarm has left on scratch buffers, against a double of them."""

import copy

import pytest
import torch

import recut
from tests.backend.test_faults import batch
from tests.distributed.test_pool import FromScratch
from tests.runtime.paths import assert_same
from tests.support import Residual, Stack, compiled

SCRATCH = torch.zeros(256, 16)
SWITCHES = {
    "_ep_no_sync_force_scratch_lifetime_buffers": True,
    "_ep_no_sync_rowwise_static_checkpoint_state": (True, None),
}


class RowwiseDouble(Residual):
    def __init__(self):
        super().__init__()
        self._ep_no_sync_force_scratch_lifetime_buffers = False
        self._ep_no_sync_rowwise_static_checkpoint_state = (False, True)

    @torch.compiler.disable
    def exchange(self, x):
        shares = self._ep_no_sync_force_scratch_lifetime_buffers or self._ep_no_sync_rowwise_static_checkpoint_state[0]
        return FromScratch.apply(x, SCRATCH if shares else torch.empty(256, 16), True)

    def forward(self, x):
        return self.exchange(super().forward(x).tanh())


def prewarm(model, switch):
    for block in model.blocks:
        setattr(block, switch, SWITCHES[switch])
    return model


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "options", [{"policy": "selected_blocks", "blocks": [1]}, {"budget": "1GiB"}, {"policy": "none"}], ids=str
)
def test_blocks_on_scratch_are_replayed_whatever_the_options(switch, compiles, options):
    model = Stack(RowwiseDouble)
    reference = copy.deepcopy(model)
    recut.apply(prewarm(model, switch), **options)
    for call in (reference, compiled(model, fullgraph=False) if compiles else model) * 2:
        call(batch()).backward()
    assert_same(model, reference)
    assert all(getattr(block, switch) == SWITCHES[switch] for block in model.blocks)


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_that_is_set_later_is_refused_unless_the_block_is_replayed(switch):
    model = prewarm(recut.apply(Stack(RowwiseDouble), policy="selected_blocks", blocks=[0, 2]), switch)
    with pytest.raises(ValueError, match=r"blocks\.1 was switched to OLMo-core's scratch .* recut\.apply again"):
        model(batch())
    prewarm(recut.apply(Stack(RowwiseDouble), policy="per_block"), switch)(batch()).backward()
