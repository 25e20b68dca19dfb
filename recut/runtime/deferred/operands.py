"""The real tensors that recorded calls read. A call runs later than it was made, and must see what they held then."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recut.compat.deferring import set_outermost_dispatch_mode, unobserved
from recut.compat.modes import ObserverMode
from recut.compat.tensors import set_version_counter, storage_key, version_of
from recut.errors import ReplayError
from recut.ops import tensors_in
from recut.ops.schema import written_arguments
from recut.runtime.replay.samples import Sample
from recut.runtime.replay.value_check import ValueCheck

_NO_VALUES = torch.empty(0, device="meta")


class TensorLayout(NamedTuple):
    """A tensor's metadata."""

    shape: Sequence[Any]
    strides: Sequence[Any] | None  # None if it is contiguous, so that they need no symbols of their own
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> TensorLayout:
        strides = None if tensor.is_contiguous() else tensor.stride()
        return TensorLayout(tuple(tensor.shape), strides, tensor.dtype, tensor.device, tensor.requires_grad)

    def map_sizes(self, function: Callable[[Any], Any]) -> TensorLayout:
        strides = self.strides and tuple(map(function, self.strides))
        return self._replace(shape=tuple(map(function, self.shape)), strides=strides)

    def empty(self) -> Tensor:
        """A new tensor with this layout."""
        if self.strides is None:
            tensor = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        else:
            tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        return tensor.requires_grad_(self.requires_grad)


class CopyOnWrite(ObserverMode):
    """Gives each of some tensors a copy of its memory just before an operator writes to that through another tensor.

    A version counter would not do, because it misses a write through `.data`. Nor would PyTorch's lazy clone, which
    moves the tensor that is written, and so leaves a NumPy array or a CUDA graph with a pointer to freed memory.
    """

    def __init__(self) -> None:
        super().__init__()
        self._by_storage: dict[int, list[Tensor]] = defaultdict(list)
        self.is_watching = False

    def watch(self, is_on: bool) -> None:
        if is_on != self.is_watching:
            set_outermost_dispatch_mode(self, is_on)
            self.is_watching = is_on

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_watching = self.is_watching
        self.watch(False)
        try:
            yield
        finally:
            self.watch(was_watching)

    def protect(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._by_storage[storage_key(tensor)].append(tensor)

    def stop(self) -> None:
        self.watch(False)
        self._by_storage.clear()

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in written_arguments(op)]
        for target in tensors_in(written):
            for tensor in self._by_storage.pop(storage_key(target), ()):
                tensor.data = tensor.clone()
        return op(*args, **kwargs)


class Operand:
    """One tensor that a call was given, with `held`, which has the values that it had then and no history."""

    def __init__(self, tensor: Tensor, is_private: bool = False) -> None:
        """`is_private`: the tensor is a copy that nothing else can write."""
        with unobserved():
            self.sample = None if is_private else Sample.of(tensor)
            self.tensor, self.held, self._memory = tensor, tensor.detach(), tensor.detach()
            self.layout = TensorLayout.of(tensor)
        self._version, self._node = version_of(tensor), tensor.grad_fn
        self.is_frozen = False

    def freeze(self) -> None:
        """Gives it a copy of its own. From now on, a call that reads it must make no history."""
        if not self.is_frozen:
            self.held, self.is_frozen = self.held.clone(), True

    @property
    def value(self) -> Tensor:
        """What a call reads, within `rewound`."""
        return self.held if self.is_frozen else self.tensor

    @property
    def sampled_values(self) -> Tensor | None:
        return None if self.sample is None else self.sample.values

    @property
    def has_changed(self) -> bool:
        """Whether the tensor has been written, or its `.data` replaced, and that matters."""
        if self.is_frozen:
            return False
        places = ((storage_key(one), one.storage_offset(), one.shape, one.stride()) for one in (self.tensor, self.held))
        return len(set(places)) > 1 or version_of(self.tensor) != self._version

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Puts the tensor back as it was for a while, so that autograd later treats it as it would have."""
        if not self.has_changed:
            yield
            return
        tensor, version = self.tensor, version_of(self.tensor)
        is_copy = storage_key(self.held) != storage_key(self._memory)
        if (version != self._version and not is_copy) or tensor.grad_fn is not self._node:
            raise _written("it has another history or version")
        now, tensor.data = tensor.data, self.held
        set_version_counter(tensor, self._version)
        try:
            yield
        finally:
            tensor.data = now
            set_version_counter(tensor, version)
        if is_copy and torch.is_grad_enabled():  # what autograd has just saved would have been written too
            self.sample = None
            self.held.data.copy_(self._memory)

    def release(self) -> None:
        """Lets go of the tensor. Autograd's nodes refer to this object for as long as a loss is kept."""
        del self.tensor, self.held, self._memory, self._node
        if self.sample is not None:  # the nodes that need its values have saved them, and backward frees those
            self.sample = dataclasses.replace(self.sample, values=_NO_VALUES)


def compared(operands: Sequence[Operand], held: Sequence[Tensor], values: Sequence[Tensor | None]) -> ValueCheck:
    """Compares tensors with the `values` of their samples. That shows a write that was no operator, as by NumPy."""
    check = ValueCheck(_written, None, is_lossy=False)
    for operand, tensor, sampled in zip(operands, held, values, strict=True):
        if operand.sample is not None and sampled is not None:
            check.compare(dataclasses.replace(operand.sample, values=sampled), tensor)
    return check


def check_in_backward(operands: Sequence[Operand], results: Iterable[Tensor]) -> None:
    """Compares operands with their samples now. The host reads the verdict in the backward of some results."""
    if nodes := {result.grad_fn for result in results if result.grad_fn is not None}:
        check = compared(operands, [one.held for one in operands], [one.sampled_values for one in operands])
        for node in nodes:
            node.register_prehook(lambda _: check.conclude())


def _written(difference: str) -> ReplayError:
    return ReplayError(
        f"a tensor from which the logits come was written in place before recut had computed them: {difference}. "
        'Write to a copy of it, or set rewrites="none".'
    )
