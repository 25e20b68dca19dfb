"""Decides what each module of a model does under a set of options."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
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
from recut.runtime.setup.config import ModuleConfig, policy_region
from recut.runtime.setup.layout import ModuleLayout, ModulesByPath, find_layout, named_modules
from recut.runtime.setup.root import RootConfig


def configure_modules(
    model: nn.Module, options: Options, is_region: bool = False, splits_backward: bool = False
) -> dict[nn.Module, ModuleConfig]:
    """The config of each module that has one. With `is_region`, per_block means the model itself.

    With `splits_backward`, a budget's wrappers are reentrant: any other holds its replay until the weights' backward.
    """
    layout = find_layout(model, options.structure)
    fields: dict[nn.Module, dict[str, Any]] = defaultdict(dict)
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
            needs_wrapper = is_opaque or options.reentrant is True or olmo_core.needs_replay(module)
            fields[module] |= {"path": name, "region": region, "policy": policy, "needs_wrapper": needs_wrapper}
            if policy is None:
                budget_blocks[name] = is_opaque
            else:
                wrappers.append((policy.value, path))
                budget_blocks.pop(name, None)
    if wrappers or options.budget:
        refuse_checkpointing([pair for pair in model.named_modules() if is_checkpoint_wrapper(pair[1])])
    for module, more in (*_routing_fields(layout, options), *_storing_fields(model, layout, options)):
        fields[module] |= more
    for head in head_modules(model, layout.blocks.values(), options):
        fields[head]["is_head"] = fields[model]["has_heads"] = True
    for block in layout.blocks.values() if least_widening(options) else ():
        fields[block]["is_block"] = True
    root = fields[model]["root"] = RootConfig(options, tuple(wrappers), budget_blocks)
    captured = _captured_modules(model, layout, options, fields)
    for path, module in (captured | _final_norms(model, captured, options)).items():
        fields[module] |= {"path": path or type(module).__name__, "captured_for": root}
    # A trainer may call the backbone and not the root, so every module above the blocks is a way in.
    for path, module in model.named_modules():
        is_above = any(name == path or name.startswith(f"{path}.") for name in budget_blocks)
        if path and is_above and type(module).forward is not nn.Module.forward and module is original_module(module):
            fields[module]["budget_of"] = root
        if options.replaces_checkpointing and transformers_cache.is_pretrained_model(module):
            fields.setdefault(module, {})
    return {module: ModuleConfig(**own) for module, own in fields.items()}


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


def _captured_modules(
    model: nn.Module, layout: ModuleLayout, options: Options, fields: Mapping[nn.Module, Mapping[str, Any]]
) -> ModulesByPath:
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
        own = fields.get(module, {})
        is_region = "region" in own and own["policy"] not in SUB_BLOCK
        if (is_region or path in layout.blocks) and not any(path.startswith(outer) for outer in passed_over):
            inner = [fields.get(part, {}) for part in module.modules()]
            regions = [part["region"] for part in inner if "region" in part]
            needs_wrapper = any(part.get("needs_wrapper") for part in inner) or any(
                r.reentrant is True for r in regions
            )
            if (regions or any(part.get("unpermutes") for part in inner)) and not needs_wrapper:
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


def _routing_fields(layout: ModuleLayout, options: Options) -> Iterator[tuple[nn.Module, dict[str, bool]]]:
    unpermutes = Policy.UNPERMUTE in options.policy or Policy.MOE_EXPERT in options.policy
    yield from ((layer, {"is_layer": True, "unpermutes": unpermutes}) for layer in layout.layers.values())
    yield from ((router, {"is_router": True}) for router in layout.routers.values())
    yield from ((experts, {"is_experts": True}) for experts in layout.experts.values() if unpermutes)


def _storing_fields(
    model: nn.Module, layout: ModuleLayout, options: Options
) -> Iterator[tuple[nn.Module, dict[str, Any]]]:
    """With no budget, each block stores what its uncompiled code saves; a model with no blocks is one."""
    if options.save_methods and options.budget is None:
        yield from ((block, {"save_methods": options.save_methods}) for block in layout.blocks.values() or [model])
        yield from ((router, {"exact": True}) for router in layout.routers.values())
        for what, globs in (("save_packed", options.save_packed), ("save_exact", options.save_exact)):
            for outermost in named_modules(model, globs, what).values():
                yield from ((module, {"exact": what == "save_exact"}) for module in outermost.modules())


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
