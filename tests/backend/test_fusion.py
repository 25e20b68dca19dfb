"""What Inductor makes of a routed layer's backward on the CPU, read from its code."""

import copy

import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

from benchmarks.model import swiglu
from tests.support import compiled, worst_error


class ChosenRows(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64, bias=False), nn.Linear(32, 16, bias=False)

    def forward(self, x, count):
        rows = count.item()
        torch._check(rows >= 2)
        torch._check(rows <= len(x))
        return self.down(swiglu(self.up(x[:rows]))).sum()


def test_both_halves_of_a_gated_gradient_share_one_exponential_when_rows_depend_on_data():
    reference = copy.deepcopy(model := ChosenRows())
    inputs = torch.randn(40, 16), torch.tensor(23)
    reference(*inputs).backward()
    with torch._inductor.config.patch(force_disable_caches=True):
        _, (_, code) = run_and_get_code(lambda: compiled(model, {}, "inductor")(*inputs).backward())
    (kernel,) = (it for it in code.split("cpp_pybinding")[1:] if "reciprocal" in it or "exp(" in it)
    assert kernel.count("exp(") == 1 and worst_error(model, reference) < 1e-5
