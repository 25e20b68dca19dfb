"""The values, ops and module calls of a graph that is being recorded, and the storages behind its values."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from recut.compat.tensors import local_tensors, storage_key, view_base
from recut.ir.graph import ModuleCall, Op, Owner, Symbol, Value
from recut.ir.sizes import Size
from recut.ops.call import dtype_name
from recut.runtime.recording.deliveries import Delivered


class GraphTables:
    """A graph under construction. A value is *routed* if its size follows that of a delivery of rows."""

    def __init__(self, resident: Iterable[Tensor]) -> None:
        self.values: list[Value] = []
        self.ops: list[Op] = []
        self.calls: list[ModuleCall] = []
        self.routed: dict[int, int] = {}  # by value: its delivery's position
        self.live: dict[int, int] = {}  # by storage: its value
        self._resident = {storage_key(local): local for tensor in resident for local in local_tensors(tensor)}
        self._watches: dict[int, weakref.ref[Any]] = {}
        self._freed: list[int] = []

    def find(self, tensor: Tensor) -> int | None:
        """A tensor's value, or None if nothing was seen to make it and it is not known to be resident."""
        key = storage_key(tensor)
        is_weight = isinstance(view_base(tensor), nn.Parameter)
        if key not in self.live and (is_weight or key in self._resident):
            self.add_value(tensor, Owner.WEIGHT if is_weight else Owner.INPUT)
        return self.live.get(key)

    def add_value(self, tensor: Tensor, owner: Owner = Owner.STEP, delivery: int | None = None) -> int:
        """Makes a tensor's storage stand for a new value from here on."""
        key, storage = storage_key(tensor), tensor.untyped_storage()
        dtype, is_dense = dtype_name(tensor.dtype), storage.nbytes() == tensor.nbytes
        value = self.add_bytes(storage.nbytes(), owner, dtype, tuple(tensor.shape), is_dense and owner is Owner.STEP)
        self.live[key] = value
        self._watches[key] = weakref.ref(storage, functools.partial(_on_free, self.live, self._freed, key))
        if delivery is not None:
            self.routed[value] = delivery
        return value

    def add_bytes(
        self,
        size: int,
        owner: Owner = Owner.STEP,
        dtype: str = "uint8",
        shape: tuple[int, ...] = (),
        dense: bool = False,
    ) -> int:
        """Adds a value that no live tensor stands for."""
        self.values.append(Value(f"v{len(self.values)}", size, dtype, shape, owner, dense))
        return len(self.values) - 1

    def add_op(self, target: str, inputs: Iterable[int] = (), outputs: Sequence[int] = (), **fields: Any) -> int:
        """Adds an op, and names its results after it."""
        name = f"{target.rpartition(':')[2].strip('_')}_{len(self.ops)}"
        for position, value in enumerate(outputs):
            self.values[value] = dataclasses.replace(
                self.values[value], name=f"{name}_{position}" if position else name
            )
        self.ops.append(Op(name, target, tuple(dict.fromkeys(inputs)), tuple(outputs), **fields))
        return len(self.ops) - 1

    def note_frees(self, call: int) -> None:
        """Adds an op that reads what Python has let go of since the last op, unless that op read it."""
        freed, self._freed[:] = list(self._freed), []
        last = self.ops[-1].inputs if self.ops else ()
        if late := [value for value in freed if value not in last and self.values[value].owner is Owner.STEP]:
            self.add_op("free", late, call=call)

    def release_inputs(self) -> None:
        """Lets go of the step's inputs, once forward has ended."""
        self._resident.clear()

    def copy(self) -> GraphTables:
        """Tables to which more can be added, leaving these as they are."""
        twin = GraphTables(())
        twin.values, twin.ops, twin.calls, twin.routed = [*self.values], [*self.ops], self.calls, {**self.routed}
        return twin

    def size(self, value: int) -> int:
        size = self.values[value].bytes
        assert isinstance(size, int)
        return size


def _on_free(live: dict[int, int], freed: list[int], key: int, _: object) -> None:
    if key in live:
        freed.append(live.pop(key))


def rows_symbol(delivery: int) -> str:
    """The name of the symbol for a delivery's rows."""
    return f"rows{delivery}"


def symbols_of(deliveries: Sequence[Delivered]) -> tuple[Symbol, ...]:
    """A symbol for each delivery's rows, which `imbalance` scales."""
    return tuple(Symbol(rows_symbol(at), got.balanced_rows, received=True) for at, got in enumerate(deliveries))


def routed_size(size: Size, deliveries: Sequence[Delivered], delivery: int | None) -> Size:
    """A number that was measured at a delivery's real rows, as an expression in that delivery's symbol."""
    if delivery is None or not deliveries[delivery].rows or not size or not isinstance(size, int):
        return size
    return f"{size}*{rows_symbol(delivery)}/{deliveries[delivery].rows}"
