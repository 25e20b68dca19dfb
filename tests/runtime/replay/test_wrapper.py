"""The ways that recompute goes wrong, under wrappers: around uncompiled code, and around several graphs.

The reference is always the same model with no recompute. Faults between ranks are in test_ranks.py.
"""

import collections
import copy
import dataclasses
import gc
import random

import numpy
import pytest
import torch
import torch.nn.functional as F

import recut
from tests.backend import test_faults as faults
from tests.backend.test_faults import batch, calls
from tests.runtime.paths import assert_matches, assert_same, compile_blocks, every_path, held_bytes, one_step, set_up
from tests.support import Residual, Stack

uncompiled = pytest.mark.parametrize("path", ["eager", "reentrant"])
LOG = []
seen = collections.Counter()  # a global, which no replay rewinds


@every_path
def test_a_wrapper_keeps_only_its_inputs(path):
    model, x = Stack(Residual), batch()
    plain = held_bytes(lambda: model(x))[0]
    set_up(model, path)(x).backward()
    assert plain >= 3 * 5 * x.nbytes
    samples_bytes = x.nbytes // 2 if path == "captured" else 64  # a graph holds them from forward on
    assert held_bytes(lambda: model(x))[0] <= (1 if path == "chunk" else 3) * x.nbytes + samples_bytes


@pytest.mark.parametrize(
    ("decision", "path", "compiler"),
    [
        *((name, path, "eager") for name in faults.DECISIONS for path in ("eager", "reentrant", "breaks")),
        ("topk", "other_backend", "eager"),
        ("threshold", "breaks", "inductor"),
    ],
)
def test_backward_uses_forwards_routes(decision, path, compiler):
    def train(module):
        calls["jitter"] = 0
        one_step(module)

    assert_matches(Stack(lambda: faults.TiedRouter(faults.DECISIONS[decision])), train, path, compiler, 1e-4)
    assert calls["jitter"] == 6


@uncompiled
def test_a_loop_over_experts_takes_forwards_rows(path):
    class Loop(Residual):
        def forward(self, x):
            chosen = faults.jitter(torch.zeros(len(x), 2)).argmax(-1)
            out = x.clone()
            for expert in range(2):
                rows = (chosen == expert).nonzero()[:, 0]
                out = out.index_add(0, rows, super().forward(x[rows]) * (expert + 1))
            return out

    def train(module):
        calls["jitter"] = 0
        one_step(module)

    assert_matches(Stack(Loop), train, path)


@pytest.mark.parametrize(
    ("path", "compiler"),
    [
        *((path, "eager") for path in ("eager", "reentrant", "chunk", "budget", "breaks", "other_backend")),
        ("breaks", "inductor"),
    ],
)
def test_effects_happen_once_and_show_after_forward(path, compiler):
    def train(module):
        calls["log"] = 0
        loss = module(batch())
        assert [(block.count.item(), block.steps, len(block.cache)) for block in module.blocks] == [(1, 1, 1)] * 2
        loss.backward()
        assert [(block.count.item(), block.steps, len(block.cache)) for block in module.blocks] == [(1, 1, 1)] * 2
        assert calls["log"] == 2

    model = Stack(faults.Counting, count=2)
    reference = assert_matches(model, train, path, compiler, tolerance=1e-3)
    torch.testing.assert_close(model.blocks[1].metrics, reference.blocks[1].metrics)


@dataclasses.dataclass(slots=True)
class Hidden:
    x: torch.Tensor
    calls: int = 0


TOTAL = torch.zeros(())


class Metrics(Residual):
    """State that `buffers()` does not show."""

    def __init__(self):
        super().__init__()
        self.hidden, self.dropped, self.recent = Hidden(torch.zeros(16)), None, collections.deque(maxlen=4)
        self.register_buffer("large", torch.zeros(1 << 17))
        self.register_buffer("rebound", torch.zeros(()))

    def forward(self, x):
        hidden = self.up(x + self.large[:16] + self.rebound).tanh()
        if torch.is_grad_enabled():
            self.hidden.x.add_(x.detach().mean(0))
            self.hidden = Hidden(self.hidden.x, self.hidden.calls + 1)
            self.dropped = hidden.detach().sum() + (0 if self.dropped is None else self.dropped)
            self.recent.append(len(x))
            self.large[:16] += 0.1
            self.rebound.data = self.rebound.data + 0.1
            self.made_later = True
            TOTAL.add_(1)
        return x + self.down(hidden)


@uncompiled
def test_hidden_state_that_counts_only_with_grad_enabled_counts_once(path):
    def train(module):
        TOTAL.zero_()
        losses = [module(batch(seed=seed)) for seed in (1, 2)]
        assert module.blocks[0].hidden.calls == 2
        for loss in losses:
            loss.backward()
        assert TOTAL == 6

    model = Stack(Metrics)
    for got, expected in zip(model.blocks, assert_matches(model, train, path).blocks, strict=True):
        assert (got.hidden.calls, got.recent, got.made_later) == (2, expected.recent, True)
        torch.testing.assert_close((got.hidden.x, got.dropped), (expected.hidden.x, expected.dropped))


@uncompiled
def test_hooks_and_arguments_that_collect_do_so_once(path):
    class Block(Residual):
        def forward(self, x, cache):
            cache["rows"].append(self.up(x))
            return x + self.down(sum(cache["rows"]).tanh())

    class Model(Stack):
        def forward(self, x, cache):
            for block in self.blocks:
                x = block(x, cache=cache)
            return x.square().mean() + cache["rows"][0].mean()

    def train(module):
        fired, cache = [], {"rows": []}
        for hooked in (module.blocks[0], module.blocks[0].up):
            hooked.register_forward_hook(lambda *_: fired.append(1))
        module(batch(), cache).backward()
        assert (len(fired), len(cache["rows"])) == (2, 3)

    assert_matches(Model(Block), train, path)


@pytest.mark.parametrize("path", ["eager", "reentrant", "breaks"])
def test_a_marked_effect_runs_once_and_its_writes_still_show(path):
    class Logged(Residual):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))
            self.steps = 0

        @recut.effect
        def log(self, hidden):
            seen["log"] += 1
            self.count += torch.rand(())
            self.steps += 1
            return seen["log"] + hidden.square().mean().item() * 0

        def forward(self, x):
            hidden = self.up(x)
            number = self.log(hidden)
            return x + self.down(F.dropout(hidden + self.count + self.steps + number).tanh())

    def train(module):
        seen.clear()
        one_step(module)
        assert seen["log"] == 2

    assert_matches(Stack(Logged, count=2), train, path)


@every_path
@pytest.mark.parametrize("writer", ["forward", "caller"])
def test_replay_sees_the_state_that_its_forward_saw(path, writer):
    def train(module):
        losses = []
        for seed in (1, 2):
            losses.append(module(batch(seed=seed)))
            for block in module.blocks if writer == "caller" else ():
                block.seen.data.add_(1)
        for loss in losses:
            loss.backward()

    assert_matches(Stack(lambda: faults.Stateful(write=writer == "forward")), train, path, tolerance=1e-4)


@every_path
def test_a_second_shape_before_backward(path):
    def train(module):
        for loss in [module(batch(rows)) for rows in (256, 96, 320)]:
            loss.backward()

    assert_matches(Stack(Residual, count=2), train, path)


def test_both_halves_of_a_block_stay_compiled_in_the_replay():
    def backend(graph, inputs):
        def run(*args):
            seen["graphs"] += 1
            return graph(*args)

        return run

    model = compile_blocks(recut.apply(Stack(Residual), policy="per_block"), backend)
    seen.clear()
    loss = model(batch())
    forward = seen["graphs"]
    loss.backward()
    assert forward >= 3
    assert seen["graphs"] == 2 * forward


@every_path
def test_random_draws_and_generator_state_are_unchanged(path):
    model = Stack(faults.Random)
    reference = copy.deepcopy(model)
    if path == "breaks":  # the reference is the same compiler with no recompute
        compile_blocks(reference)
    states = []
    for module in (reference, set_up(model, path)):
        torch.manual_seed(7)
        one_step(module)
        states.append(torch.get_rng_state())
    assert_same(model, reference)
    assert torch.equal(*states)


GENERATOR = torch.Generator()


@uncompiled
def test_other_generators_draw_the_same(path):
    class Drawing(Residual):
        def __init__(self):
            super().__init__()
            self.own, self.array = torch.Generator().manual_seed(1), numpy.random.default_rng(1)

        def forward(self, x):
            noise = torch.rand(16, generator=self.own) + torch.rand(16, generator=GENERATOR)
            return super().forward(x * noise * (random.random() + numpy.random.rand() + self.array.random()))

    after = []

    def train(module):
        random.seed(1), numpy.random.seed(1), GENERATOR.manual_seed(2)
        one_step(module)
        after.append((random.random(), numpy.random.rand(), torch.rand((), generator=GENERATOR).item()))

    assert_matches(Stack(Drawing), train, path)
    assert after[0] == after[1]


@every_path
@pytest.mark.parametrize("frozen_input", [False, True])
def test_stashed_losses_and_nested_inputs_keep_their_gradients(path, frozen_input):
    class Block(faults.Stashing):
        def forward(self, given, nothing, *, scale):
            return {"nested": [(super().forward(given["nested"][0][0] * scale), "tag")]}

    class Model(Stack):
        def forward(self, x):
            given = {"nested": [(x, "tag")]}
            for block in self.blocks:
                given = block(given, None, scale=x.mean())
            return given["nested"][0][0].square().mean()

    grads = []

    def train(module):
        x = batch().requires_grad_(not frozen_input)
        (module(x) + sum(block.auxiliary for block in module.blocks)).backward()
        grads.append(x.grad)

    assert_matches(Model(Block), train, path, tolerance=1e-4)
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


class Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones(())


LOSSES = []


@uncompiled
def test_attached_losses_and_losses_in_a_global_keep_their_gradients(path):
    class Block(Residual):
        def forward(self, x):
            hidden = self.up(x).tanh()
            LOSSES.append(hidden.square().mean())
            return Attach.apply(x + self.down(hidden), hidden.softmax(-1).square().sum())

    def train(module):
        LOSSES.clear()
        (module(batch()) + sum(LOSSES)).backward()

    assert_matches(Stack(Block), train, path)


@uncompiled
def test_shared_weights_hooks_and_autograd_grad(path):
    shared, results = Residual(), []

    def train(module):
        fired, weight = [], module.blocks[0].up.weight
        weight.register_hook(lambda grad: fired.append(1) or 2 * grad)
        loss = module(batch())
        results.append(torch.autograd.grad(loss, weight, retain_graph=True))
        assert weight.grad is None
        loss.backward()
        results.append(len(fired))

    assert_matches(Stack(lambda: shared), train, path)
    torch.testing.assert_close(results[:2], results[2:])


@every_path
def test_in_place_ops_on_saved_values(path):
    assert_matches(Stack(faults.InPlace), one_step, path)


@every_path
def test_a_block_that_overwrites_its_input(path):
    class Overwrites(Residual):
        def forward(self, x):
            x.mul_(2)
            return x + self.down(self.up(x).tanh())

    assert_matches(Stack(Overwrites), lambda module: module(batch().requires_grad_() * 1).backward(), path)


@every_path
def test_a_buffer_that_backward_writes(path):
    class Block(Residual):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            return x + self.down(faults.WritesInBackward.apply(self.up(x), self.total).tanh())

    model = Stack(Block)
    assert_matches(model, one_step, path)
    assert model.blocks[0].total > 0


@every_path
def test_autocast_with_a_shared_weight_and_eval_before_backward(path):
    def train(module):
        with torch.autocast("cpu", torch.bfloat16):
            loss = module(batch(32))
        module.eval()
        loss.backward()
        assert not module.blocks[0].training

    class Scaled(Residual):
        def forward(self, x):
            return super().forward(x) * (0.5 if self.training else 3)

    shared = Scaled()
    assert_matches(Stack(lambda: shared), train, path, tolerance=0.02)


@every_path
def test_live_tensors_do_not_grow_with_the_collector_off(path):
    def live_bytes():
        return sum(thing.nbytes for thing in gc.get_objects() if type(thing) is torch.Tensor)

    model, x, live = set_up(Stack(faults.Stashing), path), batch(), {}
    for _ in range(2):
        model(x).backward()
    gc.collect()
    gc.disable()
    try:
        for index in range(2, 11):
            model(x).backward()
            model(x)  # a forward with no backward
            live[index] = live_bytes() if index in (2, 10) else None
    finally:
        gc.enable()
    assert live[2] == live[10]


@pytest.mark.parametrize("marked", [list.append, lambda log, entry: log.append(entry)], ids=["builtin", "lambda"])
def test_an_effect_that_is_marked_inside_compiled_code(marked):
    class Logging(Residual):
        def forward(self, x):
            recut.effect(marked)(LOG, 1)
            return super().forward(x)

    LOG.clear()
    model = recut.apply(Stack(Logging, count=2), policy="per_block")
    torch.compile(model, backend="recut", options={"compiler": "eager"})(batch()).backward()
    assert LOG == [1, 1]
