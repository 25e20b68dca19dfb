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
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import fx

from recut.backend import backend
from recut.backend.call_site import locate_call_site
from recut.backend.compile import partition_nested, run_compiler
from recut.backend.settings import drop_outputs, resolve_settings
from recut.compat import faking
from recut.compat.aliases import tree_leaves
from recut.compat.compilers import without_graph_cache
from recut.compat.dynamo import original_module
from recut.compat.fake_gpu import can_fake_gpu, fake_gpu
from recut.compat.joint import is_nested_region
from recut.dumps.dump import Dump, make_dump
from recut.dumps.load import DumpError
from recut.errors import OptionError
from recut.ir.axes import at_largest
from recut.ir.graph import Graph
from recut.offline.fit.cards import Card, card_for_profile
from recut.offline.replan import Progress
from recut.ops import tensors_in
from recut.options import Options
from recut.passes.marks import tag_checkpoints
from recut.passes.origins import record_origins
from recut.passes.pipeline import lower_joint
from recut.passes.rewrites.causal_masks import drop_causal_masks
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
    card: Card | None = None  # with none, the GPU that is here, or else the one that the hardware profile names

    def __post_init__(self) -> None:
        if self.device not in ("cpu", "cuda"):
            raise OptionError(f"unknown device {self.device!r}. Give cpu or cuda; --hardware names the GPU.")
        if not 0 <= self.rank < self.world_size:
            raise OptionError(f"a world of {self.world_size} has no rank {self.rank}. Raise --world-size.")

    @property
    def is_absent(self) -> bool:
        """Whether the step is for a GPU, and this machine has none."""
        return self.device == "cuda" and not torch.cuda.is_available()


def find_function(target: str) -> Build:
    """The function that `module:function` or `file.py:function` names."""
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise DumpError(f"{target!r} names no function. Write it as module:function or file.py:function.")
    is_file = place.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd())
    with blaming(f"cannot import {place}", "Give a module that Python finds from this folder, or a file's path."):
        names = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
    if not callable(function := names.get(name)):
        raise DumpError(f"{place} has no function {name!r}. Add one that takes no arguments. {_RETURN}")
    return cast("Build", function)


class ModelStep(NamedTuple):
    """A model, and one call of it."""

    model: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    autocast: torch.dtype | None = None

    def casting(self, device: str) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(device, self.autocast) if self.autocast else contextlib.nullcontext()


class TracedStep(NamedTuple):
    """A step as the planner takes it."""

    graph: Graph
    options: Options  # once those of `apply` and the decorator have joined them


def standing_in(card: Card) -> contextlib.AbstractContextManager[None]:
    """A context in which PyTorch takes a card for its own, if the tensors on it are fake."""
    if card.device == "cpu":
        return contextlib.nullcontext()
    if not can_fake_gpu():
        raise OptionError(
            f"PyTorch {torch.__version__} on {sys.platform} cannot stand in for a GPU. Run this on Linux or on a "
            "machine with an NVIDIA GPU, or ask about a CPU."
        )
    return fake_gpu(card.profile, card.capability, card.memory_bytes)


def trace_step(step: ModelStep, options: Options, machine: Machine, symbolic: bool) -> TracedStep:
    """The graph that compiling with `fullgraph=True` gives. With `symbolic`, batch and length are symbols."""
    card = machine.card or (card_for_profile(options.hardware) if machine.is_absent else None)
    with contextlib.ExitStack() as contexts:
        contexts.enter_context(blaming("cannot trace the model as one graph", _ONE_GRAPH))
        contexts.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
        if card is not None:  # the step's tensors are not on the device yet
            copies = faking.FakeCopies(card.device)
            contexts.enter_context(standing_in(card))
            contexts.enter_context(copies.inside(step.model))
            step = step._replace(args=copies.of(step.args), kwargs=copies.of(dict(step.kwargs)))
        for tensor in tensors_in(tree_leaves((step.args, step.kwargs))) if symbolic else ():
            for dimension in range(min(2, tensor.dim())):
                faking.make_symbolic(tensor, dimension)
        return _capture(step, options, machine.device)


def _capture(step: ModelStep, options: Options, device: str) -> TracedStep:
    @functools.wraps(backend)  # so that regions leave their marks
    def stopping(module: fx.GraphModule, inputs: Sequence[Any]) -> NoReturn:
        _lower(module, inputs, options)

    call = torch.compile(faking.forget_traces(_call), backend=stopping, fullgraph=True)
    try:
        with torch.enable_grad(), step.casting(device):
            call(step.model, step.args, step.kwargs)
    except Exception as error:
        if not isinstance(captured := faking.backend_error(error), _Captured):
            raise
        if captured.args:
            return TracedStep(*captured.args)
    raise DumpError("the model has no backward: none of its outputs needs a gradient.")


def build_step(build: Build, device: str) -> ModelStep:
    """Calls a user's function, on fake tensors."""
    with blaming("cannot build the model on fake tensors", _NO_DATA), faking.fake_tensors(torch.device(device)):
        built = build()
    return _unpack(built)


def trace(build: Build, options: Options, machine: Machine, symbolic: bool, progress: Progress) -> Dump:
    """The dump that compiling the model with `fullgraph=True` gives. Batch and sequence length may stay symbols."""
    with faking.fake_ranks(machine.world_size, machine.rank):
        progress("building the model")
        step = build_step(build, "cpu" if machine.is_absent else machine.device)
        progress("tracing forward and backward")
        for_a_dump = dataclasses.replace(options, dump="")  # which holds the rewrites for any later budget
        graph, options = trace_step(step, for_a_dump, machine, symbolic)
    progress("planning")
    return dataclasses.replace(make_dump(graph, options, at_largest(graph, {}, options.largest)), rank=machine.rank)


def _unpack(built: Any) -> ModelStep:
    match built:
        case (model, Mapping() as kwargs) if callable(model):
            return ModelStep(original_module(model), (), kwargs)
        case (model, tuple() | list() | torch.Tensor() as args) if callable(model):
            return ModelStep(original_module(model), [args] if isinstance(args, torch.Tensor) else args, {})
    raise DumpError(f"the function returned a {type(built).__name__} that is not (model, inputs). {_RETURN}")


class _Captured(Exception):
    """Ends a compile before any code is generated or run. It holds the graph and its options, or nothing."""


def _call(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return model(*args, **kwargs)


def _lower(module: fx.GraphModule, inputs: Sequence[Any], own: Options) -> NoReturn:
    site = locate_call_site(module)
    origins = record_origins(module, inputs, site.modules)
    setting = resolve_settings(module, site, origins, own)
    if setting.refusal is not None:
        raise DumpError(setting.refusal[1])
    options = setting.options
    drop_causal_masks(module, reads_inputs=False)
    tag_checkpoints(module, setting.checkpoints)
    drop_outputs(module, setting.unread)
    expose_sizes(module, observe=options.limits_bytes)

    def partition(joint: fx.GraphModule, joint_inputs: Any, *, num_fwd_outputs: int, **more: Any) -> Any:
        if is_nested_region(joint_inputs):
            return partition_nested(joint, num_fwd_outputs, origins, setting)
        static = more.get("static_lifetime_input_indices")
        raise _Captured(lower_joint(joint, num_fwd_outputs, static, origins, options).graph, options)

    with without_graph_cache():
        run_compiler(module, inputs, partition, setting, key="trace")
    raise _Captured


@contextlib.contextmanager
def blaming(what: str, advice: str) -> Iterator[None]:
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
