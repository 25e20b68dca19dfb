"""Watches one forward, in which every block is wrapped, and works out what the step holds at each point."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recut.compat.autograd import is_compiled_node, next_sequence_number, nodes_since, saved_tensors_of, sequence_number
from recut.compat.distributed import group_name_of_call
from recut.compat.modes import ObserverMode
from recut.compat.tensors import local_tensors, storage_key, view_base
from recut.ir.allocator import allocated_bytes
from recut.ir.graph import PRODUCTS, Work
from recut.ir.hardware import arithmetic_dtype, default_hardware
from recut.ops import OpCall, derivative_scratch_bytes, device_name, flop_factors, name_of, scratch_bytes
from recut.ops.call import tensors_in
from recut.options import Options
from recut.partitioner.block_planner import BlockProfile, StepProfile
from recut.runtime.recording.backward_estimate import BackwardNode, estimate_backward
from recut.runtime.replay.forward_pass import ForwardPass
from recut.runtime.replay.op_handling import ReplayAction, handling_of
from recut.runtime.replay.region_call import RegionCall, RegionConfig

_FOR_GOOD = -1
# FSDP holds a block's gathered weights, the next block's, a gather's buffer, and a reduction's input and output.
_SHARDED_COPIES = 5


@dataclass(slots=True)
class _Storage:
    """`until` numbers the earliest autograd node that saves it, after which backward frees it."""

    bytes: int
    watch: Any
    span: _WrappedCall | None
    until: int | None = None
    is_dropped: bool = False
    keepers: int = 0


@dataclass(eq=False)
class _WrappedCall:
    """One wrapped call. Its byte counts are above `entry_bytes`, and as if it had kept its saves."""

    region: RegionConfig
    began: int
    entry_bytes: int
    ended: int = 0
    freed_bytes: int = 0
    saved_bytes: int = 0
    peak_bytes: int = 0
    weight_bytes: int = 0
    transport_bytes: int = 0
    collectives: int = 0
    flops: int = 0
    time_ns: int = 0
    is_opaque: bool = False
    has_group: bool = False
    may_chain: bool = False
    links: list[_Storage] = field(default_factory=list)  # inputs that are outputs of the call before, as they came
    saves: list[tuple[int, int]] = field(default_factory=list)  # each one's node and bytes


class MemoryProfiler(ObserverMode):
    """A dispatch mode that follows each storage's life. `groups` collects the process groups that the forward used."""

    def __init__(self, options: Options, model: nn.Module, inputs: Any) -> None:
        super().__init__()
        self.groups: dict[str, None] = {}
        self._options, self._model = options, model
        tensors = RegionConfig("").reach().add([model, inputs]).tensors
        self._resident = {storage_key(local): local for tensor in tensors for local in local_tensors(tensor)}
        self._hardware = options.hardware or default_hardware(device_name(tensors))
        weights = list(model.parameters())
        local = sum(part.numel() for weight in weights for part in local_tensors(weight))
        self._shard, self._sharded = local / max(1, sum(weight.numel() for weight in weights)), set[int]()
        self._storages: dict[int, _Storage] = {}
        self._live = 0
        self._spans: list[_WrappedCall] = []
        self._span: _WrappedCall | None = None
        self._forward_peaks: dict[int, int] = defaultdict(int)  # outside spans, by how many spans came before
        self._node_saves: dict[int, list[int]] = defaultdict(list)
        self._node_scratch: dict[int, int] = {}  # what a node's backward kernel is known to allocate
        self._graph_bytes: dict[int, int] = {}  # what a plan says that a compiled node's backward adds to its saves
        self._latest: dict[tuple[Any, int], _Storage | None] = {}  # the last span's outputs, by their edges
        self._began = next_sequence_number()

    def run(self, call: Callable[[], Any]) -> Any:
        with self:
            return call()

    def close(self) -> None:
        """Lets go of the first call's tensors now, without waiting for the collector."""
        self._storages.clear()
        self._resident.clear()
        self._latest.clear()

    def handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        handling = handling_of(op, self._options.structure.transport)
        inputs, results = tensors_in([*args, *kwargs.values()]), tensors_in([result])
        for tensor in (*inputs, *results):  # a compiled kernel's result is first seen when something reads it
            self._track(tensor)
        if handling.action is not ReplayAction.VIEW:
            dense = [tensor for tensor in results if tensor.layout is torch.strided]
            call = OpCall(op, args, kwargs, result, inputs, dense)
            known = scratch_bytes(call, handling.facts, is_cuda=any(tensor.is_cuda for tensor in dense))
            self._reach(max([known, *(tensor.nbytes for tensor in dense)]))
            if later := derivative_scratch_bytes(call):
                self._node_scratch[next_sequence_number() - 1] = later
            if handling.action is ReplayAction.TRANSPORT and (group := group_name_of_call(op, args, kwargs)):
                self.groups[group] = None
            if self._span is not None:
                self._price(self._span, call, handling.facts.work)
                if handling.action is ReplayAction.TRANSPORT:
                    self._span.collectives += 1
                    self._span.has_group = bool(group)
                    self._span.transport_bytes += sum(x.nbytes for x in handling.targets(args, kwargs) or results)
        return result

    def _price(self, span: _WrappedCall, call: OpCall, work: Work) -> None:
        flops = math.prod(flop_factors(call, work))
        read, written = (
            sum(it.nbytes for it in some if it.layout is torch.strided) for some in (call.inputs, call.results)
        )
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in (*call.inputs, *call.results[:1])]
        dtype = arithmetic_dtype(work, dtypes, dtypes[-1] if dtypes else "")
        span.flops += flops if work in PRODUCTS else 0
        span.time_ns += self._hardware.kernel_ns(name_of(call.op), work, flops, dtype, read, written)

    def _track(self, tensor: Tensor) -> _Storage | None:
        key = storage_key(tensor)
        if not key or key in self._resident or isinstance(view_base(tensor), nn.Parameter):
            return None
        if key not in self._storages:
            storage = tensor.untyped_storage()
            size = allocated_bytes(storage.nbytes()) if tensor.is_cuda else storage.nbytes()
            self._storages[key] = _Storage(size, weakref.ref(storage, lambda _: self._free(key)), self._span)
            self._live += size
        return self._storages[key]

    def _free(self, key: int) -> None:
        if (storage := self._storages.pop(key, None)) is not None:
            self._live -= storage.bytes
            if storage.is_dropped and storage.span is not None:
                storage.span.freed_bytes += storage.bytes

    def _reach(self, scratch: int) -> None:
        """Notes the present level, with room for a kernel's own scratch."""
        if (span := self._span) is not None:
            span.peak_bytes = max(span.peak_bytes, self._live + span.freed_bytes - span.entry_bytes + scratch)
        else:
            self._forward_peaks[len(self._spans)] = max(self._forward_peaks[len(self._spans)], self._live + scratch)

    def _saving(self, tensor: Tensor, node: int) -> list[_Storage]:
        storages = list(filter(None, map(self._track, local_tensors(tensor))))
        self._node_saves[node] += [storage.bytes for storage in storages]
        return storages

    def _keep(self, tensor: Tensor, node: int) -> None:
        for storage in self._saving(tensor, node):
            storage.until = node if storage.until is None else min(node, storage.until)
            storage.keepers += 1

    def dropped(self, tensor: Tensor) -> None:
        """Notes a tensor that a wrapper did not keep."""
        node = next_sequence_number() - 1
        for storage in self._saving(tensor, node):
            if self._span is not None and storage.span is self._span and not storage.is_dropped:
                storage.is_dropped = True
                self._span.saves.append((node, storage.bytes))
        self._reach(0)

    def ran_graph(self, began: int, results: Sequence[Any], peak_bytes: int, saved_bytes: int) -> None:
        """Notes a graph of our backend, whose plan knows what its kernels hold out of sight."""
        for tensor in tensors_in(results):
            self._track(tensor)
        self._reach(peak_bytes - (saved_bytes if self._span else 0))  # a wrapper has shown its saves already
        self._graph_bytes.update(dict.fromkeys(range(began, next_sequence_number()), peak_bytes - saved_bytes))

    @contextlib.contextmanager
    def wrapping(self, call: RegionCall) -> Iterator[None]:
        """Around a wrapped call."""
        for tensor in call.live_inputs:
            self._keep(tensor, call.began)
        self._span = span = _WrappedCall(call.region, call.began, self._live)
        span.links = list(filter(None, map(self._latest.get, call.edges)))
        try:
            yield
        finally:
            span.ended, self._span = next_sequence_number(), None
            self._spans.append(span)

    def returned(self, call: RegionCall, first: ForwardPass, outputs: Sequence[Tensor]) -> None:
        """Notes a wrapped call's results, while its own graph is still there."""
        span = self._span
        assert span is not None
        made = (self._track(local) for tensor in outputs for local in local_tensors(tensor))
        passed_on = {id(it): it.bytes for it in made if it is not None and it.span is span and not it.is_dropped}
        span.saved_bytes = max(0, self._live + span.freed_bytes - span.entry_bytes - sum(passed_on.values()))
        self._live += (copies := call.record.state.resident.copied_bytes())
        self._storages[-len(self._spans) - 1] = _Storage(copies, None, span)
        span.peak_bytes += 2 * copies
        if call.sharded_weights:
            self._sharded.update(map(id, call.sharded_weights))
            span.weight_bytes = _SHARDED_COPIES * sum(weight.nbytes for weight in call.sharded_weights)
        if first.rows.dispatched:
            groups = [
                it for buffer in first.rows.buffers for it in vars(buffer).values() if isinstance(it, dist.ProcessGroup)
            ]
            self.groups.update(dict.fromkeys(group.group_name for group in groups))
            span.is_opaque, span.has_group = True, span.has_group or bool(groups)
        span.may_chain = not call.sharded_weights and not call.is_reentrant(first.rows.dispatched)
        self._latest = {(tensor.grad_fn, tensor.output_nr): self._track(tensor) for tensor in outputs}
        if call.is_reentrant(first.rows.dispatched):  # its graph will be one node
            moments = estimate_backward(outputs, span.began, self._working, lambda _: 1)
            inner = max(moment.live_bytes + moment.working_bytes for moment in moments)
            span.peak_bytes = max(span.peak_bytes, span.saved_bytes + sum(passed_on.values()) + inner)

    def _working(self, node: Any, temporaries: int, operand: int) -> int:
        number = sequence_number(node)
        saves = self._node_saves.get(number, [])
        if is_compiled_node(node):  # another backend's may hold a gradient for each of its saves
            return self._graph_bytes.get(number, max(sum(saves), 2 * temporaries * max([operand, *saves])))
        return max(temporaries * max([operand, *saves]), self._node_scratch.get(number, 0))

    def _share(self, leaf: Tensor) -> float:
        return self._shard if id(leaf) in self._sharded else 1

    def profile(self, result: Any) -> StepProfile:
        """What the step will hold, given what its forward returned."""
        outputs = RegionConfig("").reach().add([result, self._model]).tensors
        for node in nodes_since(outputs, self._began):
            for tensor, _ in saved_tensors_of(node):
                self._keep(tensor, sequence_number(node))
        lasting = {storage_key(local) for tensor in outputs for local in local_tensors(tensor)}
        for key in lasting.intersection(self._storages):
            self._storages[key].keepers += 1
        held = _HeldBytes(
            (_FOR_GOOD if key in lasting else _release(storage), storage.bytes)
            for key, storage in self._storages.items()
        )
        moments = list(estimate_backward(outputs, self._began, self._working, self._share))
        between = dict(self._forward_peaks)
        inside: dict[_WrappedCall, list[BackwardNode]] = defaultdict(list)
        ends = [span.ended for span in self._spans]
        for moment in moments:
            done = bisect.bisect_right(ends, moment.sequence)
            if done < len(ends) and self._spans[done].began <= moment.sequence:
                inside[self._spans[done]].append(moment)
            else:
                total = held.up_to(moment.sequence) + moment.live_bytes + moment.working_bytes
                between[done] = max(between.get(done, 0), total)
        weights = max((span.weight_bytes for span in self._spans), default=0)
        blocks = tuple(self._block(span, inside[span], held, weights) for span in self._spans)
        gaps = tuple(between.get(index, 0) + weights for index in range(len(blocks) + 1))
        return StepProfile(blocks, gaps, self._live, moments[-1].live_bytes)

    def _block(self, span: _WrappedCall, moments: list[BackwardNode], held: _HeldBytes, weights: int) -> BlockProfile:
        before, replayed = held.up_to(span.ended - 1), _HeldBytes(span.saves)
        entering = max((moment.live_bytes for moment in moments[:1]), default=0)
        totals = [before + replayed.up_to(it.sequence) + it.live_bytes + it.working_bytes for it in moments]
        peak = max([max(before + entering, span.entry_bytes) + span.peak_bytes, *totals])
        scale = self._options.imbalance if span.collectives or span.is_opaque else 1
        return BlockProfile(
            name=span.region.name,
            peak_bytes=int(peak + (scale - 1) * span.peak_bytes) + weights,
            saved_bytes=int(scale * span.saved_bytes),
            transport_bytes=0 if span.region.saves_transport else int(scale * span.transport_bytes),
            collectives=0 if span.region.saves_transport else max(span.collectives, span.is_opaque),
            flops=span.flops,
            time_ns=span.time_ns,
            is_opaque=span.is_opaque,
            is_fixed=(span.is_opaque or span.collectives > 0) and not span.has_group,
            is_chained=span.region.chained,
            link_bytes=sum(it.bytes for it in span.links if it.keepers == 1) if span.may_chain else None,
        )


def _release(storage: _Storage) -> int:
    """What a wrapper made and still holds, such as its routes, goes with that wrapper."""
    if storage.span is not None:
        return storage.span.began if storage.until is None else storage.until
    return _FOR_GOOD if storage.until is None else storage.until


class _HeldBytes:
    """Bytes that backward frees at given nodes."""

    def __init__(self, sizes: Any) -> None:
        pairs = sorted(sizes)
        self._nodes = [node for node, _ in pairs]
        self._totals = [0, *itertools.accumulate(size for _, size in pairs)]

    def up_to(self, node: int) -> int:
        """What is still held while a node runs."""
        return int(self._totals[bisect.bisect_right(self._nodes, node)])
