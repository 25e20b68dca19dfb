"""Makes a model's dump on fake tensors. It takes the backend's path, and generates no code."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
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
from recut.compat.meta import CHECKPOINT_ID
from recut.dumps.dump import Dump, make_dump
from recut.dumps.load import DumpError
from recut.errors import OptionError
from recut.ir.axes import at_largest
from recut.ir.graph import Graph
from recut.offline.fit.cards import Card, card_for_profile
from recut.offline.fit.layers import LastResult, find_repeats, skipping
from recut.offline.fit.repeat import Repeats, with_skipped_layers
from recut.offline.replan import Progress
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
_STOOD_IN = (
    "Fake CUDA tensors did not work here, so CPU tensors stood in. Code that tests the device took its CPU path."
)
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


class TracedStep(NamedTuple):
    """A step as the planner takes it."""

    graph: Graph
    options: Options  # once those of `apply` and the decorator have joined them
    note: str | None = None  # how the graph differs from the one that the device would give


@dataclass(frozen=True)
class Tracer:
    """Traces steps for one machine."""

    options: Options
    machine: Machine
    symbolic: bool = False  # dimensions 0 and 1 of the inputs stay symbols
    is_compiled: bool = True  # otherwise the graph keeps to the tensors that uncompiled code makes

    def run(self, step: ModelStep) -> TracedStep:
        """The graph that compiling the step with `fullgraph=True` gives."""
        machine, failure = self.machine, None
        with blaming("cannot trace the model as one graph", _ONE_GRAPH), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
            if machine.device == "cpu" or not (machine.is_absent or machine.card):
                return self._on(torch.device(machine.device), step, moves=machine.card is not None)
            if can_fake_gpu():
                card = machine.card or card_for_profile(self.options.hardware)
                try:
                    with fake_gpu(card.profile, card.capability, card.memory_bytes):
                        return self._on(torch.device("cuda", 0), step)
                except Exception as error:  # such as for a CPU tensor that the model holds out of reach
                    if _is_refusal(error):
                        raise
                    failure = error
            try:
                graph, options, _ = self._on(torch.device("cpu"), step, moves=machine.card is not None)
            except Exception as error:
                raise failure or error from None
        graph = dataclasses.replace(graph, device=machine.device, caching_allocator=True, splits_runs=True)
        return TracedStep(graph, options, _STOOD_IN)

    def _on(self, device: torch.device, step: ModelStep, moves: bool = True) -> TracedStep:
        """With `moves`, the step's tensors are not on the device yet."""
        copies = faking.FakeCopies(device)
        with copies.inside(step.model if moves else None):
            if moves:
                step = step._replace(args=copies.of(step.args), kwargs=copies.of(dict(step.kwargs)))
            for tensor in tree_leaves((step.args, step.kwargs)) if self.symbolic else ():
                for dimension in range(min(2, tensor.dim())) if isinstance(tensor, torch.Tensor) else ():
                    faking.make_symbolic(tensor, dimension)
            for repeats in find_repeats(step.model):
                try:
                    part = self._capture(device, step, repeats)
                except Exception as error:  # if the skipped layers are not the cause, the whole model will show it too
                    if _is_refusal(error):
                        raise
                    break
                if (graph := with_skipped_layers(part.graph, repeats)) is not None:
                    return part._replace(graph=graph)
            return self._capture(device, step, None)

    def _capture(self, device: torch.device, step: ModelStep, repeats: Repeats | None) -> TracedStep:
        @functools.wraps(backend)  # so that regions leave their marks
        def stopping(module: fx.GraphModule, inputs: Sequence[Any]) -> NoReturn:
            if device.type != self.machine.device:
                _check_stand_in(module)
            _lower(module, inputs, self.options, self.is_compiled)

        call = torch.compile(faking.forget_traces(_call), backend=stopping, fullgraph=True)
        casting = torch.autocast(device.type, step.autocast) if step.autocast else contextlib.nullcontext()
        try:
            with _without_collector(), torch.enable_grad(), casting, skipping(step.model, repeats) as last:
                call(step.model, step.args, step.kwargs, last)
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


def trace(
    build: Build, options: Options, machine: Machine, symbolic: bool, progress: Progress, note: Progress = print
) -> Dump:
    """The dump that compiling the model with `fullgraph=True` gives. Batch and sequence length may stay symbols."""
    with faking.fake_ranks(machine.world_size, machine.rank):
        progress("building the model")
        step = build_step(build, "cpu" if machine.is_absent else machine.device)
        progress("tracing forward and backward")
        for_a_dump = dataclasses.replace(options, dump="")  # which holds the rewrites for any later budget
        graph, options, difference = Tracer(for_a_dump, machine, symbolic).run(step)
    progress("planning")
    dump = dataclasses.replace(make_dump(graph, options, at_largest(graph, {}, options.largest)), rank=machine.rank)
    if difference:
        note(difference)
    return dump


def _unpack(built: Any) -> ModelStep:
    match built:
        case (model, Mapping() as kwargs) if callable(model):
            return ModelStep(original_module(model), (), kwargs)
        case (model, tuple() | list() | torch.Tensor() as args) if callable(model):
            return ModelStep(original_module(model), [args] if isinstance(args, torch.Tensor) else args, {})
    raise DumpError(f"the function returned a {type(built).__name__} that is not (model, inputs). {_RETURN}")


class _Captured(Exception):
    """Ends a compile before any code is generated or run. It holds the graph and its options, or nothing."""


def _is_refusal(error: Exception) -> bool:
    return isinstance(faking.backend_error(error), DumpError | OptionError)


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Tracing makes many objects that all stay alive, and collecting would take a sixth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _call(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], last: LastResult) -> Any:
    result = model(*args, **kwargs)
    last.value = None
    return result


def _lower(module: fx.GraphModule, inputs: Sequence[Any], own: Options, is_compiled: bool) -> NoReturn:
    site = locate_call_site(module)
    if not is_compiled:
        _bypass_idle_dropout(module.graph)
        module.recompile()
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
        for number, node in enumerate(() if is_compiled else joint.graph.nodes):
            node.meta.setdefault(CHECKPOINT_ID, -1 - number)  # this marks no region, and only nodes of one region merge
        static = more.get("static_lifetime_input_indices")
        raise _Captured(lower_joint(joint, num_fwd_outputs, static, origins, options).graph, options)

    with without_graph_cache():
        run_compiler(module, inputs, partition, setting, key="trace")
    raise _Captured


def _bypass_idle_dropout(graph: fx.Graph) -> None:
    """Dropout that drops nothing returns its input, but is traced as a copy of it."""
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.dropout):
        given = dict(zip(("input", "p", "training"), node.args, strict=False)) | dict(node.kwargs)
        if given.get("p") == 0 or given.get("training") is False:
            node.replace_all_uses_with(given["input"])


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
