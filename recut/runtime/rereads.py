"""Checks by value the inputs and outputs of a graph that its backward reads only in order to recompute.

With no recompute, other code may write to such a tensor between forward and backward, as to the buffer in
`tanh(x + buffer)`. Autograd's version check notices that, unless the write goes through `.data`. So Python samples the
tensor after the compiled forward and again before the compiled backward, and the wrappers' check compares the two.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from recut import scope
from recut.compat.autograd import retains_graph, running_node, saved_data_of
from recut.compat.direct import call_directly, flatten_together
from recut.compat.joint import input_position
from recut.compat.tensors import is_readable, local_tensors, storage_key
from recut.errors import ReplayError
from recut.ir.graph import Graph, Op, Owner
from recut.ir.plan import Schedule
from recut.ops import SMALL_BYTES, tensors_in
from recut.runtime.replay.samples import SAMPLE_SIZE, Sample
from recut.runtime.replay.value_check import ValueCheck
from recut.runtime.snapshot.storage import INTEGERS

# These may be given a tensor for its shape alone, as a layer norm's derivative is given the bias.
_MAY_IGNORE_VALUES = re.compile(r"_backward|_like$|::new_")
# A checksum's separate sums, so that it changes when a value moves. A prime, and few enough for one sample to hold all.
_LANES = 31
_SAMPLED_ITEM_BYTES = 4 + 2  # of a tensor in FP32, and of its checksum
SavesOf = Callable[[Any], Sequence[Any]]  # gives what an autograd node holds for each of its saves


@dataclass(frozen=True)
class Rereads:
    """What a plan's backward reads of the tensors that a caller can reach, and a plain backward would not."""

    inputs: tuple[int, ...] = ()  # by position among the Dynamo graph's
    has_outputs: bool = False

    def __bool__(self) -> bool:
        return bool(self.inputs) or self.has_outputs

    def to_copy(self, args: Sequence[Any]) -> list[Tensor]:
        """The inputs that a captured call saves as copies, so that other code may still write to them."""
        leaves = (args[at] for at in self.inputs if args[at].is_leaf)
        return [one for one in leaves if one.numel() * one.itemsize <= SMALL_BYTES and one.is_contiguous()]

    def watch(self, node: Any, args: Sequence[Any], results: Sequence[Any], saves_of: SavesOf = saved_data_of) -> None:
        """Makes the backward of a compiled call raise if they have changed. `node` is that call's autograd node."""
        if not self or scope.current.region is not None:  # a wrapper checks all that is saved inside it
            return
        reachable = tensors_in([*(args[position] for position in self.inputs), *(results if self.has_outputs else ())])
        places = {_place(local) for tensor in reachable for local in local_tensors(tensor)}
        saved = enumerate(saves_of(node))
        # A hook that has replaced a save with a copy has put it out of reach.
        indices = [index for index, data in saved if isinstance(data, Tensor) and _place(data) in places]
        if indices:
            node.register_prehook(_Watch(node, indices, saves_of).compare)


NO_REREADS = Rereads()


def find_rereads(graph: Graph, schedule: Schedule, value_nodes: Sequence[fx.Node]) -> Rereads:
    """`graph` has no rewrite applied, so its backward is the plain one. `value_nodes` has each value's joint node."""
    planned, plain = graph.with_alternatives(schedule.alternatives).ops, {op for op in graph.ops if op.backward}
    read = _read_by(op for op in map(planned.__getitem__, schedule.steps) if op not in plain)
    read -= _read_plainly(graph)
    positions = {
        input_position(node)
        for index, (value, node) in enumerate(zip(graph.values, value_nodes, strict=False))
        if index in read and value.owner in (Owner.WEIGHT, Owner.INPUT) and value.dtype != "object"  # state is copied
    }
    inputs = sorted(position for position in positions if position is not None)
    return Rereads(tuple(inputs), not read.isdisjoint(graph.outputs))


def most_sample_bytes(graph: Graph) -> int:
    """What the samples of one call may hold from forward to backward, under any schedule."""
    given = {at for at, value in enumerate(graph.values) if value.owner in (Owner.WEIGHT, Owner.INPUT)}
    values = [graph.values[at] for at in given.union(graph.outputs) - _read_plainly(graph)]
    tensors = [value for value in values if value.bytes]
    small = [value.dtype for value in tensors if isinstance(value.bytes, int) and value.bytes <= SMALL_BYTES]
    return (len(tensors) - len(small) + len(set(small))) * SAMPLE_SIZE * _SAMPLED_ITEM_BYTES


def _read_plainly(graph: Graph) -> set[int]:
    return _read_by(op for op in graph.ops if op.backward and not _MAY_IGNORE_VALUES.search(op.target))


def _read_by(ops: Iterable[Op]) -> set[int]:
    return {value for op in ops for value in op.inputs}


def _place(tensor: Tensor) -> tuple[int, int]:
    return (key := storage_key(tensor)), int(tensor.storage_offset()) if key else 0


class _Watch:
    """Samples of some of a node's saves. It holds neither the node nor the saves."""

    def __init__(self, node: Any, indices: Sequence[int], saves_of: SavesOf) -> None:
        self._indices, self._saves_of = indices, saves_of
        tensors = self._tensors(node)
        self._shapes = list(dict.fromkeys(tuple(tensor.shape) for tensor in tensors))
        self._samples = [Sample.of(part) for part in call_directly(_with_checksums, tensors)]

    def _tensors(self, node: Any) -> list[Tensor]:
        saved = self._saves_of(node)
        return [saved[index] for index in self._indices if is_readable(saved[index])]

    def compare(self, gradients: object) -> None:
        """The node's pre-hook."""
        if not self._samples:  # autograd is about to say that the graph has been freed
            return
        saved = self._saves_of(running_node())
        if not all(isinstance(saved[index], Tensor) for index in self._indices):  # a hook has since packed one away
            return
        check = ValueCheck(self._error)
        parts = call_directly(_with_checksums, self._tensors(running_node()))
        for sample, part in zip(self._samples, parts, strict=False):  # new shapes make a checksum differ too
            check.compare(sample, part)
        if not retains_graph():
            self._samples = []
        check.conclude()

    def _error(self, difference: str) -> ReplayError:
        return ReplayError(
            "a tensor that a compiled graph reads again in order to recompute has changed since forward, so the "
            f"gradients are wrong. Its shape is {' or '.join(map(str, self._shapes))}. A write through .data is the "
            "likely cause. Make it after backward, or give the module a new tensor in place of the old one."
        )


def _with_checksums(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors to sample. A checksum shows a write to a few elements, and small tensors share their launches."""
    large: list[Tensor] = []
    small: dict[object, list[Tensor]] = collections.defaultdict(list)
    for tensor in tensors:
        (small[tensor.device, tensor.dtype] if tensor.nbytes <= SMALL_BYTES else large).append(tensor)
    return [part for data in (*large, *map(flatten_together, small.values())) for part in (data, _checksum(data))]


def _checksum(data: Tensor) -> Tensor:
    """Wrapping sums of a tensor's bits, in pieces that a float holds exactly. The tensor is not copied."""
    data = torch.view_as_real(data.resolve_conj()) if data.is_complex() else data
    data = data.permute(sorted(range(data.dim()), key=data.stride, reverse=True))
    words = data.view(INTEGERS[data.itemsize])
    if not data.is_contiguous():
        return words.sum(dtype=words.dtype).long().view(1).view(torch.int16)
    is_aligned = data.nbytes % 8 == data.storage_offset() * data.itemsize % 8 == 0
    words = words.view(-1).view(torch.int64 if is_aligned else words.dtype)
    rest = len(words) % _LANES
    sums = words[rest:].view(-1, _LANES).sum(0, dtype=words.dtype)
    return torch.cat([words[:rest], sums]).long().view(torch.int16)
