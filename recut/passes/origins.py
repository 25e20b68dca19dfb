"""Records where each Dynamo node comes from, in a form that survives into the joint graph."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from recut.compat.meta import CUSTOM, EXAMPLE_VALUE, MODULE_STACK, STACK_TRACE
from recut.compat.modules import PATH_DETOURS
from recut.ir.graph import ModuleCall

_KEY = "recut_origin"
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH_FILE = re.compile(r"[\\/]torch[\\/](nn|utils|distributed|autograd|_\w+)[\\/]")
_STEP = re.compile(r"\.(\w+)|\[['\"]?([^\]'\"]+)['\"]?\]")


@dataclass(frozen=True)
class Origin:
    """Where a Dynamo node comes from."""

    call: int = -1  # its innermost module call, or -1
    source: str = ""
    mask: bool = False  # the user's own code got a boolean tensor from it


@dataclass(frozen=True)
class Origins:
    """What the Dynamo graph knows and the joint graph has lost."""

    calls: tuple[ModuleCall, ...]
    nodes: tuple[Origin, ...]
    weights: frozenset[int]  # the positions of parameters among its inputs

    def of(self, node: fx.Node) -> Origin | None:
        """A joint-graph node's origin. A backward node has that of the forward node that it differentiates."""
        index = node.meta.get(CUSTOM, {}).get(_KEY)
        return None if index is None else self.nodes[index]


def record_origins(module: fx.GraphModule, inputs: Sequence[Any], roots: Sequence[nn.Module]) -> Origins:
    """Numbers the nodes of a graph and its subgraphs. Modules under `roots` get their real paths."""
    paths = {str(id(child)): path for root in reversed(roots) for path, child in root.named_modules()}
    calls: dict[tuple[int, str], tuple[int, ModuleCall]] = {}
    origins: dict[Origin, int] = {}

    def visit(graph: fx.GraphModule) -> None:
        for node in graph.graph.nodes:
            if node.op == "get_attr" and isinstance(body := getattr(graph, node.target, None), fx.GraphModule):
                visit(body)
            call = -1
            for key, (source, kind) in node.meta.get(MODULE_STACK, {}).items():
                if (call, key) not in calls:
                    path = _path(key, source, paths)
                    if not path:
                        continue
                    calls[call, key] = len(calls), ModuleCall.of(path, kind, call)
                call = calls[call, key][0]
            value = node.meta.get(EXAMPLE_VALUE)
            mask = isinstance(value, torch.Tensor) and value.dtype is torch.bool
            origin = Origin(call, _source(node.meta.get(STACK_TRACE) or ""), mask)
            node.meta[CUSTOM] = {**node.meta.get(CUSTOM, {}), _KEY: origins.setdefault(origin, len(origins))}

    visit(module)
    weights = frozenset(position for position, value in enumerate(inputs) if _is_weight(value))
    return Origins(tuple(call for _, call in calls.values()), tuple(origins), weights)


def _is_weight(value: Any) -> bool:
    """A frozen vector is no weight: that is how some routers hold a bias that they update by hand."""
    return isinstance(value, nn.Parameter) and (value.requires_grad or value.dim() > 1)


def _path(key: str, source: str, paths: Mapping[str, str]) -> str:
    """A module's path. Dynamo keys it by identity, and spells it from a variable, as in L['self'].blocks.0."""
    known = paths.get(key.partition("@")[0])
    if known is None:
        steps = [attribute or item for attribute, item in _STEP.findall(source)][1:]
        known = ".".join(steps)
    known = known.replace("forward.__self__.module.", "")  # the way through what recut.apply installs
    return ".".join(step for step in known.split(".") if step not in PATH_DETOURS)


def _source(stack_trace: str) -> str:
    """The innermost line outside PyTorch."""
    frames = _FRAME.findall(stack_trace)
    file, line = next((frame for frame in reversed(frames) if not _TORCH_FILE.search(frame[0])), ("", ""))
    return f"{file}:{line}" if file else ""
