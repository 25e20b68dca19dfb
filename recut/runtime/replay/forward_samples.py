"""The samples that one forward of a region leaves for the check by value."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable

from torch import Tensor, UntypedStorage

from recut.compat.tensors import storage_key, version_of
from recut.runtime.replay.samples import Sample, data_of
from recut.runtime.replay.uninitialised import UninitialisedMemory

# A Python loop over tokens saves so many small tensors that their samples would outweigh the region's input. So past
# this many of one shape, the nth is sampled in one call out of n / _THINNING.
_ALL_SAVES, _THINNING = 32, 4
_PHASES = itertools.count()


class ForwardSamples:
    """Those of saved tensors go into their slots. A reentrant replay fills no slot, so it compares the lists here."""

    def __init__(self) -> None:
        self.inputs: list[Sample | None] = []
        self.operands: list[Sample | None] = []
        self.outputs: list[Sample | None] = []
        self.uninitialised = UninitialisedMemory()
        self.nbytes = 0
        self._counts: dict[Hashable, int] = {}  # of saved tensors, by shape
        self._phase = next(_PHASES)
        self._saved: dict[int, tuple[weakref.ref[UntypedStorage], Hashable, Sample]] = {}  # the latest of each storage

    def take(self, tensor: Tensor, is_fused: bool = False, is_input: bool = False) -> Sample | None:
        """`is_fused`: a compiled graph may have made the tensor."""
        if (data := data_of(tensor)) is None or self.uninitialised.is_meaningless(data):
            return None
        sample = Sample.of(data, is_input)
        sample.gaps = self.uninitialised.gaps_of(data, is_fused)
        self.nbytes += sample.values.nbytes
        return sample

    def take_saved(self, tensor: Tensor, is_fused: bool) -> Sample | None:
        """Several operators may save one tensor, and they share its sample."""
        if (sample := self._sample_of_saved(tensor)) is not None:
            return sample
        shape = None if tensor.is_nested else tensor.shape
        count = self._counts[shape] = self._counts.get(shape, 0) + 1
        if count > _ALL_SAVES and (count + self._phase) % (count // _THINNING):
            return None
        if (sample := self.take(tensor, is_fused)) is not None and type(tensor) is Tensor:
            self._saved[storage_key(tensor)] = weakref.ref(tensor.untyped_storage()), _view_of(tensor), sample
        return sample

    def keep_rows(self, operand: Tensor, rows: Tensor) -> None:
        """Notes the rows of a saved matrix that a grouped matmul has read."""
        if (sample := self._sample_of_saved(operand)) is not None and sample.gaps:
            sample.keep_rows(rows)

    def seal(self) -> None:
        """Ends the record, after which a saved tensor's sample lives only as long as its slots."""
        self._saved.clear()
        self._counts.clear()

    def _sample_of_saved(self, tensor: Tensor) -> Sample | None:
        if (saved := self._saved.get(storage_key(tensor))) is None:
            return None
        storage, view, sample = saved
        return sample if storage() is not None and view == _view_of(tensor) else None


def _view_of(tensor: Tensor) -> Hashable:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, version_of(tensor)
