"""The places in forward's autograd graph where a wrapper has dropped a saved tensor, and the hook that fills them."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from recut.compat.autograd import retains_graph
from recut.compat.frames import DynamoContext, leave_dynamo, never_compiled, only_inlined
from recut.compat.tensors import PLAIN_TYPES, view_base
from recut.runtime.replay.region_pass import ForwardRecord
from recut.runtime.replay.samples import Sample
from recut.runtime.replay.value_check import ValueCheck
from recut.runtime.saved_tensors import SavedTensor

WeightPlace = tuple[int, int]  # a parameter's id, and the offset of a view within it


class Replayable(Protocol):
    """The wrapped call to which a slot belongs."""

    record: ForwardRecord

    def replay(self) -> None:
        """Fills its slots."""


class SavedSlot:
    """The place of one saved tensor, empty until a replay fills it. `graph` names the compiled code that saved it."""

    __slots__ = ("__weakref__", "call", "graph", "layout", "sample", "saved", "weight")

    def __init__(self, call: Replayable, tensor: Tensor, graph: str | None) -> None:
        self.call, self.layout, self.graph = call, (tensor.shape, tensor.dtype), graph
        self.saved: SavedTensor | None = None
        self.sample: Sample | None = None
        self.weight: WeightPlace | None = None  # in place of a sample: backward would read this very tensor anyway

    def expect(self, tensor: Tensor, graph: str | None, check: ValueCheck) -> None:
        """Raises, now or through `check`, unless a replay's tensor is the one that forward saved here."""
        record, layout = self.call.record, (tensor.shape, tensor.dtype)
        if graph != self.graph:  # two graphs may save unlike values of like shapes
            raise record.diverged("it ran other compiled code", is_compiled=True)
        if layout != self.layout:
            raise record.diverged(f"it saved {layout} in place of {self.layout}")
        if self.weight is not None and self.weight != weight_place(tensor):
            raise record.diverged(f"it read another weight of shape {tuple(tensor.shape)}")
        check.compare(self.sample, tensor)


def weight_place(tensor: Tensor) -> WeightPlace | None:
    """None unless a tensor is a plain parameter, or a view of one."""
    if type(tensor) not in PLAIN_TYPES or type(base := view_base(tensor)) is not torch.nn.Parameter:
        return None
    return id(base), 0 if base is tensor else int(tensor.storage_offset() - base.storage_offset())


@only_inlined
def unpack_slot(slot: SavedSlot | SavedTensor) -> Tensor:
    """The unpack hook of a wrapper's forward."""
    if isinstance(slot, SavedTensor):
        return slot.unpack()
    if slot.saved is None:
        leave_dynamo(_replay, slot.call)
    return _take(slot)


def _replay(_: DynamoContext, call: Replayable) -> None:
    call.replay()


@never_compiled
def _take(slot: SavedSlot) -> Tensor:
    assert slot.saved is not None
    tensor = slot.saved.unpack()
    if retains_graph():  # otherwise autograd is about to free the slot
        slot.saved = None
    return tensor
