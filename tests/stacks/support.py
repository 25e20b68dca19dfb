"""Holds an example's training under recut against the same stack with no recompute."""

import functools

from torch import nn

import recut
from examples.stacks.common import worst_error
from recut.compat.distributed import local_stages
from tests.runtime.capture.support import assert_captured
from tests.support import Count

EAGER = {"compiler": "eager"}


def applied(**options):
    return functools.partial(recut.apply, **options)


def wrapped(**options):
    return applied(capture=False, **options)


def whole(fullgraph=True, **options):
    """The bare backend, over the whole model."""

    def prepare(model):
        model.compile(backend="recut", options=EAGER | options, fullgraph=fullgraph)
        return model

    return prepare


def by_block(path="blocks", fullgraph=False, **options):
    """Each block compiled on its own, with these options for the backend."""

    def prepare(model):
        for block in model.get_submodule(path).children():
            whole(fullgraph, **options)(block)
        return model

    return prepare


def both(first, second):
    return lambda model: second(first(model))


def _counted(train, prepare, *arguments):
    with Count() as count:
        history = train(prepare, *arguments)
    return history, count


@functools.cache
def _plain(train, *arguments):
    return _counted(train, lambda model: model, *arguments)


def assert_same_training(train, prepare, *arguments, tolerance=1e-4, plain=None, is_captured=False):
    """Gradients and metrics agree at every step, and some matmul is replayed. Returns the added ops, by name."""
    expected, before = _plain(train, *arguments) if plain is None else _counted(train, plain, *arguments)
    prepared = []
    history, after = _counted(train, lambda model: prepared.append(model) or prepare(model), *arguments)
    assert len(history) > 1 and worst_error(history, expected) <= tolerance, worst_error(history, expected)
    assert after.matmuls > before.matmuls
    for given in prepared if is_captured else ():
        for model in [given] if isinstance(given, nn.Module) else [stage.submod for stage in local_stages(given)]:
            assert_captured(model)
    return after.ops - before.ops
