"""The ways in which a wrapper comes to replay a block, and a comparison with no recompute."""

import copy

import pytest
import torch

import recut
from recut.compat.aliases import tree_leaves
from recut.compat.modes import ObserverMode
from tests.backend.test_faults import batch
from tests.support import Residual, Stack, worst_error

# Each path's options for recut.apply, and the backend that compiles its blocks, with a graph break inside each.
PATHS = {
    "eager": ({"policy": "per_block", "capture": False}, None),
    "reentrant": ({"policy": "per_block", "reentrant": True}, None),
    "chunk": ({"policy": "chunk"}, None),
    "budget": ({"budget": "min", "capture": False}, None),
    "breaks": ({"policy": "per_block"}, "recut"),
    "other_backend": ({"policy": "per_block"}, "aot_eager"),
}
# The defaults: each block runs as a graph if it can, and otherwise in a wrapper.
CAPTURED = {"captured": ({"policy": "per_block"}, None), "captured_budget": ({"budget": "min"}, None)}
every_wrapper = pytest.mark.parametrize("path", PATHS)
every_path = pytest.mark.parametrize("path", [*PATHS, "captured"])


def breaks(module, args, result):
    torch._dynamo.graph_break()


def compile_blocks(model, backend="recut", compiler="eager", broken=True):
    for block in model.blocks:
        if broken:
            getattr(block, "attention", getattr(block, "up", None)).register_forward_hook(breaks)
        block.compile(backend=backend, options={"compiler": compiler} if backend == "recut" else None)
    return model


def set_up(model, path, compiler="eager"):
    options, backend = (PATHS | CAPTURED)[path]
    recut.apply(model, **options)
    return compile_blocks(model, backend, compiler) if backend else model


def assert_same(model, reference, tolerance=1e-5):
    assert worst_error(model, reference) <= tolerance
    torch.testing.assert_close(list(model.buffers()), list(reference.buffers()))


def assert_matches(model, train, path, compiler="eager", tolerance=1e-5):
    """Runs `train(module)` on a copy with no recompute, then on the model. Returns the copy."""
    reference = copy.deepcopy(model)
    torch.manual_seed(7)
    train(reference)
    state = torch.get_rng_state()
    torch.manual_seed(7)
    train(set_up(model, path, compiler))
    assert_same(model, reference, tolerance)
    assert torch.equal(torch.get_rng_state(), state)
    return reference


def held_bytes(call):
    """The bytes of the tensors that a call makes and that are still alive when it returns, and its result."""
    from torch.multiprocessing.reductions import StorageWeakRef

    made = {}

    class Count(ObserverMode):
        def handle(self, op, args, kwargs):
            result = op(*args, **kwargs)
            given = {x.untyped_storage()._cdata for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                if (storage := tensor.untyped_storage())._cdata not in given:
                    made[StorageWeakRef(storage)] = storage.nbytes()
            return result

    with Count():
        result = call()
    return sum(size for storage, size in made.items() if not storage.expired()), result


class Around(Residual):
    """A block whose hidden values go through `function(block, hidden, x)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        vars(self).update(copy.deepcopy(attributes))

    def forward(self, x):
        return x + self.down(self.function(self, self.up(x), x).tanh())


def around(function, **attributes):
    return Stack(lambda: Around(function, **attributes), count=2)


def one_step(module):
    module(batch()).backward()
