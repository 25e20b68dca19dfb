"""What a wrapper copies of the tensors that outlive it, and what it never writes back."""

import copy

import pytest
import torch
from torch.distributed import _symmetric_memory

import recut
from recut.compat.modes import without_dispatch_modes
from recut.compat.tensors import storage_key
from tests.backend.test_faults import batch
from tests.runtime.paths import around, assert_matches, assert_same, one_step, set_up

paths = pytest.mark.parametrize("path", ["eager", "reentrant", "chunk"])
ROWS = 4096
LEFT = []  # a buffer's values after each fill; a global, so that no replay rewinds it


def picks(block):
    """Four rows, one of them twice. Each call's overlap those of the call before."""
    block.calls += 1
    return torch.tensor([0, 1, 1, 7]) + block.calls


def a_slice(block, table, rows):
    picks(block)
    return table[block.calls : block.calls + 4].mul_(0.5).add_(rows)


def a_column(block, table, rows):
    return table[:, 3].add_(rows.mean())[:64]


def index_put(block, table, rows):
    at = picks(block)
    return table.index_put_((at,), rows, accumulate=True)[at + 1]


def index_copy(block, table, rows):
    at = picks(block)[2:]
    return table[at] + table.index_copy_(0, at, rows[:2]).index_select(0, at - 1)


def index_add_to_columns(block, table, rows):
    table.index_add_(-1, picks(block), rows.mean().expand(ROWS, 4))
    return table[5]


def scatter(block, table, rows):
    at = picks(block)[:, None].expand(4, 64)
    return table.scatter_add_(0, at, rows).gather(0, at + 1)


def an_index_that_changes_afterwards(block, table, rows):
    table.index_add_(0, at := picks(block), rows)
    return table[at.add_(1)]


def fp8(block, table, rows):
    table.view(torch.float8_e4m3fn)[picks(block)[2:], :64] = rows[:2].to(torch.float8_e4m3fn)
    return rows


PARTIAL = [
    a_slice,
    a_column,
    index_put,
    index_copy,
    index_add_to_columns,
    scatter,
    an_index_that_changes_afterwards,
    fp8,
]


def reads_all_first(block, table, rows):
    return table.sum(0) / 8 + a_slice(block, table, rows)


def reads_all_afterwards(block, table, rows):
    return index_put(block, table, rows) + table.sum(0) / 8


def reads_out_of_sight(block, table, rows):
    index_put(block, table, rows)
    out = torch.empty(64)
    with without_dispatch_modes():
        return out.copy_(table[:16].sum(0))


def a_mask(block, table, rows):
    table[table[:, 0] > 0.9] = rows[0]
    return table[:4]


def in_an_effect(block, table, rows):
    recut.effect(table.index_add_)(0, picks(block), rows)
    return rows


def writing(write):
    def function(block, hidden, x):
        return hidden * write(block, block.table, hidden.detach()[:4]).flatten()[:64].clone()

    return around(function, table=torch.rand(ROWS, 64), calls=0)


@paths
@pytest.mark.parametrize(
    "write", [*PARTIAL, reads_all_first, reads_all_afterwards, reads_out_of_sight, a_mask, in_an_effect]
)
def test_a_write_to_part_of_a_tensor_is_rewound_and_happens_once(path, write):
    def train(module):
        losses = [module(batch(8, seed)) for seed in range(3)]
        module.blocks[0].table[:16].mul_(2)
        for loss in losses:
            loss.backward()

    model = writing(write)
    reference = assert_matches(model, train, path)
    for got, expected in zip(model.blocks, reference.blocks, strict=True):
        torch.testing.assert_close(got.table, expected.table, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("write", PARTIAL)
def test_only_that_part_is_copied(write):
    model = set_up(writing(write), "eager")
    with torch.profiler.profile(profile_memory=True) as profile:
        model(batch(8)).backward()
    assert max(event.cpu_memory_usage for event in profile.events()) < model.blocks[0].table.nbytes / 4


def assigned(cache, rows):
    cache[:8] = rows


CACHE_WRITES = {
    "assigned": assigned,
    "at positions": lambda cache, rows: cache.index_copy_(0, torch.arange(8), rows),
    "at listed positions": lambda cache, rows: cache.__setitem__([3, 9], rows[:2]),
    "as an out argument": lambda cache, rows: torch.mul(rows, 2, out=cache[:8]),
    "through data": lambda cache, rows: cache.data[:8].copy_(rows),
}
CACHE_READS = {
    "none": lambda cache, hidden: hidden,
    "beside numbers": lambda cache, hidden: hidden * 2 / 3 + cache[:8],
    "beside a made tensor": lambda cache, hidden: hidden * torch.tensor(2.0) + cache[:8],
    "by an index": lambda cache, hidden: hidden * cache[torch.arange(8)],
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("read", CACHE_READS.values(), ids=CACHE_READS)
@pytest.mark.parametrize("write", CACHE_WRITES.values(), ids=CACHE_WRITES)
def test_a_cache_that_is_an_argument_is_not_copied_whole(write, read, reentrant):
    def region(x, cache):
        write(cache, x.detach())
        return read(cache, x.sin()).sin()

    x, cache = torch.randn(8, 64, requires_grad=True), torch.zeros(ROWS, 64)
    (expected,) = torch.autograd.grad(region(x, cache.clone()).sum(), x)
    with torch.profiler.profile(profile_memory=True) as profile:
        recut.checkpoint(region, x, cache, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, expected)
    assert max(event.cpu_memory_usage for event in profile.events()) < cache.nbytes / 4


@paths
def test_a_replay_that_writes_other_rows_leaves_no_trace(path):
    rows = iter(range(100))

    def logging(block, hidden, x):
        block.table[next(rows)] = 1
        return hidden

    one_step(model := set_up(around(logging, table=torch.zeros(ROWS, 64)), path))
    assert [block.table[:, 0].nonzero().tolist() for block in model.blocks] == [[[0]], [[1]]]


class Observed(torch.autograd.Function):
    """Saves a buffer, and counts in it each backward, as FP8 scaling records a gradient's largest value."""

    @staticmethod
    def forward(ctx, x, counts):
        ctx.save_for_backward(counts)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.saved_tensors[0][1] += 1
        return grad, None


FORWARD_WRITES = {
    "none": lambda counts: None,
    "in sight": lambda counts: counts[0].add_(1),
    "through data": lambda counts: counts.data[0].add_(1),
    "out of sight": lambda counts: counts.numpy()[:1].__iadd__(1),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("write", FORWARD_WRITES)
def test_a_backwards_write_to_a_saved_buffer_is_kept_or_refused(write, reentrant):
    def observing(block, hidden, x):
        FORWARD_WRITES[write](block.counts)
        return Observed.apply(hidden, block.counts)

    model = set_up(around(observing, counts=torch.zeros(2)), "reentrant" if reentrant else "eager")
    for step in (1, 2, 3):
        if reentrant and write != "none":
            with pytest.raises(recut.ReplayError, match="both its forward and its backward write"):
                one_step(model)
        else:
            one_step(model)
            assert model.blocks[0].counts.tolist() == [step * (write != "none"), step]


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scratch, fill):
        fill(scratch, x)
        ctx.save_for_backward(scratch)
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0][: len(grad)], None, None


def fill_out_of_sight(scratch, x):
    with without_dispatch_modes():
        scratch.data[: len(x)] = x


def with_scratch(fill, rows=8):
    """Two models: one whose blocks share a scratch buffer, and one whose calls each make their own."""
    torch.manual_seed(0)
    model = around(
        lambda it, h, x: Squared.apply(h, it.scratch if it.shares else it.scratch.clone(), fill), shares=False
    )
    scratch = torch.zeros(rows, 64)
    for block in model.blocks:
        block.scratch = scratch
    reference = copy.deepcopy(model)
    for block in model.blocks:
        block.shares = True
    return model, reference


@paths
def test_scratch_that_a_kernel_first_changes_in_a_later_step(path):
    model, reference = with_scratch(fill_out_of_sight)
    for module in (reference, set_up(model, path)):
        for scale in (0, 1, 2):
            with torch.no_grad():
                for block in module.blocks:
                    for weight in block.up.parameters():
                        weight.copy_(torch.linspace(-scale, scale, weight.numel()).view_as(weight))
            module(batch(8)).backward()
    assert_same(model, reference)


@torch.library.custom_op("doubles::exchange_into", mutates_args=["out"])
def exchange_into(x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    out[: len(x)] = x
    return x.sum()


FILLS = {
    "copy": lambda scratch, x: scratch[:8].copy_(x),
    "out": lambda scratch, x: torch.mul(x, 1, out=scratch[:8]),
    "in two parts, then updated": lambda it, x: (it[4:8].zero_(), it[:4].fill_(0), it[:8].add_(x)),
    "by a library": lambda scratch, x: exchange_into(x, scratch),
}


def as_symmetric(monkeypatch, tensors):
    """Plain tensors stand in for symmetric memory, which needs GPUs."""
    keys = set(map(storage_key, tensors))
    monkeypatch.setattr(_symmetric_memory, "is_symm_mem_tensor", lambda it: storage_key(it) in keys, raising=False)


@paths
@pytest.mark.parametrize("rows", [8, ROWS])
@pytest.mark.parametrize("fill", FILLS)
def test_symmetric_scratch_is_written_by_the_model_alone(monkeypatch, path, fill, rows):
    def checked(scratch, x):
        with without_dispatch_modes():
            assert scratch is not shared or torch.equal(scratch, LEFT[-1])
        FILLS[fill](scratch, x)
        with without_dispatch_modes():
            LEFT.extend([scratch.clone()] if scratch is shared else [])

    model, reference = with_scratch(checked, rows)
    shared = model.blocks[0].scratch
    LEFT[:] = [shared.clone()]
    as_symmetric(monkeypatch, [shared])
    for module in (reference, set_up(model, path)):
        module(batch(8)).backward()
    assert_same(model, reference)
    assert torch.equal(shared, LEFT[-1])


@paths
@pytest.mark.parametrize(
    "use",
    [
        lambda level: level.add_(1).clone(),
        lambda level: [level.clone(), level.fill_(2)][0],
        lambda level: [level[:8].fill_(2), level.clone()][1],
    ],
    ids=["updated", "read and then filled", "filled in part"],
)
def test_a_replay_that_needs_old_symmetric_values_is_refused(monkeypatch, path, use):
    model = around(lambda block, hidden, x: hidden * use(block.level), level=torch.ones(64))
    as_symmetric(monkeypatch, [block.level for block in model.blocks])
    with pytest.raises(recut.ReplayError, match=r"old values .* in symmetric memory"):
        one_step(set_up(model, path))


@paths
def test_symmetric_memory_that_is_only_read_is_guarded(monkeypatch, path):
    model = around(lambda block, hidden, x: hidden + block.level, level=torch.ones(64))
    as_symmetric(monkeypatch, [block.level for block in model.blocks])
    assert_matches(model, one_step, path)
    loss = model(batch())
    model.blocks[0].level.add_(1)
    with pytest.raises(recut.ReplayError, match="in symmetric memory"):
        loss.backward()


def test_record_stream_is_no_write():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("record_stream", lambda tensor, stream: None, "CPU")
        stream = torch.Stream("cpu")
        model = around(lambda it, hidden, x: it.table.record_stream(stream) or hidden, table=torch.ones(ROWS, 64))
        with torch.profiler.profile(profile_memory=True) as profile:
            set_up(model, "eager")(batch(8)).backward()
    assert max(event.cpu_memory_usage for event in profile.events()) < model.blocks[0].table.nbytes / 4
