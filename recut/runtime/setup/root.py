"""The part of a set-up that belongs to the model as a whole."""

from __future__ import annotations

import dataclasses
import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import nn

from recut import scope
from recut.compat.frames import entry_code
from recut.compat.recompiling import has_compiled_parts
from recut.errors import warn_of_no_effect
from recut.integrations import (
    NamedModules,
    checkpointing_switch,
    is_whole_result_read,
    olmo_core,
    take_over_checkpointing,
)
from recut.options import Options, Policy
from recut.outputs import keep_outputs
from recut.runtime.capture.blocks import capture_for
from recut.runtime.deferred.heads import Heads, least_widening
from recut.runtime.deferred.returned import ReturnedLogits
from recut.runtime.forward_call import ForwardCall
from recut.runtime.offloads import Offloads
from recut.runtime.progress import say
from recut.runtime.recording.budget import StepBudget

_ONLY_A_REGION = Options(policy=(Policy.PER_BLOCK,))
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

    def begins_model_call(self, outer: scope.ModelCall | None) -> bool:
        """Whether a call of the root is a model's. One that is only a region leaves the set-up around it in force."""
        return outer is None or self.options != _ONLY_A_REGION

    def model_call(self, forward: ForwardCall) -> scope.ModelCall:
        """What the graphs and blocks beneath a call of the root are told."""
        may_drop = self.options.outputs and forward.module.training and not forward.is_step_method
        options = self.options if may_drop and not is_whole_result_read() else self.with_all_outputs
        return scope.ModelCall(forward.module, options, entry_code(forward.function), self.wrappers)

    def run_model(self, run: Callable[[], Any], forward: ForwardCall, is_region: bool, has_heads: bool) -> Any:
        """Runs a call of the root under its budget, with its head deferred. Training returns only what is read."""
        call, is_training = scope.current.model_call, torch.is_grad_enabled()
        assert call is not None
        if call.model is forward.module and is_training:
            run = functools.partial(_offloading, call.options, functools.partial(_keeping, call.options.outputs, run))
        if call.model is forward.module and not (is_region or forward.is_compiled):
            run = functools.partial(self._deferring, run, call, has_heads)
        if not is_training:
            return run()
        result = self.budget.run(run, forward) if self.budget is not None and self.budget.running is None else run()
        if not forward.is_compiled:
            self._warn_of_idle_options(forward.module, call.called)
        return result

    def run_backbone(self, run: Callable[[], Any], forward: ForwardCall) -> Any:
        """Runs a training call of a module that holds the blocks, which a trainer has made in place of the root's."""
        if self.budget is None or self.budget.running is not None:
            return run()
        return self.budget.run(functools.partial(_offloading, self.options, run), forward)

    def _deferring(self, run: Callable[[], Any], call: scope.ModelCall, has_heads: bool) -> Any:
        """A call with no gradients defers its head only under a share, which can tell whether the logits fit."""
        is_training, free_bytes = torch.is_grad_enabled(), None
        if not is_training and self.budget is not None and self.budget.controller.is_measuring:
            free_bytes = functools.partial(self.budget.free_bytes, call.model)
        if least_widening(call.options) is None or not (is_training or free_bytes):
            return run()
        if self._has_compiled_parts is None:  # it takes a walk over every module
            self._has_compiled_parts = has_compiled_parts(call.model)
        paths = [*self.budget_blocks, *(path for _, path in call.wrappers)]
        # A teacher's head may be no module even if the student's is. Dynamo would trace the mode into a compiled one.
        is_anywhere = (is_training or not has_heads) and not self._has_compiled_parts
        heads = Heads(call.model, call.options, paths, self.returned_logits, free_bytes, is_anywhere)
        if scope.current.budget is not None and is_training:
            scope.current.budget.heads.append(heads)
        return heads.run(run)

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

    def _warn_of_idle_options(self, model: nn.Module, called: Set[Policy | str]) -> None:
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


def _keeping(keys: Sequence[int | str] | None, run: Callable[[], Any]) -> Any:
    return keep_outputs(run(), keys) if keys else run()


def _offloading(options: Options, run: Callable[[], Any]) -> Any:
    if options.offload is None:
        return run()
    budget = scope.current.budget
    offloads = Offloads(options.offload, is_planned=budget is not None and budget.has_plan)
    with scope.entered(offloads=offloads):
        try:
            return run()
        finally:
            offloads.finish()
