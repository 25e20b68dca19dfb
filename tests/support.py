"""What the tests share: small models, a step, and a comparison with no recompute."""

import collections
import copy
import re
from pathlib import Path

import torch
from torch import nn

from benchmarks.model import LanguageModel, Shape
from recut.compat.modes import ObserverMode
from recut.compat.nodes import op_name
from recut.passes.loops.program import Part, decode_program

ROOT = Path(__file__).parent.parent
TINY = Shape(blocks=3, width=32, heads=2, experts=4, top_k=2, vocab=64, batch=2, seq=32)
POLICIES = {
    "per_block": {"policy": "per_block"},
    "chunk": {"policy": "chunk"},
    "selected_blocks": {"policy": "selected_blocks", "blocks": [1]},
    "attention": {"policy": "attention"},
    "moe_expert": {"policy": "moe_expert"},
    "unpermute": {"policy": "unpermute"},
}
# The two ways in which one graph comes to replay: a region, and the lowest budget.
PATHS = {"region": {"policy": "per_block"}, "budget": {"budget": "min"}}


def routed(shape=TINY, group=None, seed=1):
    """The reference model and a batch."""
    torch.manual_seed(0)
    model = LanguageModel(shape, group)
    tokens = torch.randint(shape.vocab, (2, shape.batch, shape.seq), generator=torch.Generator().manual_seed(seed))
    return model, tuple(part.clone() for part in tokens)


class Stack(nn.Module):
    """Blocks in a list, and a scalar loss."""

    def __init__(self, make, count=3):
        super().__init__()
        self.blocks = nn.ModuleList(make() for _ in range(count))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.float().square().mean()


class Residual(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Count(ObserverMode):
    """Counts the operators that really run, by name."""

    def __init__(self):
        super().__init__()
        self.ops, self._looped = collections.Counter(), 0

    def handle(self, op, args, kwargs):
        self.ops[op_name(op).partition("::")[2]] += 1
        if op_name(op) == "recut::tiled":  # each of a loop's products counts once, however many tiles there are
            loop = decode_program(args[1])
            self._looped += len(re.findall(r"mm\b|add_product", loop.body)) + sum(
                it.part is Part.PRODUCT for it in loop.results
            )
        return op(*args, **kwargs)

    @property
    def matmuls(self):
        plain = sum(count for name, count in self.ops.items() if name.endswith("mm") or "grouped_mm" in name)
        return plain + self._looped


def compiled(model, options=None, compiler="eager", **settings):
    settings.setdefault("fullgraph", True)
    return torch.compile(model, backend="recut", options={"compiler": compiler, **(options or {})}, **settings)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def worst_error(model, reference):
    """The worst parameter's relative gradient error."""
    errors = [0.0]
    for (name, got), expected in zip(gradients(model).items(), gradients(reference).values(), strict=True):
        assert (got is None) == (expected is None), name
        if got is not None:
            errors.append(((got - expected).float().norm() / expected.float().norm().clamp(min=1e-6)).item())
    return max(errors, key=lambda error: error if error == error else float("inf"))


def assert_same_where_finite(got, expected, tolerance=1e-4):
    """Two gradients are infinite or NaN in the same places, and close in the others."""
    is_finite = expected.isfinite()
    assert torch.equal(got.isfinite(), is_finite)
    assert (got - expected)[is_finite].norm() <= tolerance * expected[is_finite].norm()


def assert_same_step(call, model, reference, inputs, scale=1):
    losses = []
    for run, module in ((call, model), (reference, reference)):
        module.zero_grad()
        losses.append(run(*inputs))
        (scale * losses[-1]).backward()
    torch.testing.assert_close(*losses, equal_nan=True)
    for weight, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same_where_finite(weight.grad, expected.grad)


def assert_matches(model, train, options, compiler="eager", tolerance=1e-5, reference_compiler=None, **settings):
    """Runs `train(call, module)` on a copy with no recompute, then on the model; gradients and buffers must agree.

    The reference is uncompiled, unless a stock backend is named. Returns it.
    """
    reference = copy.deepcopy(model)
    torch.manual_seed(7)
    train(torch.compile(reference, backend=reference_compiler) if reference_compiler else reference, reference)
    state = torch.get_rng_state()
    torch.manual_seed(7)
    train(compiled(model, options, compiler, **settings), model)
    assert worst_error(model, reference) <= tolerance
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))
    assert torch.equal(torch.get_rng_state(), state)
    return reference


def one_step(*inputs):
    return lambda call, module: call(*inputs).backward()


def saved_bytes(call, *inputs, skip=(), **keywords):
    """The bytes that autograd holds for backward, by storage, leaving out the tensors in `skip`; and the result."""
    resident = {
        tensor.untyped_storage().data_ptr()
        for tensor in (*skip, *inputs, *keywords.values())
        if torch.is_tensor(tensor)
    }
    result = call(*inputs, **keywords)
    worklist, seen, storages = [getattr(result, "loss", result).grad_fn], set(), {}
    while worklist:
        if (node := worklist.pop()) is not None and node not in seen:
            seen.add(node)
            worklist += [following for following, _ in node.next_functions]
            for tensor in getattr(node, "saved_tensors", ()):
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(size for address, size in storages.items() if address not in resident), result
