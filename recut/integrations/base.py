"""What an integration is, and the form in which it describes state that a replay must restore."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn


@dataclass(frozen=True)
class StateHook:
    """A pair of accessors. The containers, generators and small tensors in a state are also rewound in place."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    for_replay: Callable[[Any], Any] = lambda state: state  # what a replay gets, given what forward saw
    follows_effects: bool = True  # whether a replay that skips an effect gets the state that the effect left


def attribute_hook(owner: object, name: str, follows_effects: bool = True) -> StateHook:
    """The hook for one global of a module, or one attribute of a class."""
    return StateHook(
        lambda: getattr(owner, name), lambda value: setattr(owner, name, value), follows_effects=follows_effects
    )


# Given a region's name, whether its wrapper is reentrant, and the size of the largest tensor that is rewound unasked.
RegionCheck = Callable[[str, bool, int], None]


class SharedArguments(NamedTuple):
    """Arguments with which equal blocks can share one graph. A block that will not trace with them gets its own."""

    args: Any
    kwargs: Any
    finish: Callable[[Any], Any]  # takes the call's result, does what is left to do, and gives the real result


class CheckpointMark(enum.Enum):
    """What a library's own checkpointing would do with a module."""

    LAYER = enum.auto()  # it is checkpointed whole
    PARENT = enum.auto()  # it checkpoints the layers that it holds in lists


class Integration:
    """What recut knows about one outside library. A subclass overrides only what applies to its library.

    The library is never imported. Its operators and classes are known by name, and its globals through `sys.modules`.
    """

    # Its operators, by full name. Any that is left out is handled as an unknown custom operator. One that needs a
    # formula of its own for FLOPs or scratch memory gets a case in `ops/cost.py` or `ops/scratch.py`.
    flash_attention_ops: ClassVar[Collection[str]] = ()  # forward kernels with flash-attn's layout and scratch memory
    grouped_matmul_ops: ClassVar[Collection[str]] = ()
    # Operators that take such a product's arguments and its gradient, and give both gradients; each with that product.
    grouped_matmul_derivatives: ClassVar[Mapping[str, str]] = {}
    permute_ops: ClassVar[Collection[str]] = ()  # they draw nothing, and their integers follow from integers alone
    transport_namespaces: ClassVar[Collection[str]] = ()  # every operator of these is an opaque transport's
    unaliased_namespaces: ClassVar[Collection[str]] = ()  # of those, the ones that return no view of a shared buffer
    reversed_transport_ops: ClassVar[Collection[str]] = ()  # they move rows the opposite way to what their names say

    # Its opaque transport's classes, by name.
    buffer_classes: ClassVar[Collection[str]] = ()  # a method with "dispatch" or "combine" in its name moves rows
    buffer_queries: ClassVar[Collection[str]] = ()  # globs of methods that move none, whatever their names say
    dispatcher_classes: ClassVar[Collection[str]] = ()  # they call a buffer that is a global, or made at each call
    buffer_attributes: ClassVar[Collection[str]] = ()  # module attributes that keep buffers; a replay rewinds none

    # Its packages whose globals and class attributes a wrapper leaves to the library's state hooks.
    hooked_packages: ClassVar[Collection[str]] = ()
    # Its Python modules, with those below them, whose objects a snapshot neither enters nor rewinds, as an engine's.
    service_modules: ClassVar[Collection[str]] = ()
    service_attributes: ClassVar[Collection[str]] = ()  # the containers that it keeps on a model's modules, likewise
    gathering_modules: ClassVar[Collection[str]] = ()  # its Python modules whose code gathers and releases weights
    gathered_marks: ClassVar[Collection[str]] = ()  # the attributes that it sets on those weights and their modules
    step_methods: ClassVar[Collection[str]] = ()  # the model's methods that its trainer calls in place of `forward`
    reads_whole_results: ClassVar[Collection[str]] = ()  # its packages whose calls of a model `outputs` leaves alone

    # Its packages that compute the same when Dynamo traces them, though they may ask whether it does.
    traceable_packages: ClassVar[Collection[str]] = ()

    def is_buffer_class(self, kind: type) -> bool:
        """Whether a class, leaving its bases aside, is a transport buffer."""
        return kind.__name__ in self.buffer_classes

    def calls_transport(self, module: nn.Module) -> bool:
        """Whether a module will call an opaque transport, though it holds no buffer yet."""
        return False

    def gathering_group(self, weight: Tensor) -> str | None:
        """The name of the process group over which its hooks gather a weight, if they do."""
        return None

    def state_hooks(self) -> Iterable[StateHook]:
        """The library's global state that a replay must see as forward saw it."""
        return ()

    def region_check(self, modules: Sequence[nn.Module]) -> RegionCheck | None:
        """Called before a region's forward. The check is called after it, and raises if a replay would be wrong."""
        return None

    def inherited_options(self, models: Sequence[nn.Module]) -> dict[str, Any]:
        """The options that the library's own recompute settings stand for, when the user gives no policy or budget."""
        return {}

    def take_over(self, model: nn.Module) -> None:
        """Called by `recut.apply`, to turn the library's own recompute off."""

    def give_back(self, model: nn.Module) -> None:
        """Undoes `take_over`."""

    def has_checkpointing_switch(self, module: nn.Module) -> bool:
        """Whether the library could turn its own checkpointing on for a module after the set-up."""
        return False

    def checkpoint_mark(self, module: nn.Module) -> CheckpointMark | None:
        """Whether the library's own checkpointing knows a module, be it on or off."""
        return None

    def take_over_checkpointing(self, module: nn.Module) -> bool:
        """Keeps a module from checkpointing, if it has been told to. Called at every step; `give_back` undoes it."""
        return False

    def refuse_checkpointing(self, name: str, module: nn.Module) -> None:
        """Raises if the library's own checkpointing is on for a module, and has not been taken over.

        A set-up from `recut.apply` asks at every step. The backend asks when a graph breaks; within one graph, that
        checkpointing is only another region.
        """

    def has_training_defaults(self, module: nn.Module) -> bool:
        """Whether `training_defaults` may have any for a module."""
        return False

    def training_defaults(self, module: nn.Module, args: Any, kwargs: Any) -> Mapping[str, Any]:
        """Keywords to add to a training call, so that it does what it would under the library's own checkpointing."""
        return {}

    def refuse_in_graph(self, model: nn.Module) -> None:
        """Raises if the library would go wrong with this model compiled by recut's backend."""

    def may_need_replay(self, module: nn.Module) -> bool:
        """Whether `needs_replay` can be true of a module, now or after the set-up."""
        return False

    def needs_replay(self, module: nn.Module) -> bool:
        """Whether a module's gradients are right only if a wrapper replays it."""
        return False

    def refuse_unreplayed(self, name: str, module: nn.Module) -> None:
        """Raises if a module with no wrapper around it has come to need one. Called at every step."""

    def while_wrapped(self, module: nn.Module) -> contextlib.AbstractContextManager[None] | None:
        """A context for the forward of a module that will be replayed."""
        return None

    def while_captured(self) -> contextlib.AbstractContextManager[None] | None:
        """A context for each call of a block as a graph, in which the library's own state is traceable."""
        return None

    def shared_arguments(self, block: nn.Module, args: Any, kwargs: Any) -> SharedArguments | None:
        """Other arguments for a call of a block, if with its own each block would need a graph of its own."""
        return None

    def prepare_without_recompute(self, model: nn.Module) -> None:
        """Makes a copy of a model right with no wrappers, for the reference step of `recut.verify`."""
