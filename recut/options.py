"""The options that every way in shares, checked once and frozen."""

from __future__ import annotations

import dataclasses
import enum
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import humanfriendly

from recut.errors import OptionError, unknown
from recut.ir.axes import AXES
from recut.ir.hardware import Hardware, load_hardware
from recut.save_methods import SAVE_METHODS
from recut.save_methods.base import SaveMethod

Member = TypeVar("Member", bound=enum.Enum)


class Policy(enum.Enum):
    """Which regions must be replayed."""

    NONE = "none"
    PER_BLOCK = "per_block"
    CHUNK = "chunk"
    SELECTED_BLOCKS = "selected_blocks"
    ATTENTION = "attention"
    MOE_EXPERT = "moe_expert"
    UNPERMUTE = "unpermute"
    MODULES = "modules"

    @property
    def structure_key(self) -> str:
        """The key of the `structure` option that names the modules which this policy needs."""
        return {"attention": "attention", "moe_expert": "experts", "unpermute": "experts"}.get(self.value, "blocks")


SUB_BLOCK = (Policy.ATTENTION, Policy.MOE_EXPERT, Policy.UNPERMUTE)


class ReplayTransport(enum.Enum):
    """When a budget may repeat a collective."""

    IF_NEEDED = "if_needed"
    NEVER = "never"
    IF_CHEAPER = "if_cheaper"


TILE_LOSS, SKIP_ROWS, TILE_ROWS, TILE_ATTENTION = "tile_loss", "skip_rows", "tile_rows", "tile_attention"
EXPERT_GRADIENT = "expert_gradient"
REWRITES = (TILE_LOSS, SKIP_ROWS, TILE_ROWS, TILE_ATTENTION, EXPERT_GRADIENT)
CAPTURE = "capture"  # beside the rewrites that a graph declined, it names a block that could not be captured


class Compiler(enum.Enum):
    """What runs the forward and backward graphs."""

    INDUCTOR = "inductor"
    EAGER = "eager"


@dataclass(frozen=True)
class Names:
    """The `structure` option: globs that name a model's parts, so that recut need not find them.

    They match module paths and class names. Those of `transport` match operators, methods and functions.
    """

    blocks: tuple[str, ...] = ()
    attention: tuple[str, ...] = ()
    router: tuple[str, ...] = ()
    experts: tuple[str, ...] = ()
    transport: tuple[str, ...] = ()


@dataclass(frozen=True)
class Mark:
    """A call that `recut.apply` or the decorator marked inside one graph."""

    policy: Policy
    checkpoints: tuple[int, ...]  # the checkpoint numbers that its ops carry
    within: bool = False  # the policy's regions are found inside the call; otherwise the call is the region


@dataclass(frozen=True)
class DeviceShare:
    """A budget for the whole process, as a share of the device. It becomes bytes when a step is about to run."""

    percent: float | None = None  # None for "auto"

    def percent_of(self, device_type: str) -> float:
        """On an accelerator, "auto" leaves room for fragmentation, and for libraries' own workspaces."""
        return self.percent or (95.0 if device_type == "cpu" else 90.0)

    def __str__(self) -> str:
        return "auto" if self.percent is None else f"{self.percent:g}%"


@dataclass(frozen=True)
class Options:
    """The options, parsed. docs/options.md describes each."""

    policy: tuple[Policy, ...] = ()  # empty for "none"
    blocks: tuple[int | str, ...] = ()
    modules: tuple[str, ...] = ()
    budget: int | DeviceShare | Literal["min"] | None = None
    device_memory: int | None = None
    largest: tuple[tuple[str, int], ...] = ()  # "batch" or "seq", with its length
    replay_transport: ReplayTransport = ReplayTransport.IF_NEEDED
    in_flight: int = 1
    imbalance: float = 1.25
    hardware: Hardware | None = None
    structure: Names = Names()
    save_format: str | None = None
    save_exact: tuple[str, ...] = ()
    save_packed: tuple[str, ...] = ()
    # Empty for "none". One piece of a step under a budget has "free", which no user gives: no plan weighs its
    # rewrites, so it takes only those that repeat no FLOPs and change no collective.
    rewrites: tuple[str, ...] | Literal["auto", "free"] = "auto"
    outputs: tuple[int | str, ...] | None = None
    accumulate: bool = False
    offload: int | None = None  # bytes of host memory
    capture: bool = True
    reentrant: bool | Literal["auto"] = "auto"
    two_batch_overlap: bool = False
    dump: str | None = None
    compiler: Compiler = Compiler.INDUCTOR
    inductor: tuple[tuple[str, Any], ...] = ()
    mode: str | None = None
    marks: tuple[Mark, ...] = ()  # these come from the graph, not from the user

    @property
    def recomputes(self) -> bool:
        """Whether a budget or any region is asked for."""
        return bool(self.budget or self.policy or self.marks)

    @property
    def replaces_checkpointing(self) -> bool:
        """Whether every block may be recomputed whole, as by a library's own gradient checkpointing."""
        return self.budget is not None or Policy.PER_BLOCK in self.policy or Policy.CHUNK in self.policy

    @property
    def limits_bytes(self) -> bool:
        """Whether the budget is a number of bytes, or will be."""
        return isinstance(self.budget, int | DeviceShare)

    @property
    def allowed_rewrites(self) -> tuple[str, ...]:
        """Under a budget, the rewrites that a plan may take. With none, those that it takes wherever they apply."""
        if self.rewrites == "auto":
            return () if self.budget is None else REWRITES
        if self.rewrites == "free":
            return TILE_LOSS, SKIP_ROWS, EXPERT_GRADIENT
        is_implied = SKIP_ROWS in self.rewrites and TILE_LOSS not in self.rewrites  # its loops are what skips rows
        return (TILE_LOSS, *self.rewrites) if is_implied else self.rewrites

    @property
    def offered_rewrites(self) -> tuple[str, ...]:
        """The rewrites to look for. A dump with no budget holds them too, since it may be planned again with one."""
        return REWRITES if self.rewrites == "auto" and self.dump is not None else self.allowed_rewrites

    @property
    def save_methods(self) -> tuple[SaveMethod, ...]:
        """The save methods that a plan may use. With no budget, each save takes the first that suits it."""
        return (SAVE_METHODS[self.save_format],) if self.save_format else ()

    def without_save_methods(self) -> Options:
        """The same options, for a graph whose saves a wrapper drops."""
        return dataclasses.replace(self, save_format=None, save_exact=(), save_packed=(), offload=None)

    def without_budget(self) -> Options:
        """The same options, for one piece of a step whose budget is held elsewhere."""
        offload = self.offload if self.budget is None else None  # the step's plan decides what to offload
        return dataclasses.replace(self, budget=None, device_memory=None, largest=(), offload=offload)


def parse_options(given: Mapping[str, Any]) -> Options:
    """Checks what a user typed. `None` stands for an option's default."""
    for name in given:
        if name not in _PARSERS:
            raise unknown("option", name, _PARSERS)
    options = Options(**{name: _PARSERS[name](value) for name, value in given.items() if value is not None})
    _check_together(options)
    return options


def add_options(first: Options, second: Options) -> Options:
    """Both sets together. Policies add up; anything else that `second` sets replaces what `first` has."""
    fields = (field.name for field in dataclasses.fields(Options))
    changed = {name: getattr(second, name) for name in fields if getattr(second, name) != getattr(Options(), name)}
    changed["policy"] = tuple(policy for policy in Policy if policy in first.policy + second.policy)
    options = dataclasses.replace(first, **changed)
    _check_together(options)
    return options


def matches_nothing(policy: Policy, cause: str, valid: Sequence[Policy]) -> OptionError:
    """The error for a policy that finds no region in a model, on which the policies in `valid` would."""
    names = ", ".join(other.value for other in valid)
    others = f"the policies that match are {names}" if valid else "a budget needs no structure"
    return OptionError(
        f"policy {policy.value!r} matches nothing: {cause}. "
        f'Name them with structure={{"{policy.structure_key}": "<glob>"}}, or choose again: {others}.'
    )


def _check_together(options: Options) -> None:
    policy = options.policy
    for narrower in (Policy.PER_BLOCK, Policy.SELECTED_BLOCKS):
        if Policy.CHUNK in policy and narrower in policy:
            raise OptionError(f"chunk and {narrower.value} cannot combine: a chunk holds every block. Keep one.")
    if options.two_batch_overlap and Policy.PER_BLOCK in policy:
        raise OptionError(
            "two_batch_overlap rules out per_block, because that schedule interleaves blocks. "
            "Use attention, moe_expert or a budget."
        )
    if Policy.SELECTED_BLOCKS in policy and not options.blocks:
        raise OptionError('selected_blocks needs keys: add blocks=[0, 1], or names or globs such as "layers.*".')
    if options.blocks and Policy.SELECTED_BLOCKS not in policy:
        raise OptionError('blocks only applies to selected_blocks: add policy="selected_blocks", or drop blocks.')
    if Policy.MODULES in policy and not options.modules:
        raise OptionError('policy="modules" needs names: add modules=["*.mlp"], with globs or module classes.')
    if options.modules and Policy.MODULES not in policy:
        raise OptionError('modules only applies to its own policy: add policy="modules", or drop modules.')
    if options.save_format is None and (options.save_exact or options.save_packed):
        raise OptionError('save_exact and save_packed only steer packing: add save_format="mxfp8", or drop them.')
    if options.device_memory is not None and not isinstance(options.budget, DeviceShare):
        raise OptionError('device_memory only applies to a share of the device: set budget="auto", or drop it.')
    if options.largest and options.budget is None:
        raise OptionError("largest says what a budget must hold: add a budget, or drop largest.")
    if options.compiler is Compiler.EAGER and (options.inductor or options.mode not in (None, "default")):
        raise OptionError('inductor and mode are passed to Inductor: drop them, or drop compiler="eager".')


def _wrong(name: str, value: object, expected: str) -> OptionError:
    return OptionError(f"{name}={value!r} is not valid: give {expected}.")


def _member(kind: type[Member], name: str, value: object) -> Member:
    members = {member.value: member for member in kind}
    if not isinstance(value, str) or value.strip().lower() not in members:
        raise unknown(name, value, members)
    return members[value.strip().lower()]


def _several(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset | range) else [value]


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _policy(value: object) -> tuple[Policy, ...]:
    named = {_member(Policy, "policy", name) for name in _several(value)} - {Policy.NONE}
    return tuple(policy for policy in Policy if policy in named)


def _keys(name: str, value: object, expected: str, least: int = 0) -> tuple[int | str, ...]:
    keys = _several(value)
    if len(keys) < least or not all(isinstance(key, str) or _is_number(key, numbers.Integral) for key in keys):
        raise _wrong(name, value, expected)
    return tuple(sorted({key.strip() if isinstance(key, str) else int(key) for key in keys}, key=repr))


_BYTES = 'a positive number of bytes, such as 2**30, "24GiB" or "24 GB"'


def _budget(value: Any) -> int | DeviceShare | Literal["min"]:
    text = value.strip().lower() if isinstance(value, str) else ""
    if text in ("min", "auto"):
        return "min" if text == "min" else DeviceShare()
    if share := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%", text):
        if not 0 < float(share[1]) <= 100:
            raise _wrong("budget", value, "a share of the device above 0% and up to 100%")
        return DeviceShare(float(share[1]))
    return _bytes("budget", value, f'{_BYTES}; a share of the device, such as "85%"; "auto"; or "min"')


def _bytes(name: str, value: Any, expected: str) -> int:
    count = value
    if isinstance(value, str):
        # humanfriendly reads any word by its first letter, so it would take "24 gallons".
        match = re.fullmatch(r"(\d[\d_]*\.?\d*|\.\d+)\s*(|b|bytes?|[kmgt](?:i?b)?|[kmgt]i)", value.strip().lower())
        if match is None:
            raise _wrong(name, value, expected + ", with no comma")
        number, unit = match[1].replace("_", ""), match[2]
        if unit in ("k", "m", "g", "t"):
            raise _wrong(name, value, f'"{number} {unit.upper()}iB" or "{number} {unit.upper()}B"; they differ')
        count = float(number) * humanfriendly.parse_size(f"1 {unit.removesuffix('b')}b" if "y" not in unit else "1")
    if not _is_number(count, numbers.Real) or not 1 <= count < math.inf:
        raise _wrong(name, value, expected)
    return int(count)


def _largest(value: object) -> tuple[tuple[str, int], ...]:
    expected = 'a dict of positive whole numbers, such as {"batch": 8, "seq": 4096}'
    if not isinstance(value, Mapping):
        raise _wrong("largest", value, expected)
    for axis, length in value.items():
        if axis not in AXES:
            raise unknown("key of largest", axis, AXES)
        if not _is_number(length, numbers.Integral) or not 1 <= length < 1 << 40:
            raise _wrong("largest", value, expected)
    return tuple(sorted((axis, int(length)) for axis, length in value.items()))


def _in_flight(value: Any) -> int:
    if not _is_number(value, numbers.Integral) or value < 1:
        raise _wrong("in_flight", value, "a whole number of microbatches, 1 or more")
    return int(value)


def _imbalance(value: Any) -> float:
    if not _is_number(value, numbers.Real) or not 1 <= value < math.inf:
        raise _wrong("imbalance", value, "rows received over rows sent, 1 or more")
    return float(value)


def _structure(value: object) -> Names:
    parts = [field.name for field in dataclasses.fields(Names)]
    if not isinstance(value, Mapping):
        raise _wrong("structure", value, 'a dict such as {"blocks": "layers.*"}')
    for part in value:
        if part not in parts:
            raise unknown("structure key", part, parts)
    return Names(**{part: _globs(f"structure[{part!r}]", globs) for part, globs in value.items()})


def _globs(name: str, value: object) -> tuple[str, ...]:
    if not all(isinstance(glob, str | type) for glob in _several(value)):
        raise _wrong(name, value, "globs or module classes")
    return tuple(sorted(getattr(glob, "__name__", glob) for glob in _several(value)))


def _save_format(value: object) -> str:
    formats = [name for name, method in SAVE_METHODS.items() if method.is_lossy]
    if not isinstance(value, str) or value.strip().lower() not in formats:
        raise unknown("save_format", value, formats)
    return value.strip().lower()


def _rewrites(value: object) -> object:
    parts = [part for given in _several(value) for part in (given.split(",") if isinstance(given, str) else [given])]
    names = {part.strip().lower() if isinstance(part, str) else repr(part) for part in parts}
    if strange := sorted(names.difference(REWRITES, ("auto", "none"))):
        raise unknown("rewrite", strange[0], ("auto", "none", *REWRITES))
    if len(names) > 1 and not names.issubset(REWRITES):
        raise _wrong("rewrites", value, '"auto" or "none" alone, or a list of rewrites')
    return "auto" if "auto" in names else tuple(name for name in REWRITES if name in names)


def _outputs(value: object) -> tuple[int | str, ...]:
    expected = 'the keys, attributes or indices that a training step reads, such as ["loss"]'
    return _keys("outputs", value, expected, least=1)


def _reentrant(value: object) -> object:
    if not isinstance(value, bool) and value != "auto":
        raise _wrong("reentrant", value, '"auto", True or False')
    return value


def _typed(name: str, kind: Any, expected: str, convert: Callable[[Any], Any]) -> Callable[[object], Any]:
    def parse(value: object) -> Any:
        if not isinstance(value, kind):
            raise _wrong(name, value, expected)
        return convert(value)

    return parse


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "policy": _policy,
    "blocks": lambda value: _keys("blocks", value, "indices, names or globs"),
    "modules": lambda value: _globs("modules", value),
    "budget": _budget,
    "device_memory": lambda value: _bytes("device_memory", value, _BYTES),
    "largest": _largest,
    "replay_transport": lambda value: _member(ReplayTransport, "replay_transport", value),
    "in_flight": _in_flight,
    "imbalance": _imbalance,
    "hardware": _typed("hardware", str | os.PathLike, "a profile's name or file", load_hardware),
    "structure": _structure,
    "save_format": _save_format,
    "save_exact": lambda value: _globs("save_exact", value),
    "save_packed": lambda value: _globs("save_packed", value),
    "rewrites": _rewrites,
    "outputs": _outputs,
    "offload": lambda value: _bytes("offload", value, _BYTES),
    "accumulate": _typed("accumulate", bool, "True or False", bool),
    "capture": _typed("capture", bool, "True or False", bool),
    "reentrant": _reentrant,
    "two_batch_overlap": _typed("two_batch_overlap", bool, "True or False", bool),
    "dump": _typed("dump", str | os.PathLike, "a folder", os.path.expanduser),
    "compiler": lambda value: _member(Compiler, "compiler", value),
    "inductor": _typed("inductor", Mapping, "a dict of Inductor settings", lambda value: tuple(sorted(value.items()))),
    "mode": _typed("mode", str, "one of torch.compile's modes", str),
}
