"""Decides what each module of a model does under a set of options, and does it when the module is called."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from recut import compat
from recut.errors import OptionError
from recut.options import Options, Policy
from recut.partitioner.blocks import select_blocks
from recut.passes.marks import Marker, shared_marker
from recut.runtime import olmo, scope, stacks
from recut.runtime.budget import Budget
from recut.runtime.call import Region
from recut.runtime.layout import Found, Layout, discover, named
from recut.runtime.opaque import holds_transport
from recut.runtime.packed import Packing
from recut.runtime.rederive import Rederiver, may_cast
from recut.runtime.wrapper import check_opaque, wrap

_ONLY_A_REGION = Options(policy=(Policy.PER_BLOCK,))  # which leaves the set-up around it in force
_UNMARKED = shared_marker(None, False, False)


@dataclass(frozen=True)
class Root:
    """A model's own share of its set-up."""

    options: Options
    wrappers: tuple[tuple[str, str], ...]
    budget: Budget | None
    checkpointing_layers: stacks.Named = ()
    unwrapped_rowwise: stacks.Named = ()  # OLMo-core's blocks that may run with no wrapper around them


@dataclass(frozen=True)
class Part:
    """One module's share. `region` is how to wrap it: always if the marker has a policy, else when a budget says."""

    marker: Marker = _UNMARKED
    region: Region | None = None
    root: Root | None = None
    is_layer: bool = False
    is_router: bool = False
    is_experts: bool = False
    unpermutes: bool = False
    packs: bool = False
    exact: bool | None = None  # whether its saves stay exact, or are opted in, inside a block that packs

    def call(
        self, compiling: compat.Compiling, module: Any, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Calls the module's forward."""
        step, root = scope.current.step, self.root
        if root is not None and torch.is_grad_enabled():
            stacks.refuse_own_checkpointing(root.checkpointing_layers)
            if scope.current.region is None:
                olmo.refuse_unreplayed_scratch(root.unwrapped_rowwise)
        if root is not None and not (step and root.options == _ONLY_A_REGION):
            step = scope.Step(module, root.options, compat.entry_code(function), root.wrappers)
        elif step is not None and step.entry is not None:  # no graph from here down is the model's whole call
            step = dataclasses.replace(step, entry=None)
        run = functools.partial(self._enter, compiling, module, function, args, kwargs)
        with scope.entered(step=step):
            if root is None or root.budget is None or not torch.is_grad_enabled() or scope.current.region is not None:
                return run()
            return root.budget.run(run, module, compiling, (args, kwargs))

    def _enter(self, compiling: compat.Compiling, module: Any, function: Any, args: Any, kwargs: Any) -> Any:
        now, region = scope.current, None
        if not torch.is_grad_enabled():
            return compiling.call(function, args, kwargs)
        if self.region is not None and now.region is None:
            stacks.refuse_own_checkpointing([(self.region.name, module)])  # a block may be called on its own
            if self.marker.policy is not None:
                region = self.region
            else:  # a block that is called on its own, outside its model's forward, takes the lowest peak
                region = self.region if now.budget is None else now.budget.region_for(self.region, (args, kwargs))
        if region is None:
            run = functools.partial(compiling.call, function, args, kwargs)
            return self._packing(functools.partial(self._rederiving, run, args, kwargs), (args, kwargs))
        with olmo.scratch_buffers(module):
            return self._report(wrap(region, compiling, function, args, kwargs))

    def _packing(self, run: Callable[[], Any], inputs: Any) -> Any:
        now = scope.current
        if self.packs and now.packing is None and now.region is None:
            return Packing().run(functools.partial(self._packing, run, inputs), inputs)
        if self.exact is None or now.packing is None:
            return run()
        with now.packing.within(self.exact):
            return run()

    def _rederiving(self, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        now = scope.current
        # Inside a wrapper nothing waits long for backward, so only the router is worth a second watcher.
        watches = self.is_router or (self.is_layer and now.region is None)
        unpermutes = self.unpermutes and now.region is None
        if watches and now.rederiver is None and (unpermutes or may_cast(args, kwargs)):
            return Rederiver(unpermutes).run(run)
        return self._report(run())

    def _report(self, result: Any) -> Any:
        if self.is_experts and scope.current.rederiver is not None:
            scope.current.rederiver.experts_returned(result)
        return result


def assign(
    model: nn.Module, options: Options, is_region: bool = False, splits_backward: bool = False
) -> dict[nn.Module, Part]:
    """The part of each module that has one. With `is_region`, per_block means the model itself.

    With `splits_backward`, a budget's wrappers are reentrant: any other holds its replay until the weights' backward.
    """
    layout = discover(model, options.structure)
    fields: dict[nn.Module, dict[str, Any]] = defaultdict(dict)
    wrappers, free = [], {}
    reentrant = True if splits_backward and options.budget and options.reentrant == "auto" else options.reentrant
    candidates = [(None, layout.blocks)] if options.budget is not None else []
    rowwise, by_policy = olmo.rowwise_blocks(model), _policy_modules(model, layout, options, is_region)
    for policy, modules in [*candidates, *by_policy, (Policy.PER_BLOCK, _left_on_scratch(rowwise, by_policy))]:
        for path, module in modules.items():
            region = Region(
                name=path or type(module).__name__,
                reentrant=options.reentrant if policy is Policy.CHUNK else reentrant,
                declared=options.structure.transport,
                saves_transport=policy is Policy.MOE_EXPERT,
                chained=policy is Policy.CHUNK,
            )
            if (opaque := holds_transport(module, region.declared)) and policy is not None:
                check_opaque(region)
            needs_wrapper = opaque or options.reentrant is True or olmo.needs_replay(module)
            fields[module] |= {"region": region, "marker": shared_marker(policy, policy is None, needs_wrapper)}
            if policy is None:
                free[region.name] = opaque
            else:
                wrappers.append((policy.value, path))
                free.pop(region.name, None)
    if replays := bool(wrappers or options.budget):
        stacks.refuse_wrapped_modules(model)
    for module, more in (*_routing_fields(layout, options), *_packing_fields(model, layout, options)):
        fields[module] |= more
    budget = Budget(options, free) if options.budget is not None else None
    fields[model]["marker"] = dataclasses.replace(fields[model].get("marker", _UNMARKED), options=options)
    wrapped = [path for _, path in wrappers]
    unwrapped = tuple((path or type(it).__name__, it) for path, it in rowwise.items() if not _is_within(path, wrapped))
    layers = stacks.checkpointing_layers(model) if replays else ()
    fields[model]["root"] = Root(options, tuple(wrappers), budget, layers, unwrapped)
    return {module: Part(**own) for module, own in fields.items()}


def _left_on_scratch(rowwise: Found, by_policy: Sequence[tuple[Policy, Found]]) -> Found:
    """OLMo-core's blocks that are right only if they are replayed, and that no policy names."""
    named = {path for _, modules in by_policy for path in modules}
    return {path: block for path, block in rowwise.items() if olmo.needs_replay(block) and path not in named}


def _is_within(path: str, regions: Sequence[str]) -> bool:
    return any(not region or f"{path}.".startswith(f"{region}.") for region in regions)


def matching(model: nn.Module, options: Options) -> Options:
    """The options without the policies and block keys that match nothing, for one stage of a larger model."""
    layout, keys = discover(model, options.structure), []
    for key in options.blocks:
        with contextlib.suppress(OptionError):
            keys += [key] * bool(select_blocks(list(layout.blocks), [key]))
    modules = _modules_by_policy(layout, keys)
    return dataclasses.replace(options, policy=tuple(filter(modules.get, options.policy)), blocks=tuple(keys))


def _routing_fields(layout: Layout, options: Options) -> Iterator[tuple[nn.Module, dict[str, bool]]]:
    unpermutes = Policy.UNPERMUTE in options.policy or Policy.MOE_EXPERT in options.policy
    yield from ((layer, {"is_layer": True, "unpermutes": unpermutes}) for layer in layout.layers.values())
    yield from ((router, {"is_router": True}) for router in layout.routers.values())
    yield from ((experts, {"is_experts": True}) for experts in layout.experts.values() if unpermutes)


def _packing_fields(model: nn.Module, layout: Layout, options: Options) -> Iterator[tuple[nn.Module, dict[str, bool]]]:
    """With no budget, each block packs what its uncompiled code saves; a model with no blocks is one."""
    if options.save_format is not None and options.budget is None:
        yield from ((block, {"packs": True}) for block in layout.blocks.values() or [model])
        yield from ((router, {"exact": True}) for router in layout.routers.values())
        for what, globs in (("save_packed", options.save_packed), ("save_exact", options.save_exact)):
            for outermost in named(model, globs, what):
                yield from ((module, {"exact": what == "save_exact"}) for module in outermost.modules())


def _modules_by_policy(layout: Layout, keys: Sequence[int | str]) -> dict[Policy, Found]:
    """The modules that each policy would wrap, the widest last."""
    paths = list(layout.blocks)
    chosen = sorted(select_blocks(paths, keys)) if paths else []
    return {
        Policy.UNPERMUTE: layout.experts,
        Policy.MOE_EXPERT: layout.experts,
        Policy.ATTENTION: layout.attention,
        Policy.SELECTED_BLOCKS: {paths[index]: layout.blocks[paths[index]] for index in chosen},
        Policy.PER_BLOCK: layout.blocks,
        Policy.CHUNK: layout.blocks,
    }


def _policy_modules(model: nn.Module, layout: Layout, options: Options, is_region: bool) -> list[tuple[Policy, Found]]:
    """Each of the options' policies with the modules that it wraps."""
    modules = _modules_by_policy(layout, options.blocks) | ({Policy.PER_BLOCK: {"": model}} if is_region else {})
    for policy in options.policy:
        if not modules[policy]:
            key = policy.structure_key
            valid = ", ".join(other.value for other, found in modules.items() if found) or "none"
            raise OptionError(
                f"policy {policy.value!r} matches nothing: {type(model).__name__} has no module that looks like {key}. "
                f'Name them with structure={{"{key}": "<glob>"}}, or choose again: the policies that match are {valid}.'
            )
    return [
        (policy, found)
        for policy, found in modules.items()
        if policy in options.policy and policy is not Policy.UNPERMUTE
    ]
