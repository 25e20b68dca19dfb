"""All that a region's forward saw besides its code, so that a replay sees the same and leaves no trace."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from recut.compat.modes import python_kernels, without_dispatch_modes
from recut.compat.modules import GLOBAL_HOOKS
from recut.compat.tensors import view_base
from recut.integrations import BUFFER_ATTRIBUTES, gathers_at_each_call
from recut.runtime.snapshot import containers, state_hooks
from recut.runtime.snapshot.generator_states import GeneratorStates
from recut.runtime.snapshot.leaves import LeafState
from recut.runtime.snapshot.modes import ThreadModes
from recut.runtime.snapshot.named_state import NamedState
from recut.runtime.snapshot.python_state import ATOMS, InputRef, ReachableState, attributes_of, share_attributes
from recut.runtime.snapshot.resident import ResidentTensors
from recut.runtime.snapshot.thread_locals import global_thread_locals


class RegionState:
    """A snapshot of what a call can reach. It holds no tensor that has a graph: those are the region's *inputs*."""

    def __init__(self, reach: ReachableState, function: Any, args: Any, kwargs: Any) -> None:
        """Fills `reach`, which is empty."""
        self._hooks, self._variables = state_hooks.state_hooks(), contextvars.copy_context()
        states, variables = state_hooks.read_states(self._hooks), tuple(self._variables.values())
        # The snapshot records this dict too, so in a replay it holds the replay's inputs.
        self.roots: dict[str, Any] = {"args": args, "kwargs": dict(kwargs), "function": function, "states": states}
        arguments = len(reach.add([args, self.roots["kwargs"]]).tensors)
        self._code: NamedState | None = NamedState(reach.add([function, states, variables, GLOBAL_HOOKS]))
        reach.add(thread_locals := global_thread_locals(function, reach.modules))
        self.roots["context"] = variables, GLOBAL_HOOKS, thread_locals
        reach.record(self.roots)
        self._is_opaque, self._modules, self._classes = reach.is_opaque, reach.modules, list(map(type, reach.modules))
        devices = {tensor.device for tensor in reach.tensors}
        with without_dispatch_modes():
            self.resident = _resident(reach.tensors, arguments, (*args, *kwargs.values()))
            self.generators = GeneratorStates(reach.generators, devices)
        self.leaves, self._modes = LeafState(reach.tensors), ThreadModes(devices)
        inputs = inputs_of(reach)
        references = {id(tensor): InputRef(index) for index, tensor in enumerate(inputs)}
        self._input_attributes = list(map(attributes_of, inputs))
        self._empty_dicts, self._contents = reach.empty_dicts, list[tuple[Any, Any]]()
        self._with_inputs: list[tuple[Any, Any]] = []  # these contents have an InputRef for each input
        for pair in reach.copies:
            if containers.holds_activation(pair[1]):
                self._with_inputs.append((pair[0], containers.replace_tensors(pair[1], references)))
            else:
                self._contents.append(pair)

    def seal(self, unknown_ops: Iterable[Any], hides_kernels: bool) -> None:
        """Ends the record. `unknown_ops` ran in forward, with kernels that the region's own code does not name."""

        @functools.cache
        def search_deeply() -> NamedState | None:
            if not all(kernels := list(map(python_kernels, unknown_ops))):
                return None
            reach = ReachableState(self._is_opaque).add([*self.roots.values(), *self._modes.stack, *kernels])
            return NamedState(reach, enters_globals=True)

        assert self._code is not None
        self.leaves.seal()
        self.generators.seal(self._code, search_deeply, hides_kernels)

    def release_inputs(self) -> None:
        """Lets go of the call's arguments, once forward has ended."""
        self.roots["kwargs"].clear()
        self.roots.clear()
        self._code = None

    def advance(self) -> Callable[[], None]:
        """A function that brings a replay's generators, and the state behind the hooks, to what they are now."""
        generators, states = self.generators.present(), state_hooks.states_after_effect(self._hooks)

        def repeat() -> None:
            self.generators.move(generators)
            state_hooks.set_states(states)

        return repeat

    def call_as_forward(self, function: Callable[..., Any], *args: Any) -> Any:
        """Within `restored`: calls a function with forward's registered state and context variables."""
        with state_hooks.states_restored(self._hooks, self.roots["states"]):
            return self._variables.copy().run(function, *args)

    @contextlib.contextmanager
    def restored(self, inputs: Sequence[Tensor], region: str, later: contextlib.ExitStack | None) -> Iterator[None]:
        """Rewinds everything, with `inputs` in place of the tensors that had a graph, and then undoes that."""
        for tensor, attributes in zip(inputs, self._input_attributes, strict=True):
            share_attributes(tensor, attributes)
        present, rewinds, classes = [], [], list(map(type, self._modules))
        for container, content in self._contents_for(inputs):
            if containers.holds(container, content):
                present.append((container, content))
            else:
                present.append((container, now := containers.read_content(container)))
                rewinds.append((container, self._with_handles(container, content, now)))
        try:
            self._set_classes(self._classes)
            for container, content in rewinds:
                containers.write_content(container, content)
            with (
                self.leaves.restored(region, later),
                self.resident.restored(region, later),
                self.generators.restored(),
                self._modes.restored(),
            ):
                yield
        finally:
            for filled in filter(None, self._empty_dicts):
                filled.clear()
            containers.put_back(present)
            self._set_classes(classes)

    def _contents_for(self, inputs: Sequence[Tensor]) -> list[tuple[Any, Any]]:
        """Each container with the content that a replay is to see. Dicts that are still empty are left out."""
        contents = self._contents + [(filled, {}) for filled in filter(None, self._empty_dicts)]
        for container, content in self._with_inputs:
            contents.append((container, containers.substitute(content, InputRef, lambda place: inputs[place.index])))
        if detached := _detached(self.leaves.with_new_history()):  # a replay must neither see nor add to such a graph
            return [(container, containers.replace_tensors(content, detached)) for container, content in contents]
        return contents

    def _set_classes(self, classes: list[type]) -> None:
        """A parametrization changes its module's class, and a replay may stop before forward changed it back."""
        for module, kind in zip(self._modules, classes, strict=True):
            if type(module) is not kind:
                module.__class__ = kind

    def _with_handles(self, container: Any, content: Any, now: Any) -> Any:
        """What forward made on first use stays, if the replay must not make another.

        That is a transport's buffer; and in a global or a class, a handle, such as a process group or a stream.
        """
        if not isinstance(now, dict):
            return content
        is_shared = isinstance(container, containers.Globals | type)
        return content | {
            key: value
            for key, value in now.items()
            if key in BUFFER_ATTRIBUTES
            or self._is_opaque(type(value))
            or (is_shared and content.get(key) is None and _is_handle(value))
        }

    def name_of(self, tensor: Tensor) -> str | None:
        """The path of a parameter or a buffer, from the first module within reach that holds it."""
        named = (pair for module in self._modules for pair in (*module.named_parameters(), *module.named_buffers()))
        return next((name for name, held in named if held is tensor), None)

    def contents(self) -> list[tuple[Any, Any]]:
        """Each container that holds state, such as a dict of attributes or a cell, with what forward found in it."""
        return [*self._contents, *self._with_inputs, *((empty, {}) for empty in self._empty_dicts)]


def _resident(tensors: Sequence[Tensor], arguments: int, call: tuple[Any, ...]) -> ResidentTensors:
    """The first `arguments` tensors came with `call`: as its operands, or else as state that an argument holds."""
    resident, operands = ResidentTensors(), set(map(id, _flattened(call)))
    for tensor in tensors[:arguments]:
        resident.take(tensor, is_state=id(tensor) not in operands)
    for tensor in tensors[arguments:]:
        if tensor.grad_fn is not None:
            resident.take(tensor, is_state=False)
        elif not gathers_at_each_call(tensor):
            resident.hold(tensor)
    return resident


def _detached(tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    """An alias with no graph for each tensor, by id. Views of one base stay so, for autograd to follow a write."""
    # `data` has a version counter of its own. The shared one is about to be set back, which a view would not notice.
    bases = {id(base): base.data for base in map(view_base, tensors)}
    aliases = {}
    for tensor in tensors:
        alias = bases[id(base := view_base(tensor))]
        if tensor is not base:
            place = tensor.shape, tensor.stride(), tensor.storage_offset()
            alias = alias.as_strided(*place) if tensor.dtype == base.dtype else tensor.detach()
        share_attributes(alias, attributes_of(tensor))
        aliases[id(tensor)] = alias
    return aliases


def _flattened(values: tuple[Any, ...]) -> Iterator[Any]:
    """The values in a tuple, and in the tuples inside it."""
    for value in values:
        yield from _flattened(value) if issubclass(type(value), tuple) else (value,)


def _is_handle(value: object) -> bool:
    """Whether an object is one of PyTorch's that holds no values, as a process group or a stream is."""
    kind = type(value)
    return kind.__module__.startswith("torch") and kind not in ATOMS and not issubclass(kind, Tensor | torch.nn.Module)


def inputs_of(reach: ReachableState) -> list[Tensor]:
    """The tensors within reach that have a graph."""
    return [tensor for tensor in reach.tensors if tensor.grad_fn is not None]
