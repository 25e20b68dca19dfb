"""What a save method is."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from recut.ir.graph import Value
from recut.ir.sizes import Size

if TYPE_CHECKING:
    import torch


class Layout(NamedTuple):
    """What a loaded tensor must be, besides its values and its shape."""

    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]  # its dimensions in memory, outermost first

    def arrange(self, values: torch.Tensor) -> torch.Tensor:
        """Some values in this layout."""
        dense = values.to(self.device, self.dtype).permute(self.order).contiguous()
        return dense.permute([self.order.index(dim) for dim in range(len(self.order))])


class StoreCost(NamedTuple):
    """What it takes to store one value and to load it again, besides reading and writing it and its stand-in.

    Those count at the speed of the device's own memory.
    """

    store_flops: Size
    load_flops: Size
    scratch_bytes: Size  # the store op's temporaries; uncompiled, the load op takes as many


class SaveMethod(abc.ABC):
    """A way to keep a value from forward to backward as something smaller, which is called its *stand-in*.

    Forward runs a store op after the value's last reader, and saves the stand-in. Backward runs a load op before it
    reads the value. For each value the planner weighs every method against a plain save and a replay.

    The planner and the command line use this class without PyTorch, so only `store` and `load` may import torch.
    """

    name: ClassVar[str]  # in options, plans and dumps
    description: ClassVar[str]  # completes "the tensor is ..."
    is_lossy: ClassVar[bool]  # if so, it is not used for what docs/budgets.md says stays exact
    # If so, its store and its load only start a copy, and the plan says where each is waited for.
    is_asynchronous: ClassVar[bool] = False
    tolerance: ClassVar[float] = 0.0  # the relative error in a gradient that `recut.verify` allows it

    @abc.abstractmethod
    def accepts(self, value: Value) -> bool:
        """Whether the method can store a dense value of this dtype and shape."""

    @abc.abstractmethod
    def stand_in(self, value: Value) -> Value:
        """What is saved in a value's place. Its bytes are those that it takes on the step's device."""

    @abc.abstractmethod
    def cost(self, value: Value, is_compiled: bool) -> StoreCost:
        """The cost for one value. `is_compiled` says that Inductor generates the kernels."""

    @abc.abstractmethod
    def store(self, tensor: torch.Tensor, is_compiled: bool) -> tuple[torch.Tensor, ...]:
        """The tensors that make up the stand-in. A graph traces this on fake tensors, and a wrapper calls it.

        A wrapper that replaces several saved views of one storage passes all of it, as a matrix with their row length.
        """

    @abc.abstractmethod
    def load(self, parts: Sequence[torch.Tensor], like: Layout) -> torch.Tensor:
        """The value again, as `like.arrange` lays it out."""

    def suits(self, value: Value) -> bool:
        """Whether the method may be used for a value, as far as the value alone can tell.

        A mask's huge entries would flush their neighbours to zero under a shared scale.
        """
        return value.is_dense and not (self.is_lossy and value.is_mask) and self.accepts(value)
