"""What recut does when a module that it has set up is called."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from recut import scope
from recut.compat.autograd import is_in_backward
from recut.compat.deferring import function_mode_paused
from recut.compat.frames import DynamoContext, entry_code
from recut.distributed.imbalance import warn_over_budget
from recut.integrations import (
    STEP_METHODS,
    is_whole_result_read,
    olmo_core,
    take_over_checkpointing,
    transformers_cache,
)
from recut.options import SUB_BLOCK, Options, Policy
from recut.outputs import keep_outputs
from recut.passes.marks import Marker, shared_marker
from recut.runtime.deferred.heads import Heads, least_widening
from recut.runtime.offloads import Offloads
from recut.runtime.rederive import Rederiver, may_cast
from recut.runtime.replay.region_call import RegionConfig
from recut.runtime.replay.wrapper import wrap
from recut.runtime.setup.root import RootConfig
from recut.runtime.stand_ins import BlockSaves
from recut.save_methods.base import SaveMethod

_ONLY_A_REGION = Options(policy=(Policy.PER_BLOCK,))  # which leaves the set-up around it in force


def policy_region(
    name: str, policy: Policy | None, reentrant: bool | Literal["auto"], transport_globs: tuple[str, ...]
) -> RegionConfig:
    """How to wrap a module for a policy. With none, it is a block that a budget may wrap."""
    return RegionConfig(name, reentrant, transport_globs, policy is Policy.MOE_EXPERT, policy is Policy.CHUNK)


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
        model_call, root, is_training = self._model_call(module, function), self.root, torch.is_grad_enabled()
        if root is not None and is_training:
            root.follow_library_settings(module)
        if self.region is None and is_training and module.training:
            kwargs = self._with_training_defaults(model_call, module, function, args, kwargs)
        run = functools.partial(self._enter, dynamo, module, function, args, kwargs)
        with scope.entered(model_call=model_call):
            if scope.current.region is not None:
                return run()
            if root is not None and model_call is not None and model_call.model is module:
                run = functools.partial(self._as_model, run, model_call, dynamo)
            if not is_training:
                return run()
            owner = root or (self.budget_of if self.region is None and scope.current.budget is None else None)
            if owner is not None and owner.budget is not None and owner.budget.running is None:
                run = run if root else functools.partial(_offloading, owner.options, run)
                run = functools.partial(owner.budget.run, run, module, dynamo, (args, kwargs))
            result = run()
            if root is not None and model_call is not None and dynamo.callback is None:
                root.warn_of_idle_options(module, model_call.called)
            return result

    def _model_call(self, module: nn.Module, function: Callable[..., Any]) -> scope.ModelCall | None:
        outer, root = scope.current.model_call, self.root
        if root is not None and not (outer and root.options == _ONLY_A_REGION):
            may_drop = root.options.outputs and module.training and not _is_step_method(function)
            options = root.options if may_drop and not is_whole_result_read() else root.with_all_outputs
            return scope.ModelCall(module, options, entry_code(function), root.wrappers)
        # No graph from here down is the model's whole call.
        return dataclasses.replace(outer, entry=None) if outer is not None and outer.entry is not None else outer

    def _with_training_defaults(
        self, call: scope.ModelCall | None, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        options = self.budget_of.options if self.budget_of is not None else call and call.options
        if options and options.replaces_checkpointing and not _is_step_method(function):
            return {**kwargs, **transformers_cache.without_default_cache(module, args, kwargs)}
        return kwargs

    def _as_model(self, run: Callable[[], Any], call: scope.ModelCall, dynamo: DynamoContext) -> Any:
        """Runs the root's forward with its head deferred. A training step returns only what is read."""
        root, budget, free_bytes = self.root, scope.current.budget, None
        assert root is not None
        if torch.is_grad_enabled():
            keys, whole = call.options.outputs, run
            run = functools.partial(_offloading, call.options, lambda: keep_outputs(whole(), keys) if keys else whole())
        elif root.budget is not None and root.budget.controller.is_measuring:
            free_bytes = functools.partial(root.budget.free_bytes, call.model)
        else:
            return run()
        if least_widening(call.options) is None or dynamo.callback is not None or self.region:
            return run()
        paths = [*root.budget_blocks, *(path for _, path in call.wrappers)]
        # A teacher's head may be no module even if the student's is. Dynamo would trace the mode into a compiled one.
        is_anywhere = (free_bytes is None or not self.has_heads) and not root.has_compiled_parts(call.model)
        heads = Heads(call.model, call.options, paths, root.returned_logits, free_bytes, is_anywhere)
        if budget is not None and free_bytes is None:
            budget.heads.append(heads)
        return heads.run(run)

    def _enter(self, dynamo: DynamoContext, module: Any, function: Any, args: Any, kwargs: Any) -> Any:
        now = scope.current
        is_block = self.is_block or self.region is not None or self.captured_for is not None
        if now.heads is not None and (is_block or dynamo.callback is not None):
            args, kwargs = now.heads.before_block((args, kwargs))
        if is_block and now.model_call is not None:
            now.model_call.called.add(self.path)
        run = functools.partial(self._run, dynamo, module, function, args, kwargs)
        if self.policy is not None and now.model_call is not None:
            now.model_call.called.add(self.policy)
        if self.is_head and now.heads is not None and not now.heads.is_anywhere and dynamo.callback is None:
            with now.heads:
                return run(None)
        if now.heads is not None and now.region is None and is_block:
            with function_mode_paused(now.heads), scope.entered(heads=None):
                return self._enter(dynamo, module, function, args, kwargs)
        if now.region is not None or not torch.is_grad_enabled() or (self.region is None and self.captured_for is None):
            return run(None)
        owner = self.captured_for or self.budget_of
        (owner.take_over if owner else take_over_checkpointing)([(self.path, module)])  # it may be called on its own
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
            if not torch.is_grad_enabled():
                return run()
            return self._storing(functools.partial(self._rederiving, run, args, kwargs), (args, kwargs))
        with olmo_core.while_wrapped(module):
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


def _is_step_method(function: Callable[..., Any]) -> bool:
    return getattr(function, "__name__", "") in STEP_METHODS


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
