"""The ways that recompute goes wrong, in one graph: under a region and under the lowest budget, on both compilers.

The reference is always the same model with no recompute. Faults between ranks are in runtime/test_agreement.py.
"""

import copy
import gc
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import register_flop_formula

import recut
from tests.support import PATHS, Residual, Stack, assert_matches, compiled, one_step, worst_error

every_path = pytest.mark.parametrize("options", PATHS.values(), ids=PATHS)
every_compiler = pytest.mark.parametrize("compiler", ["eager", "inductor"])
calls = {"jitter": 0, "log": 0}


def batch(rows=256, seed=0):
    return torch.randn(rows, 16, generator=torch.Generator().manual_seed(seed))


def replays_a_matmul(model):
    return any("mm" in tensor.op for tensor in recut.plans(model)[-1].replayed)


@torch.library.custom_op("faults::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    """A test double for a kernel whose last bits vary from call to call."""
    calls["jitter"] += 1
    return x + 1e-6 * torch.randn(x.shape, generator=torch.Generator().manual_seed(calls["jitter"]))


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda ctx, grad: grad)
register_flop_formula(torch.ops.faults.jitter)(lambda shape, **_: 1)


@torch.library.custom_op("faults::log", mutates_args=("total",))
def log(total: torch.Tensor, x: torch.Tensor) -> None:
    calls["log"] += 1
    total += x.sum()


DECISIONS = {
    "topk": lambda scores: F.one_hot(scores.topk(1).indices[:, 0], 4),
    "argmax": lambda scores: F.one_hot(scores.argmax(-1), 4),
    "max": lambda scores: F.one_hot(scores.max(-1).indices, 4),
    "argsort": lambda scores: F.one_hot(scores.argsort(-1)[:, 0], 4),
    "threshold": lambda scores: scores >= scores.amax(-1, keepdim=True),
    "cast": lambda scores: (scores * 1e6).long() % 2,
}


class TiedRouter(Residual):
    def __init__(self, decide):
        super().__init__()
        self.gate, self.decide = nn.Linear(16, 4, bias=False), decide
        nn.init.zeros_(self.gate.weight)

    def forward(self, x):
        scores = jitter(self.gate(x))
        chosen = self.decide(scores.detach()) * scores.softmax(-1)
        return x + self.down((self.up(x).tanh().view(-1, 4, 16) * chosen[..., None]).flatten(1))


@every_path
@pytest.mark.parametrize(
    ("decision", "compiler"), [*((name, "eager") for name in DECISIONS), ("threshold", "inductor")]
)
def test_backward_uses_forwards_routes(options, decision, compiler):
    def train(call, module):
        calls["jitter"] = 0
        call(batch()).backward()

    model = Stack(lambda: TiedRouter(DECISIONS[decision]))
    assert_matches(model, train, options, compiler, tolerance=1e-4)
    assert replays_a_matmul(model)


def test_the_tied_router_does_break_stock_checkpointing():
    model = Stack(lambda: TiedRouter(DECISIONS["topk"]), count=1)
    reference = copy.deepcopy(model)
    for call in (reference, lambda x: checkpoint(model, x, use_reentrant=False)):
        calls["jitter"] = 0
        call(batch()).backward()
    assert worst_error(model, reference) > 0.1


class Counting(Residual):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(16)
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("total", torch.zeros(()))
        self.steps, self.metrics, self.cache = 0, {"rows": torch.zeros(())}, []

    def forward(self, x):
        hidden = self.up(self.norm(x)).tanh()
        self.count += 1
        self.steps += 1
        self.metrics["rows"] = self.metrics["rows"] + hidden.detach().abs().mean()
        self.cache.append(hidden.detach().amax(0))
        log(self.total, x.detach().abs() / 256)
        return x + self.down(hidden)


@every_path
@every_compiler
def test_effects_happen_once_and_show_after_forward(options, compiler):
    def train(call, module):
        calls["log"] = 0
        loss = call(batch())
        assert [(block.count.item(), block.steps, len(block.cache)) for block in module.blocks] == [(1, 1, 1)] * 3
        loss.backward()
        assert [(block.count.item(), block.steps, len(block.cache)) for block in module.blocks] == [(1, 1, 1)] * 3
        assert calls["log"] == 3

    model = Stack(Counting)
    reference = assert_matches(model, train, options, compiler, tolerance=1e-3)
    torch.testing.assert_close(model.blocks[1].metrics, reference.blocks[1].metrics)
    assert replays_a_matmul(model)


@every_path
def test_a_replay_reads_what_an_effect_wrote_without_repeating_it(options):
    class Reading(Counting):
        def forward(self, x):
            log(self.total, x.detach().abs() / 256)
            return x + self.down((self.up(x) * (self.total + 1).log()).sin())

    calls["log"] = 0
    assert_matches(Stack(Reading), one_step(batch()), options, tolerance=1e-4)
    assert calls["log"] == 6


class Stateful(Residual):
    def __init__(self, write):
        super().__init__()
        self.register_buffer("seen", torch.full((16,), 0.5))
        self.write = write

    def forward(self, x):
        before = self.up(x + self.seen)
        if self.write:
            self.seen += x.detach().abs().mean(0)
        return x + self.down(before.tanh() * self.up(x - self.seen).sigmoid())


@every_path
@every_compiler
@pytest.mark.parametrize("writer", ["forward", "caller"])
def test_replay_sees_the_state_that_its_forward_saw(options, compiler, writer):
    def train(call, module):
        losses = []
        for seed in (1, 2):
            losses.append(call(batch(seed=seed)))
            for block in module.blocks if writer == "caller" else ():
                block.seen.data.add_(1)
        for loss in losses:
            loss.backward()

    model = Stack(lambda: Stateful(write=writer == "forward"))
    assert_matches(model, train, options, compiler, tolerance=1e-4)
    assert replays_a_matmul(model)


@every_path
@every_compiler
def test_a_second_shape_before_backward(options, compiler):
    def train(call, module):
        for loss in [call(batch(rows)) for rows in (256, 96, 320)]:
            loss.backward()

    assert_matches(Stack(Residual, count=2), train, options, compiler)


class Random(Residual):
    def forward(self, x):
        jittered = x * torch.empty_like(x).uniform_(0.9, 1.1)
        hidden = F.dropout(self.up(jittered).tanh(), 0.3) + 0.1 * torch.randn(64)
        assigned = F.one_hot(torch.randint(4, x.shape[:1]), 4)[..., None]
        return x + self.down((hidden.view(-1, 4, 16) * assigned).flatten(1))


@every_path
@pytest.mark.parametrize(("compiler", "stock"), [("eager", "aot_eager"), ("inductor", "inductor")])
def test_random_draws_and_generator_state_are_unchanged(options, compiler, stock):
    model = Stack(Random)
    assert_matches(model, one_step(batch()), options, compiler, reference_compiler=stock)
    assert replays_a_matmul(model)


class Stashing(Residual):
    def forward(self, x):
        hidden = self.up(x).tanh()
        self.auxiliary = hidden.softmax(-1).square().sum()
        return x + self.down(hidden)


class DictInput(Stack):
    def forward(self, given, nothing=None, *, scale=1.0):
        return super().forward(given["nested"][0] * scale)


@every_path
def test_stashed_losses_and_nested_inputs_keep_their_gradients(options):
    seen = []

    def train(call, module):
        x = batch().requires_grad_()
        loss = call({"nested": [x]}, None, scale=2.0)
        (loss + sum(block.auxiliary for block in module.blocks)).backward()
        seen.append(x.grad)

    assert_matches(DictInput(Stashing), train, options)
    torch.testing.assert_close(*seen)


class InPlace(Residual):
    def forward(self, x):
        hidden = self.up(x)
        hidden[:, :8] *= 2
        hidden.add_(1).relu_()
        out = self.down(hidden)
        out += x
        return out


@every_path
@every_compiler
def test_in_place_ops_on_saved_values(options, compiler):
    assert_matches(Stack(InPlace), one_step(batch()), options, compiler)


@every_path
@every_compiler
def test_an_input_that_forward_overwrites(options, compiler):
    class Overwrites(Stack):
        def forward(self, x):
            loss = super().forward(x * 2)
            x.zero_()
            return loss

    assert_matches(Overwrites(Residual), lambda call, module: call(batch()).backward(), options, compiler)


class WritesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.save_for_backward(total)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.saved_tensors[0].add_(grad.abs().sum())
        return grad, None


@every_path
@every_compiler
def test_a_buffer_that_backward_writes(options, compiler):
    class Block(Residual):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            return x + self.down(WritesInBackward.apply(self.up(x), self.total).tanh())

    model = Stack(Block)
    assert_matches(model, one_step(batch()), options, compiler)
    assert model.blocks[0].total > 0


@every_path
@every_compiler
def test_autocast_with_a_shared_weight_and_eval_before_backward(options, compiler):
    def train(call, module):
        with torch.autocast("cpu", torch.bfloat16):
            loss = call(batch())
        module.eval()
        loss.backward()

    class Scaled(Residual):
        def forward(self, x):
            return super().forward(x) * (0.5 if self.training else 3)

    shared = Scaled()
    assert_matches(Stack(lambda: shared), train, options, compiler, tolerance=0.02)


@every_path
def test_live_tensors_do_not_grow_with_the_collector_off(options):
    def live_bytes():
        return sum(thing.nbytes for thing in gc.get_objects() if type(thing) is torch.Tensor)

    step, x, live = compiled(Stack(Residual), options), batch(), {}
    step(x).backward()
    gc.collect()
    gc.disable()
    try:
        for index in range(2, 11):
            step(x).backward()
            step(x)  # a forward with no backward
            live[index] = live_bytes() if index in (2, 10) else None
    finally:
        gc.enable()
    assert live[2] == live[10]


def test_each_policy_has_its_own_plan_on_one_cache():
    model, x, seen = Stack(Residual), batch(), []
    for blocks in ([0], [2], [0]):
        torch.compiler.reset()
        compiled(model, {"policy": "selected_blocks", "blocks": blocks}, "inductor")(x).backward()
        seen.append({tensor.module for tensor in recut.plans(model)[-1].replayed if "mm" in tensor.op})
    assert seen == [{"blocks.0.up"}, {"blocks.2.up"}, {"blocks.0.up"}]


@every_path
def test_the_model_shows_no_trace_of_recut(options):
    model = Stack(Residual)
    names, attributes = list(model.state_dict()), set(vars(model.blocks[0]))
    compiled(model, options)(batch()).backward()
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert (list(twin.state_dict()), set(vars(twin.blocks[0]))) == (names, attributes)
