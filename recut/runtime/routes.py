"""The routes among the results of a call that a wrapper sees."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut import compat
from recut.ops import Facts, OpCall, Result, is_discrete, name_of, results_of, tensors_in
from recut.ops.repeats import check_repeats, row_sums
from recut.runtime.kinds import Kind, Role, kind_of
from recut.runtime.resident import COPIED_BYTES


def routes_among(call: OpCall, facts: Facts) -> list[int]:
    """The positions of the results that a replay takes from forward."""
    if not isinstance(call.op, compat.OpOverload):
        return _routes_of_wrapped(call)
    kinds = results_of(call, facts)
    if Result.RANDOM in kinds and any(map(is_discrete, call.results)):  # a draw that picks, as sampling does
        return list(range(len(kinds)))
    return [at for at, kind in enumerate(kinds) if kind is Result.ROUTE]


def wrapped_kind(args: Sequence[Any]) -> Kind | None:
    """The kind of operator that a higher-order one calls. A compiled graph calls so an effect, or one that writes."""
    inner = next((arg for arg in args if isinstance(arg, compat.OpOverload | compat.HigherOrderOperator)), None)
    return None if inner is None else kind_of(inner)


def _routes_of_wrapped(call: OpCall) -> list[int]:
    """All of the results, or none."""
    kind = wrapped_kind(call.args)
    if kind and (kind.role is Role.ROUTE or Result.ROUTE in kind.facts.results or kind.facts.is_effect):
        is_kept = True
    elif kind and kind.role is Role.EFFECT:
        is_kept = sum(x.nbytes for x in call.results) <= COPIED_BYTES
    else:
        is_kept = any(map(is_discrete, call.results)) and not all(map(is_discrete, call.inputs))
    return list(range(len(call.results))) if is_kept else []


@dataclass
class Routes:
    """Copies of the routes of a call whose other results a replay computes again, and the shapes that it was given."""

    shapes: list[torch.Size]
    recorded: dict[int, Tensor]
    sums: Tensor | None  # of the other results' rows, if the operator is unknown

    @staticmethod
    def record(call: OpCall, facts: Facts, routes: Sequence[int]) -> Routes:
        sums = None if facts.is_known else row_sums(_others(call, routes))
        return Routes([x.shape for x in call.inputs], {at: call.results[at].clone() for at in routes}, sums)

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
