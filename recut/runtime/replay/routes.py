"""The routes among the results of a call that a wrapper sees."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut.compat.aliases import HigherOrderOperator, OpOverload
from recut.ops import SMALL_BYTES, OpCall, OpFacts, ResultKind, name_of, results_of, tensors_in
from recut.ops.custom.replay_check import check_repeats, row_sums
from recut.ops.routes import decides, draw_decides
from recut.runtime.replay.op_handling import OpHandling, ReplayAction, handling_of


def routes_among(call: OpCall, facts: OpFacts) -> list[int]:
    """The positions of the results that a replay takes from forward."""
    if not isinstance(call.op, OpOverload):
        return _routes_of_wrapped(call)
    kinds = results_of(call, facts)
    if ResultKind.RANDOM in kinds and draw_decides(call):
        return list(range(len(kinds)))
    return [at for at, kind in enumerate(kinds) if kind is ResultKind.ROUTE]


def wrapped_handling(args: Sequence[Any]) -> OpHandling | None:
    """The handling of the operator inside a higher-order one, in which a compiled graph wraps effects and writes."""
    inner = next((arg for arg in args if isinstance(arg, OpOverload | HigherOrderOperator)), None)
    return None if inner is None else handling_of(inner)


def _routes_of_wrapped(call: OpCall) -> list[int]:
    """All of the results, or none."""
    handling = wrapped_handling(call.args)
    if handling and (
        handling.action is ReplayAction.ROUTE or ResultKind.ROUTE in handling.facts.results or handling.facts.is_effect
    ):
        is_kept = True
    elif handling and handling.action is ReplayAction.EFFECT:
        is_kept = sum(x.nbytes for x in call.results) <= SMALL_BYTES
    else:
        is_kept = decides(call)
    return list(range(len(call.results))) if is_kept else []


@dataclass
class RecordedRoutes:
    """Copies of the routes of a call whose other results a replay computes again, and the shapes that it was given."""

    shapes: list[torch.Size]
    recorded: dict[int, Tensor]
    sums: Tensor | None  # of the other results' rows, if the operator is unknown

    @staticmethod
    def record(call: OpCall, facts: OpFacts, routes: Sequence[int]) -> RecordedRoutes:
        sums = None if facts.is_known else row_sums(_others(call, routes))
        return RecordedRoutes([x.shape for x in call.inputs], {at: call.results[at].clone() for at in routes}, sums)

    def impose(self, call: OpCall) -> Any:
        """Gives a replayed call forward's routes. An unknown operator's other results must go with them."""
        replayed, recorded = [call.results[at] for at in self.recorded], list(self.recorded.values())
        if self.sums is not None:
            check_repeats(replayed, recorded, _others(call, self.recorded), self.sums, name_of(call.op))
        for result, route in zip(replayed, recorded, strict=True):
            result.copy_(route)
        return call.returned


def _others(call: OpCall, routes: Collection[int]) -> list[Tensor]:
    return [result.detach() for at, result in enumerate(call.results) if at not in routes]


def with_targets(result: Any, targets: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that a call returned, then any others that it wrote."""
    returned = tensors_in([result])
    return returned + [target for target in targets if not any(target is tensor for tensor in returned)]
