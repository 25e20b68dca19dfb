"""A wrapper's first pass, which records its routes, its effects and the resident tensors that it touches.

A kernel is *out of sight* if it bypasses PyTorch's dispatcher, as Triton, pybind and Inductor's fused kernels do.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.parameter import is_lazy

from recut.compat.distributed import completed_work, is_null_work, wait_for_collective
from recut.compat.modes import named_arguments, without_dispatch_modes
from recut.compat.tensors import local_tensors, may_be_symmetric, storage_key
from recut.errors import still_lazy
from recut.ops import aten, is_built_in, name_of
from recut.ops.call import tensors_in
from recut.runtime.replay.effects import RecordedEffect
from recut.runtime.replay.op_handling import ObservedCall, ReplayAction
from recut.runtime.replay.recorded_results import RecordedResult, ResultKey, StoredResult, map_tensors
from recut.runtime.replay.region_pass import Args, ForwardRecord, Kwargs, RegionPass, site_of, unrecorded, works_in
from recut.runtime.replay.routes import RecordedRoutes
from recut.runtime.saved_tensors import SavedTensor
from recut.runtime.snapshot.generator_states import Draw
from recut.runtime.snapshot.resident import TensorAccess
from recut.runtime.snapshot.storage import extent_of


class ForwardPass(RegionPass):
    """A region's first run, which fills its ForwardRecord."""

    def __init__(self, record: ForwardRecord) -> None:
        super().__init__(record)
        self._saved_unseen = False  # autograd saved a tensor that no operator was seen to make
        self._read_unseen = False  # an operator read such a tensor, which may also be one inside a global
        self._unknown_ops: set[Any] = set()
        self._pending: dict[int, RecordedResult] = {}  # saved functional collectives, until their waits
        self._arriving: list[Tensor] = []  # in the records of saved receives: aliases, until they are copied
        self._unfilled: set[int] = set()  # storages that were allocated, and that no operator has been seen to write
        self._has_read_unfilled = False  # so a kernel filled it out of sight
        self._effect: RecordedEffect | None = None

    def saw(self, tensor: Tensor) -> None:
        """Notes a tensor that autograd saves."""
        key = storage_key(tensor)
        self._saved_unseen = self._saved_unseen or not (self._is_known(key) or key in self._lifted)

    def _suspect(self, tensor: Tensor) -> None:
        self.record.samples.uninitialised.suspect(tensor)

    def sample_output(self, tensor: Tensor, may_be_rows: bool = False) -> None:
        """Notes a tensor that leaves the region. Of a resident one, such as a cache, other blocks may write a part."""
        record = self.record
        is_own = storage_key(tensor) not in record.state.resident.reached
        is_comparable = is_own and not (may_be_rows and self._is_reordered(tensor))
        record.samples.outputs.append(record.samples.take(tensor, record.is_compiled) if is_comparable else None)

    def _is_reordered(self, tensor: Tensor) -> bool:
        """Whether a tensor derives from rows that an opaque transport may deliver in another order."""
        return self.rows.dispatched and self.rows.depends_on_row_order(local_tensors(tensor), self._is_known)

    def _ran(self, seen: ObservedCall, result: Any) -> None:
        samples = self.record.samples
        if (rows := samples.uninitialised.follow(seen, result)) is not None:
            samples.keep_rows(seen.args[0], rows)
        if seen.handling.is_checked and self._effect is None and (operand := self._operand(seen)) is not None:
            is_wanted = (self.record.may_reenter or self.rows.dispatched) and not self._is_reordered(operand)
            samples.operands.append(samples.take(operand) if is_wanted else None)

    def before_subclass(self, args: Args) -> None:
        """Refuses a lazy module as it begins to make its weights. One that the region never calls does no harm."""
        if args and is_lazy(args[0]):
            raise still_lazy(self.record.state.name_of(args[0]) or "a module's weight")

    def _before_graph(self, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        self._access(inputs, targets, TensorAccess())

    def _access(self, inputs: Sequence[Tensor], targets: Sequence[Tensor], access: TensorAccess) -> None:
        if self._arriving and targets:
            self._copy_arrived(targets)
        if self.is_in_graph:
            return
        resident, made = self.record.state.resident, self._made
        for tensor in inputs:
            # After a dispatch, a tensor of unknown origin may hold its rows, and must stay unknown.
            if (
                (key := storage_key(tensor)) not in made
                and (not self.rows.dispatched or key in resident)
                and key
                and not (targets and any(tensor is target for target in targets))
            ):
                resident.read(tensor, key, access)
                self._read_unseen |= key not in resident.reached and key not in self._lifted
        for tensor in targets:
            if (key := storage_key(tensor)) not in made and key:
                resident.write(tensor, key, access)
                self.needs_mode = True

    def _before(self, seen: ObservedCall) -> None:
        inputs, targets, out = seen.inputs, seen.targets, seen.kwargs.get("out")
        if "out" in seen.kwargs and len(set(map(id, inputs))) == len(inputs):  # it is not also read
            # Unless it is known to be resident, it is taken for a buffer that compiled code allocated out of sight.
            reached = self.record.state.resident.reached
            is_resident = isinstance(out, Tensor) and (storage_key(out) in reached or may_be_symmetric(out))
            targets = tensors_in([out]) if is_resident else []
        if self._unfilled and not seen.handling.allocates:
            self._unfilled.difference_update(map(storage_key, seen.targets))
            self._has_read_unfilled |= not self._unfilled.isdisjoint(map(storage_key, inputs))
        if targets or not self._made.issuperset(map(storage_key, inputs)):
            # A replay repeats an effect's write by copying over the whole of its target.
            self._access(inputs, targets, TensorAccess(seen.op, seen.args if self._effect is None else (), out))

    def _call(self, seen: ObservedCall) -> Any:
        op, args, kwargs, handling, inputs, targets, depends = seen
        if not handling.facts.is_known:
            self._unknown_ops.add(op)
        self.needs_mode |= not is_built_in(op) or name_of(op) in aten.MODE_DEPENDENT
        draw = None
        if handling.draws and (generators := seen.generators()):
            draw, result = self._draw(seen, generators)
        else:
            result = op(*args, **kwargs)
        if handling.allocates:
            self._unfilled.update(storage_key(tensor) for tensor in tensors_in([result]) if tensor.numel())
        if handling.allocates and self.rows.dispatched:
            self.rows.note_blank(result, inputs)
        if self._effect is not None:
            self._effect.targets += targets
            self._effect.made.update(() if targets else map(storage_key, tensors_in([result])))
            return result
        # A call that draws runs again, so that the generator moves as it did here.
        if (key := self._result_key(seen)) and not (draw and draw.before) and self._keep(key, seen, result):
            return result
        if (action := handling.action) is ReplayAction.PLAIN:
            return result
        if action is ReplayAction.WAIT and (recorded := self._pending.pop(storage_key(args[0]), None)):
            with without_dispatch_modes():
                recorded.result = map_tensors(recorded.result, lambda x: x.clone() if x.is_set_to(args[0]) else x)
        elif action is ReplayAction.MAY_DECIDE:
            if not depends:
                self._settle_routes(seen, result)
        elif self._uses_recorded_result(seen):
            if action is ReplayAction.TRANSPORT:
                self._record_transport(seen, result)
            else:
                self._record(seen, result)
        elif action in (ReplayAction.TRANSPORT, ReplayAction.WAIT):
            self.record.collectives += 1
        return result

    def _draw(self, seen: ObservedCall, generators: list[Any]) -> tuple[Draw, Any]:
        call = functools.partial(seen.op, *seen.args, **seen.kwargs)
        draw, result = self.record.state.generators.record_draw(generators, call, RegionPass.run.__code__)
        if self._effect is None:
            if draw.before and not self.is_in_graph:
                self.rows.refuse_draw(seen.inputs, self.record.region)
            self.record.results[Draw, site_of(seen.op)].append(draw)
        return draw, result

    def _keep(self, key: ResultKey, seen: ObservedCall, result: Any) -> bool:
        """Keeps a costly call's results, if the plan says to."""
        selection = self.record.selection
        if selection is None or not selection.keeps(key):
            return False
        method = None if seen.targets else selection.save_method(key)
        with without_dispatch_modes():
            stored = method and StoredResult.store(method, seen.inputs, result)
        self.record.kept[key] = stored or RecordedResult.of(seen.inputs, result, seen.targets)
        return True

    def _settle_routes(self, seen: ObservedCall, result: Any) -> Any:
        if (found := self._routes(seen, result)) is None:
            return result
        call, routes = found
        if len(routes) == len(call.results):
            self._record(seen, result)
        else:
            self.record.results[site_of(seen.op)].append(RecordedRoutes.record(call, seen.handling.facts, routes))
        return result

    def _record_transport(self, seen: ObservedCall, result: Any) -> None:
        if not (works := works_in(result)):  # a functional collective's result is complete only after its wait
            self._record(seen, result, later=True)
            return
        is_async = named_arguments(seen.op, seen.args, seen.kwargs).get("async_op")
        # To wait for a send or a receive may deadlock, and a coalesced call is launched only when its batch ends.
        if is_async is None or (is_async and is_null_work(works[0])):
            recorded = self._record(seen, result, copy=Tensor.detach)
            self._arriving += recorded.written
        else:
            wait_for_collective(works[0])
            recorded = self._record(seen, result)
        if not is_null_work(works[0]):  # it holds the payload, and may not bear a second wait
            done = completed_work(recorded.written)
            recorded.result = (*recorded.result[:-1], done) if isinstance(result, tuple) else done

    def _copy_arrived(self, written: Sequence[Tensor] | None) -> None:
        """Copies the received tensors that are about to be `written`, or all. The region has waited for those."""
        for tensor in self._arriving:
            if written is None or any(_overlap(tensor, target) for target in written):
                tensor.data = tensor.clone()

    def _record(
        self, seen: ObservedCall, result: Any, later: bool = False, copy: Callable[[Tensor], Tensor] = Tensor.clone
    ) -> RecordedResult:
        recorded = RecordedResult.of(seen.inputs, result, seen.targets, Tensor.detach if later else Tensor.clone, copy)
        self._pending.update({storage_key(tensor): recorded for tensor in tensors_in([result]) if later})
        self.record.results[site_of(seen.op)].append(recorded)
        return recorded

    def finish(self, outputs: Sequence[Tensor]) -> None:
        """Completes the record. `outputs` are the tensors that the region made and returned."""
        for recorded in self._pending.values():
            for tensor in tensors_in([recorded.result]):
                wait_for_collective(tensor)
            recorded.result = map_tensors(recorded.result, Tensor.clone)
        self._copy_arrived(None)
        record, made = self.record, set(map(storage_key, outputs))
        filled_unseen = self._has_read_unfilled or not self._unfilled.isdisjoint(made)
        hides_kernels = self._saved_unseen or filled_unseen or record.is_compiled
        self.needs_mode |= hides_kernels
        record.samples.seal()
        record.state.resident.seal(made, self._saved_unseen, hides_kernels)
        record.state.seal(self._unknown_ops, hides_kernels or self._read_unseen)

    def is_plain(self) -> bool:
        """Whether a replay's dispatch mode would have nothing to do but run each operator."""
        record = self.record
        if self.needs_mode or self.rows.dispatched or record.shards or record.kept or record.collectives:
            return False
        entries = itertools.chain.from_iterable(record.results.values())
        return all(isinstance(entry, Draw) and not entry.before for entry in entries)

    def effect(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if self._effect is not None:
            return function(*args, **kwargs)
        self._effect = effect = RecordedEffect(
            self.record.state, self.record.region, (args, kwargs), self._made.__contains__
        )
        allowed, self._allows_simple = self._allows_simple, False
        try:
            # No replay will save these.
            with saved_tensors_hooks(lambda tensor: SavedTensor(tensor).settle(), SavedTensor.unpack):
                result = function(*args, **kwargs)
        finally:
            self._effect, self._allows_simple = None, allowed
        with unrecorded():
            effect.end(result)
        self.record.results[site_of(None)].append(effect)
        return result


def _overlap(one: Tensor, other: Tensor) -> bool:
    return storage_key(one) == storage_key(other) and extent_of(one).overlaps(extent_of(other))
