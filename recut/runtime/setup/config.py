"""What recut does when a module that it has set up is called."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from recut import scope
from recut.compat.autograd import is_in_backward
from recut.compat.deferring import function_mode_paused
from recut.compat.frames import DynamoContext, entry_code
from recut.compat.recompiling import has_compiled_parts
from recut.distributed.imbalance import warn_over_budget
from recut.errors import warn_of_no_effect
from recut.integrations import INTEGRATIONS, STEP_METHODS, NamedModules, checkpointing_modules, refuse_checkpointing
from recut.options import SUB_BLOCK, Options, Policy
from recut.outputs import keep_outputs
from recut.passes.marks import Marker, shared_marker
from recut.runtime.capture.blocks import capture_for
from recut.runtime.deferred.heads import Heads, least_widening
from recut.runtime.offloads import Offloads
from recut.runtime.recording.budget import StepBudget
from recut.runtime.rederive import Rederiver, may_cast
from recut.runtime.replay.region_call import RegionConfig
from recut.runtime.replay.wrapper import wrap
from recut.runtime.stand_ins import BlockSaves
from recut.save_methods.base import SaveMethod

_ONLY_A_REGION = Options(policy=(Policy.PER_BLOCK,))  # which leaves the set-up around it in force


def policy_region(
    name: str, policy: Policy | None, reentrant: bool | Literal["auto"], transport_globs: tuple[str, ...]
) -> RegionConfig:
    """How to wrap a module for a policy. With none, it is a block that a budget may wrap."""
    return RegionConfig(name, reentrant, transport_globs, policy is Policy.MOE_EXPERT, policy is Policy.CHUNK)


class RootConfig:
    """What only the module that was given to `recut.apply` or the decorator has: the options, and the budget."""

    def __init__(self, options: Options, wrappers: tuple[tuple[str, str], ...], budget_blocks: dict[str, bool]) -> None:
        self.options = options
        self.wrappers = wrappers  # each region's policy and module path
        self.budget_blocks = budget_blocks  # for each block that the budget may wrap: whether its transport is opaque
        self.budget = StepBudget(options, budget_blocks, wrappers) if options.budget is not None else None
        self.capture = capture_for(options)
        self.in_evaluation = dataclasses.replace(options, outputs=None) if options.outputs else options
        self._has_trained = False
        self._to_check: tuple[NamedModules, NamedModules] | None = None

    def may_capture(self) -> bool:
        """Whether a block of its may run as a graph here: under its own budget alone, and in no other block."""
        budget = scope.current.budget
        if self.budget is None:
            return budget is None
        return (call := self.budget.running) is not None and not call.is_in_block and call is budget

    def refuse_library_settings(self, model: nn.Module) -> None:
        """Raises if a library has changed a setting since the set-up, so that the step would be wrong."""
        if self._to_check is None:
            replays = self.wrappers or self.options.budget
            self._to_check = checkpointing_modules(model) if replays else (), self._may_miss_replay(model)
        checkpointing, unwrapped = self._to_check
        refuse_checkpointing(checkpointing)
        for (name, module), integration in itertools.product(unwrapped, INTEGRATIONS):
            if scope.current.region is None:
                integration.refuse_unreplayed(name, module)

    def warn_of_idle_options(self, model: nn.Module, called: Collection[Policy]) -> None:
        """After an uncompiled training call with no budget. Only the first is looked at."""
        has_trained, self._has_trained = self._has_trained, True
        if has_trained or self.budget is not None or has_compiled_parts(model):
            return
        for kind, path in dict(reversed(self.wrappers)).items():
            if Policy(kind) not in called:
                warn_of_no_effect(f"no module that policy {kind!r} names, such as {path}, was called")
        if self.options.dump is not None:
            warnings.warn("recut writes no dump here: an uncompiled step has a plan only under a budget.", stacklevel=2)

    def _may_miss_replay(self, model: nn.Module) -> NamedModules:
        return [
            (path or type(module).__name__, module)
            for path, module in model.named_modules()
            if any(library.may_need_replay(module) for library in INTEGRATIONS)
            and not any(not region or f"{path}.".startswith(f"{region}.") for _, region in self.wrappers)
        ]


@dataclass(frozen=True)
class ModuleConfig:
    """What recut does when this module is called: capture it, wrap it, mark it, or replace its saves."""

    path: str = ""  # in its model
    region: RegionConfig | None = None  # how to wrap it
    policy: Policy | None = None  # with one, it is always wrapped; with none, only when the budget says
    needs_wrapper: bool = False  # a mark in a graph would not do
    root: RootConfig | None = None
    budget_of: RootConfig | None = None  # the set-up whose budget covers this block, or this way in to its blocks
    captured_for: RootConfig | None = None  # the set-up for which its calls may run as graphs
    is_block: bool = False  # of a model whose head may be deferred
    is_layer: bool = False  # it calls a router or experts
    is_router: bool = False
    is_experts: bool = False
    is_head: bool = False  # a linear layer whose result may be deferred
    has_heads: bool = False  # it is the root, and some of its modules are such layers
    unpermutes: bool = False  # in this layer, backward derives the unpermute again
    save_methods: tuple[SaveMethod, ...] = ()  # for what this block's uncompiled code saves
    exact: bool | None = None  # inside such a block: whether its saves stay exact, or are opted in

    def make_marker(self) -> Marker:
        """What a call of the module means inside a graph."""
        marker = shared_marker(self.policy, self.region is not None and self.policy is None, self.needs_wrapper)
        return marker if self.root is None else dataclasses.replace(marker, options=self.root.options)

    def call(self, dynamo: DynamoContext, module: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls the module's forward."""
        model_call, root = scope.current.model_call, self.root
        if root is not None and torch.is_grad_enabled():
            root.refuse_library_settings(module)
        if root is not None and not (model_call and root.options == _ONLY_A_REGION):
            is_read_in_part = module.training and getattr(function, "__name__", "") not in STEP_METHODS
            options = root.options if is_read_in_part else root.in_evaluation
            model_call = scope.ModelCall(module, options, entry_code(function), root.wrappers)
        elif model_call is not None and model_call.entry is not None:
            # No graph from here down is the model's whole call.
            model_call = dataclasses.replace(model_call, entry=None)
        run = functools.partial(self._enter, dynamo, module, function, args, kwargs)
        with scope.entered(model_call=model_call):
            if not torch.is_grad_enabled() or scope.current.region is not None:
                return run()
            if root is not None and model_call is not None and model_call.model is module:
                run = functools.partial(self._as_model, run, model_call, dynamo)
            owner = root or (self.budget_of if self.region is None and scope.current.budget is None else None)
            if owner is not None and owner.budget is not None and owner.budget.running is None:
                run = run if root else functools.partial(_offloading, owner.options, run)
                return owner.budget.run(run, module, dynamo, (args, kwargs))
            result = run()
            if root is not None and model_call is not None and dynamo.callback is None:
                root.warn_of_idle_options(module, model_call.called)
            return result

    def _as_model(self, run: Callable[[], Any], call: scope.ModelCall, dynamo: DynamoContext) -> Any:
        """Runs the root's forward for a training step: with its head deferred, and returning only what is read."""
        keys, budget = call.options.outputs, scope.current.budget
        read = run if keys is None else lambda: keep_outputs(run(), keys)
        read = functools.partial(_offloading, call.options, read)
        widening = least_widening(call.options)
        if widening is None or dynamo.callback is not None or self.region:
            return read()
        assert self.root is not None
        heads = Heads(call.model, widening, [*self.root.budget_blocks, *(path for _, path in call.wrappers)])
        if budget is not None:
            budget.heads.append(heads)
        # A head that is no module can run anywhere outside the blocks. Dynamo would trace the mode into a compiled one.
        is_anywhere = not self.has_heads and not has_compiled_parts(call.model)
        with heads if is_anywhere else contextlib.nullcontext():
            return heads.run(read)

    def _enter(self, dynamo: DynamoContext, module: Any, function: Any, args: Any, kwargs: Any) -> Any:
        now = scope.current
        is_block = self.is_block or self.region is not None or self.captured_for is not None
        if now.heads is not None and (is_block or dynamo.callback is not None):
            args, kwargs = now.heads.before_block((args, kwargs))
        if not torch.is_grad_enabled():
            return dynamo.call(function, args, kwargs)
        run = functools.partial(self._run, dynamo, module, function, args, kwargs)
        if self.policy is not None and now.model_call is not None:
            now.model_call.called.add(self.policy)
        if self.is_head and now.heads is not None and dynamo.callback is None:
            with now.heads:
                return run(None)
        if now.heads is not None and now.region is None and is_block:
            with function_mode_paused(now.heads), scope.entered(heads=None):
                return self._enter(dynamo, module, function, args, kwargs)
        if now.region is not None or (self.region is None and self.captured_for is None):
            return run(None)
        refuse_checkpointing([(self.path, module)])  # a block may be called on its own
        if (owner := self.captured_for) is None or not owner.may_capture():
            return self._wrapped(run, (args, kwargs), None)
        if now.model_call is not None:
            owner.capture.models.add(now.model_call.model)
        fall_back = functools.partial(self._wrapped, run, (args, kwargs))
        return owner.capture.call(self.path, self.policy is not None, dynamo, module, function, args, kwargs, fall_back)

    def _wrapped(self, run: Callable[[RegionConfig | None], Any], inputs: Any, watch: Any) -> Any:
        """Runs a module's Python, with a wrapper if its policy or its budget says so."""
        now, run = scope.current, run if watch is None else functools.partial(_under, watch, run)
        if self.region is None:
            return run(None)
        if self.policy is not None:
            result = run(self.region)
            return result if self.policy in SUB_BLOCK and now.budget is not None else _after_block(result)
        if now.budget is not None:
            return _after_block(now.budget.run_block(self.region, inputs, run))
        if self.budget_of is not None and self.budget_of.options.budget != "min" and not is_in_backward():
            warn_over_budget(
                "a block was called from outside its model's forward, so it is replayed whole and nothing is counted. "
                "Call the model, or a module that holds all its blocks."
            )
        return run(self.region)

    def _run(
        self, dynamo: DynamoContext, module: Any, function: Any, args: Any, kwargs: Any, region: RegionConfig | None
    ) -> Any:
        if region is None:
            run = functools.partial(dynamo.call, function, args, kwargs)
            return self._storing(functools.partial(self._rederiving, run, args, kwargs), (args, kwargs))
        with contextlib.ExitStack() as contexts:
            for context in filter(None, (library.while_wrapped(module) for library in INTEGRATIONS)):
                contexts.enter_context(context)
            return self._report(wrap(region, dynamo, function, args, kwargs))

    def _storing(self, run: Callable[[], Any], inputs: Any) -> Any:
        now = scope.current
        if self.save_methods and now.block_saves is None and now.region is None:
            return BlockSaves(self.save_methods).run(functools.partial(self._storing, run, inputs), inputs)
        if self.exact is None or now.block_saves is None:
            return run()
        with now.block_saves.within(self.exact):
            return run()

    def _rederiving(self, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        now = scope.current
        # Inside a wrapper nothing waits long for backward, so only the router is worth a second dispatch mode.
        watches = self.is_router or (self.is_layer and now.region is None)
        unpermutes = self.unpermutes and now.region is None
        if watches and now.rederiver is None and (unpermutes or may_cast(args, kwargs)):
            return Rederiver(unpermutes).run(run)
        return self._report(run())

    def _report(self, result: Any) -> Any:
        if self.is_experts and scope.current.rederiver is not None:
            scope.current.rederiver.experts_returned(result)
        return result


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


def _under(mode: Any, run: Callable[[RegionConfig | None], Any], region: RegionConfig | None) -> Any:
    with mode:
        return run(region)


def _after_block(result: Any) -> Any:
    if scope.current.offloads is not None:
        scope.current.offloads.block_returned(result)
    return result
