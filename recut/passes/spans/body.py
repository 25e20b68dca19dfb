"""Writes the loop for one run. Its body calls the joint graph's own operators, on tensors with a shorter axis."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from recut.compat.distributed import wait_op
from recut.compat.meta import FAKE_VALUE
from recut.compat.modes import named_arguments
from recut.compat.nodes import sympy_expression
from recut.ir.graph import Pin, Work
from recut.ops import attention, facts_of, flop_factors, is_discrete
from recut.ops.call import dtype_name
from recut.ops.facts import registered_formula
from recut.ops.schema import ALL_TO_ALL, WAIT
from recut.passes.drafts import Draft, NotApplicable, fake, gives_tensor, shape_of_node
from recut.passes.layout import dense_bytes, memory_order
from recut.passes.loops.kernels import ADD_PRODUCT
from recut.passes.loops.loop import TILED
from recut.passes.loops.program import (
    LoopTensor,
    Number,
    Part,
    Program,
    encode_body,
    encode_program,
    positional_arguments,
)
from recut.passes.nodes import call_of, name_of_node
from recut.passes.patterns import RESHAPES, constant_of, counts_up
from recut.passes.spans.axis import Axis, maker_of
from recut.passes.spans.costs import Tiling, Trace, is_narrow, loop_prices
from recut.passes.spans.places import TERM, Place, Split, is_fill, is_whole_slice, quotient, result_shapes
from recut.passes.spans.routing import COUNTS, is_local
from recut.passes.spans.runs import Run, computed_in, is_route

_aten = torch.ops.aten
_SHAPE_ARGUMENTS = ("size", "shape", "input_sizes")
_FROM_ZERO = {"start": 0, "step": 1, "requires_grad": False}
_LARGE_TERM = 1 << 20  # elements


class LoopWriter:
    """The loop of one run, as a draft. `trace` has what its body holds, and when."""

    def __init__(self, axis: Axis, run: Run, tiling: Tiling, is_compiled: bool) -> None:
        self._axis, self._run, self.tiling = axis, run, tiling
        self._step, self._computed = axis.step, computed_in(axis, run)
        self._exchanges = [node for node in self._computed if name_of_node(node) == ALL_TO_ALL]
        self._is_compiled = is_compiled and not self._exchanges  # the sizes after an exchange depend on data
        self._graph = fx.Graph()
        self._inputs: dict[tuple[fx.Node, Place], fx.Node] = {}
        self._numbers: dict[tuple[Any, bool], fx.Node] = {}  # each with whether it is for one step of the axis
        self._tiles: dict[tuple[fx.Node, Place], fx.Node] = {}
        self._strided: dict[fx.Node, tuple[fx.Node, Place]] = {}  # the inputs of which a tile is only a view
        self._sums: dict[Any, fx.Node] = {}
        self._calls: dict[fx.Node, fx.Node] = {}
        self._shapes: dict[fx.Node, Sequence[Any]] = {}
        self.trace = Trace(self._step, self._graph)
        self._totals = {node: self._graph.placeholder("total") for node in run.exits if self._is_added_in_place(node)}
        for node in run.members:
            (self._add_product if node in self._totals else self._op)(node)
        self._graph.output(tuple(self._exit(node) for node in run.exits if node not in self._totals))
        self._results = list(map(self._result, run.exits))

    def _place_of(self, node: fx.Node) -> Place:
        maker, position = maker_of(node)
        if not gives_tensor(node) or is_local(place := self._axis.splits[maker].results[position]):
            raise NotApplicable(f"a result of {name_of_node(maker)} that no tile could give is needed")
        return place

    def _exit(self, node: fx.Node) -> fx.Node:
        self._place_of(node)
        return self._picked(node, self._calls[maker_of(node)[0]])

    def _is_added_in_place(self, node: fx.Node) -> bool:
        """Whether a product's own kernel adds it to its sum, so that no term is held, or rounded."""
        name = name_of_node(node)  # a grouped one is added a group at a time, for which the host must wait
        is_product = name == "aten::mm" or (name == "aten::_grouped_mm" and (self._exchanges or fake(node).is_cpu))
        if not is_product or self._place_of(node).part is not Part.TERM:
            return False
        is_large = isinstance(count := math.prod(shape_of_node(node)), int) and count >= _LARGE_TERM
        return isinstance(count, int) and (is_large or is_narrow(node))

    def _add_product(self, node: fx.Node) -> None:
        places = self._axis.splits[node].operands
        operands = fx.map_arg(node.args, lambda operand: self._tile(operand, places[operand]))[:3]
        self.trace.note_product(self._graph.call_function(ADD_PRODUCT, (self._totals[node], *operands)), node)

    def _number(self, size: Any, is_scaled: bool = False) -> Any:
        if isinstance(size, int) and not is_scaled:
            return size
        if (size, is_scaled) not in self._numbers:
            if any(map(self._axis.own_counts, getattr(size, "free_symbols", ()))):
                raise NotApplicable("it computes with the number of rows that an exchange delivers")
            self._numbers[size, is_scaled] = self._graph.placeholder(f"number{len(self._numbers)}")
        return self._numbers[size, is_scaled]

    def _shape(self, whole: Sequence[Any], place: Place) -> list[Any]:
        shape = list(map(self._number, whole[: place.dim] if place.part is Part.TILE else whole))
        if place.part is Part.TILE:
            shape += [self._tile_size(whole[place.dim]), *map(self._number, whole[place.dim + 1 :])]
        return shape

    def _tile_size(self, size: Any) -> Any:
        """What one tile has of a dimension: a share of it, or the sum of that tile's own counts."""
        if counts := self._axis.own_counts(size):
            if size not in self._sums:
                self._sums[size], *others = (self._tile(count, COUNTS) for count in counts)
                for other in others:
                    self._sums[size] = self._graph.call_function(_aten.add.int, (self._sums[size], other))
            return self._sums[size]
        if (per_step := quotient(size, self.tiling.length)) is None:
            raise NotApplicable("the tiles do not divide one of its tensors")
        return self._number(per_step, True)

    def _tile(self, node: fx.Node, place: Place) -> fx.Node:
        if (node, place) not in self._tiles:
            self._tiles[node, place] = tile = self._new_tile(node, place)
            self._shapes[tile] = self._shape(shape_of_node(node), place) if gives_tensor(node) else []
        return self._tiles[node, place]

    def _new_tile(self, node: fx.Node, place: Place) -> fx.Node:
        maker, call = maker_of(node)[0], self._graph.call_function
        if (split := self._axis.view_split(node, place)) is not None:
            return self.trace.note_view(self._picked(node, self.trace.note_view(self._repeat(maker, split))))
        if maker in self._computed and self._axis.gives(node, place):
            return self._picked(node, self._op(maker))
        shape = self._shape(shape_of_node(node), place)
        like: dict[str, Any] = {"dtype": fake(node).dtype, "device": fake(node).device}
        if is_fill(node) and (number := constant_of(node)) is not None:
            tile = call(_aten.full.default, (shape, number), like)
        elif is_fill(node):
            tile = call(_aten.empty.memory_format, (shape,), like)
        elif place.meaning is not None and counts_up(node):
            tile = call(torch.ops.prims.iota.default, (*shape,), _FROM_ZERO | like)
        elif is_local(place) or place.part is Part.TERM:
            raise NotApplicable("it reads routed rows that were ordered or counted elsewhere")
        else:
            return self._input(node, place)
        self.trace.note_tensor(tile, node, place)
        return tile

    def _input(self, node: fx.Node, place: Place) -> fx.Node:
        """A tile is a view of its input, unless something needs it dense."""
        tile = self._inputs[node, place] = self._graph.placeholder(f"input{len(self._inputs)}")
        if place.part is not Part.TILE:
            self.trace.whole_inputs.append(dense_bytes(fake(node)))
        elif place.outer != 1 or self._is_compiled or self._exchanges:
            self.trace.note_tensor(tile, node, place)
        else:
            self._strided[tile] = node, place
        return tile

    def _make_dense(self, tiles: Iterable[fx.Node]) -> None:
        for base in self._strided.keys() & set(map(self.trace.base_of, tiles)):
            self.trace.note_tensor(base, *self._strided.pop(base))

    def _picked(self, node: fx.Node, made: fx.Node) -> fx.Node:
        if node.target is not operator.getitem:
            return made
        return self.trace.note_view(self._graph.call_function(operator.getitem, (made, node.args[1])))

    def _op(self, node: fx.Node) -> fx.Node:
        if node not in self._calls:
            made = self._repeat(node, self._axis.splits[node])
            self.trace.note_op(made, node, self._axis.splits[node])
            self._calls[node] = self._awaited(made, fake(node).device) if node in self._exchanges else made
        return self._calls[node]

    def _awaited(self, exchange: fx.Node, device: torch.device) -> fx.Node:
        call = self._graph.call_function
        arrived = self.trace.note_view(call(wait_op(), (exchange,)))
        if device.type == "cpu":  # as `emit/releases.py` does for a graph
            call(torch.ops.recut.wait_release.default, (arrived, call(_aten.new_empty.default, (arrived, [1]))))
        return arrived

    def _repeat(self, node: fx.Node, split: Split) -> fx.Node:
        """A call on tiles. A view becomes a reshape, since a tile need not have the whole tensor's strides."""
        tiles = {operand: self._tile(operand, place) for operand, place in split.operands.items()}
        name, shape = name_of_node(node), self._shape(next(iter(result_shapes(node)), ()), split.results[0])
        if name in RESHAPES or name in ("aten::detach", "aten::alias", WAIT) or is_whole_slice(node):
            (source,) = tiles.values()
            while source.target is _aten.reshape.default and self._shapes[source] != shape:
                source = source.all_input_nodes[0]
            if self._shapes[source] == shape:
                return source
            self._make_dense([source] if split.results[0].outer != 1 else [])
            return self._graph.call_function(_aten.reshape.default, (source, shape))
        self._make_dense(tiles.values() if name in attention.KERNELS else [])  # which would copy it, or misread it
        given = named_arguments(node.target, node.args, dict(node.kwargs))
        if name == "aten::sum" and split.results[0] == TERM and is_narrow(node):
            given["dtype"] = torch.float32
        if "non_blocking" in given:  # a body has an order of its own, in which nothing else may wait for the copy
            given["non_blocking"] = False
        shaped: dict[str, Any] = {key: shape for key in _SHAPE_ARGUMENTS if key in given}
        if name == "aten::repeat_interleave":
            shaped["output_size"] = shape[0]
        others = {key: value for key, value in given.items() if key not in shaped}
        named = dict(
            fx.map_arg(
                others, lambda source: tiles.get(source) or self._number(sympy_expression(source.meta[FAKE_VALUE]))
            )
        )
        named |= shaped
        return self._graph.create_node(node.op, node.target, tuple(positional_arguments(node.target, named)), named)

    def _formal(self, size: Any) -> int | Number:
        return size if isinstance(size, int) else Number(list(self._numbers.values()).index(size))

    def _result(self, node: fx.Node) -> LoopTensor:
        place, value = self._place_of(node), fake(node)
        if (order := memory_order(value)) is None:
            raise NotApplicable(f"the result of {name_of_node(maker_of(node)[0])} has gaps in memory")
        is_widened = place.part is Part.TERM and not is_discrete(value)
        dtype = torch.promote_types(value.dtype, torch.float32) if is_widened else value.dtype
        shape = tuple(self._formal(self._number(size)) for size in shape_of_node(node))
        outer, is_on_host = self._formal(self._number(place.outer)), value.device.type == "cpu"
        part = Part.SUM if node in self._totals else place.part
        return LoopTensor(part, shape, place.dim, outer, True, dtype_name(dtype), order, is_on_host)

    def draft(self, origin: fx.Node) -> Draft:
        """The loop in the place of its run, with the source and the module of `origin`."""
        step, run = self._step, self._run
        draft = Draft(step, self._anchor(), origin)
        draft.moved = [node for node in run.followers if step.position[node] < step.position[draft.anchor]]
        given = [draft.early(node) for node, _ in self._inputs]
        program = encode_program(self._program())
        loop = draft.call(TILED, given, program, 1, [draft.size(size) for size, _ in self._numbers])
        for at, node in enumerate(run.exits):
            draft.results[node] = draft.cast(draft.call(operator.getitem, loop, at), fake(node).dtype)
        # The ranks agree on which of a graph's own collectives they repeat, so those of a loop run only once.
        is_pinned = not run.is_backward and any(
            is_route(self._axis, node) or node in self._exchanges for node in run.members
        )
        prices = loop_prices(self.trace, self.tiling, self._is_compiled)
        draft.loops[loop] = functools.partial(prices, Pin.ROUTE if is_pinned else None)
        return draft

    def _anchor(self) -> fx.Node:
        """The last member before any follower, unless an input is made later than that."""
        step, run = self._step, self._run
        members = [step.position[node] for node in run.members]
        ready = max(
            (step.producers[value] for node, _ in self._inputs for value in step.lowered.reads[node]), default=-1
        )
        awaited = step.position[run.followers[0]] if run.followers else math.inf
        at = max(max(at for at in members if at < awaited), min(at for at in members if at > ready))
        return step.lowered.op_nodes[at]

    def _step_flops(self) -> Any:
        """For one step of the axis, if ranks receive what they send. Like PyTorch's counter, it ignores masks."""
        flops = 0
        for node in self._computed:
            if registered_formula(node.target) is not None:
                call, work = call_of(node), facts_of(node.target).work
                whole = attention.flop_factors(call, ignores_mask=True) if work is Work.ATTENTION else None
                flops += math.prod(map(sympy_expression, whole or flop_factors(call, work)))
        balanced: dict[Any, Any] = {}  # the first count of each delivery, in terms of the rows that set out
        for node in sorted(self._exchanges, key=self._step.position.__getitem__):
            received, sent = shape_of_node(node)[0], shape_of_node(node.all_input_nodes[0])[0]
            if self._axis.own_counts(received):
                first, *others = sympy.Add.make_args(received)
                balanced.setdefault(first, sympy.sympify(sent).xreplace(balanced) - sum(others))
        flops = sympy_expression(sympy.expand(sympy.sympify(flops).xreplace(balanced))) if balanced else flops
        return quotient(flops, self.tiling.length) or 0

    def _program(self) -> Program:
        inputs = []
        for (_, place), tile in self._inputs.items():
            shape, outer = tuple(map(self._formal, self._shapes[tile])), self._formal(self._number(place.outer))
            inputs.append(LoopTensor(place.part, shape, place.dim, outer, is_dense=tile in self.trace.buffers))
        length, flops = (self._formal(self._number(size)) for size in (self.tiling.length, self._step_flops()))
        for placeholder in reversed([*self._numbers.values(), *self._inputs.values(), *self._totals.values()]):
            if placeholder is not (first := next(iter(self._graph.nodes))):
                first.prepend(placeholder)
        return Program(
            tuple(inputs),
            tuple(self._results),
            scaled=tuple(is_scaled for _, is_scaled in self._numbers),
            length=length,
            body=encode_body(self._graph),
            is_compiled=self._is_compiled,
            multiple=self.tiling.multiple,
            step_flops=flops,
            has_exchanges=bool(self._exchanges),
        )
