"""Wrappers around every kind of collective, on ranks that behave as NCCL's do."""

import contextlib
import contextvars
import copy
import datetime
import functools
import gc
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives

import recut
from benchmarks import meter
from recut.compat.aliases import tree_leaves
from recut.compat.modes import ObserverMode
from recut.distributed import host_reduce
from recut.verification.ranks import RankMonitor
from tests.backend.test_faults import batch
from tests.distributed import nccl_double
from tests.distributed.ranks import assert_passes
from tests.runtime.paths import assert_same
from tests.support import Count, Residual, Stack


def filled(out, launch):
    return out, launch(out)


def twice(x):
    return torch.empty(2 * len(x), dtype=x.dtype)


def only(rank, value):
    return value if dist.get_rank() == rank else None


def coalesced(x, launch, **options):
    with dist._coalescing_manager(async_ops=options["async_op"]) as manager:
        launch(x)
    return manager if options["async_op"] else None


def send_and_receive(x, **_):
    """Both ranks receive first, so a wait inside either call would never end."""
    out, peer = torch.empty_like(x), 1 - dist.get_rank()
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, out, peer), dist.P2POp(dist.isend, x, peer)]):
        work.wait()
    return out, None


# Each takes a vector of even length and `async_op`, and returns the tensor that it fills and its Work.
COLLECTIVES = {
    "all_reduce": lambda x, **options: (x, dist.all_reduce(x, **options)),
    "broadcast": lambda x, **options: (x, dist.broadcast(x, 1, **options)),
    "reduce": lambda x, **options: (x if dist.get_rank() == 0 else x.clone(), dist.reduce(x, 0, **options)),
    "all_gather": lambda x, **options: filled(twice(x), lambda out: dist.all_gather(list(out.chunk(2)), x, **options)),
    "all_gather_base": lambda x, **options: filled(
        twice(x), lambda out: dist.all_gather_into_tensor(out, x, **options)
    ),
    "gather": lambda x, **options: filled(
        x.repeat(2), lambda out: dist.gather(x, only(0, list(out.chunk(2))), 0, **options)
    ),
    "scatter": lambda x, **options: filled(x.clone(), lambda out: dist.scatter(out, only(0, [x, 2 * x]), 0, **options)),
    "reduce_scatter": lambda x, **options: filled(
        x.clone(), lambda out: dist.reduce_scatter(out, [x, 2 * x], **options)
    ),
    "reduce_scatter_base": lambda x, **options: filled(
        x.clone(), lambda out: dist.reduce_scatter_tensor(out, x.repeat(2), **options)
    ),
    "all_to_all_single": lambda x, **options: filled(x.clone(), lambda out: dist.all_to_all_single(out, x, **options)),
    "coalesced": lambda x, **options: (x, coalesced(x, dist.all_reduce, **options)),
    "barrier": lambda x, **options: (x, dist.barrier(**options)),
    "send_and_receive": send_and_receive,
}


class Exchanging(Residual):
    def __init__(self, collective, dtype, async_op):
        super().__init__()
        self.call = collective, dtype, async_op

    def forward(self, x):
        collective, dtype, async_op = self.call
        out, work = COLLECTIVES[collective]((4 * x.detach()[0, :4]).to(dtype), async_op=async_op)
        if work is not None:
            work.wait()
        return super().forward(x * out.add_(1).float().cos().mean()).tanh()


class Routed(Residual):
    def __init__(self, *call):
        super().__init__()
        self.experts = Exchanging(*call)

    def forward(self, x):
        return self.experts(super().forward(x))


def gradients_match(collective):
    """A replay repeats a float payload, and takes from forward an integer one, or any within the experts."""
    for dtype, options in (
        (torch.float32, {"policy": "per_block"}),
        (torch.float32, {"policy": "per_block", "reentrant": True}),
        (torch.int64, {"policy": "per_block"}),
        (torch.float32, {"policy": "moe_expert"}),
    ):
        for async_op in (False, True):
            model = Stack(lambda: Routed(collective, dtype, async_op), count=1)  # noqa: B023
            reference = copy.deepcopy(model)
            for module in (reference, recut.apply(model, **options, capture=False)):
                module(batch(8, seed=dist.get_rank())).backward()
            assert_same(model, reference)


def the_double_gives_null_works():
    assert len(nccl_double.synchronous_collectives()) >= 16
    for name, collective in COLLECTIVES.items():
        for async_op in (False, True) if name != "send_and_receive" else ():
            assert null_works_of(collective, async_op) == [not async_op], name


def null_works_of(collective, async_op):
    found = []

    class Works(ObserverMode):
        def handle(self, op, args, kwargs):
            result = op(*args, **kwargs)
            found.extend(
                dist.Work.unbox(leaf) is None
                for leaf in tree_leaves(result)
                if op.namespace == "c10d" and not torch.is_tensor(leaf)
            )
            return result

    with Works():
        _, work = collective(torch.ones(2), async_op=async_op)
    if work is not None:
        work.wait()
    return found


def the_double_holds_no_tensor_after_a_wait():
    """The meter also sees the copies that gloo makes for itself."""
    functional = [
        lambda x: collectives.all_to_all_single(x, None, None, dist.group.WORLD),
        lambda x: collectives.all_reduce(x, "sum", dist.group.WORLD),
    ]
    calls = [
        *(functools.partial(launch, async_op=False) for launch in COLLECTIVES.values()),
        *(lambda x, launch=launch: launch(x).wait() for launch in functional),
    ]
    gc.collect()
    before = meter.live_bytes()
    for call in 50 * calls:
        call(torch.ones(1024))
        assert meter.live_bytes() == before, call


def the_double_runs_backward_on_another_thread():
    local, variable, seen = threading.local(), contextvars.ContextVar("variable", default=False), []
    local.is_set, x = variable.set(True), torch.ones(2, requires_grad=True)
    x.register_hook(lambda _: seen.append((threading.get_ident(), hasattr(local, "is_set"), variable.get())))
    loss = x.sin().sum()
    with Count() as count:
        loss.backward(retain_graph=True)
    torch.autograd.grad(loss, x, retain_graph=True)
    assert count.ops["cos"] == 1  # a dispatch mode follows it there
    assert [(thread == threading.get_ident(), *rest) for thread, *rest in seen] == [(False, False, False)] * 2
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()


@contextlib.contextmanager
def only_a_device_backend():
    """Gives a mock whose calls stand for the reads that wait for the GPU."""
    with (
        mock.patch.object(host_reduce, "control_device", lambda _: torch.device("cuda")),
        mock.patch.object(host_reduce, "_current_device", lambda _: torch.device("cpu")),
        mock.patch.object(host_reduce, "_through_device", side_effect=host_reduce._through_device) as reads,
    ):
        yield reads


def without_a_cpu_backend():
    group = dist.new_group()
    with only_a_device_backend() as reads:
        for step in range(3):
            reads.reset_mock()
            assert host_reduce.all_reduce_max(group, [dist.get_rank(), -dist.get_rank(), step]) == [1, 0, step]
    return reads.call_count


def ranks_meet_over_gloo_after_the_first_step():
    assert without_a_cpu_backend() == 0


def ranks_that_cannot_connect_warn_and_use_the_device():
    unreachable = mock.patch.object(host_reduce, "gloo_beside", side_effect=RuntimeError("no route"))
    with unreachable, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert without_a_cpu_backend() == 1
    (message,) = (str(warning.message) for warning in caught)
    assert "no route" in message and "GLOO_SOCKET_IFNAME" in message
    with (
        mock.patch.object(host_reduce, "is_capturing", lambda _: True),
        pytest.raises(recut.RankError, match="CUDA graph"),
    ):
        host_reduce._through_device(dist.group.WORLD, [0], torch.device("cpu"))


def ranks_wait_as_long_as_their_group_does(way):
    """The group's timeout changes after the ranks first meet, as torchtitan's does. The other timeouts are short."""
    group, short = dist.new_group(), datetime.timedelta(seconds=0.2)
    store = group.get_group_store()
    meet = {
        "agreement": lambda: host_reduce.all_reduce_max(group, [dist.get_rank()])[0],
        "verify": functools.partial(RankMonitor([group]).largest, dist.get_rank()),
    }[way]
    with only_a_device_backend(), contextlib.ExitStack() as stack:
        assert meet() == 1
        stack.enter_context(mock.patch.object(dist, "default_pg_timeout", short))
        stack.callback(store.set_timeout, store.timeout)
        store.set_timeout(short)
        time.sleep(2.5 * dist.get_rank())  # a file store counts whole seconds
        assert meet() == 1
    if dist.get_rank() == 0:
        group.set_timeout(short)
        began = time.monotonic()
        with only_a_device_backend(), pytest.raises(RuntimeError, match=r"(?i)time"):
            meet()
        assert time.monotonic() - began < 30
    dist.barrier()


CASES = [
    ("the_double_gives_null_works",),
    ("the_double_holds_no_tensor_after_a_wait",),
    ("the_double_runs_backward_on_another_thread",),
    *(("gradients_match", name) for name in COLLECTIVES),
    ("ranks_meet_over_gloo_after_the_first_step",),
    ("ranks_that_cannot_connect_warn_and_use_the_device",),
    *(("ranks_wait_as_long_as_their_group_does", way) for way in ("agreement", "verify")),
]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)
