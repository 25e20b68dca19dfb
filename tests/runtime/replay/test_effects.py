"""A replay skips a marked effect, and yet has all that the effect gave and changed."""

import pytest
import torch
from torch._library.effects import EffectType

import recut
from tests.runtime.paths import around, assert_matches, every_path, one_step, set_up

paths = pytest.mark.parametrize("path", ["eager", "reentrant", "chunk"])
effect = recut.effect


def keep(block, name, value):
    setattr(block, name, value)


def overwrites_a_result(block, hidden, x):
    return hidden * effect(torch.ones)(64).add_(1)


def overwrites_an_attribute(block, hidden, x):
    effect(lambda: keep(block, "level", torch.ones(64)))()
    return hidden * block.level.add_(1)


def has_its_argument_written(block, hidden, x):
    level = hidden.detach().mean(0)
    effect(lambda tensor: tensor[:8].add_(1).sum().item())(level)
    return hidden * level


def extends_a_list(block, hidden, x):
    block.history.append(hidden)
    effect(lambda: block.history.append(torch.ones(64)))()
    return block.history[-2] * block.history[-1]


def deletes_an_attribute(block, hidden, x):
    block.level = torch.full([64], 3.0)
    effect(delattr)(block, "level")
    return hidden * getattr(block, "level", torch.ones(64))


def shrinks(container, remove):
    """The region fills a container that it can reach, and an effect takes some of that out again."""

    def function(block, hidden, x):
        held = getattr(block, container)
        held.clear()
        (held.extend if isinstance(held, list) else held.update)(dict.fromkeys([1, 9, 17]))
        effect(lambda: remove(held))()
        return hidden * torch.tensor(sum(held) / 9)

    return function


ALWAYS_RIGHT = {
    "returns its argument": lambda block, hidden, x: effect(lambda it: it)(hidden),
    "returns a weight": lambda block, hidden, x: hidden * effect(lambda: block.up.bias)(),
    "keeps its argument": lambda block, hidden, x: effect(keep)(block, "kept", hidden) or block.kept.sin(),
    "keeps an unused graph": lambda block, hidden, x: effect(lambda: keep(block, "mean", hidden.mean()))() or hidden,
    **{it.__name__: it for it in (overwrites_a_result, overwrites_an_attribute, has_its_argument_written)},
    "extends a list": extends_a_list,
    "deletes an attribute": deletes_an_attribute,
    "pops from a dict": shrinks("table", lambda it: it.pop(9)),
    "clears a dict": shrinks("table", dict.clear),
    "pops from a list": shrinks("history", lambda it: it.pop(1)),
    "discards from a set": shrinks("members", lambda it: it.discard(9)),
}
DIFFERENTIABLE = {
    "result": lambda block, hidden, x: effect(torch.sin)(hidden) * hidden,
    "attribute": lambda block, hidden, x: effect(lambda: keep(block, "kept", hidden.sin()))() or block.kept * hidden,
    "write": lambda block, hidden, x: [effect(torch.Tensor.mul_)(hidden, 2), hidden.sin()][1],
}


@paths
@pytest.mark.parametrize("function", ALWAYS_RIGHT.values(), ids=ALWAYS_RIGHT)
def test_a_replay_has_what_an_effect_did(path, function):
    def train(module):
        loss = module(torch.randn(8, 16))
        loss.backward(retain_graph=True)
        loss.backward()

    assert_matches(around(function, history=[], table={}, members=set()), train, path)


@pytest.mark.parametrize("function", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
def test_a_gradient_through_an_effect_is_right_or_refused(function):
    assert_matches(around(function), one_step, "eager")
    with pytest.raises(recut.ReplayError, match=r"passes through a recut\.effect"):
        one_step(set_up(around(function), "reentrant"))


def test_a_write_that_a_replay_could_not_repeat_is_refused():
    def writing(block, hidden, x):
        level = hidden.detach().mean(0)
        effect(lambda: level.add_(1).sum().item())()
        return hidden * level

    with pytest.raises(recut.ReplayError, match="Pass the tensor as an argument"):
        one_step(set_up(around(writing), "eager"))


TICKETS = []


@torch.library.custom_op("effects::ticket", mutates_args=())
def ticket(x: torch.Tensor) -> torch.Tensor:
    TICKETS.append(len(TICKETS))
    return torch.rand_like(x) + len(TICKETS)


@torch.library.custom_op("effects::note", mutates_args=())
def note(text: str) -> None:
    TICKETS.append(text)


ticket.register_fake(torch.empty_like)
ticket.register_autograd(lambda ctx, grad: torch.zeros_like(grad))
note.register_fake(lambda text: None)
ticket.register_effect(EffectType.ORDERED)
note.register_effect(EffectType.ORDERED)
REGISTERED = {
    "with a result": lambda block, hidden, x: hidden * ticket(hidden.detach()) * torch.rand(64),
    "with a gradient": lambda block, hidden, x: hidden * ticket(hidden),
    "with no tensor": lambda block, hidden, x: note("here") or hidden,
}


@every_path
@pytest.mark.parametrize("function", REGISTERED.values(), ids=REGISTERED)
def test_an_operator_with_a_registered_effect_runs_once(path, function):
    def train(module):
        TICKETS.clear()
        one_step(module)
        assert len(TICKETS) == 2

    assert_matches(around(function), train, path)
