"""The call of a module's `forward` that recut has intercepted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from recut.compat.frames import DynamoContext
from recut.integrations import STEP_METHODS


class ForwardCall(NamedTuple):
    """One call that has yet to run. `function` is the module's own `forward`, or a trainer's step method."""

    dynamo: DynamoContext
    module: nn.Module
    function: Callable[..., Any]
    args: Any
    kwargs: Any

    @property
    def inputs(self) -> tuple[Any, Any]:
        return self.args, self.kwargs

    @property
    def is_compiled(self) -> bool:
        """Whether it was reached under a torch.compile."""
        return self.dynamo.callback is not None

    @property
    def is_step_method(self) -> bool:
        return getattr(self.function, "__name__", "") in STEP_METHODS

    def run(self) -> Any:
        return self.dynamo.call(self.function, self.args, self.kwargs)
