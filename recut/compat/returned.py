"""What the frame that Dynamo has traced returns, in terms of its graph's outputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable, VariableTracker

from recut.compat.aliases import tree_leaves


class Returned(NamedTuple):
    """A tuple, a dict or an object that a frame builds and returns."""

    kind: str
    names: tuple[object, ...]  # of its fields; None for one that has only a position
    positions: tuple[frozenset[int], ...]  # for each field, the graph's outputs in it
    elsewhere: frozenset[int]  # the outputs that the frame also stores in something older, such as a module


def returned_fields(graph: fx.Graph) -> Returned | None:
    """For a graph that ends where its frame returns. None if the result has no fields."""
    frame: Any = InstructionTranslator.current_tx()
    effects = frame.output.side_effects
    result = frame.stack[-1].realize() if frame.stack else None
    is_built = result is not None and not isinstance(result, TensorVariable) and not _is_older(result)
    if result is None or not is_built or not (fields := _fields(result, effects)):
        return None
    outputs = list(enumerate(tree_leaves(graph.output_node().args)))

    def positions(values: Any) -> frozenset[int]:
        nodes = set(_nodes_in(values, effects, set()))
        return frozenset(at for at, node in outputs if node in nodes)

    older = list(filter(_is_older, effects._get_modified_vars()))
    names, values = zip(*fields, strict=True)
    return Returned(result.python_type().__name__, names, tuple(map(positions, values)), positions(older))


def _is_older(variable: Any) -> bool:
    """Whether an object was there before the frame began."""
    return "Existing" in type(variable.mutation_type).__name__


def _fields(result: Any, effects: Any) -> list[tuple[object, Any]]:
    """A subclass of tuple or dict keeps its items in a variable of the base type."""
    bases = (getattr(result, name, None) for name in ("_base_vt", "_dict_vt", "_tuple_vt"))
    items, kind = getattr(next(filter(None, bases), result), "items", None), result.python_type()
    if issubclass(kind, dict) and isinstance(items, dict):
        return [
            (key.vt.as_python_constant() if key.vt.is_python_constant() else None, item) for key, item in items.items()
        ]
    if issubclass(kind, tuple | list) and isinstance(items, list | tuple):
        return list(zip(getattr(kind, "_fields", [None] * len(items)), items, strict=True))
    return list(effects.store_attr_mutations.get(result, {}).items())


def _nodes_in(values: Any, effects: Any, seen: set[int]) -> Iterator[fx.Node]:
    """The tensors in some variables, and in the attributes that the frame has set on them."""
    found: list[Any] = []
    VariableTracker.visit(found.append, values)
    for variable in found:
        if id(variable) not in seen:
            seen.add(id(variable))
            if type.__instancecheck__(TensorVariable, variable):  # `isinstance` would add guards for a lazy one
                yield variable.as_proxy().node
            yield from _nodes_in(list(effects.store_attr_mutations.get(variable, {}).values()), effects, seen)


def guarded_training_flag(module: torch.nn.Module) -> bool:
    """Whether a module is training. If the frame uses that module, Dynamo will compile it again when that changes."""
    frame: Any = InstructionTranslator.current_tx()
    source = getattr(frame.output.side_effects.id_to_variable.get(id(module)), "source", None)
    if source is not None:
        install_guard(AttrSource(source, "training").make_guard(GuardBuilder.CONSTANT_MATCH))
    return module.training
