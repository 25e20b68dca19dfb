"""The part of a set-up that belongs to the model as a whole."""

from __future__ import annotations

import dataclasses
import re
import warnings
from collections import defaultdict
from collections.abc import Set

from torch import nn

from recut import scope
from recut.compat.recompiling import has_compiled_parts
from recut.errors import warn_of_no_effect
from recut.integrations import NamedModules, checkpointing_switch, olmo_core, take_over_checkpointing
from recut.options import Options, Policy
from recut.runtime.capture.blocks import capture_for
from recut.runtime.deferred.returned import ReturnedLogits
from recut.runtime.progress import say
from recut.runtime.recording.budget import StepBudget

_OF_BLOCKS = (Policy.PER_BLOCK, Policy.SELECTED_BLOCKS, Policy.CHUNK)
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class RootConfig:
    """What only the module that was given to `recut.apply` or the decorator has: the options, and the budget."""

    def __init__(self, options: Options, wrappers: tuple[tuple[str, str], ...], budget_blocks: dict[str, bool]) -> None:
        self.options = options
        self.wrappers = wrappers  # each region's policy and module path
        self.budget_blocks = budget_blocks  # for each block that the budget may wrap: whether its transport is opaque
        self.budget = StepBudget(options, budget_blocks, wrappers) if options.budget is not None else None
        self.capture = capture_for(options)
        self.with_all_outputs = dataclasses.replace(options, outputs=None) if options.outputs else options
        self.returned_logits = ReturnedLogits(self.budget.logits_were_read if self.budget else None)
        self._has_trained = self._has_taken_over = False
        self._has_compiled_parts: bool | None = None
        self._to_check: tuple[NamedModules, NamedModules] | None = None

    def may_capture(self) -> bool:
        """Whether a block of its may run as a graph here: under its own budget alone, and in no other block."""
        budget = scope.current.budget
        if self.budget is None:
            return budget is None
        return (call := self.budget.running) is not None and not call.is_in_block and call is budget

    def has_compiled_parts(self, model: nn.Module) -> bool:
        """As of the first call that asks, since it takes a walk over every module."""
        if self._has_compiled_parts is None:
            self._has_compiled_parts = has_compiled_parts(model)
        return self._has_compiled_parts

    def take_over(self, modules: NamedModules) -> None:
        """Takes over any checkpointing that a library has turned on for some modules, and says so once."""
        if take_over_checkpointing(modules) and not self._has_taken_over:
            self._has_taken_over = True
            say("the model's own gradient checkpointing is on, and recut has taken it over.")

    def follow_library_settings(self, model: nn.Module) -> None:
        """Takes over what a library has turned on since the last step. Raises if that would make the step wrong."""
        if self._to_check is None:
            replays = self.wrappers or self.options.budget
            switches = checkpointing_switch.modules_with_switch(model) if replays else ()
            self._to_check = switches, self._may_miss_replay(model)
        checkpointing, unwrapped = self._to_check
        self.take_over(checkpointing)
        for name, module in unwrapped if scope.current.region is None else ():
            olmo_core.refuse_unreplayed(name, module)

    def warn_of_idle_options(self, model: nn.Module, called: Set[Policy | str]) -> None:
        """After an uncompiled training call of the root. Only the first is looked at."""
        has_trained, self._has_trained = self._has_trained, True
        if has_trained or has_compiled_parts(model):
            return
        for kind, path in dict(reversed(self.wrappers)).items():
            if Policy(kind) not in _OF_BLOCKS and Policy(kind) not in called and self.budget is None:
                warn_of_no_effect(f"no module that policy {kind!r} names, such as {path}, was called")
        stacks = defaultdict(list)
        for path in (*self.budget_blocks, *(path for kind, path in self.wrappers if Policy(kind) in _OF_BLOCKS)):
            stacks[_INDEX.sub("*", path)].append(path)
        for stack, paths in stacks.items():
            if stack and called.isdisjoint(paths):
                warn_of_no_effect(f"no module of {stack} was called in the first step, so none is recomputed")
        if self.options.dump is not None and self.budget is None:
            warnings.warn("recut writes no dump here: an uncompiled step has a plan only under a budget.", stacklevel=2)

    def _may_miss_replay(self, model: nn.Module) -> NamedModules:
        return [
            (path or type(module).__name__, module)
            for path, module in model.named_modules()
            if olmo_core.may_need_replay(module)
            and not any(not region or f"{path}.".startswith(f"{region}.") for _, region in self.wrappers)
        ]
