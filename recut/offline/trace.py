"""Makes a model's dump on fake tensors. It takes the backend's path, and generates no code."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch
from torch import fx

from recut.backend import backend
from recut.backend.call_site import locate_call_site
from recut.backend.compile import lower_joint, partition_nested, run_compiler
from recut.backend.settings import resolve_settings
from recut.compat import faking
from recut.compat.aliases import tree_leaves
from recut.compat.compilers import without_graph_cache
from recut.compat.dynamo import original_module
from recut.compat.joint import is_nested_region
from recut.dumps.dump import Dump, make_dump
from recut.dumps.load import DumpError
from recut.errors import OptionError
from recut.ir.graph import Graph
from recut.options import Options
from recut.passes.marks import tag_checkpoints
from recut.passes.origins import record_origins
from recut.passes.rewrites.expose_sizes import expose_sizes

Build = Callable[[], Any]

_RETURN = "Return the model and its inputs: a tensor, a tuple of arguments or a dict of keywords."
_NO_DATA = "Large tensors hold no data: build from a configuration, load no weights and read no values."
_ONE_GRAPH = "Make it compile with fullgraph=True and take devices from its inputs, or run it with dump=."
_NOT_THE_USERS = re.compile(r"^<|[\\/](torch|importlib|recut[\\/](compat|offline))[\\/]")


@dataclass(frozen=True)
class Machine:
    """Where the step would run. `device` is "cpu" or "cuda"."""

    device: str = "cuda"
    world_size: int = 1
    rank: int = 0

    def __post_init__(self) -> None:
        if self.device not in ("cpu", "cuda"):
            raise OptionError(f"unknown device {self.device!r}. Give cpu or cuda; --hardware names the GPU.")
        if not 0 <= self.rank < self.world_size:
            raise OptionError(f"a world of {self.world_size} has no rank {self.rank}. Raise --world-size.")

    @property
    def is_absent(self) -> bool:
        """Autograd cannot trace for a GPU that is not there, so CPU tensors stand in. Both fuse attention."""
        return self.device == "cuda" and not torch.cuda.is_available()


def find_function(target: str) -> Build:
    """The function that `module:function` or `file.py:function` names."""
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise DumpError(f"{target!r} names no function. Write it as module:function or file.py:function.")
    is_file = place.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd())
    with _blaming(f"cannot import {place}", "Give a module that Python finds from this folder, or a file's path."):
        names = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
    if not callable(function := names.get(name)):
        raise DumpError(f"{place} has no function {name!r}. Add one that takes no arguments. {_RETURN}")
    return cast("Build", function)


def trace(build: Build, options: Options, machine: Machine, symbolic: bool, progress: Callable[[str], None]) -> Dump:
    """The dump that compiling the model with `fullgraph=True` gives. Batch and sequence length may stay symbols."""
    device = torch.device("cpu" if machine.is_absent else machine.device)
    with faking.fake_ranks(machine.world_size, machine.rank):
        progress("building the model")
        with _blaming("cannot build the model on fake tensors", _NO_DATA), faking.fake_tensors(device):
            built = build()
        model, args, kwargs = _unpack(built)
        for tensor in tree_leaves((args, kwargs)) if symbolic else ():
            for dimension in range(min(2, tensor.dim())) if isinstance(tensor, torch.Tensor) else ():
                faking.make_symbolic(tensor, dimension)
        progress("tracing forward and backward")
        with _blaming("cannot trace the model as one graph", _ONE_GRAPH):
            graph, options = _capture(model, args, kwargs, options, machine)
    progress("planning")
    if machine.is_absent:
        graph = dataclasses.replace(graph, device=machine.device, caching_allocator=True, splits_runs=True)
    return dataclasses.replace(make_dump(graph, options), rank=machine.rank)


def _unpack(built: Any) -> tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]:
    match built:
        case (model, Mapping() as kwargs) if callable(model):
            return original_module(model), (), kwargs
        case (model, tuple() | list() | torch.Tensor() as args) if callable(model):
            return original_module(model), [args] if isinstance(args, torch.Tensor) else args, {}
    raise DumpError(f"the function returned a {type(built).__name__} that is not (model, inputs). {_RETURN}")


class _Captured(Exception):
    """Ends a compile before any code is generated or run. It holds the graph and its options, or nothing."""


def _capture(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], options: Options, machine: Machine
) -> tuple[Graph, Options]:
    """The planner's graph, and the options once those of `apply` and the decorator have joined them."""

    @functools.wraps(backend)  # so that regions leave their marks
    def stopping(module: fx.GraphModule, inputs: Sequence[Any]) -> NoReturn:
        if machine.is_absent:
            _check_stand_in(module)
        _lower(module, inputs, options)

    try:
        with torch.enable_grad():
            torch.compile(_call, backend=stopping, fullgraph=True)(model, args, kwargs)
    except Exception as error:
        if not isinstance(captured := faking.backend_error(error), _Captured):
            raise
        if captured.args:
            return captured.args
    raise DumpError("the model has no backward: none of its outputs needs a gradient.")


def _call(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return model(*args, **kwargs)


def _lower(module: fx.GraphModule, inputs: Sequence[Any], own: Options) -> NoReturn:
    site = locate_call_site(module)
    origins = record_origins(module, inputs, site.modules)
    setting = resolve_settings(module, site, origins, own)
    if setting.refusal is not None:
        raise DumpError(setting.refusal[1])
    options = setting.options
    tag_checkpoints(module, setting.checkpoints)
    expose_sizes(module, observe=isinstance(options.budget, int))

    def partition(joint: fx.GraphModule, joint_inputs: Any, *, num_fwd_outputs: int, **more: Any) -> Any:
        if is_nested_region(joint_inputs):
            return partition_nested(joint, num_fwd_outputs, origins, setting)
        static = more.get("static_lifetime_input_indices")
        raise _Captured(lower_joint(joint, num_fwd_outputs, static, origins, options).graph, options)

    with without_graph_cache():
        run_compiler(module, inputs, partition, setting, key="trace")
    raise _Captured


def _check_stand_in(module: fx.GraphModule) -> None:
    """Refuses the two things that CPU tensors would trace quite unlike a GPU's."""
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "")
        if name == "_enter_autocast" and node.args[0] == "cuda" and (len(node.args) < 3 or node.args[2]):
            raise DumpError(
                'autocast("cuda") would pass over the CPU tensors that stand in for a GPU here. '
                "Give it the device type of an input, or trace on a machine with a GPU."
            )
        if name == "scaled_dot_product_attention" and node.kwargs.get("dropout_p", (*node.args[4:5], 0)[0]):
            raise DumpError(
                "attention with dropout is not fused on the CPU that stands in for a GPU here, which misstates memory. "
                "Set its dropout to 0, or trace on a machine with a GPU."
            )


@contextlib.contextmanager
def _blaming(what: str, advice: str) -> Iterator[None]:
    """Turns a failure in the user's code into a line with its cause and place."""
    try:
        yield
    except Exception as error:
        if isinstance(cause := faking.backend_error(error), DumpError | OptionError):
            raise cause from None
        line = next(iter(str(cause).strip().splitlines()), "").rstrip(".")
        frames = [frame for frame in faking.stack_of(cause) if not _NOT_THE_USERS.search(frame.filename)]
        place = f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise DumpError(f"{what}: {type(cause).__name__}: {line}{place}. {advice}") from error
