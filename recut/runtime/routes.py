"""The routes among the results of a call that a wrapper sees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recut import compat
from recut.ops import Facts, OpCall, Result, is_discrete, name_of, results_of, tensors_in
from recut.ops.own import check_repeats
from recut.runtime.kinds import Role, kind_of
from recut.runtime.resident import COPIED_BYTES


def routes_among(call: OpCall, facts: Facts) -> list[int]:
    """The positions of the results that a replay takes from forward."""
    if not isinstance(call.op, compat.OpOverload):
        return _routes_of_wrapped(call)
    kinds = results_of(call, facts)
    if Result.RANDOM in kinds and any(map(is_discrete, call.results)):  # a draw that picks, as sampling does
        return list(range(len(kinds)))
    return [at for at, kind in enumerate(kinds) if kind is Result.ROUTE]


def _routes_of_wrapped(call: OpCall) -> list[int]:
    """A compiled graph calls an effect, or an operator that writes, through a higher-order operator. It goes whole."""
    everything = list(range(len(call.results)))
    inner = next((arg for arg in call.args if isinstance(arg, compat.OpOverload | compat.HigherOrderOperator)), None)
    if inner is not None and (kind := kind_of(inner)).role is Role.EFFECT:
        return everything if kind.facts.is_effect or sum(x.nbytes for x in call.results) <= COPIED_BYTES else []
    return everything if any(map(is_discrete, call.results)) and not all(map(is_discrete, call.inputs)) else []


@dataclass
class Routes:
    """Copies of the routes of a call whose other results a replay computes again, and the shapes that it was given."""

    shapes: list[torch.Size]
    recorded: dict[int, Tensor]

    def impose(self, call: OpCall, facts: Facts) -> Any:
        """Gives a replayed call forward's routes. An unknown operator must have come to the same ones by itself."""
        for at, recorded in self.recorded.items():
            if facts.is_known:
                call.results[at].copy_(recorded)
            else:
                check_repeats(call.results[at], recorded, name_of(call.op))
        return call.returned


def with_targets(result: Any, targets: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that a call returned, then any others that it wrote."""
    returned = tensors_in([result])
    return returned + [target for target in targets if not any(target is tensor for tensor in returned)]
