"""The options that every way in shares, checked once and frozen."""

from __future__ import annotations

import dataclasses
import enum
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

from recut.errors import OptionError, unknown
from recut.ir.axes import AXES
from recut.ir.hardware import Hardware, load_hardware
from recut.save_methods import SAVE_METHODS
from recut.save_methods.base import SaveMethod

Parser = Callable[[str, Any], Any]  # from an option's name and what was given for it, to its value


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

    def without_policy(self) -> Options:
        """The same options, for a graph whose regions are marked on its nodes."""
        return dataclasses.replace(self, policy=(), blocks=(), modules=())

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
    options = Options(**{name: _PARSERS[name](name, value) for name, value in given.items() if value is not None})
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


def _several(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset | range) else [value]


def _is_number(value: Any, kind: type, least: float = -math.inf, limit: float = math.inf) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and least <= value < limit  # type: ignore[operator]


def _checked(expected: str, test: Callable[[Any], object], convert: Callable[[Any], Any] | None = None) -> Parser:
    def parse(name: str, value: object) -> Any:
        if not test(value):
            raise _wrong(name, value, expected)
        return convert(value) if convert else value

    return parse


def _typed(expected: str, kind: Any, convert: Callable[[Any], Any] | None = None) -> Parser:
    return _checked(expected, lambda value: isinstance(value, kind), convert)


def _one_of(choices: Iterable[Any]) -> Parser:
    """For some strings, or the members of an enum."""
    by_name = {getattr(choice, "value", choice): choice for choice in choices}

    def parse(name: str, value: object) -> Any:
        if not isinstance(value, str) or value.strip().lower() not in by_name:
            raise unknown(name, value, by_name)
        return by_name[value.strip().lower()]

    return parse


def _keys(expected: str, least: int = 0) -> Parser:
    def parse(name: str, value: object) -> tuple[int | str, ...]:
        keys = _several(value)
        if len(keys) < least or not all(isinstance(key, str) or _is_number(key, Integral) for key in keys):
            raise _wrong(name, value, expected)
        return tuple(sorted({key.strip() if isinstance(key, str) else int(key) for key in keys}, key=repr))

    return parse


def _policy(name: str, value: object) -> tuple[Policy, ...]:
    named = {_one_of(Policy)(name, part) for part in _several(value)} - {Policy.NONE}
    return tuple(policy for policy in Policy if policy in named)


_BYTES = 'a positive number of bytes, such as 2**30, "24GiB" or "24 GB"'


def _budget(name: str, value: Any) -> int | DeviceShare | Literal["min"]:
    text = value.strip().lower() if isinstance(value, str) else ""
    if text in ("min", "auto"):
        return "min" if text == "min" else DeviceShare()
    if share := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%", text):
        if not 0 < float(share[1]) <= 100:
            raise _wrong(name, value, "a share of the device above 0% and up to 100%")
        return DeviceShare(float(share[1]))
    return _bytes(name, value, f'{_BYTES}; a share of the device, such as "85%"; "auto"; or "min"')


def _bytes(name: str, value: Any, expected: str = _BYTES) -> int:
    count = value
    if isinstance(value, str):
        match = re.fullmatch(r"(\d[\d_]*\.?\d*|\.\d+)\s*(|b|bytes?|[kmgt]i?b?)", value.strip().lower())
        if match is None:
            raise _wrong(name, value, expected + ", with no comma")
        number, unit = match[1].replace("_", ""), match[2] or "b"
        if unit in ("k", "m", "g", "t"):
            raise _wrong(name, value, f'"{number} {unit.upper()}iB" or "{number} {unit.upper()}B"; they differ')
        count = float(number) * (1024 if "i" in unit else 1000) ** "bkmgt".index(unit[0])
    if not _is_number(count, Real, least=1):
        raise _wrong(name, value, expected)
    return int(count)


def _largest(name: str, value: object) -> tuple[tuple[str, int], ...]:
    if isinstance(value, Mapping) and (strange := [axis for axis in value if axis not in AXES]):
        raise unknown("key of largest", strange[0], AXES)
    if not isinstance(value, Mapping) or not all(_is_number(n, Integral, 1, 1 << 40) for n in value.values()):
        raise _wrong(name, value, 'a dict of positive whole numbers, such as {"batch": 8, "seq": 4096}')
    return tuple(sorted((axis, int(length)) for axis, length in value.items()))


def _structure(name: str, value: object) -> Names:
    parts = [field.name for field in dataclasses.fields(Names)]
    if not isinstance(value, Mapping):
        raise _wrong(name, value, 'a dict such as {"blocks": "layers.*"}')
    if strange := [part for part in value if part not in parts]:
        raise unknown("structure key", strange[0], parts)
    return Names(**{part: _globs(f"structure[{part!r}]", globs) for part, globs in value.items()})


def _globs(name: str, value: object) -> tuple[str, ...]:
    if not all(isinstance(glob, str | type) for glob in _several(value)):
        raise _wrong(name, value, "globs or module classes")
    return tuple(sorted(getattr(glob, "__name__", glob) for glob in _several(value)))


def _save_format(name: str, value: object) -> object:
    return _one_of(own for own, method in SAVE_METHODS.items() if method.is_lossy)(name, value)


def _rewrites(name: str, value: object) -> object:
    parts = [part for given in _several(value) for part in (given.split(",") if isinstance(given, str) else [given])]
    names = {_one_of(("auto", "none", *REWRITES))("rewrite", part) for part in parts}
    if len(names) > 1 and not names.issubset(REWRITES):
        raise _wrong(name, value, '"auto" or "none" alone, or a list of rewrites')
    return "auto" if "auto" in names else tuple(rewrite for rewrite in REWRITES if rewrite in names)


_SWITCH = _typed("True or False", bool)
_PARSERS: dict[str, Parser] = {
    "policy": _policy,
    "blocks": _keys("indices, names or globs"),
    "modules": _globs,
    "budget": _budget,
    "device_memory": _bytes,
    "largest": _largest,
    "replay_transport": _one_of(ReplayTransport),
    "in_flight": _checked("a whole number of microbatches, 1 or more", lambda n: _is_number(n, Integral, 1), int),
    "imbalance": _checked("rows received over rows sent, 1 or more", lambda n: _is_number(n, Real, 1), float),
    "hardware": _typed("a profile's name or file", str | os.PathLike, load_hardware),
    "structure": _structure,
    "save_format": _save_format,
    "save_exact": _globs,
    "save_packed": _globs,
    "rewrites": _rewrites,
    "outputs": _keys('the keys, attributes or indices that a training step reads, such as ["loss"]', least=1),
    "offload": _bytes,
    "accumulate": _SWITCH,
    "capture": _SWITCH,
    "reentrant": _checked('"auto", True or False', lambda value: isinstance(value, bool) or value == "auto"),
    "two_batch_overlap": _SWITCH,
    "dump": _typed("a folder", str | os.PathLike, os.path.expanduser),
    "compiler": _one_of(Compiler),
    "inductor": _typed("a dict of Inductor settings", Mapping, lambda value: tuple(sorted(value.items()))),
    "mode": _typed("one of torch.compile's modes", str),
}
