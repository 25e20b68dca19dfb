"""Finds a model's blocks among its module calls, and the ones that a user's keys name."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

from recut.errors import unknown
from recut.ir.graph import ModuleCall

_Finder = Callable[[Sequence[ModuleCall], int, dict[int, list[int]]], set[int]]


def find_blocks(
    calls: Sequence[ModuleCall], globs: Sequence[str] = (), layers: Collection[int] = (), parents: Collection[int] = ()
) -> list[int]:
    """The calls that are blocks, in the order that they run. Parents precede their children in `calls`.

    A library may have marked some `layers` to be checkpointed, and some `parents` that checkpoint what they list.
    """
    if globs:
        return named_calls(calls, globs, "blocks")
    children: dict[int, list[int]] = defaultdict(list)
    for index, call in enumerate(calls):
        children[call.parent].append(index)
    above_marks = {parent for parent in parents if _listed(calls, parent, children)}
    for index in reversed(range(len(calls))):
        if index in layers or index in above_marks:
            above_marks.add(calls[index].parent)

    def beneath(parent: int, members_of: _Finder) -> list[int]:
        members = members_of(calls, parent, children)
        found = []
        for child in children[parent]:
            is_guessed = child in members and child not in above_marks and not _is_stack(calls, child, children)
            found += [child] if is_guessed or child in layers else beneath(child, members_of)
        return found

    for finder in (_listed, _repeated, _numbered):
        if blocks := beneath(-1, finder):
            return blocks
    return []


def named_calls(calls: Sequence[ModuleCall], globs: Sequence[str], what: str) -> list[int]:
    """The outermost calls whose path, any tail of it, or class matches a glob. Every glob must match."""
    names = [(call.kind.rpartition(".")[2], *_tails(call.path)) for call in calls]
    matched: set[int] = set()
    for glob in globs:
        hits = {index for index, own in enumerate(names) if any(fnmatch.fnmatchcase(name, glob) for name in own)}
        if not hits:
            raise unknown(f"module for {what}", glob, dict.fromkeys(call.path for call in calls))
        matched |= hits
    owners = enclosing(calls, sorted(matched))
    return [index for index in sorted(matched) if owners[index] == index]


def is_named_attention(call: ModuleCall) -> bool:
    """Whether a module's path or class says that it is attention."""
    return any(re.search(r"(attn|attention)\d*$", name, re.IGNORECASE) for name in (call.path, call.kind))


def enclosing(calls: Sequence[ModuleCall], chosen: Sequence[int]) -> list[int]:
    """For each call, the outermost of `chosen` that it lies in, or -1. Position -1, the root, gives -1."""
    members = set(chosen)
    owners = [-1] * (len(calls) + 1)
    for index, call in enumerate(calls):
        above = owners[call.parent]
        owners[index] = index if above < 0 and index in members else above
    return owners


def select_blocks(paths: Sequence[str], keys: Sequence[int | str]) -> set[int]:
    """The positions in `paths` that the keys name. An index is a block's own key where the stack numbers them."""
    distinct = list(dict.fromkeys(paths))
    own_keys = [path.rpartition(".")[2] for path in distinct]
    numbered = len(set(own_keys)) == len(own_keys) and all(key.isdigit() for key in own_keys)
    chosen: set[str] = set()
    for key in keys:
        if isinstance(key, int) and (key < 0 or not numbered):
            hits = [distinct[key]] if -len(distinct) <= key < len(distinct) else []
        else:
            hits = [path for path in distinct if any(fnmatch.fnmatchcase(tail, str(key)) for tail in _tails(path))]
        if not hits:
            raise unknown("block", key, distinct)
        chosen.update(hits)
    return {position for position, path in enumerate(paths) if path in chosen}


def _tails(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _is_library(call: ModuleCall) -> bool:
    return call.kind.startswith("torch.nn.modules.") and "Transformer" not in call.kind


def _is_sequential(call: ModuleCall) -> bool:
    return call.kind == "torch.nn.modules.container.Sequential"


def _is_composite(calls: Sequence[ModuleCall], index: int, children: dict[int, list[int]]) -> bool:
    return bool(children[index]) or not _is_library(calls[index])


def _is_stack(calls: Sequence[ModuleCall], index: int, children: dict[int, list[int]]) -> bool:
    """Whether a call is a Sequential that repeats one kind of composite module."""
    kinds = Counter(calls[child].kind for child in children[index] if children[child])
    return _is_sequential(calls[index]) and max(kinds.values(), default=0) > 1


def _contained(calls: Sequence[ModuleCall], parent: int, children: dict[int, list[int]]) -> list[int]:
    """The children held in a container. A list or dict is never called, so it shows as a gap in the path."""
    own = calls[parent].path if parent >= 0 else ""
    held = []
    for child in children[parent]:
        container, _, key = calls[child].path.rpartition(".")
        if (container != own or key.isdigit()) and "expert" not in container.rpartition(".")[2].lower():
            held.append(child)
    return held


def _listed(calls: Sequence[ModuleCall], parent: int, children: dict[int, list[int]]) -> set[int]:
    """Composite members of a container. A dict that holds unlike things, such as a whole decoder, is no stack."""
    held = [child for child in _contained(calls, parent, children) if _is_composite(calls, child, children)]
    kinds = Counter(calls[child].kind for child in held)
    return {child for child in held if calls[child].path[-1:].isdigit() or kinds[calls[child].kind] > 1}


def _repeated(calls: Sequence[ModuleCall], parent: int, children: dict[int, list[int]]) -> set[int]:
    """Attributes such as block1 and block2, or one block that is called again."""
    composite = [child for child in children[parent] if _is_composite(calls, child, children)]
    kinds = Counter(calls[child].kind for child in composite)
    return {child for child in composite if kinds[calls[child].kind] > 1}


def _numbered(calls: Sequence[ModuleCall], parent: int, children: dict[int, list[int]]) -> set[int]:
    """Plain layers in a list."""
    return {child for child in _contained(calls, parent, children) if calls[child].path[-1:].isdigit()}
