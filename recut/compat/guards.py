"""Adds a guard of recut's own to the frame that Dynamo is compiling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator


def assume(test: Callable[..., bool], inputs: Sequence[fx.Node], reason: str) -> bool:
    """Whether a test holds for some of a graph's inputs. If it does, Dynamo compiles again for a call that fails it.

    The test may also be given the inputs of a call that has other shapes. An exception then counts as failure.
    """
    try:
        output = InstructionTranslator.current_tx().output
        names = [node.meta["grapharg"].source.name for node in inputs]
        arguments = "".join(f"{name}, " for name in names)
        scope = {**_get_closure_vars(), "L": output.local_scope, "G": output.global_scope}
        values = eval(f"({arguments})", scope)  # a source's name is the expression that Dynamo's guards evaluate
    except (AttributeError, KeyError, NameError):  # no frame is being compiled, or it does not hold that input
        return False
    if not test(*values):
        return False

    def add_guard(builder: Any, _: Any) -> None:
        closure = {**_get_closure_vars(), "___test": test}
        builder.add_python_lambda_leaf_guard_to_root([f"___test({arguments})"], [reason], closure)

    if inputs:
        install_guard(GlobalStateSource().make_guard(add_guard))
    return True
