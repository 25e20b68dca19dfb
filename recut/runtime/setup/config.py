"""What recut does when a module that it has set up is called."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
from dataclasses import dataclass
from typing import Any, Literal

import torch

from recut import scope
from recut.compat.autograd import is_in_backward
from recut.compat.deferring import function_mode_paused
from recut.distributed.imbalance import warn_over_budget
from recut.integrations import olmo_core, take_over_checkpointing, transformers_cache
from recut.options import SUB_BLOCK, Policy
from recut.passes.marks import Marker, shared_marker
from recut.runtime.forward_call import ForwardCall
from recut.runtime.rederive import Rederiver, may_cast
from recut.runtime.replay.region_call import RegionConfig
from recut.runtime.replay.wrapper import wrap
from recut.runtime.setup.root import RootConfig
from recut.runtime.stand_ins import BlockSaves
from recut.save_methods.base import SaveMethod


class Role(str, enum.Enum):
    """What a module is to its model. Pickles hold the values."""

    NEEDS_WRAPPER = "needs_wrapper"  # a region for which a mark in a graph would not do
    ROUTED_LAYER = "is_layer"  # it calls a router or experts
    ROUTER = "is_router"
    EXPERTS = "is_experts"
    UNPERMUTES = "unpermutes"  # a routed layer in which backward derives the unpermute again
    HEAD = "is_head"  # a linear layer whose result may be deferred
    HAS_HEADS = "has_heads"  # the root of a model with such a layer
    BLOCK = "is_block"  # of a model whose head may be deferred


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
    roles: frozenset[Role] = frozenset()
    root: RootConfig | None = None  # if this is the module that was set up
    budget_of: RootConfig | None = None  # the root's, which owns the budget, if this is or holds one of its blocks
    captured_for: RootConfig | None = None  # the root's, if this module's calls may run as graphs
    save_methods: tuple[SaveMethod, ...] = ()  # for what this block's uncompiled code saves
    exact: bool | None = None  # inside such a block: whether its saves stay exact, or are opted in

    def make_marker(self) -> Marker:
        """What a call of the module means inside a graph."""
        is_budgeted = self.region is not None and self.policy is None
        marker = shared_marker(self.policy, is_budgeted, Role.NEEDS_WRAPPER in self.roles)
        return marker if self.root is None else dataclasses.replace(marker, options=self.root.options)

    def call(self, forward: ForwardCall) -> Any:
        """Calls the module's forward: as the model if it is one, then as a block, and last as plain Python."""
        root, model_call, is_training = self.root, scope.current.model_call, torch.is_grad_enabled()
        if root is not None and root.begins_model_call(model_call):
            model_call = root.model_call(forward)
        elif model_call is not None and model_call.entry is not None:
            model_call = dataclasses.replace(model_call, entry=None)  # no graph from here down is the whole call
        if root is not None and is_training:
            root.follow_library_settings(forward.module)
        if self.region is None and is_training and forward.module.training:
            forward = self._without_cache(forward, model_call)
        run = functools.partial(self._enter, forward)
        with scope.entered(model_call=model_call):
            if scope.current.region is not None:
                return run()
            if root is not None:
                return root.run_model(run, forward, self.region is not None, Role.HAS_HEADS in self.roles)
            if self.budget_of is not None and self.region is None and is_training and scope.current.budget is None:
                return self.budget_of.run_backbone(run, forward)
            return run()

    def _without_cache(self, forward: ForwardCall, call: scope.ModelCall | None) -> ForwardCall:
        """Turns a library's KV cache off, as its own checkpointing would."""
        options = self.budget_of.options if self.budget_of is not None else call and call.options
        if not options or not options.replaces_checkpointing or forward.is_step_method:
            return forward
        defaults = transformers_cache.without_default_cache(forward.module, *forward.inputs)
        return forward._replace(kwargs={**forward.kwargs, **defaults})

    def _enter(self, forward: ForwardCall) -> Any:
        """A head is deferred only outside the blocks, which are given real tensors."""
        now, heads = scope.current, scope.current.heads
        is_block = self.region is not None or self.captured_for is not None or Role.BLOCK in self.roles
        if is_block and now.model_call is not None:
            now.model_call.called.update([self.path] if self.policy is None else [self.path, self.policy])
        if heads is None:
            return self._checkpointed(forward)
        if is_block or forward.is_compiled:
            args, kwargs = heads.before_block(forward.inputs)
            forward = forward._replace(args=args, kwargs=kwargs)
        if Role.HEAD in self.roles and not heads.is_anywhere and not forward.is_compiled:
            with heads:
                return self._run(forward, None)
        if is_block and now.region is None:
            with function_mode_paused(heads), scope.entered(heads=None):
                return self._checkpointed(forward)
        return self._checkpointed(forward)

    def _checkpointed(self, forward: ForwardCall) -> Any:
        """Runs the module as a captured graph if it can, and otherwise as its policy or its budget says."""
        now, owner = scope.current, self.captured_for or self.budget_of
        if now.region is not None or not torch.is_grad_enabled() or (self.region is None and self.captured_for is None):
            return self._run(forward, None)
        (owner.take_over if owner else take_over_checkpointing)([(self.path, forward.module)])  # it may be called alone
        if (owner := self.captured_for) is None or not owner.may_capture():
            return self._wrapped(forward, None)
        return owner.capture.call(
            self.path, self.policy is not None, forward, functools.partial(self._wrapped, forward)
        )

    def _wrapped(self, forward: ForwardCall, watch: Any) -> Any:
        """Runs a module's Python, under the dispatch mode `watch` if there is one."""

        def run(region: RegionConfig | None) -> Any:
            with watch or contextlib.nullcontext():
                return self._run(forward, region)

        budget = scope.current.budget
        if self.region is None:
            return run(None)
        if self.policy is not None:
            result = run(self.region)
            return result if self.policy in SUB_BLOCK and budget is not None else _after_block(result)
        if budget is not None:
            return _after_block(budget.run_block(self.region, forward.inputs, run))
        if self.budget_of is not None and self.budget_of.options.budget != "min" and not is_in_backward():
            warn_over_budget(
                "a block was called from outside its model's forward, so it is replayed whole and nothing is counted. "
                "Call the model, or a module that holds all its blocks."
            )
        return run(self.region)

    def _run(self, forward: ForwardCall, region: RegionConfig | None) -> Any:
        if region is not None:
            with olmo_core.while_wrapped(forward.module):
                return self._report(wrap(region, forward.dynamo, forward.function, *forward.inputs))
        return self._storing(forward) if torch.is_grad_enabled() else forward.run()

    def _storing(self, forward: ForwardCall) -> Any:
        now = scope.current
        if self.save_methods and now.block_saves is None and now.region is None:
            return BlockSaves(self.save_methods).run(functools.partial(self._storing, forward), forward.inputs)
        if self.exact is None or now.block_saves is None:
            return self._rederiving(forward)
        with now.block_saves.within(self.exact):
            return self._rederiving(forward)

    def _rederiving(self, forward: ForwardCall) -> Any:
        now = scope.current
        # Inside a wrapper nothing waits long for backward, so only the router is worth a second dispatch mode.
        watches = Role.ROUTER in self.roles or (Role.ROUTED_LAYER in self.roles and now.region is None)
        unpermutes = Role.UNPERMUTES in self.roles and now.region is None
        if watches and now.rederiver is None and (unpermutes or may_cast(*forward.inputs)):
            return Rederiver(unpermutes).run(forward.run)
        return self._report(forward.run())

    def _report(self, result: Any) -> Any:
        if Role.EXPERTS in self.roles and scope.current.rederiver is not None:
            scope.current.rederiver.experts_returned(result)
        return result


def _after_block(result: Any) -> Any:
    if scope.current.offloads is not None:
        scope.current.offloads.block_returned(result)
    return result
