"""Transformer Engine's FP8 autocast and RNG states, against doubles of each layout that its releases have had."""

import contextlib
import sys
import types

import pytest
import torch

import recut
from tests.backend.test_faults import batch
from tests.integrations.test_megatron import module_double
from tests.runtime.paths import around, assert_matches, set_up
from tests.runtime.threads import backward_elsewhere
from tests.support import Residual, Stack

paths = pytest.mark.parametrize("path", ["eager", "reentrant"])
# The module, the stem of the accessors' names, the name of the depth, and whether an object holds the fields.
LAYOUTS = {
    "2.8": ("fp8", "fp8_autocast_state", "FP8_AUTOCAST_DEPTH", False),
    "2.9": ("quantization", "autocast_state", "AUTOCAST_DEPTH", False),
    "2.15": ("quantization", "autocast_state", "autocast_depth", True),
    "no accessors": ("fp8", None, "FP8_AUTOCAST_DEPTH", False),
}


class EngineDouble:
    """Like the library's kernels, it reads and writes scales outside the dispatcher."""

    current = None

    def __init__(self, monkeypatch, layout="2.15"):
        where, stem, self.depth, is_apart = LAYOUTS[layout]
        manager, self.updates = type("ManagerDouble", (), {}), 0
        self.fields = fields = types.SimpleNamespace() if is_apart else manager
        if is_apart:
            manager.quantization_state = fields
        fields.enabled, fields.global_scale_buffer = False, {}
        setattr(fields, self.depth, 0)
        if stem:
            setattr(manager, f"get_{stem}", staticmethod(lambda: (fields.enabled,)))
            setattr(manager, f"set_{stem}", staticmethod(lambda state: setattr(fields, "enabled", state[0])))
        module_double(monkeypatch, f"transformer_engine.pytorch.{where}", FP8GlobalStateManager=manager)
        EngineDouble.current = self

    @contextlib.contextmanager
    def autocast(self):
        before, self.fields.enabled = self.fields.enabled, True
        setattr(self.fields, self.depth, (depth := getattr(self.fields, self.depth)) + 1)
        try:
            yield
        finally:
            self.fields.enabled = before
            setattr(self.fields, self.depth, depth)
            if depth == 0 and torch.is_grad_enabled():
                self.updates += 1
                for state in self.fields.global_scale_buffer.get("all", []):
                    state.scale.numpy()[:] = 1 + state.amax_history.numpy()[0]
                    state.amax_history.numpy()[:] = 0


def quantizing(block, hidden, x):
    return hidden * torch.tensor(0.5 if EngineDouble.current.fields.enabled else 1.0)


@pytest.mark.parametrize("path", ["eager", "reentrant", "chunk"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
def test_a_replay_has_forwards_autocast_and_updates_no_scale(monkeypatch, path, layout, inside):
    def opening(*args):
        with EngineDouble.current.autocast():
            return quantizing(*args)

    def train(module):
        engine = EngineDouble(monkeypatch, layout)
        with contextlib.nullcontext() if inside else engine.autocast():
            loss = module(batch())
        updates = engine.updates
        backward_elsewhere(loss)
        assert (engine.updates, engine.fields.enabled, getattr(engine.fields, engine.depth)) == (updates, False, 0)

    assert_matches(around(opening if inside else quantizing), train, path)


@paths
def test_its_rng_states(monkeypatch, path):
    where, ends = "transformer_engine.pytorch.distributed", []

    def drawing(block, hidden, x):
        generator = sys.modules[where]._ALL_ACTIVE_RNG_STATES["a"]
        generator.manual_seed(seed := generator.initial_seed() + 1)  # no operator sees this draw
        return hidden * torch.tensor(seed)

    def train(module):
        module_double(monkeypatch, where, _ALL_ACTIVE_RNG_STATES={"a": (generator := torch.Generator().manual_seed(1))})
        module(batch()).backward()
        ends.append(generator.initial_seed())

    assert_matches(around(drawing), train, path)
    assert ends == [3, 3]


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, meta):
        ctx.state = meta["scaling_bwd"]
        return x * record_amax(meta["scaling_fwd"], x)

    @staticmethod
    def backward(ctx, grad):
        return grad * record_amax(ctx.state, grad), None


def record_amax(state, values):
    history = state.amax_history.numpy()
    history[0] = max(history[0], abs(values.detach().numpy()).max())
    return torch.tensor(state.scale.numpy())


class DelayedDouble(Residual):
    def __init__(self, length=4, opens=False):
        super().__init__()
        self.fp8_meta, self.length, self.opens = {}, length, opens

    def forward(self, x):
        for key in () if self.fp8_meta else ("scaling_fwd", "scaling_bwd"):
            self.fp8_meta[key] = types.SimpleNamespace(scale=torch.ones(1), amax_history=torch.zeros(self.length))
            EngineDouble.current.fields.global_scale_buffer.setdefault("all", []).append(self.fp8_meta[key])
        with EngineDouble.current.autocast() if self.opens else contextlib.nullcontext():
            return x + self.down(Scaled.apply(self.up(x), self.fp8_meta).tanh())


@paths
def test_delayed_scaling(monkeypatch, path):
    ends = []

    def train(module):
        engine = EngineDouble(monkeypatch)
        if path == "reentrant":
            with torch.no_grad(), engine.autocast():
                module(batch())
        for _ in range(3):
            with engine.autocast():
                loss = module(batch())
            loss.backward()
        ends.append([(it.scale, it.amax_history) for it in engine.fields.global_scale_buffer["all"]])

    assert_matches(Stack(DelayedDouble, 2), train, path)
    torch.testing.assert_close(*ends)


@pytest.mark.parametrize(
    ("path", "settings", "message"),
    [
        ("reentrant", {}, "is reentrant, so the scales that this first call made"),
        ("eager", {"opens": True}, "opens the outermost FP8 autocast"),
        ("eager", {"length": 1 << 17}, "too large to rewind"),
    ],
)
def test_delayed_scaling_that_cannot_be_replayed_is_refused(monkeypatch, path, settings, message):
    engine, model = EngineDouble(monkeypatch), set_up(Stack(lambda: DelayedDouble(**settings), 2), path)
    context = contextlib.nullcontext() if settings.get("opens") else engine.autocast()
    with context, pytest.raises(recut.ReplayError, match=rf"blocks\.0 uses .* delayed scaling, and .*{message}"):
        model(batch())
