"""Decides what each module of a model does under a set of options."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from recut.compat.distributed import local_stages
from recut.compat.dynamo import original_module
from recut.compat.modules import is_checkpoint_wrapper
from recut.distributed.pipeline import refuse_together, splits_backward, stage_options
from recut.errors import OptionError
from recut.integrations import olmo_core, refuse_checkpointing, transformers_cache
from recut.options import SUB_BLOCK, TILE_ROWS, Options, Policy, matches_nothing
from recut.partitioner.analysis.blocks import select_blocks
from recut.runtime.deferred.heads import head_modules, least_widening
from recut.runtime.replay.row_order import holds_transport
from recut.runtime.replay.wrapper import check_opaque
from recut.runtime.setup.config import ModuleConfig, Role, policy_region
from recut.runtime.setup.layout import ModuleLayout, ModulesByPath, find_layout, named_modules
from recut.runtime.setup.root import RootConfig


class _Configs(dict[nn.Module, ModuleConfig]):
    """The configs so far."""

    def change(self, modules: Iterable[nn.Module], *roles: Role, **fields: Any) -> None:
        for module in modules:
            config = self.get(module, ModuleConfig())
            self[module] = dataclasses.replace(config, roles=config.roles.union(roles), **fields)


def configure_modules(
    model: nn.Module, options: Options, is_region: bool = False, splits_backward: bool = False
) -> dict[nn.Module, ModuleConfig]:
    """The config of each module that has one. With `is_region`, per_block means the model itself.

    With `splits_backward`, a budget's wrappers are reentrant: any other holds its replay until the weights' backward.
    """
    layout, configs = find_layout(model, options.structure), _Configs()
    wrappers, budget_blocks = _add_regions(configs, model, layout, options, is_region, splits_backward)
    if wrappers or options.budget:
        refuse_checkpointing([pair for pair in model.named_modules() if is_checkpoint_wrapper(pair[1])])
    _add_roles(configs, model, layout, options)
    if options.save_methods and options.budget is None:
        _add_save_methods(configs, model, layout, options)
    configs.change([model], root=(root := RootConfig(options, wrappers, budget_blocks)))
    captured = _captured_modules(model, layout, options, configs)
    for path, module in (captured | _final_norms(model, captured, options)).items():
        configs.change([module], path=path or type(module).__name__, captured_for=root)
    # A trainer may call the backbone and not the root, so every module above the blocks is a way in.
    for path, module in model.named_modules():
        is_above = any(name == path or name.startswith(f"{path}.") for name in budget_blocks)
        if path and is_above and type(module).forward is not nn.Module.forward and module is original_module(module):
            configs.change([module], budget_of=root)
    if options.replaces_checkpointing:  # any config turns the KV cache off in training
        configs.change(filter(transformers_cache.is_pretrained_model, model.modules()))
    return dict(configs)


def _add_regions(
    configs: _Configs, model: nn.Module, layout: ModuleLayout, options: Options, is_region: bool, splits_backward: bool
) -> tuple[tuple[tuple[str, str], ...], dict[str, bool]]:
    """Returns each region's policy and path, and for each block left to the budget whether its transport is opaque."""
    wrappers, budget_blocks = [], {}
    reentrant = True if splits_backward and options.budget and options.reentrant == "auto" else options.reentrant
    candidates = [(None, layout.blocks)] if options.budget is not None else []
    by_policy = _policy_modules(model, layout, options, is_region)
    for policy, modules in [*candidates, *by_policy, (Policy.PER_BLOCK, _needing_replay(model, by_policy))]:
        for path, module in modules.items():
            name, kind = path or type(module).__name__, options.reentrant if policy is Policy.CHUNK else reentrant
            region = policy_region(name, policy, kind, options.structure.transport)
            if (is_opaque := holds_transport(module, region.transport_globs)) and policy is not None:
                check_opaque(region)
            configs.change([module], path=name, region=region, policy=policy)
            if is_opaque or options.reentrant is True or olmo_core.needs_replay(module):
                configs.change([module], Role.NEEDS_WRAPPER)
            if policy is None:
                budget_blocks[name] = is_opaque
            else:
                wrappers.append((policy.value, path))
                budget_blocks.pop(name, None)
    return tuple(wrappers), budget_blocks


def configure_stages(
    schedule: Any, models: Sequence[nn.Module], options: Options
) -> list[dict[nn.Module, ModuleConfig]]:
    """The configs for each of this rank's pipeline stages. If any rank cannot be set up, every rank raises."""
    configs, matching, error = [], [], None
    for stage, model, own in zip(local_stages(schedule), models, stage_options(schedule, models, options), strict=True):
        try:
            matching.append(_matching_options(model, own))
            configs.append(configure_modules(model, matching[-1], splits_backward=splits_backward(schedule)))
        except OptionError as failure:
            error = f"stage {stage.stage_index}: {failure}"
    refuse_together(schedule, options, matching, error)
    return configs


def _captured_modules(model: nn.Module, layout: ModuleLayout, options: Options, configs: _Configs) -> ModulesByPath:
    """The modules to run as graphs: the outermost regions, or the blocks around them.

    A graph cannot hold a chunk or a reentrant wrapper, and finds its parts by dataflow and not by `structure`.
    """
    names, has_parts = options.structure, not set(SUB_BLOCK).isdisjoint(options.policy)
    is_left_to_wrappers = (
        Policy.CHUNK in options.policy
        or (has_parts and bool(names.attention or names.router or names.experts))
        or (bool(options.save_methods) and options.budget is None)
    )
    captured: ModulesByPath = {}
    passed_over: list[str] = []
    for path, module in () if is_left_to_wrappers else model.named_modules():
        own = configs.get(module, ModuleConfig())
        is_region = own.region is not None and own.policy not in SUB_BLOCK
        if (is_region or path in layout.blocks) and not any(path.startswith(outer) for outer in passed_over):
            inner = [configs[part] for part in module.modules() if part in configs]
            regions, roles = [part.region for part in inner if part.region], {r for part in inner for r in part.roles}
            needs_wrapper = Role.NEEDS_WRAPPER in roles or any(region.reentrant is True for region in regions)
            if (regions or Role.UNPERMUTES in roles) and not needs_wrapper:
                captured[path] = module
            passed_over.append(f"{path}." if path else "")
    return captured


def _final_norms(model: nn.Module, blocks: ModulesByPath, options: Options) -> ModulesByPath:
    """The norm after each stack of captured blocks, unless it is one of PyTorch's, which have kernels of their own.

    One that is written out holds several FP32 copies of its input, and would set the peak once the blocks are tiled.
    """
    if not (options.budget and options.capture and TILE_ROWS in options.allowed_rewrites):
        return {}
    norms: ModulesByPath = {}
    for stack in dict.fromkeys(path.rpartition(".")[0] for path in blocks):
        owner, _, name = stack.rpartition(".")
        children = dict(model.get_submodule(owner).named_children())
        for key in itertools.dropwhile(name.__ne__, children):
            kind, is_leaf = type(children[key]), not list(children[key].children())
            is_norm = is_leaf and "norm" in kind.__name__.lower() and not _is_pytorchs(kind)
            norms |= {f"{owner}.{key}".lstrip("."): children[key]} if is_norm else {}
    return norms


def _is_pytorchs(kind: type[nn.Module]) -> bool:
    return kind.forward.__module__.startswith("torch.nn.")


def _needing_replay(model: nn.Module, by_policy: Sequence[tuple[Policy, ModulesByPath]]) -> ModulesByPath:
    """The modules that are right only if they are replayed, and that no policy names."""
    named = {path for _, modules in by_policy for path in modules}
    return {path: one for path, one in model.named_modules() if olmo_core.needs_replay(one) and path not in named}


def _matching_options(model: nn.Module, options: Options) -> Options:
    """The options without the policies and block keys that match nothing, for one stage of a larger model."""
    layout, keys = find_layout(model, options.structure), []
    for key in options.blocks:
        with contextlib.suppress(OptionError):
            select_blocks(list(layout.blocks), [key])
            keys.append(key)
    globs = []
    for glob in options.modules:
        with contextlib.suppress(OptionError):
            named_modules(model, [glob], "modules")
            globs.append(glob)
    modules = _modules_by_policy(model, layout, keys, globs)
    policy = tuple(filter(modules.get, options.policy))
    return dataclasses.replace(options, policy=policy, blocks=tuple(keys), modules=tuple(globs))


def _add_roles(configs: _Configs, model: nn.Module, layout: ModuleLayout, options: Options) -> None:
    configs.change(layout.layers.values(), Role.ROUTED_LAYER)
    configs.change(layout.routers.values(), Role.ROUTER)
    if Policy.UNPERMUTE in options.policy or Policy.MOE_EXPERT in options.policy:
        configs.change(layout.layers.values(), Role.UNPERMUTES)
        configs.change(layout.experts.values(), Role.EXPERTS)
    if least_widening(options):
        configs.change(layout.blocks.values(), Role.BLOCK)
    if heads := head_modules(model, layout.blocks.values(), options):
        configs.change(heads, Role.HEAD)
        configs.change([model], Role.HAS_HEADS)


def _add_save_methods(configs: _Configs, model: nn.Module, layout: ModuleLayout, options: Options) -> None:
    """With no budget, each block stores what its uncompiled code saves; a model with no blocks is one."""
    configs.change(layout.blocks.values() or [model], save_methods=options.save_methods)
    configs.change(layout.routers.values(), exact=True)
    for what, globs in (("save_packed", options.save_packed), ("save_exact", options.save_exact)):
        for outermost in named_modules(model, globs, what).values():
            configs.change(outermost.modules(), exact=what == "save_exact")


def _modules_by_policy(
    model: nn.Module, layout: ModuleLayout, keys: Sequence[int | str], globs: Sequence[str]
) -> dict[Policy, ModulesByPath]:
    """The modules that each policy would wrap, the widest last."""
    paths = list(layout.blocks)
    chosen = sorted(select_blocks(paths, keys)) if paths else []
    return {
        Policy.UNPERMUTE: layout.experts,
        Policy.MOE_EXPERT: layout.experts,
        Policy.ATTENTION: layout.attention,
        Policy.MODULES: named_modules(model, globs, "modules"),
        Policy.SELECTED_BLOCKS: {paths[index]: layout.blocks[paths[index]] for index in chosen},
        Policy.PER_BLOCK: layout.blocks,
        Policy.CHUNK: layout.blocks,
    }


def _policy_modules(
    model: nn.Module, layout: ModuleLayout, options: Options, is_region: bool
) -> list[tuple[Policy, ModulesByPath]]:
    """Each of the options' policies with the modules that it wraps."""
    modules = _modules_by_policy(model, layout, options.blocks, options.modules) | (
        {Policy.PER_BLOCK: {"": model}} if is_region else {}
    )
    for policy in options.policy:
        if not modules[policy]:
            cause = f"{type(model).__name__} has no module that looks like {policy.structure_key}"
            raise matches_nothing(policy, cause, [other for other, found in modules.items() if found])
    return [
        (policy, found)
        for policy, found in modules.items()
        if policy in options.policy and policy is not Policy.UNPERMUTE
    ]
