"""Lets `recut.verify` run a step that leaves no trace: on a copy of the model, or on a sharded one that is restored."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recut.compat import recompiling
from recut.compat.modules import is_fsdp_managed
from recut.compat.recompiling import CompileCall
from recut.compat.tensors import local_tensors
from recut.runtime.setup.install import installed_forwards
from recut.runtime.snapshot.containers import put_back
from recut.runtime.snapshot.generator_states import GeneratorStates
from recut.runtime.snapshot.python_state import ReachableState
from recut.runtime.snapshot.state_hooks import read_states, state_hooks, states_restored
from recut.runtime.snapshot.thread_locals import global_thread_locals
from recut.verification.results import contents, relative_error

Compilers = Callable[[CompileCall], Callable[[Any], Any]]  # what to use in place of each torch.compile call


@contextlib.contextmanager
def isolated(model: nn.Module, inputs: Any, compilers: Compilers | None) -> Iterator[tuple[nn.Module, Any]]:
    """A model and inputs on which to run one step. With `compilers`, what was compiled within it is compiled again."""
    hooks, in_place = state_hooks(), is_sharded(model)
    states, memo = read_states(hooks), dict[int, Any]()
    roots = [states, global_thread_locals(model.forward, model.modules()), model if in_place else None]
    devices = {tensor.device for tensor in (*model.parameters(), *_tensors(inputs))}
    with _gradients_set_aside(model, in_place), _left_as_found(roots, devices), states_restored(hooks, states):
        twin, inputs = (model, _copy(inputs, memo)) if in_place else _copy((model, inputs), memo, model)
        with contextlib.ExitStack() as undo:
            if compilers is not None:
                _compile_again(model, twin, compilers, None if in_place else memo, undo)
            yield twin, inputs


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP holds any of a model, which then cannot be copied."""
    return any(map(is_fsdp_managed, model.modules()))


def compile_calls(model: nn.Module) -> list[CompileCall]:
    """The torch.compile calls that were made on a model's modules, their classes' forwards and their attributes."""
    values = (value for holder in _holders(model) for value in (holder, *vars(holder).values()))
    forwards = (type(module).forward for module in model.modules())
    return list(filter(None, map(recompiling.compile_call, [*values, *forwards])))


def _holders(model: nn.Module) -> list[Any]:
    return [holder for module in model.modules() for holder in (module, *installed_forwards(module))]


def _compile_again(
    model: nn.Module, twin: nn.Module, compilers: Compilers, memo: dict[int, Any] | None, undo: contextlib.ExitStack
) -> None:
    """A deep copy drops `module.compile()`, and shares a compiled method, which would run the original."""
    for original, holder in zip(_holders(model), _holders(twin), strict=True):
        if recompiling.compile_call(original) is None:
            for name, value in list(vars(original).items()):
                if (call := recompiling.compile_call(value)) and not recompiling.is_module_call(name):
                    function = recompiling.uncompiled(value)
                    undo.callback(vars(holder).update, {name: value})
                    vars(holder)[name] = compilers(call)(function if memo is None else copy.deepcopy(function, memo))
        if isinstance(holder, nn.Module):
            recompiling.compile_module_again(original, holder, compilers)


def _tensors(root: Any) -> list[Tensor]:
    return [leaf for _, leaf in contents(root, "") if isinstance(leaf, Tensor)]


def _copy(root: Any, memo: dict[int, Any], model: nn.Module | None = None) -> Any:
    """Process groups are shared. A tensor that an earlier step computed is copied without its history."""
    memo.update({id(shared): shared for shared in (() if model is None else recompiling.dynamo_contexts(model))})
    for _, leaf in contents(root, ""):
        if isinstance(leaf, dist.ProcessGroup | dist.device_mesh.DeviceMesh):
            memo[id(leaf)] = leaf
        elif isinstance(leaf, Tensor) and not leaf.is_leaf:
            memo[id(leaf)] = leaf.detach().clone().requires_grad_()
    try:
        return copy.deepcopy(root, memo)
    except (TypeError, RuntimeError, AssertionError) as error:
        raise TypeError(
            f"verify runs on copies, and copy.deepcopy cannot make one: {error}. Give that part a __deepcopy__."
        ) from error


@contextlib.contextmanager
def _left_as_found(roots: Sequence[Any], devices: set[torch.device]) -> Iterator[None]:
    """Afterwards restores the generators, and all that some roots reach but the weights."""
    reach = ReachableState().add(roots)
    written = (x for x in reach.tensors if not x.requires_grad and not (isinstance(x, nn.Parameter) and x.dim() > 1))
    with contextlib.ExitStack() as undo:
        undo.callback(put_back, reach.contents)
        undo.enter_context(GeneratorStates(reach.generators, devices).restored())
        for local in (local for tensor in written for local in local_tensors(tensor)):
            undo.callback(functools.partial(_restore, local, local.clone()))
        yield


def _restore(tensor: Tensor, values: Tensor) -> bool:
    """Whether it had changed."""
    if tensor.shape != values.shape:
        tensor.data = values
    elif relative_error(tensor, values, 0):
        tensor.data.copy_(values)
    else:
        return False
    return True


@contextlib.contextmanager
def _gradients_set_aside(model: nn.Module, in_place: bool) -> Iterator[None]:
    """A closure is not copied, so through one a copy can reach the original. That is undone, and raises an error."""
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    buffers = {} if in_place else {name: (buffer, buffer.clone()) for name, buffer in model.named_buffers()}
    for parameter in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        reached = [name for name, parameter in model.named_parameters() if parameter.grad is not None]
        reached += [name for name, pair in buffers.items() if _restore(*pair)]
        for parameter in (*model.parameters(), *gradients):
            parameter.grad = gradients.get(parameter)
    if reached and not in_place:
        raise ValueError(
            f"a copy of the model still uses the original's {reached[0]}, through a closure or a global, so the two "
            "steps cannot be compared. Make that function a method, or give it the module as an argument."
        )
