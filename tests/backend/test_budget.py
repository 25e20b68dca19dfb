"""Every accepted budget holds, by the allocator's count."""

import copy
import dataclasses
import functools
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import recut
from benchmarks import meter
from recut.passes.emit.graphs import emit
from tests.distributed.ranks import in_processes
from tests.support import TINY, Residual, Stack, compiled, routed, worst_error


class Twice(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return super().forward(x)


class Skipping(nn.Module):
    """No blocks at all, and skips from the first half to the second."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(12, 32, 32) / 6)

    def forward(self, x):
        skips = []
        for index, weight in enumerate(self.weights):
            x = (x @ weight).sin() if index < 6 else ((x + skips.pop()) @ weight).sin()
            skips += [x] * (index < 6)
        return x.square().mean()


MODELS = {
    "sixteen blocks": lambda: (Stack(lambda: Residual(32), count=16), [torch.randn(4096, 32)]),
    "traversed twice": lambda: (Twice(lambda: Residual(32), count=3), [torch.randn(4096, 32)]),
    "long skips": lambda: (Skipping(), [torch.randn(8192, 32)]),
    "routed": lambda: routed(dataclasses.replace(TINY, blocks=2, width=64, batch=8, seq=128)),
}


def sweep(name, compiler, device="cpu"):
    """The budget, predicted peak, measured peak and gradient error, at the floor and halfway to no recompute."""
    model, inputs = MODELS[name]()
    model, inputs = model.to(device), [tensor.to(device) for tensor in inputs]
    reference = copy.deepcopy(model)
    plain = meter.Run(reference, functools.partial(reference, *inputs))
    plain.step()
    reference.zero_grad()
    ceiling, rows = meter.peak_of(plain.step, plain.on_gpu), []
    for _ in range(2):
        torch.compiler.reset()
        budget = (rows[0][1] + ceiling) // 2 if rows else "min"
        run = meter.Run(model, functools.partial(compiled(model, {"budget": budget}, compiler), *inputs))
        run.step()
        model.zero_grad()
        measured, predicted = meter.peak_of(run.step, run.on_gpu), recut.plans(model)[-1].peak_bytes
        rows.append((budget if rows else predicted, predicted, measured, worst_error(model, reference)))
    return rows


def assert_holds(rows, compiler):
    for budget, predicted, measured, error in rows:
        assert measured <= 1.01 * budget  # a kernel's own workspace is outside the model
        assert predicted <= measured * (1.05 if compiler == "eager" else 1.4)  # Inductor may overwrite an input
        assert error < 1e-4


@pytest.mark.parametrize(
    ("name", "compiler"),
    [("sixteen blocks", "eager"), ("routed", "eager"), ("traversed twice", "inductor"), ("long skips", "inductor")],
)
def test_on_the_cpu(name, compiler):
    assert_holds(*in_processes(sweep, name, compiler, ranks=1), compiler)


@pytest.mark.parametrize(("most_rows", "is_refused"), [(100, True), (1000, False)])
def test_a_later_plan_runs_only_at_sizes_that_its_compile_allows(most_rows, is_refused):
    def guarding(joint, *args):
        """As Inductor does when it chooses 32-bit indices for a buffer that only this plan has."""
        values = (node.meta["val"] for node in joint.graph.find_nodes(op="placeholder"))
        assert next(it for it in values if isinstance(it, torch.SymInt)) <= most_rows
        return emit(joint, *args)

    model, small, large = Stack(lambda: Residual(32), count=8), torch.randn(64, 32), torch.randn(256, 32)
    reference = copy.deepcopy(model)
    compiled(model)(large)
    call = compiled(model, {"budget": recut.plans(model)[-1].peak_bytes * 3 // 4})
    torch._dynamo.mark_dynamic(small, 0)
    call(small)
    with mock.patch("recut.backend.compile.emit", guarding):
        if is_refused:
            with pytest.raises(recut.BudgetError, match="holds only for sizes like those of the first call"):
                call(large)
            return
        call(large).backward()
    reference(large).backward()
    assert worst_error(model, reference) < 1e-5 and recut.plans(model)[-1].replayed


READS = {
    "item": lambda count: count.item(),
    "int": int,
    "tolist": lambda count: count.tolist(),
    "twice": lambda count: count.item() + count.item(),
    "computed": lambda count: (count + 1).item(),
}


class Counted(Stack):
    """It works on as many rows as an input with no dimensions says."""

    def __init__(self, read, limit=None):
        super().__init__(Residual, count=1)
        self.read, self.limit = read, limit

    def forward(self, x, count):
        torch._check((rows := self.read(count)) > 0)
        if self.limit is not None:
            torch._check(rows <= self.limit)
        return super().forward(x[torch.arange(rows) % len(x)])


@pytest.mark.parametrize(("read", "compiler"), [*((read, "eager") for read in READS), ("item", "inductor")])
def test_a_size_that_is_read_from_a_scalar_input_is_watched(read, compiler):
    reference, x = copy.deepcopy(model := Counted(READS[read])), torch.randn(64, 16)
    step = torch.compile(model, backend="recut", options={"budget": "1MiB", "compiler": compiler}, fullgraph=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", recut.BudgetWarning)
        for count in (10, 20):
            step(x, torch.tensor(count)).backward()
    with pytest.warns(recut.BudgetWarning, match="data-dependent size took"):
        step(x, torch.tensor(5000)).backward()
    for count in (10, 20, 5000):
        reference(x, torch.tensor(count)).backward()
    assert worst_error(model, reference) < 1e-4


def test_a_size_that_is_read_from_a_scalar_input_is_planned_at_its_bound():
    model = Counted(READS["item"], limit=500)
    step = torch.compile(model, backend="recut", options={"budget": "1MiB", "compiler": "eager"}, fullgraph=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", recut.BudgetWarning)
        for count in (10, 500):
            step(torch.randn(64, 16), torch.tensor(count)).backward()
    assert [size for _, size in recut.plans(model)[-1].sizes] == [500]
