"""The `skip_rows` rewrite: a row that cannot affect the loss or a metric never reaches the head.

It refines the loops of `tile_loss`. Each loop is extended through the ignore index or the masks that follow it, so that
all its results are zero for such a row. The *support* of a result says in which rows it may be anything else, in terms
of tensors with one number a row, such as labels. The loop then runs on those rows alone, which the host must count.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from recut.compat.compilers import inductor_modes
from recut.ir.graph import Work
from recut.ir.hardware import default_hardware
from recut.ops import is_view
from recut.ops.schema import names
from recut.options import SKIP_ROWS, Options
from recut.passes.drafts import Draft, NotApplicable, fake, gives_tensor, shape_of_node
from recut.passes.heads.body import TileBody, kept_rows
from recut.passes.heads.head import Exit, ExitKind, Head
from recut.passes.heads.rows import RowLayout, row_slice
from recut.passes.heads.writer import HeadLoop
from recut.passes.loops.needed_rows import BREAK_EVEN_ROWS, host_read_launches
from recut.passes.loops.program import Part
from recut.passes.nodes import name_of_node
from recut.passes.patterns import CASTS, IDENTITIES, RESHAPES, are_equal, constant_of, is_elementwise

_aten = torch.ops.aten
_HEAD_PRODUCTS = 3  # one in forward and two in backward

# A row of the result is zero if that of any operand is, if those of all are, or if that of the first is.
_ZERO_IF_ANY = names("aten", "mul bitwise_and logical_and")
_ZERO_IF_ALL = names("aten", "add sub")
_ZERO_IF_FIRST = CASTS | names(
    "aten",
    "expand neg div mm sum mean slice slice_backward gather split split_with_sizes _log_softmax_backward_data "
    "_softmax_backward_data tanh_backward sigmoid_backward gelu_backward silu_backward threshold_backward permute",
)
_MASKS = _ZERO_IF_ANY | names("aten", "where masked_fill")

# A condition on a row, in disjunctive normal form. Each literal is a node, and whether it is to be other than zero.
Support = frozenset[frozenset[tuple[fx.Node, bool]]]
_EVERY_ROW, _NO_ROW = Support([frozenset()]), Support()


def refusal(options: Options, product_flops: int, dtype: str, device: str) -> str | None:
    """Why a head whose product takes that many FLOPs should not skip rows, if it should not."""
    if SKIP_ROWS not in options.offered_rewrites:
        return "the rewrites option leaves it out"
    settings = {**inductor_modes().get(options.mode or "default", {}), **dict(options.inductor)}
    if settings.get("triton.cudagraphs"):
        return "a CUDA graph cannot wait for the host to count the rows"
    hardware = options.hardware or default_hardware(device)
    head_ns = hardware.compute_ns(Work.MATMUL, _HEAD_PRODUCTS * product_flops, dtype)
    read_ns = hardware.launch_ns * host_read_launches(device == "cpu")
    if isinstance(options.rewrites, tuple) or read_ns * BREAK_EVEN_ROWS <= head_ns:
        return None
    return "the head is too small to pay for a host read of the rows"


def through_masks(head: Head) -> Head:
    """The head with its exits moved past the masks that follow them. It stays as it is unless all are masked."""
    step, layouts = head.step, _row_results(head)
    taken, masked = set[fx.Node](), set[fx.Node]()
    for node in layouts:
        if not masked.isdisjoint(node.all_input_nodes) or (node not in head.exits and _is_mask(node, layouts)):
            masked.add(node)
    for node in reversed(layouts):
        if (node in masked and _is_mask(node, layouts)) or not taken.isdisjoint(step.users(node)):
            taken.add(node)
    moved = copy.copy(head)
    moved.exits = head.exits | {node: Exit(ExitKind.ROWS, layouts[node]) for node in layouts if node in taken}
    moved.members = moved.find_members()
    # Backward may read a row's result on its way to the logits' gradient, as the derivative of a square does.
    readers = dict.fromkeys(layouts)
    for node in head.in_pass(head.descendants(True, across=True), is_backward=True):
        if not readers.keys().isdisjoint(node.all_input_nodes) and node not in head.exits:
            readers[node] = None
    for node in reversed(readers):
        if (users := step.users(node)) and moved.members.issuperset(users):
            moved.members.add(node)
    needed = [node for node in moved.needed_exits(is_backward=False) if node in layouts]
    return moved if all(node in masked and not is_view(node.target) for node in needed) else head


def _row_results(head: Head) -> dict[fx.Node, RowLayout]:
    """Forward's exits with one number a row, and what it computes from those row by row, in order."""
    exits = {node: layout for node, (kind, layout) in head.exits.items() if kind is ExitKind.ROWS and not layout.axis}
    following, found = head.in_pass(head.descendants(True, across=True), False), dict[fx.Node, RowLayout]()
    own = set(following)
    for node in following:
        sources = [source for source in node.all_input_nodes if source in own]
        name, layouts = name_of_node(node), {found.get(source) for source in sources}
        if node in exits:
            found[node] = exits[node]
        elif len(layouts) == 1 and (layout := layouts.pop()) and gives_tensor(node):
            if any("::sym_" in name_of_node(user) for source in sources for user in source.users if user.users):
                continue  # a tensor whose size is read has to be made
            has_same_rows = all(are_equal(shape_of_node(source), shape_of_node(node)) for source in sources)
            if has_same_rows and (is_elementwise(node) or name in RESHAPES or name in IDENTITIES):
                found[node] = layout
            elif name == "aten::slice":
                with contextlib.suppress(NotApplicable):
                    found[node] = RowLayout(None, (*layout.slices, *filter(None, [row_slice(node, None)])))
    return found


def _is_mask(node: fx.Node, results: Mapping[fx.Node, RowLayout]) -> bool:
    others = (source for source in node.all_input_nodes if source not in results and gives_tensor(source))
    return name_of_node(node) in _MASKS and any(size != 1 for source in others for size in shape_of_node(source))


class SkippingLoop(HeadLoop):
    """A loop that takes the rows which it needs as one more input, unless it needs them all."""

    def add_to(self, draft: Draft) -> list[fx.Node]:
        given = self._prepare(draft)
        supports = _Supports(draft, self._body, given)
        count, rows = len(self._exits), shape_of_node(next(iter(given.values())))[0]
        each = [_all_of(*map(supports.of, parts)) for _, parts in self._outputs]
        for at, node in enumerate(self._exits):
            if slices := self._head.exits[node].layout.slices:  # nothing reads the rows that those leave out
                kept = draft.shared(slices, functools.partial(kept_rows, draft, slices, self._head.seed))
                each[at] = _all_of(each[at], _literal(kept, True))
        if _any_of(*each[:count]) in (_EVERY_ROW, _NO_ROW):
            return self._run(draft, given)
        needed = supports.rows(_any_of(*each[:count]), rows)
        made = self._run(draft, given, needed)
        # A mask that multiplies does not stop an infinite scale, so a skipped row may depend on that. See `probes.py`.
        for at in range(count, len(made)):
            is_spoiled = draft.call(_aten.gt.Tensor, supports.rows(each[at], rows), needed)
            if self._outputs[at][0] is not Part.TILE:  # any row that ran shows which of its columns do
                is_spoiled = draft.call(
                    _aten.gt.Tensor, *(draft.call(_aten.any.default, mask) for mask in (is_spoiled, needed))
                )
            made[at] = draft.call(_aten.where.self, is_spoiled, draft.full([], math.nan, fake(made[at])), made[at])
        return made


def _any_of(*supports: Support) -> Support:
    terms = Support().union(*supports)
    return Support(term for term in terms if not any(other < term for other in terms))


def _all_of(*supports: Support) -> Support:
    def both(first: Support, second: Support) -> Support:
        return _any_of(Support(one | other for one in first for other in second))

    return functools.reduce(both, supports)


class _Supports:
    """The support of each node of a loop's body. `given` has the loop's argument for each placeholder."""

    def __init__(self, draft: Draft, body: TileBody, given: Mapping[fx.Node, fx.Node]) -> None:
        self._draft, self._given = draft, dict(given)
        # The nodes that are the same in every column and cost next to nothing, and whether each differs by row.
        self._uniform: dict[fx.Node, bool] = {}
        for node, argument in given.items():
            has_rows = body.inputs[node].kind is Part.TILE
            if all(size == 1 for size in shape_of_node(argument)[1 if has_rows else 0 :]):
                self._uniform[node] = has_rows
        self._supports: dict[fx.Node, Support] = {}
        for node in body.graph.nodes:
            sources = [source for source in node.all_input_nodes if source is not body.rows]
            is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or name_of_node(node) in CASTS
            is_cheap = is_pointwise or node.target in (_aten.full.default, _aten.expand.default)
            if is_cheap and all(source in self._uniform for source in sources):
                self._uniform[node] = any(map(self._uniform.get, sources))
            self._supports[node] = self._find(node)

    def of(self, argument: Any) -> Support:
        if isinstance(argument, fx.Node):
            return self._supports[argument]
        return _NO_ROW if argument == 0 else _EVERY_ROW

    def _find(self, node: fx.Node) -> Support:
        name, of = name_of_node(node), self.of
        args: Sequence[Any] = node.args
        if self._uniform.get(node):
            return _literal(node, True)
        if (number := constant_of(node)) is not None:
            return of(number)
        if name in _ZERO_IF_FIRST or node.target is operator.getitem:
            return of(args[0])
        if name in _ZERO_IF_ANY or name in _ZERO_IF_ALL:
            return (_all_of if name in _ZERO_IF_ANY else _any_of)(of(args[0]), of(args[1]))
        match name:
            case "aten::where":
                return self._chosen(*args)
            case "aten::masked_fill":
                return self._chosen(args[1], args[2], args[0])
            case "prims::fma":
                return _any_of(_all_of(of(args[0]), of(args[1])), of(args[2]))
            case "aten::scatter" | "aten::scatter_add":
                return _any_of(of(args[0]), of(args[3]))
            case "aten::slice_scatter":
                return _any_of(of(args[0]), of(args[1]))
            case "aten::constant_pad_nd":
                return _any_of(of(args[0]), of(args[2]))
            case "aten::cat":
                return _any_of(*map(of, args[0]))
            case "aten::copy":
                return of(args[1])
        return _EVERY_ROW

    def _chosen(self, condition: fx.Node, if_true: Any, if_false: Any) -> Support:
        is_false = _literal(condition, False) if self._uniform.get(condition) else _EVERY_ROW
        return _any_of(_all_of(self.of(condition), self.of(if_true)), _all_of(is_false, self.of(if_false)))

    def rows(self, support: Support, count: Any) -> fx.Node:
        """Adds nodes that say, for each row, whether it is in a support."""
        draft = self._draft

        def holds(node: fx.Node, is_nonzero: bool) -> fx.Node:
            op = _aten.ne.Scalar if is_nonzero else _aten.eq.Scalar
            return draft.shared((node, is_nonzero), lambda: draft.call(op, self._for_all_rows(node), 0))  # type: ignore[no-any-return]

        if support in (_EVERY_ROW, _NO_ROW):
            like = fake(next(iter(self._given.values())))
            return draft.cast(draft.full([count, 1], len(support), like), torch.bool)
        terms = sorted(
            (sorted(term, key=str) for term in support), key=str
        )  # so that a graph is the same in every process
        met = [
            functools.reduce(
                functools.partial(draft.call, _aten.logical_and.default), [holds(*literal) for literal in term]
            )
            for term in terms
        ]
        return functools.reduce(functools.partial(draft.call, _aten.logical_or.default), met)

    def _for_all_rows(self, node: fx.Node) -> fx.Node:
        """A uniform node of the body, computed outside the loop as one column."""
        if node in self._uniform and node not in self._given:
            args: Sequence[Any] = node.args
            if node.target is _aten.expand.default:
                self._given[node] = self._for_all_rows(args[0])
            else:
                args = ([1] * len(args[0]), *args[1:]) if node.target is _aten.full.default else args
                self._given[node] = self._draft.call(
                    node.target, *fx.map_arg(args, self._for_all_rows), **fx.map_arg(node.kwargs, self._for_all_rows)
                )
        return self._given.get(node, node)


def _literal(node: fx.Node, is_nonzero: bool) -> Support:
    return Support([frozenset([(node, is_nonzero)])])
