"""A replay sees all that its forward saw, whatever holds it and whatever has changed since, and leaves no trace."""

import array
import contextlib
import contextvars
import threading
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import recut
from tests.backend.test_faults import batch
from tests.runtime.paths import around, assert_matches, every_path, one_step, set_up
from tests.support import Residual, Stack

paths = pytest.mark.parametrize("path", ["eager", "reentrant", "chunk"])
SCALE = contextvars.ContextVar("scale", default=1.0)
COLLECTED = contextvars.ContextVar("collected")


def with_count(holder):
    holder.count = 0
    return holder


class Holder:
    instances = ()

    def __init__(self):
        self.count = 0


def kept(holder):
    Holder.instances += (holder,)
    return holder


# How to make each holder of a count, and to get at the container and the key of that count.
HOLDERS = {
    "ndarray": (lambda: numpy.zeros(3), lambda it: (it, 0)),
    "strided ndarray": (lambda: numpy.zeros((3, 3))[:, 1], lambda it: (it, 0)),
    "scalar ndarray": (lambda: numpy.zeros(()), lambda it: (it, ())),
    "array": (lambda: array.array("d", [0]), lambda it: (it, 0)),
    "bytearray": (lambda: bytearray(1), lambda it: (it, 0)),
    "thread's local": (lambda: with_count(threading.local()), lambda it: (vars(it), "count")),
    "weak reference": (lambda: weakref.ref(kept(Holder())), lambda it: (vars(it()), "count")),
    "weak proxy": (lambda: weakref.proxy(kept(Holder())), lambda it: (vars(it), "count")),
    "tensor's attribute": (lambda: with_count(torch.zeros(1)), lambda it: (vars(it), "count")),
}


@paths
@pytest.mark.parametrize(("make", "locate"), HOLDERS.values(), ids=HOLDERS)
def test_a_count_is_made_once_and_read_as_it_was(path, make, locate):
    def counting(block, hidden, x):
        container, key = locate(block.holder)
        container[key] += 1
        return hidden * float(container[key])

    def train(module):
        for block in module.blocks:
            block.holder = make()
        (module(batch()) + module(batch(seed=2))).backward()
        container, key = locate(module.blocks[0].holder)
        assert container[key] == 2

    assert_matches(around(counting), train, path)


class HalvingFunctions(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls += function is F.linear
        result = function(*args, **(kwargs or {}))
        return result * 0.5 if function is F.linear else result


class HalvingOperators(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls += op is torch.ops.aten.addmm.default
        result = op(*args, **(kwargs or {}))
        return result * 0.5 if op is torch.ops.aten.addmm.default else result


@contextlib.contextmanager
def between(enter, leave):
    enter()
    yield
    leave()


CONTEXTS = {
    "context variable": lambda _: between(lambda: SCALE.set(3.0), lambda: SCALE.set(1.0)),
    "default dtype": lambda _: between(
        lambda: torch.set_default_dtype(torch.float16), lambda: torch.set_default_dtype(torch.float32)
    ),
    "function mode": lambda _: HalvingFunctions(),
    "dispatch mode": lambda _: HalvingOperators(),
    "frozen in forward": lambda it: between(lambda: it.requires_grad_(False), lambda: it.requires_grad_(True)),
    "frozen in backward": lambda it: between(lambda: None, lambda: it.blocks[1].requires_grad_(False)),
}


@paths
@pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)
def test_a_context_that_ends_with_forward(path, context):
    def train(module):
        x = batch().requires_grad_()
        with context(module):
            loss = module(x)
        flags = [weight.requires_grad for weight in module.parameters()]
        loss.backward()
        assert flags == [weight.requires_grad for weight in module.parameters()]
        found.append(x.grad)

    found = []
    assert_matches(around(lambda _, h, x: h * SCALE.get() * torch.tensor(1.2345).float().mul(1e3).frac()), train, path)
    torch.testing.assert_close(*found)
    assert (SCALE.get(), torch.get_default_dtype()) == (1.0, torch.float32)


@paths
@pytest.mark.parametrize("kind", [HalvingFunctions, HalvingOperators])
def test_a_mode_that_has_ended_does_not_count_the_replay(path, kind):
    with kind() as mode:
        loss = set_up(around(lambda _, hidden, x: hidden), path)(batch())
    loss.backward()
    assert mode.calls == 4


@paths
def test_what_a_context_variable_collects_comes_once_and_keeps_its_gradient(path):
    """transformers collects router logits so."""

    def train(module):
        token = COLLECTED.set(collected := {"logits": []})
        loss = module(batch())
        COLLECTED.reset(token)
        (loss + sum(logits.sin().sum() for logits in collected["logits"])).backward()
        assert len(collected["logits"]) == 2

    assert_matches(around(lambda _, hidden, x: COLLECTED.get()["logits"].append(hidden) or hidden), train, path)


def test_the_default_device_is_forwards():
    def train(module):
        x = batch()
        with torch.device("meta"):
            loss = module(x)
        loss.backward()

    assert_matches(around(lambda _, hidden, x: hidden + torch.empty(0).is_meta * x[:, :1]), train, "eager")


HOOKED = {
    "input": lambda block, hidden, x: x,
    "hidden": lambda block, hidden, x: hidden,
    "weight": lambda block, hidden, x: block.up.weight,
}


@paths
@pytest.mark.parametrize("pick", HOOKED.values(), ids=HOOKED)
def test_a_gradient_hook_that_a_region_adds_runs_once(path, pick):
    def hooking(block, hidden, x):
        pick(block, hidden, x).register_hook(lambda grad: 2 * grad)
        return hidden

    assert_matches(around(hooking), lambda module: module(batch().requires_grad_() * 1).backward(), path)


@pytest.mark.parametrize("reentrant", [False, True])
def test_so_do_hooks_on_either_side_of_a_write_to_an_input(reentrant):
    def region(x):
        x.register_hook(lambda grad: 2 * grad)
        x.add_(1).register_hook(lambda grad: 3 * grad)
        return x.sin()

    leaf = batch().requires_grad_()
    recut.checkpoint(region, leaf * 1, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(leaf.grad, 6 * (leaf + 1).cos())


@paths
def test_a_hook_after_accumulation_runs_once(path):
    def hooking(block, hidden, x):
        block.up.weight.register_post_accumulate_grad_hook(lambda weight: [weight.grad.mul_(2), None][1])
        return hidden

    assert_matches(around(hooking), one_step, path)


@paths
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_weight_that_a_region_rebinds_changes_once(path, name):
    def shrinking(block, hidden, x):
        getattr(block.down, name).data = getattr(block.down, name).data * 0.5
        return hidden

    model = around(shrinking)
    reference = assert_matches(model, one_step, path)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


MOVES = {
    "transposed": lambda level: level.t_(),
    "grown": lambda level: level.resize_(len(level) + 1, 8)[-1].fill_(1),
    "set": lambda level: level.set_(level + 1),
}


@paths
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_buffer_that_a_region_moves_in_place_moves_once(path, move):
    def moving(block, hidden, x):
        move(block.level)
        return hidden * block.level.sum(0).repeat(8)

    model = around(moving, level=torch.rand(8, 8) / 8)
    reference = assert_matches(model, lambda module: (module(batch()) + module(batch(seed=2))).backward(), path)
    torch.testing.assert_close(model.blocks[0].level, reference.blocks[0].level)


@paths
def test_a_backward_inside_a_region_adds_its_gradient_once(path):
    assert_matches(around(lambda it, hidden, x: it.down(hidden.detach()).sum().backward() or hidden), one_step, path)


def test_a_write_to_a_sparse_tensor_is_refused():
    model = around(lambda block, hidden, x: [block.sparse.mul_(2), hidden][1], sparse=torch.eye(2).to_sparse())
    with pytest.raises(recut.ReplayError, match="sparse tensor that was modified"):
        one_step(set_up(model, "eager"))


def test_a_parameter_that_forward_makes_is_right_or_refused_and_the_advice_works():
    def growing(block, hidden, x):
        if not hasattr(block, "grown"):
            block.grown = nn.Linear(64, 64)
        return block.grown(hidden)

    def warmed(module):
        with torch.no_grad():
            module(batch())
        one_step(module)

    assert_matches(around(growing), one_step, "eager")
    assert_matches(around(growing), warmed, "reentrant")
    with pytest.raises(recut.ReplayError, match="Call the model once"):
        one_step(set_up(around(growing), "reentrant"))


def test_a_lazy_module_is_refused():
    with pytest.raises(ValueError, match=r"blocks\.0\.weight is lazy"):
        set_up(Stack(lambda: nn.LazyLinear(16)), "eager")


LAZY = {"weight": lambda: nn.LazyLinear(16), "running_mean": lambda: nn.LazyBatchNorm1d(affine=False)}
REGIONS = {
    "module": recut.checkpoint,
    "closure": lambda module, x: recut.checkpoint(lambda it: module(it), x),
    "reentrant": lambda module, x: recut.checkpoint(module, x, use_reentrant=True),
    "decorator": lambda module, x: recut.recompute(lambda it: module(it))(x),
}


@pytest.mark.parametrize("name", LAZY)
@pytest.mark.parametrize("region", REGIONS)
def test_a_region_refuses_a_lazy_module_until_it_has_been_called(name, region):
    module, x = nn.Sequential(nn.Tanh(), LAZY[name]()), batch().requires_grad_()
    with pytest.raises(ValueError, match=rf"^1\.{name} is lazy.* Call the model once"):
        REGIONS[region](module, x)
    expected = torch.autograd.grad(module(x).sin().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(REGIONS[region](module, x).sin().sum(), x), expected)


def test_a_region_may_reach_a_lazy_module_that_it_does_not_call():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.LazyLinear(4)), batch().requires_grad_()
    got = torch.autograd.grad(recut.checkpoint(lambda it: model[0](it).sin(), x).sum(), x)
    torch.testing.assert_close(got, torch.autograd.grad(model[0](x).sin().sum(), x))


def halving(module, args, result):
    return result * 0.5 if type(module) is nn.Linear else result


def halving_with_keywords(module, args, kwargs, result):
    return halving(module, args, result)


def tripling_gradients(module, grads, *_):
    return (3 * grads[0],) if type(module) is nn.Linear and grads[0] is not None else None


def fails_and_recovers(block, hidden, x):
    block.attempts = 0
    with contextlib.suppress(RuntimeError):
        block.down(x)
    return hidden * (1 + block.attempts)


def counting_attempts(block):
    def count(*_):
        block.attempts += 1

    return block.down.register_forward_hook(count, always_call=True)


EVERY_MODULE = nn.modules.module
SHORT_LIVED = {
    "before, with keywords": lambda it: it.up.register_forward_pre_hook(
        lambda _, args, kwargs: ((2 * args[0],), kwargs), with_kwargs=True
    ),
    "after, with keywords": lambda it: it.up.register_forward_hook(halving_with_keywords, with_kwargs=True),
    "always called": counting_attempts,
    "backward": lambda it: it.down.register_full_backward_hook(tripling_gradients),
    "before backward": lambda it: it.down.register_full_backward_pre_hook(tripling_gradients),
    "global": lambda _: EVERY_MODULE.register_module_forward_hook(halving),
    "global, before": lambda _: EVERY_MODULE.register_module_forward_pre_hook(lambda _, args: (args[0] * 0.9,)),
    "global, with keywords": lambda _: EVERY_MODULE.register_module_forward_hook(
        halving_with_keywords, with_kwargs=True
    ),
    "global, backward": lambda _: EVERY_MODULE.register_module_full_backward_pre_hook(tripling_gradients),
}


@paths
@pytest.mark.parametrize("during", ["forward", "backward"])
@pytest.mark.parametrize("register", SHORT_LIVED.values(), ids=SHORT_LIVED)
def test_a_replay_runs_the_hooks_that_its_forward_ran(monkeypatch, path, during, register):
    monkeypatch.setattr(EVERY_MODULE, "_global_is_full_backward_hook", None)

    @contextlib.contextmanager
    def hooked(module, stage):
        with contextlib.ExitStack() as handles:
            for block in module.blocks if stage == during else ():
                handles.enter_context(register(block))
            yield

    def train(module):
        with hooked(module, "forward"):
            loss = module(batch().requires_grad_())
        with hooked(module, "backward"):
            loss.backward()
        assert not EVERY_MODULE._global_forward_hooks and not module.blocks[0].up._forward_hooks

    try:
        assert_matches(around(fails_and_recovers), train, path)
    finally:
        EVERY_MODULE._global_forward_hooks_with_kwargs.clear()  # PyTorch's handle leaves its entry


class Offset(Residual):
    """The gradients of `last` and `small` arrive before backward needs any saved tensor."""

    def __init__(self):
        super().__init__()
        self.last, self.small = nn.Parameter(torch.randn(256, 16)), nn.Parameter(torch.randn(16))

    def forward(self, x):
        return super().forward(x) + self.small + self.last


def stepping_an_optimizer(weight):
    optimizer = torch.optim.SGD([weight], 0.5)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())


STEPPERS = {
    "optimizer": stepping_an_optimizer,
    "through data": lambda it: it.register_post_accumulate_grad_hook(lambda _: [it.data.sub_(it.grad), None][1]),
    "gradient hook": lambda it: it.register_hook(lambda grad: [it.detach().sub_(grad), None][1]),
}


@every_path
@pytest.mark.parametrize("stepper", STEPPERS.values(), ids=STEPPERS)
def test_an_optimizer_that_steps_in_backward(path, stepper):
    def train(module):
        loss = module(batch())
        for weight in module.parameters():
            stepper(weight)
        loss.backward()
        one_step(module)

    model = Stack(Offset)
    torch.testing.assert_close(model.state_dict(), assert_matches(model, train, path, tolerance=1e-4).state_dict())


@paths
def test_a_small_weight_that_is_stepped_for_a_later_block(path):
    def train(module):
        module.blocks[0].borrowed = [module.blocks[1].up.bias]
        stepping_an_optimizer(module.blocks[1].up.bias)
        one_step(module)

    assert_matches(
        around(lambda it, hidden, x: hidden + sum(b.detach() for b in it.borrowed), borrowed=[]), train, path
    )
