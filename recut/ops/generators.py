"""The random generators that an operator may draw from, and their states."""

from __future__ import annotations

import pickle
import random
from typing import Any

import numpy
import torch

from recut.compat.tensors import host_bytes
from recut.errors import ReplayError
from recut.ops.call import OpCall
from recut.ops.facts import OpFacts, RngUse
from recut.ops.results import draws
from recut.ops.schema import is_built_in


class DeviceGenerator:
    """An accelerator's default generator. Its state is a seed and an offset, which the host holds."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def get_state(self) -> Any:
        return torch.get_device_module(self.device).get_rng_state(self.device)

    def set_state(self, state: Any) -> None:
        torch.get_device_module(self.device).set_rng_state(state, self.device)


TORCH_GENERATORS = (torch.Generator, DeviceGenerator)


def generator_state(generator: Any) -> bytes:
    """The state of a generator of PyTorch, NumPy or Python, or of a module that stands for a default one."""
    if isinstance(generator, TORCH_GENERATORS):
        return host_bytes(generator.get_state())
    if isinstance(generator, numpy.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    is_pythons = generator is random or isinstance(generator, random.Random)
    return pickle.dumps(generator.getstate() if is_pythons else generator.get_state())


def set_generator_state(generator: Any, state: bytes) -> None:
    """The inverse of `generator_state`."""
    if isinstance(generator, TORCH_GENERATORS):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    else:
        generator.set_state(pickle.loads(state))


def default_generators(device: torch.device) -> list[Any]:
    """The CPU's default generator, from which a kernel's seed often comes, and then the device's own."""
    return [torch.default_generator, *([] if device.type in ("cpu", "meta") else [DeviceGenerator(device)])]


def device_of(call: OpCall) -> torch.device:
    """The device on which a call runs."""
    devices = [tensor.device for tensor in (*call.inputs, *call.results)]
    given = call.argument("device")
    devices += [torch.device(given)] if isinstance(given, str | torch.device) else []
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def generators_of(call: OpCall, facts: OpFacts) -> list[Any]:
    """The generators from which a call may draw."""
    if facts.draws is not RngUse.MAYBE and not draws(call, facts):
        return []
    given = [value for value in call.arguments.values() if torch.Generator in type(value).__mro__]
    defaults = default_generators(device_of(call))
    return (given or defaults[-1:]) if is_built_in(call.op) else given + defaults


def drew_otherwise(what: str) -> ReplayError:
    """The error for a replay that left a generator elsewhere than its forward did."""
    return ReplayError(
        f"the replay of {what} did not draw the random numbers that its forward drew. If another thread "
        "draws at the same time, give that thread a torch.Generator of its own. If a custom operator here draws "
        'nothing, say so with recut.declare_op(op, results="value").'
    )


def drew_alike(reached: bytes, before: bytes, after: bytes) -> bool:
    """Whether a replay left a generator as its forward did. If it drew nothing, another thread drew in forward."""
    return reached in (before, after)
