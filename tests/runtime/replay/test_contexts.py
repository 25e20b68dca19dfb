"""`context_fn`, held against a run with no recompute and against `torch.utils.checkpoint`."""

import contextlib
import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts, noop_context_fn

import recut
from tests.backend.test_faults import batch
from tests.runtime.paths import assert_same
from tests.runtime.threads import backward_elsewhere
from tests.support import Count, Residual, Stack, compiled

aten = torch.ops.aten
LOG = []  # a global, so that no replay rewinds it


class Block(Residual):
    """Draws and routes twice on the same lines, so that a replay must tell the two calls apart."""

    def __init__(self, run, context_fn, p=0.3):
        super().__init__()
        self.run, self.context_fn, self.p = run, context_fn, p

    def body(self, x):
        for _ in range(2):
            hidden = F.dropout(self.up(x), self.p)
            x = x + self.down(hidden.gather(1, hidden.topk(64).indices).tanh() * (hidden > 0))
        return x.sin()

    def forward(self, x):
        return self.run(self.body, x, use_reentrant=False, context_fn=self.context_fn)


def directly(function, x, **_):
    return function(x)


def step(run, context_fn, prepare=lambda model: model, p=0.3):
    torch.manual_seed(0)
    model = Stack(lambda: Block(run, context_fn, p), 2)
    loss = prepare(model)(batch())
    with Count() as count:
        loss.backward()
    return model, count.matmuls, torch.get_rng_state()


def selective(policy):
    return functools.partial(create_selective_checkpoint_contexts, policy)


def first_of_each(ops):
    def contexts():
        calls = {op: itertools.count() for op in ops}

        def policy(ctx, op, *args, **kwargs):
            saves = op in calls and next(calls[op]) % 2 == 0
            return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

        return create_selective_checkpoint_contexts(policy)

    return contexts


MATMULS = selective([aten.addmm.default])
POLICIES = {
    "matmuls": MATMULS,
    "nothing": selective([]),
    "routes": selective([aten.topk.default, aten.gt.Scalar, aten.clone.default]),
    "every other": first_of_each([aten.topk.default, aten.gt.Scalar, aten.tanh.default]),
    "noop": noop_context_fn,
}


@pytest.mark.parametrize("context_fn", POLICIES.values(), ids=POLICIES)
def test_selective_checkpointing_is_right_and_saves_what_stock_does(context_fn):
    (model, matmuls, state), (reference, _, expected) = step(recut.checkpoint, context_fn), step(directly, None)
    assert_same(model, reference, 0)
    assert torch.equal(state, expected) and matmuls == step(checkpoint, context_fn)[1]


def test_a_saved_draw_leaves_later_draws_as_they_were():
    def body(x):
        for _ in range(2):
            x = (x * torch.rand(x.shape)).sin()
        return x

    gradients = []
    for run in (directly, recut.checkpoint):
        torch.manual_seed(0)
        x = torch.randn(8, requires_grad=True)
        run(body, x, context_fn=first_of_each([aten.rand.default])).sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_selective_checkpointing_in_a_compiled_model(fullgraph):
    prepare = functools.partial(compiled, fullgraph=fullgraph)
    model, matmuls, _ = step(recut.checkpoint, MATMULS, prepare, p=0.0)
    assert_same(model, step(directly, None, p=0.0)[0])
    assert matmuls < step(recut.checkpoint, None, prepare, p=0.0)[1]


@pytest.mark.parametrize(
    "prepare", [lambda model: model, functools.partial(compiled, fullgraph=False)], ids=["eager", "compiled"]
)
def test_each_context_is_around_its_own_pass(prepare):
    LOG.clear()

    @contextlib.contextmanager
    def logged(name):
        LOG.append(f"enter {name}")
        try:
            yield
        finally:
            LOG.append(f"leave {name}")

    model = Stack(lambda: Block(recut.checkpoint, lambda: (logged("forward"), logged("replay"))), 1)
    with torch.no_grad():
        model(batch())
    backward_elsewhere(prepare(model)(batch()))
    assert list(LOG) == ["enter forward", "leave forward", "enter replay", "leave replay"]


def test_inside_a_wider_region():
    model = Stack(lambda: Block(recut.checkpoint, MATMULS, 0.0), 2)
    (reference := copy.deepcopy(model))(batch()).backward()
    recut.apply(model, policy="per_block")(batch()).backward()
    assert_same(model, reference)


def test_what_cannot_take_a_context_is_refused():
    x = batch().requires_grad_()
    with pytest.raises(ValueError, match="needs use_reentrant=False"):
        recut.checkpoint(torch.tanh, x, use_reentrant=True, context_fn=MATMULS)
    with pytest.raises(TypeError, match="context_fn must be a function"):
        recut.checkpoint(torch.tanh, x, context_fn=MATMULS())
    with pytest.raises(ValueError, match="needs a reentrant wrapper"):
        recut.checkpoint(lambda x: x * x.detach().requires_grad_(), x, context_fn=MATMULS)
    with pytest.raises(RuntimeError, match="suppressed an exception"):
        recut.checkpoint(lambda x: {}[0], x, context_fn=lambda: (contextlib.suppress(KeyError),) * 2)
