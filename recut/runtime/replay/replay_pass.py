"""A wrapper's replay, which takes its routes, RNG states and effects from forward's record."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from recut.compat.aliases import OpOverload
from recut.compat.autograd import retains_graph
from recut.compat.distributed import wait_for_collective
from recut.compat.tensors import storage_key
from recut.ops.call import tensors_in
from recut.runtime.replay.op_handling import ObservedCall, ReplayAction
from recut.runtime.replay.recorded_results import RecordedResult, StoredResult
from recut.runtime.replay.region_pass import Args, ForwardRecord, Kwargs, RegionPass, site_of, unrecorded, works_in
from recut.runtime.replay.routes import RecordedRoutes, wrapped_handling
from recut.runtime.replay.value_check import ValueCheck, diverged
from recut.runtime.snapshot.generator_states import Draw
from recut.runtime.snapshot.resident import TensorAccess


class ReplayPass(RegionPass):
    """A run of a region during backward."""

    def __init__(self, record: ForwardRecord, is_in_forward: bool, is_reentrant: bool) -> None:
        super().__init__(record)
        self._next: dict[Any, Iterator[Any]] = {site: iter(results) for site, results in record.results.items()}
        self._given: set[int] = set()  # collectives' results that came from the record, and need no wait
        self._launched: dict[int, Callable[[], None]] = {}  # how to wait for each collective that may be running
        self._operands = iter(record.samples.operands if is_reentrant else ())
        is_lossy = any(isinstance(kept, StoredResult) and kept.method.is_lossy for kept in record.kept.values())
        error = functools.partial(diverged, record.region, record.is_compiled)
        self.check = ValueCheck(error, record.samples.uninitialised.is_unpadded, is_lossy)
        # A budget counts each kept result once, so its last replay takes them without a copy.
        self._is_last = record.selection is not None and not retains_graph() and not is_in_forward

    def _ran(self, seen: ObservedCall, result: Any) -> None:
        if seen.handling.is_checked and (operand := self._operand(seen)) is not None:
            self.check.compare(next(self._operands, None), operand)

    def _before(self, seen: ObservedCall) -> None:
        for target in seen.targets:
            self.record.state.resident.rewrite(target, TensorAccess(seen.op, seen.args))

    def _call(self, seen: ObservedCall) -> Any:
        op, args, kwargs, handling, inputs, targets, depends = seen
        action, call = handling.action, functools.partial(op, *args, **kwargs)
        run: Callable[[], Any] = call
        if handling.draws and (generators := seen.generators()):
            draw = next(self._next.get((Draw, site_of(op)), iter(())), None)
            repeat = self.record.state.generators.repeat_draw
            run = functools.partial(repeat, generators, call, draw, self.record.region)
        if (key := self._result_key(seen)) in self.record.kept and not self.record.kept[key].is_spent:
            return self._checked(self.record.kept[key], op, inputs).give(targets, self._is_last)
        if action is ReplayAction.MAY_DECIDE and not depends:
            if not isinstance(op, OpOverload) and site_of(op) in self._next and _runs_once(args):
                return self._recorded_result(op, inputs).give(targets)
            return self._settle_routes(seen, run())
        if action is ReplayAction.WAIT and storage_key(args[0]) in self._given:
            self._given.remove(storage_key(args[0]))
            return args[0]
        if self._uses_recorded_result(seen):
            result = self._recorded_result(op, inputs).give(targets, self._is_last and action is ReplayAction.TRANSPORT)
            if action is ReplayAction.TRANSPORT and not works_in(result):
                self._given.update(map(storage_key, tensors_in([result])))
            return result
        result = run()
        if action is ReplayAction.WAIT:
            self.collectives += 1
            self._launched.pop(storage_key(args[0]), None)
        elif action is ReplayAction.TRANSPORT:
            self.collectives += 1
            for work in works_in(result):
                self._launched[id(work)] = functools.partial(wait_for_collective, work, all(x.is_cpu for x in inputs))
            if "functional" in op.namespace:
                for part in tensors_in([result]):
                    self._launched[storage_key(part)] = functools.partial(wait_for_collective, part)
        return result

    def _settle_routes(self, seen: ObservedCall, result: Any) -> Any:
        if (routes := self._routes(seen, result)) is None:
            return result
        recorded = self._recorded_result(seen.op, seen.inputs)
        return recorded.impose(routes[0]) if isinstance(recorded, RecordedRoutes) else recorded.give(seen.targets)

    def _take(self, op: Any, what: str) -> Any:
        site = site_of(op)
        recorded = next(self._next.get(site, iter(())), None)
        if recorded is None:
            raise self.record.diverged(f"it reached {what} at {site[1]}:{site[2]} more often than forward did")
        return recorded

    def _recorded_result(self, op: Any, inputs: Sequence[Tensor]) -> Any:
        return self._checked(self._take(op, str(op)), op, inputs)

    def _checked(
        self, recorded: RecordedResult | StoredResult | RecordedRoutes, op: Any, inputs: Sequence[Tensor]
    ) -> Any:
        if not isinstance(recorded, RecordedRoutes) and recorded.is_spent:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        if recorded.shapes != (shapes := [tensor.shape for tensor in inputs]):
            raise self.record.diverged(f"{op} was given shapes {shapes}, and {recorded.shapes} in forward")
        return recorded

    def compare_outputs(self, outputs: Sequence[Tensor]) -> None:
        """Checks what leaves the region, if anything but forward's own graph will read that."""
        for sample, tensor in zip(self.record.samples.outputs, outputs, strict=False):
            self.check.compare(sample, tensor)

    def finish(self) -> None:
        """Waits for whatever the replay launched and left running."""
        while self._launched:
            self._launched.popitem()[1]()

    def effect(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        effect = self._take(None, "an effect")
        with unrecorded():
            return effect.repeat((args, kwargs))


def _runs_once(args: Args) -> bool:
    """Whether a higher-order operator calls one that a replay skips."""
    handling = wrapped_handling(args)
    return handling is not None and handling.action in (ReplayAction.EFFECT, ReplayAction.ROUTE)
