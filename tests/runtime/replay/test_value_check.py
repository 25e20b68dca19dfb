"""What cannot be rewound may send a replay another way. Every save has the right shape, and its values differ."""

import copy
import functools
import itertools
import operator
import queue
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import recut
from tests.backend.test_faults import batch, jitter
from tests.generated.crossing import exchange, one_rank
from tests.runtime.paths import PATHS, around, assert_matches, one_step, set_up
from tests.runtime.replay.doubles import Garbage, from_the_start, in_any_order, last_bits, scaled_out_of_sight
from tests.support import Residual, Stack, worst_error

SETTINGS = {"scale": 1.0, "curved": False, "calls": 0}


def changed():
    return mock.patch.dict(SETTINGS, scale=3.0, curved=True)


# A block's function, and a context that holds for forward alone.
CHANGES = {
    "number": (lambda _, hidden, x: hidden * SETTINGS["scale"], changed),
    "branch": (lambda _, hidden, x: hidden.sin() if SETTINGS["curved"] else hidden.cos(), changed),
    "skipped step": (lambda _, hidden, x: hidden + hidden if SETTINGS["curved"] else hidden, changed),
    "added step": (lambda _, hidden, x: hidden if SETTINGS["curved"] else hidden + hidden, changed),
}


@pytest.mark.parametrize(
    ("path", "change"),
    [*itertools.product(["eager", "reentrant", "chunk"], CHANGES), ("breaks", "number"), ("breaks", "branch")],
)
def test_a_global_that_changes_before_backward_is_refused(path, change):
    function, context = CHANGES[change]
    model = set_up(around(function), path)
    with context():
        loss = model(batch())
    with pytest.raises(recut.ReplayError, match=r"blocks\.\d differs from its forward"):
        loss.backward()


def test_a_last_step_that_a_reentrant_replay_skips_is_refused():
    region = recut.recompute(lambda x: x.sin() * 2 if SETTINGS["curved"] else x.sin(), reentrant=True)
    with changed():
        loss = region(batch().requires_grad_()).sum()
    with pytest.raises(recut.ReplayError, match=r"float32 tensor of shape \(256, 16\) is off by 50\.0%"):
        loss.backward()


def test_a_cached_parametrization_is_refused():
    model = set_up(around(lambda block, hidden, x: hidden * block.up(x)), "eager")
    parametrize.register_parametrization(model.blocks[0].up, "weight", nn.Tanh())
    with parametrize.cached():
        loss = model(batch())
    with pytest.raises(recut.ReplayError, match="differs from its forward"):
        loss.backward()


@pytest.mark.parametrize("path", ["eager", "reentrant"])
def test_an_iterator_is_refused_and_the_advice_works(path):
    def with_iterators(module):
        for block in module.blocks:
            block.scales = iter([1.0, 2.0, 3.0])
        one_step(module)

    with pytest.raises(recut.ReplayError, match=r"blocks\.1 differs from its forward.*an iterator.*recut\.effect"):
        with_iterators(set_up(around(lambda block, hidden, x: hidden * next(block.scales)), path))
    assert_matches(around(lambda block, hidden, x: hidden * recut.effect(next)(block.scales)), with_iterators, path)


@pytest.mark.parametrize("path", ["eager", "reentrant", "breaks"])
def test_harmless_differences_are_let_through(path):
    def sloppy(block, hidden, x):
        SETTINGS["calls"] += 1
        if SETTINGS["calls"] <= 2 and not torch.compiler.is_compiling():
            assert hidden.mean() < 9 and not hidden.isnan().any() and hidden.new_zeros(1) == 0
        return hidden * (1 + 1e-8 * SETTINGS["calls"] if path != "breaks" else 1)

    def train(module):
        SETTINGS["calls"] = 0
        one_step(module)

    assert_matches(around(sloppy), train, path)


TABLES = {}
READS = {
    "by a differentiable op": lambda _, hidden, x: hidden * TABLES["scale"],
    "by another op first": lambda _, hidden, x: hidden[:, TABLES["scale"].argsort()] * (TABLES["scale"] + 1),
    "through a view": lambda _, hidden, x: hidden + TABLES["scale"][None],
}
REPLACEMENTS = {
    "new": lambda: [torch.rand(64), torch.rand(64)],
    "rows of one tensor": lambda: torch.rand(2, 64).unbind(),
    "large": lambda: [torch.rand(1 << 17)[:64] for _ in range(2)],
    "with a graph": lambda: [torch.rand(64, requires_grad=True) * 2 for _ in range(2)],
}


@pytest.mark.parametrize(
    ("path", "read", "replacement"),
    [
        *itertools.product(["eager", "reentrant", "chunk", "breaks"], READS, ["new"]),
        *itertools.product(["eager"], ["through a view"], REPLACEMENTS),
    ],
)
def test_a_tensor_that_is_replaced_inside_a_global_is_refused(path, read, replacement):
    model, tables = set_up(around(READS[read]), path), list(REPLACEMENTS[replacement]())
    TABLES["scale"] = tables.pop()
    loss = model(batch())
    TABLES["scale"] = tables.pop()
    with pytest.raises(recut.ReplayError, match=r"blocks\.\d differs from its forward: a torch\.float32 tensor"):
        loss.backward()


@pytest.mark.parametrize("path", ["eager", "reentrant", "chunk"])
def test_an_equal_tensor_may_take_its_place_and_a_region_may_make_its_own(path):
    def function(block, hidden, x):
        block.made = torch.from_numpy(numpy.full(1 << 16, 2.0))
        return hidden * TABLES["scale"] * torch.tensor(3.0) * block.made[:64].float()

    def train(module):
        losses = []
        for seed in (1, 2):
            TABLES["scale"] = torch.linspace(0, 1, 64)
            losses.append(module(batch(seed=seed)))
        sum(losses).backward()

    assert_matches(around(function), train, path)


def assert_refused(model, change, x=None, match="differs from its forward"):
    loss = model(batch() if x is None else x)
    change()
    with pytest.raises(recut.ReplayError, match=match):
        loss.backward()


def scale_by(size):
    return lambda: TABLES.update(size=size)


every_wrapper = pytest.mark.parametrize("path", ["eager", "reentrant", "chunk", "budget"])
SOURCES = {
    "a NumPy generator": lambda: torch.from_numpy(TABLES["generator"].random(64, dtype="float32")),
    "a queue": lambda: TABLES["queue"].get(),
    "a new tensor": lambda: torch.tensor(1.0 + TABLES["size"]),
    "a parameter": lambda: TABLES["weights"][TABLES["size"]],
}


@every_wrapper
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("is_last", [False, True])
def test_any_state_in_a_global_container_is_refused(path, source, is_last):
    class Block(Residual):
        def forward(self, x):
            hidden = self.up(x).tanh()
            return x + (hidden * SOURCES[source]())[:, :16] if is_last else self.down(hidden * SOURCES[source]())

    TABLES.update(size=0, generator=numpy.random.default_rng(0), queue=queue.SimpleQueue())
    TABLES["weights"] = [nn.Parameter(torch.rand(64)) for _ in range(2)]
    for _ in range(8):
        TABLES["queue"].put(torch.rand(64))
    assert_refused(set_up(Stack(Block, count=2), path), scale_by(1), match="differs from its forward|uses a parameter")


@every_wrapper
def test_another_of_the_blocks_own_weights_is_refused(path):
    class Block(Residual):
        def __init__(self):
            super().__init__()
            self.experts = nn.Parameter(torch.randn(2, 16, 16))

        def forward(self, x):
            return super().forward(x) @ self.experts[TABLES["size"]]

    TABLES["size"] = 0
    assert_refused(set_up(Stack(Block, count=2), path), scale_by(1))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ["table", "up.bias"])
def test_a_write_through_data_is_refused(path, name):
    model = around(lambda block, hidden, x: hidden + block.table[:256], table=torch.zeros(2048, 64))
    assert_refused(set_up(model, path), lambda: operator.attrgetter(name)(model.blocks[0]).data.add_(1))


@pytest.mark.parametrize("path", ["breaks", "other_backend"])
def test_an_integer_in_compiled_code_is_refused(path):
    TABLES["size"] = 0
    assert_refused(set_up(around(lambda _, hidden, x: hidden + TABLES["size"]), path), scale_by(1))


@every_wrapper
def test_a_kernel_that_pytorch_does_not_see_is_refused(path):
    TABLES["size"] = 0
    model = set_up(around(lambda _, hidden, x: scaled_out_of_sight(hidden, TABLES)), path)
    assert_refused(model, scale_by(0.01))


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_a_norm_after_such_a_kernel_hides_no_change_of_scale(norm):
    TABLES["size"] = 0
    model = set_up(around(lambda _, hidden, x: norm(scaled_out_of_sight(hidden, TABLES), [64], eps=0.0)), "eager")
    assert_refused(model, scale_by(1))


def test_indices_that_move_by_one_are_refused_beside_a_noisy_kernel():
    class Block(Residual):
        def forward(self, x):
            return self.down(last_bits(self.up(x)))[torch.arange(len(x)).roll(TABLES["size"])]

    TABLES["size"] = 0
    assert_refused(set_up(Stack(Block, count=2), "eager"), scale_by(1))


@pytest.mark.parametrize("path", ["breaks", "other_backend"])
def test_a_custom_operator_at_the_end_of_a_graph_hides_no_change(path):
    class Block(Residual):
        def forward(self, x):
            return x + jitter(self.down((self.up(x) + TABLES["size"]).tanh()))

    TABLES["size"] = 0
    assert_refused(set_up(Stack(Block, count=2), path), scale_by(1))


def test_a_change_that_a_recorded_sort_hides_is_refused_by_a_reentrant_wrapper():
    TABLES["size"] = 0
    model = set_up(around(lambda _, hidden, x: (hidden * (1 + TABLES["size"])).sort().values), "reentrant")
    assert_refused(model, scale_by(1))


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 0.002), (torch.float16, 0.02), (torch.bfloat16, 0.1)])
@every_wrapper
def test_the_smallest_changes_that_each_precision_shows(path, dtype, size):
    TABLES["size"] = 0
    model = set_up(around(lambda _, hidden, x: hidden * (1 + TABLES["size"])).to(dtype), path)
    assert_refused(model, scale_by(size), batch().to(dtype))


def test_a_change_in_one_row_is_refused():
    TABLES["rows"] = torch.ones(256, 1)
    model = set_up(around(lambda _, hidden, x: hidden * TABLES["rows"]), "eager")
    assert_refused(model, lambda: TABLES["rows"].data[77].mul_(2))


NOISY = {
    "before a softmax": lambda _, hidden, x: (8 * last_bits(hidden)).softmax(-1),
    "atomic sums": lambda _, hidden, x: in_any_order(hidden[:, None, :32].expand(-1, 64, -1) * hidden[..., None]),
    "a mean near zero": lambda _, hidden, x: hidden * last_bits(hidden - hidden.mean()).mean().cos(),
    "a sign": lambda _, hidden, x: last_bits(hidden).relu(),
}


@every_wrapper
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kernel", NOISY)
@from_the_start()
def test_kernels_that_are_not_deterministic_are_let_through(path, dtype, kernel):
    model = around(NOISY[kernel]).to(dtype)
    reference = copy.deepcopy(model)
    for module in (reference, set_up(model, path)):
        for seed in range(8):
            module(batch(seed=seed).to(dtype)).backward()
    assert worst_error(model, reference) < (1e-4 if dtype is torch.float32 else 0.2)


def padded_experts(block, hidden, x):
    """Only the first 100 rows belong to an expert, and the rest of each result is uninitialised."""
    weights, offsets = block.up.weight.repeat(2, 1, 4), torch.tensor([40, 100], dtype=torch.int32)
    rows = hidden.detach()  # or the gradient of the other rows would be uninitialised too
    rows = (F.grouped_mm(rows, weights, offs=offsets) * (1 + TABLES["size"])).tanh()
    rows = F.grouped_mm(rows, weights, offs=offsets).sin()
    return hidden + F.pad(rows[:100], (0, 0, 0, 156))


def partly_filled(block, hidden, x):
    buffer = torch.empty_like(hidden)
    buffer[:100] = hidden[:100] * (1 + TABLES["size"])
    return hidden + F.pad(buffer.sin()[:100], (0, 0, 0, 156))


def partly_received(block, hidden, x):
    buffer = torch.empty_like(hidden)
    dist.all_to_all_single(buffer[:100], hidden.detach()[:100] * (1 + TABLES["size"]))
    return hidden + F.pad((buffer + hidden).sin()[:100], (0, 0, 0, 156))


def padding_sent(block, hidden, x):
    sent = torch.empty_like(hidden)
    sent[:100] = hidden[:100] * (1 + TABLES["size"])
    return hidden + F.pad(exchange(sent).sin()[:100], (0, 0, 0, 156))


def padding_times_a_frozen_weight(block, hidden, x):
    buffer = hidden.new_empty(hidden.shape)
    buffer[:100] = hidden[:100] * (1 + TABLES["size"])
    return hidden + F.pad((buffer @ torch.eye(64)).sin()[:100], (0, 0, 0, 156))


def resized(block, hidden, x):
    buffer = hidden.new_zeros(1).resize_(hidden.shape)
    buffer[:100] = hidden[:100] * (1 + TABLES["size"])
    return hidden + F.pad(buffer.sin()[:100], (0, 0, 0, 156))


@torch.library.custom_op("value_check::with_workspace", mutates_args=())
def with_workspace(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.clone(), torch.from_numpy(numpy.random.default_rng().random(x.shape, dtype="float32"))


with_workspace.register_autograd(
    lambda ctx, grad, _: grad, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*output)
)
recut.declare_op("value_check::with_workspace", results="value")


def saving_a_workspace(block, hidden, x):
    return with_workspace(hidden * (1 + TABLES["size"]))[0]


@every_wrapper
@pytest.mark.parametrize(
    "function",
    [
        padded_experts,
        partly_filled,
        partly_received,
        padding_sent,
        padding_times_a_frozen_weight,
        resized,
        saving_a_workspace,
    ],
)
def test_uninitialised_memory_is_let_through_and_hides_no_change(path, function):
    def train(module):
        with Garbage():
            one_step(module)

    TABLES["size"] = 0
    with one_rank():
        assert_matches(around(function), train, path)
        with Garbage():
            assert_refused(set_up(around(function), path), scale_by(1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_region_may_return_rows_that_it_never_filled(reentrant):
    def padded(x):
        buffer = x.new_empty(2 * len(x), 16)
        buffer[: len(x)] = x
        return buffer.sin()

    x = batch().requires_grad_()
    with Garbage():
        recut.recompute(padded, reentrant=reentrant)(x)[: len(x)].sum().backward()
    torch.testing.assert_close(x.grad, x.detach().cos())


VIEWS = {
    "conjugate": lambda z: z[:, :16] * z[:, 16:].conj(),
    "negative": lambda z: z * z.conj().imag,
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_lazy_view_of_complex_numbers_can_be_saved(view):
    def function(block, hidden, x):
        return VIEWS[view](torch.view_as_complex(hidden.view(-1, 32, 2))).real.repeat(1, 4)[:, :64]

    assert_matches(around(function), one_step, "eager")


def test_a_change_is_refused_however_small_the_values_are():
    TABLES["size"] = 0
    region = recut.recompute(lambda x: (x * (1 + TABLES["size"])).sin().sum())
    assert_refused(region, scale_by(1), 1e-7 * batch().requires_grad_())


def test_selective_checkpointing_sees_nothing_of_the_check():
    def twice(x):
        hidden = x.sin()
        return (hidden.cos() * hidden.sin()).sum()

    x, contexts = (
        batch().requires_grad_(),
        functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]),
    )
    with mock.patch("torch.cuda.is_initialized", return_value=True):  # which makes it ask whether a tensor is pinned
        recut.checkpoint(twice, x, context_fn=contexts).backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(twice(x), x)[0])


@pytest.mark.parametrize("path", ["eager", "reentrant"])
def test_an_overflow_in_both_passes_is_let_through(path):
    model = set_up(around(lambda _, hidden, x: (1e3 * hidden).exp() - (1e3 * hidden).exp()), path)
    one_step(model)
    assert model.blocks[0].up.weight.grad.isnan().any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_hook_may_round_the_inputs(dtype):
    model = set_up(around(lambda _, hidden, x: hidden.sin()), "eager")
    reference = copy.deepcopy(model)
    one_step(reference)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.to(dtype), torch.Tensor.float):
        one_step(model)
    assert 0 < worst_error(model, reference) < 0.1


def test_no_optimizer_that_steps_in_backward_gets_the_gradient():
    TABLES["size"], stepped = 0, []
    model = set_up(around(lambda _, hidden, x: hidden * (1 + TABLES["size"])), "eager")
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(stepped.append)
    assert_refused(model, scale_by(1))
    assert not stepped


@pytest.mark.parametrize("path", ["eager", "reentrant"])
def test_ddp_goes_on_after_a_refusal(path):
    TABLES["size"] = 0
    model = around(lambda _, hidden, x: hidden * (1 + TABLES["size"]))
    reference = copy.deepcopy(model)
    with one_rank():
        parallel = nn.parallel.DistributedDataParallel(set_up(model, path))
        assert_refused(parallel, scale_by(1))
        model.zero_grad()
        one_step(parallel)
    one_step(reference)
    assert worst_error(model, reference) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_during_a_capture_a_kernel_asserts_it(dtype):
    TABLES["size"] = 0
    model = set_up(around(lambda _, hidden, x: last_bits(hidden) * (1 + TABLES["size"])).to(dtype), "eager")
    with mock.patch("recut.runtime.replay.value_check.is_capturing", return_value=True):
        model(batch().to(dtype)).backward()
        loss = model(batch().to(dtype))
        TABLES["size"] = -3
        with pytest.raises(AssertionError, match=r"blocks\.1 differs from its forward"):
            loss.backward()
