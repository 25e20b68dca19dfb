"""All that a region's forward saw besides its code, so that a replay sees the same and leaves no trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from recut import compat
from recut.integrations.hook import StateHook
from recut.runtime import attributes
from recut.runtime.ambient import Ambient
from recut.runtime.attributes import Attached, Reach
from recut.runtime.leaves import Leaves
from recut.runtime.olmo import BUFFER_ATTRIBUTES
from recut.runtime.resident import Resident


class State:
    """A record of what a call can reach. It holds no tensor that has a graph: those are the region's *inputs*."""

    def __init__(self, reach: Reach, arguments: int, hooks: Sequence[StateHook] = ()) -> None:
        """The first `arguments` tensors in `reach` came with the call. `reach` includes the states of `hooks`."""
        self.resident, self._is_opaque = Resident(), reach.is_opaque
        with compat.unwatched():
            for tensor in reach.tensors[:arguments]:
                self.resident.take(tensor, is_read=True)
            for tensor in reach.tensors[arguments:]:
                if tensor.grad_fn is None:
                    self.resident.hold(tensor)
                else:
                    self.resident.take(tensor, is_read=False)
            self.ambient = Ambient(reach.generators, {tensor.device for tensor in reach.tensors}, hooks)
        self.leaves = Leaves(reach.tensors)
        numbers = {id(tensor): Attached(index) for index, tensor in enumerate(inputs_of(reach))}
        self._contents = []
        for container, content in reach.contents:
            values = content.values() if isinstance(content, dict) else content
            if attached := bool(values) and any(id(it) in numbers or isinstance(it, tuple) for it in values):
                content = attributes.substitute(content, Tensor, lambda tensor: numbers.get(id(tensor), tensor))
            self._contents.append((container, content, attached))

    @contextlib.contextmanager
    def as_forward_saw(
        self, inputs: Sequence[Tensor], region: str, later: contextlib.ExitStack | None
    ) -> Iterator[None]:
        """Rewinds everything, with `inputs` in place of the tensors that had a graph, and then undoes that."""
        present = list(map(attributes.read, self.containers()))
        try:
            for (container, content, attached), now in zip(self._contents, present, strict=True):
                if attached:
                    content = attributes.substitute(content, Attached, lambda place: inputs[place.index])
                if not attributes.same(content, now):
                    attributes.write(container, self._with_buffers(content, now))
            with (
                self.leaves.as_forward_saw(region, later),
                self.resident.as_forward_saw(region, later),
                self.ambient.as_forward_saw(),
            ):
                yield
        finally:
            attributes.put_back(zip(self.containers(), present, strict=True))

    def _with_buffers(self, content: Any, now: Any) -> Any:
        """A transport's buffer that forward made on first use stays, or the replay would make another."""
        if not isinstance(now, dict):
            return content
        return content | {key: it for key, it in now.items() if key in BUFFER_ATTRIBUTES or self._is_opaque(type(it))}

    def containers(self) -> list[Any]:
        """All that hold the state: dicts of attributes, lists, closures' cells and the like."""
        return [container for container, _, _ in self._contents]


def inputs_of(reach: Reach) -> list[Tensor]:
    """The tensors within reach that have a graph."""
    return [tensor for tensor in reach.tensors if tensor.grad_fn is not None]
