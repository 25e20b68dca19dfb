"""How a model's set-up is pickled and deep-copied: as versioned plain data, from which it is set up again.

A pickle names the three `load_` functions here and no class of recut's, so they must keep their names and arguments.
Each module carries its own data, so a block that is pickled or copied alone is still a region.
"""

from __future__ import annotations

import copyreg
import dataclasses
import pickle
from collections.abc import Mapping
from typing import Any

import msgspec
from torch import nn

from recut.ir.hardware import Hardware
from recut.options import DeviceShare, Options, Policy, parse_options
from recut.runtime.setup.config import ModuleConfig, Role, policy_region
from recut.runtime.setup.install import InstalledForward
from recut.runtime.setup.root import RootConfig
from recut.save_methods import SAVE_METHODS

VERSION = 2


def load_forward(
    module: nn.Module, config: ModuleConfig, setup: object, inner: Any, earlier: Any, method: str
) -> InstalledForward:
    """The object behind a module's `forward`. The module's own attributes may not have been loaded yet."""
    return InstalledForward(module, config, setup, inner, earlier, method)


def load_config(data: Mapping[str, Any]) -> ModuleConfig:
    """A module's config."""
    _check_version(data)
    policy, region = data["policy"] and Policy(data["policy"]), data["region"]
    return ModuleConfig(
        region=region and policy_region(region["name"], policy, region["reentrant"], region["transport"]),
        policy=policy,
        root=data["root"],
        budget_of=data["budget_of"],
        path=data.get("path") or (region["name"] if region else ""),
        captured_for=data.get("captured_for"),  # the blocks of version 1 keep their wrappers
        save_methods=tuple(SAVE_METHODS[name] for name in data["save_methods"]),
        exact=data["exact"],
        roles=frozenset(map(Role, data["roles"])),
    )


def load_root(data: Mapping[str, Any]) -> RootConfig:
    """A model's options, which its modules' configs share. A budget starts afresh, with no plan."""
    _check_version(data)
    return RootConfig(_load_options(data["options"]), data["wrappers"], data["budget_blocks"])


def _check_version(data: Mapping[str, Any]) -> None:
    if data["version"] > VERSION:
        raise pickle.UnpicklingError(
            f"this model's recut set-up has version {data['version']}; this recut reads up to {VERSION}. Upgrade recut."
        )


def _load_options(given: Mapping[str, Any]) -> Options:
    hardware = given["hardware"] and msgspec.convert(given["hardware"], Hardware)
    return dataclasses.replace(parse_options({**given, "hardware": None}), hardware=hardware)


def _reduce_forward(forward: InstalledForward) -> tuple[Any, ...]:
    return load_forward, (forward.module, forward.config, forward.setup, forward.inner, forward.earlier, forward.method)


def _reduce_config(config: ModuleConfig) -> tuple[Any, ...]:
    region = config.region
    data = {
        "version": VERSION,
        "policy": config.policy and config.policy.value,
        "region": region and {"name": region.name, "reentrant": region.reentrant, "transport": region.transport_globs},
        "root": config.root,
        "budget_of": config.budget_of,
        "path": config.path,
        "captured_for": config.captured_for,
        "save_methods": [method.name for method in config.save_methods],
        "exact": config.exact,
        "roles": [role.value for role in Role if role in config.roles],
    }
    return load_config, (data,)


def _reduce_root(root: RootConfig) -> tuple[Any, ...]:
    data = {"options": _plain(root.options), "wrappers": root.wrappers, "budget_blocks": root.budget_blocks}
    return load_root, ({"version": VERSION, **data},)


def _plain(options: Options) -> dict[str, Any]:
    """Options as a user would type them, but with the hardware profile spelled out."""
    spelled = msgspec.to_builtins(dataclasses.asdict(dataclasses.replace(options, inductor=())))
    del spelled["marks"]
    budget = str(options.budget) if isinstance(options.budget, DeviceShare) else options.budget
    return {**spelled, "budget": budget, "largest": dict(options.largest), "inductor": dict(options.inductor)}


copyreg.pickle(InstalledForward, _reduce_forward)
copyreg.pickle(RootConfig, _reduce_root)
copyreg.pickle(ModuleConfig, _reduce_config)
