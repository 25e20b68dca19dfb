"""State that comes with a call: caches of which each layer has a slot, and attributes on tensors."""

import copy
import gc
import weakref

import numpy
import pytest
import torch
from torch import nn

import recut
from tests.backend.test_faults import batch
from tests.runtime.paths import assert_matches, set_up
from tests.support import Residual, Stack

paths = pytest.mark.parametrize("path", ["eager", "reentrant", "chunk", "budget"])
LAYERS = 3
sizes = pytest.mark.parametrize("rows", [1, 2048], ids=["small", "large"])


class Layer(Residual):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def forward(self, x, shared):
        return x + self.down(self.use(self.index, self.up(x), shared).tanh())


class Model(Stack):
    """Hands one object to every layer, whose hidden values go through `use(index, hidden, shared)`."""

    def __init__(self, use):
        super().__init__(lambda: Layer(use), LAYERS)
        for index, block in enumerate(self.blocks):
            block.index = index

    def forward(self, x, shared):
        for block in self.blocks:
            x = block(x, shared)
        return x.square().mean()


class Cache:
    def __init__(self, slots):
        self.slots = slots

    def __getitem__(self, index):
        return self.slots[index]


# Each makes a cache from a tensor that has a slot for each layer.
CACHES = {
    "object": lambda slots: Cache([slot.clone() for slot in slots]),
    "list": lambda slots: [slot.clone() for slot in slots],
    "tuple": lambda slots: tuple(slot.clone() for slot in slots),
    "one tensor": lambda slots: slots,
    "one tensor in an object": Cache,
}


def fills(index, hidden, cache):
    cache[index][0].copy_(hidden.detach().mean(0))
    return hidden


def fills_with_a_graph(index, hidden, cache):
    return hidden + cache[index][0].copy_(hidden.mean(0))


def updates(index, hidden, cache):
    return hidden * cache[index].add_(hidden.detach().mean(0))[0].clone()


def only_reads_in_the_middle(index, hidden, cache):
    return hidden + cache[0][0].expand_as(hidden) if index == 1 else updates(index, hidden, cache)


def ignores_it_at_first(index, hidden, cache):
    return updates(index, hidden, cache) if index else hidden


def assert_cache_matches(path, use, make, rows):
    def train(module):
        for step in range(3):
            cache = make(torch.rand(LAYERS, rows, 64))
            module(batch(seed=step), cache).backward()
            contents.append([cache[index].detach().clone() for index in range(LAYERS)])

    contents = []
    assert_matches(Model(use), train, path)
    torch.testing.assert_close(contents[3:], contents[:3])


@paths
@sizes
@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("use", [fills, fills_with_a_graph, updates, only_reads_in_the_middle, ignores_it_at_first])
def test_another_layers_slot_does_not_stop_a_replay(path, use, kind, rows):
    assert_cache_matches(path, use, CACHES[kind], rows)


@paths
@pytest.mark.parametrize("kind", ["object", "tuple", "one tensor"])
def test_a_cache_keeps_the_graph_that_forward_gave_it(path, kind):
    def train(module):
        cache = CACHES[kind](torch.rand(LAYERS, 1, 64))
        module(batch(), cache).backward(retain_graph=True)
        sum(cache[index].square().sum() for index in range(LAYERS)).backward()

    assert_matches(
        Model(lambda index, hidden, cache: fills_with_a_graph(index, hidden * cache[index].clone(), cache)), train, path
    )


@pytest.mark.parametrize("path", ["breaks", "other_backend"])
@pytest.mark.parametrize("use", [fills, updates, only_reads_in_the_middle])
def test_nor_in_a_compiled_block(path, use):
    assert_cache_matches(path, use, CACHES["object"], 1)


@pytest.mark.slow
def test_a_slot_that_a_fused_kernel_updates_is_updated_once():
    def train(module):
        module(batch(), cache := CACHES["object"](torch.ones(LAYERS, 1, 64))).backward()
        return cache.slots, [weight.grad for weight in module.parameters()]

    model = Model(lambda index, hidden, cache: hidden * cache[index].mul_(2).clone())
    expected = train(copy.deepcopy(model))
    for block in recut.apply(model, policy="per_block").blocks:
        block.compile()
    torch.testing.assert_close(train(model), expected)


@paths
@pytest.mark.parametrize("kind", ["object", "list", "one tensor in an object"])
def test_a_small_slot_that_a_later_layer_updates_is_read_as_it_was(path, kind):
    def reads_the_last(index, hidden, cache):
        return updates(index, hidden + cache[LAYERS - 1][0], cache)

    assert_cache_matches(path, reads_the_last, CACHES[kind], 1)


@paths
@pytest.mark.parametrize("read", [lambda slot: slot.mean(0), lambda slot: slot[0]], ids=["whole", "in part"])
def test_a_large_slot_that_changes_after_it_was_read_is_refused(path, read):
    model = set_up(Model(lambda index, hidden, cache: hidden + read(cache[index])), path)
    loss = model(batch(), cache := CACHES["object"](torch.rand(LAYERS, 2048, 64)))
    cache[1].add_(1)
    with pytest.raises(recut.ReplayError, match=r"blocks\.1"):
        loss.backward()


def test_only_the_slots_that_a_layer_reads_are_copied():
    model = set_up(Model(lambda index, hidden, cache: hidden + cache[index][0]), "eager")
    copies = []
    for count in (LAYERS, 10 * LAYERS):
        cache = CACHES["object"](torch.rand(count, 1, 64))
        with torch.profiler.profile() as profile:
            model(batch(), cache).backward()
        copies.append(sum(event.name == "aten::clone" for event in profile.events()))
    assert copies[0] == copies[1]


class Marked(torch.Tensor):
    pass


CARRIERS = {
    "plain": lambda module: torch.ones(64),
    "leaf": lambda module: torch.ones(64, requires_grad=True),
    "with a graph": lambda module: module.blocks[0].up.bias.cos(),
    "subclass": lambda module: torch.ones(64).as_subclass(Marked),
    "parameter": lambda module: nn.Parameter(torch.ones(64)),
}


def counts(index, hidden, carrier):
    carrier.count = getattr(carrier, "count", 0) + 1
    return hidden * carrier.count


def shares_indices(index, hidden, carrier):
    shared = vars(carrier).setdefault("shared", {})
    if index != 1:
        shared["order"] = hidden.sum(1).argsort()
    return hidden + hidden[shared["order"]]


def collects_activations(index, hidden, carrier):
    vars(carrier).setdefault("earlier", []).append(hidden)
    return sum(carrier.earlier)


@paths
@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("use", [counts, shares_indices, collects_activations])
def test_state_on_a_tensor_argument(path, use, carrier):
    def train(module):
        tensor = CARRIERS[carrier](module)
        (module(batch(), tensor) + module(batch(seed=2), tensor)).backward()
        left.append({name: copy.copy(value) for name, value in vars(tensor).items()})

    left = []
    assert_matches(
        Model(lambda index, hidden, tensor: use(index, hidden, tensor) + tensor.mean().as_subclass(torch.Tensor)),
        train,
        path,
    )
    torch.testing.assert_close(*left)


class Forwarding(Residual):
    def forward(self, x):
        result = super().forward(x * getattr(x, "depth", 1) + getattr(x, "previous", 0))
        result.depth, result.previous = getattr(x, "depth", 1) + 1, result.sin()
        return result


@paths
def test_state_that_each_block_hangs_on_its_result(path):
    assert_matches(Stack(Forwarding), lambda module: module(batch()).backward(), path)


def test_an_argument_with_state_and_a_graph_is_not_kept_alive():
    model = set_up(Model(counts), "eager")
    loss = model(batch(), carrier := CARRIERS["with a graph"](model))
    reference = weakref.ref(carrier)
    del carrier
    gc.collect()
    assert reference() is None
    loss.backward()


class Weight(nn.Parameter):
    pass


class SeenWeight(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


SUBCLASSES = {
    "frozen": lambda values: Weight(values, False),
    "trained": Weight,
    "with a torch function": lambda values: SeenWeight(values, False),
    "tensor": lambda values: values.as_subclass(Marked),
}
ALIASES = {"data": lambda scale: scale.data, "detach": lambda scale: scale.detach(), "view": lambda scale: scale[:]}


class Scaled(Residual):
    def forward(self, x):
        return super().forward(x) * self.alias(self.scale).as_subclass(torch.Tensor)


@paths
@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("subclass", SUBCLASSES)
def test_an_alias_of_a_subclass_that_holds_its_own_data(path, subclass, alias):
    def train(module):
        for block in module.blocks:
            block.scale, block.alias = SUBCLASSES[subclass](torch.rand(16)), ALIASES[alias]
        for _ in range(2):
            module(batch()).backward()

    assert_matches(Stack(Scaled), train, path)


class Moving(Residual):
    """Its first call moves a tensor from its weight to itself, as a layer with 8-bit weights does."""

    def forward(self, x):
        if self.weight.scale is not None:
            self.scale, self.weight.scale = self.weight.scale, None
        return super().forward(x * self.scale)


@paths
@pytest.mark.parametrize("kind", [nn.Parameter, Weight, SeenWeight])
def test_state_on_a_weight_is_rewound_with_its_modules(path, kind):
    def train(module):
        for block in module.blocks:
            block.weight = kind(torch.ones(1), False)
            block.weight.scale = torch.rand(16)
        module(batch()).backward()
        assert all(block.weight.scale is None for block in module.blocks)

    assert_matches(Stack(Moving), train, path)


both_wrappers = pytest.mark.parametrize("reentrant", [False, True])


@both_wrappers
@pytest.mark.parametrize("written", [0, 1], ids=["its own", "another"])
def test_a_write_to_a_small_slice_of_an_argument_does_not_reach_the_replay(reentrant, written):
    weight, slices = torch.randn(8, requires_grad=True), torch.randn(2, 4096, 8)
    expected = torch.autograd.grad((slices[0] + weight).tanh()[1000:1008].sum(), weight)[0]
    result = recut.recompute(lambda x: (x + weight).tanh(), reentrant=reentrant)(slices[0])
    slices[written, 1001:1004] = 0
    result[1000:1008].sum().backward()
    torch.testing.assert_close(weight.grad, expected)


@both_wrappers
def test_a_write_to_a_few_rows_of_a_large_slice_is_refused(reentrant):
    weight, slices = torch.randn(8, requires_grad=True), torch.randn(2, 1 << 16, 8)
    result = recut.recompute(lambda x: (x + weight).tanh(), reentrant=reentrant)(slices[0])
    slices[0, 1001] = 0
    with pytest.raises(recut.ReplayError, match="modified in place"):
        result.sum().backward()


@both_wrappers
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_batch_may_lie_in_read_only_memory(reentrant, tmp_path):
    numpy.save(tmp_path / "rows.npy", numpy.ones((4, 8), "float32"))
    rows, weight = (
        torch.from_numpy(numpy.load(tmp_path / "rows.npy", mmap_mode="r")[1:3]),
        torch.zeros(8).requires_grad_(),
    )
    region = recut.recompute(lambda batch: (batch["rows"] + weight).sin(), reentrant=reentrant)
    region({"rows": rows}).sum().backward()
    torch.testing.assert_close(weight.grad, rows.cos().sum(0))


@both_wrappers
def test_a_cache_may_hold_a_buffer_and_a_view_of_it(reentrant):
    def fill_and_read(x, cache):
        cache["buffer"][0] = (x * weight).sin()
        return (cache["keys"] * weight).sin()

    weight, x, gradients = torch.randn(8, requires_grad=True), torch.randn(8), []
    for function in (fill_and_read, recut.recompute(fill_and_read, reentrant=reentrant)):
        buffer = torch.zeros(2, 8)
        gradients += torch.autograd.grad(function(x, {"buffer": buffer, "keys": buffer[0]}).sum(), weight)
    torch.testing.assert_close(*gradients)
