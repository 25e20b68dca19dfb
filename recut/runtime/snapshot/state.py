"""All that a region's forward saw besides its code, so that a replay sees the same and leaves no trace."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from recut.compat.modes import without_dispatch_modes
from recut.integrations import BUFFER_ATTRIBUTES
from recut.integrations.base import StateHook
from recut.runtime.snapshot import python_state
from recut.runtime.snapshot.leaves import LeafState
from recut.runtime.snapshot.python_state import InputRef, ReachableState
from recut.runtime.snapshot.resident import ResidentTensors
from recut.runtime.snapshot.rng_and_modes import RngAndModes


class RegionState:
    """A snapshot of what a call can reach. It holds no tensor that has a graph: those are the region's *inputs*."""

    def __init__(
        self, reach: ReachableState, arguments: int, hooks: Sequence[StateHook], variables: contextvars.Context
    ) -> None:
        """The first `arguments` tensors in `reach` came with the call. `reach` includes the states of `hooks`."""
        self.resident, self._is_opaque = ResidentTensors(), reach.is_opaque
        with without_dispatch_modes():
            for tensor in reach.tensors[:arguments]:
                self.resident.take(tensor, is_read=True)
            for tensor in reach.tensors[arguments:]:
                if tensor.grad_fn is None:
                    self.resident.hold(tensor)
                else:
                    self.resident.take(tensor, is_read=False)
            self.rng_and_modes = RngAndModes(reach.generators, {tensor.device for tensor in reach.tensors}, hooks)
        self.variables = variables
        self.leaves = LeafState(reach.tensors)
        numbers = {id(tensor): InputRef(index) for index, tensor in enumerate(inputs_of(reach))}
        self._contents = []
        for container, content in reach.contents:
            values = content.values() if isinstance(content, dict) else content
            if attached := bool(values) and any(id(it) in numbers or isinstance(it, tuple) for it in values):
                content = python_state.substitute(content, Tensor, lambda tensor: numbers.get(id(tensor), tensor))
            self._contents.append((container, content, attached))

    @contextlib.contextmanager
    def restored(self, inputs: Sequence[Tensor], region: str, later: contextlib.ExitStack | None) -> Iterator[None]:
        """Rewinds everything, with `inputs` in place of the tensors that had a graph, and then undoes that."""
        present = list(map(python_state.read_content, self.containers()))
        try:
            for (container, content, attached), now in zip(self._contents, present, strict=True):
                if attached:
                    content = python_state.substitute(content, InputRef, lambda place: inputs[place.index])
                if not python_state.same_content(content, now):
                    python_state.write_content(container, self._with_buffers(content, now))
            with (
                self.leaves.restored(region, later),
                self.resident.restored(region, later),
                self.rng_and_modes.restored(),
            ):
                yield
        finally:
            python_state.put_back(zip(self.containers(), present, strict=True))

    def _with_buffers(self, content: Any, now: Any) -> Any:
        """A transport's buffer that forward made on first use stays, or the replay would make another."""
        if not isinstance(now, dict):
            return content
        return content | {key: it for key, it in now.items() if key in BUFFER_ATTRIBUTES or self._is_opaque(type(it))}

    def containers(self) -> list[Any]:
        """All that hold the state: dicts of attributes, lists, closures' cells and the like."""
        return [container for container, _, _ in self._contents]


def inputs_of(reach: ReachableState) -> list[Tensor]:
    """The tensors within reach that have a graph."""
    return [tensor for tensor in reach.tensors if tensor.grad_fn is not None]
