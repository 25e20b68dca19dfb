"""An input that a `nested_compile_region` saves is not overwritten by a later kernel."""

import copy

import pytest
import torch
from torch import nn

from tests.support import Stack, compiled, worst_error

BODIES = {
    "itself": lambda x, weight: (x @ weight).sin(),
    "a view": lambda x, weight: (x.view(2, -1, 8) @ weight.t()).sin().flatten(0, 1),
    "a part": lambda x, weight: (x.chunk(2, 1)[1] @ weight[:4]).sin(),
}


@pytest.mark.parametrize(("options", "dynamic"), [({}, False), ({"budget": "min"}, True)], ids=str)
@pytest.mark.parametrize("saved", BODIES)
def test_under_inductor(saved, options, dynamic):
    nested = torch.compiler.nested_compile_region(BODIES[saved])

    class Block(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return x + super().forward(nested(x, self.weight))

    model, x = Stack(lambda: Block(8, 8), 2), torch.randn(24, 8)
    reference = copy.deepcopy(model)
    reference(x).backward()
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    compiled(model, options, "inductor")(x).backward()
    assert worst_error(model, reference) < 1e-5
