"""The optimizer state that a share of the device leaves room for, against what a first step really makes."""

import importlib
import types

import pytest
import torch
from torch import nn

from recut.runtime.residents import measure_residents

CPU = torch.device("cpu")


class Quantized(torch.optim.Optimizer):
    """A test double for the AdamW of bitsandbytes, whose class has one name for any number of bits."""

    def __init__(self, weights, optim_bits):
        super().__init__(weights, {"betas": (0.9, 0.999)})
        self.args = types.SimpleNamespace(optim_bits=optim_bits)

    def step(self):
        dtype = torch.uint8 if self.args.optim_bits == 8 else torch.float32
        for weight in self.param_groups[0]["params"]:
            self.state[weight] = {name: torch.zeros_like(weight, dtype=dtype) for name in ("state1", "state2")}


def from_library(module, name, **settings):
    return lambda weights: getattr(importlib.import_module(module), name)(weights, **settings)


OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "momentum": lambda weights: torch.optim.SGD(weights, momentum=0.9),
    "adamw": torch.optim.AdamW,
    "amsgrad": lambda weights: torch.optim.Adam(weights, amsgrad=True),
    "adafactor": torch.optim.Adafactor,
    "8 bits": lambda weights: Quantized(weights, 8),
    "32 bits": lambda weights: Quantized(weights, 32),
    "transformers adafactor": from_library("transformers", "Adafactor"),
    "transformers adafactor with momentum": from_library("transformers", "Adafactor", beta1=0.9),
    **{f"torchao {name}": from_library("torchao.optim", name) for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8")},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_state_to_come_is_what_the_first_step_makes(name):
    weight = nn.Parameter(torch.randn(256, 512))
    weight.grad, optimizer = torch.randn_like(weight), OPTIMIZERS[name]([weight])
    before = measure_residents(CPU, [weight], [optimizer])
    with torch.compiler.set_stance("force_eager"):  # torchao would compile its step
        optimizer.step()
    after = measure_residents(CPU, [weight], [optimizer])
    assert before.coming_state == pytest.approx(after.tensors - before.tensors, abs=0.03 * weight.nbytes)
    assert not after.coming_state
