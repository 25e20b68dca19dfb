"""The `expert_gradient` rewrite: differentiates a routed layer without its experts' output. Forward is unchanged.

With Y = A·W + b and O = Σ s·Y, autograd keeps Y for the gradient of the routing weights s, and sends s·dO to the
experts. This sends dO as it is, and s beside it. Then dA' = dO·Wᵀ, ds = ⟨dA', A⟩ + ⟨dO, b⟩, dA = s·dA' and dW =
(s·A)ᵀ·dO. So Y is neither saved nor replayed, and nor is the combine that moved it. Across ranks it costs two exchanges
of one number a row.

That holds only if the rows are just moved between Y and the sum, and if backward makes the same moves in reverse.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import fx

from recut.compat.nodes import sympy_expression
from recut.ir.graph import PRODUCTS, Work
from recut.ops import aten, is_built_in, is_view
from recut.options import EXPERT_GRADIENT
from recut.passes.alternatives import Offer, Site, declined_site
from recut.passes.drafts import Draft, JointStep, NotApplicable, fake, gives_tensor, shape_of_node
from recut.passes.heads.rows import row_shape
from recut.passes.nodes import name_of_node, view_chain
from recut.passes.patterns import TRANSPOSES, dimensions_of, product_of
from recut.passes.rewrites.row_moves import RowMove, check_reversed, move_rows, row_move

_aten = torch.ops.aten
_FORM = "takes the routing weights' gradient from the experts' hidden rows"


class _Weighting(NamedTuple):
    """The backward nodes that differentiate the product of rows and their routing weights."""

    rows: fx.Node  # Y, as forward weighted it
    weights: fx.Node  # s, with a last dimension of one
    gradient: fx.Node  # dO, which broadcasts to those rows
    scaled: fx.Node  # s·dO
    weights_gradient: fx.Node  # ds


def expert_sites(step: JointStep) -> Iterator[Site]:
    """A site for each product of rows with one number each, whose rows come from a product with a weight."""
    for op, node in zip(step.graph.ops, step.lowered.op_nodes, strict=True):
        if op.backward and (weighting := _weighting(step, node)) is not None:
            moves, source = _forward_moves(weighting.rows)
            if not moves and _is_read_twice(step, weighting.rows):  # as a norm's input is
                continue
            if (product := _expert_product(source)) is not None:
                yield Site(
                    EXPERT_GRADIENT, step.path_of(product), functools.partial(_offer, step, weighting, moves, source)
                )
            elif moves and source in step.position:
                reason = f"{name_of_node(source)} lies between the experts' last product and the weighted sum"
                yield declined_site(EXPERT_GRADIENT, step.path_of(source), reason)


def _is_read_twice(step: JointStep, rows: fx.Node) -> bool:
    readers = step.readers[step.lowered.reads[rows][0]]
    nodes = (step.lowered.op_nodes[at] for at in readers if not step.graph.ops[at].backward)
    return sum(name_of_node(reader) not in aten.SHAPED_LIKE for reader in nodes) > 1


def _weighting(step: JointStep, node: fx.Node) -> _Weighting | None:
    """`node` would be ds: the sum over columns of dO·Y, beside s·dO."""
    if name_of_node(node) == "aten::bmm":
        return _batched_weighting(step, node)
    if name_of_node(node) != "aten::sum" or not gives_tensor(node) or dimensions_of(node) != [-1]:
        return None
    inner = node.all_input_nodes[0]
    if name_of_node(inner) != "aten::mul" or len(inner.all_input_nodes) != 2 or not all(map(gives_tensor, inner.args)):
        return None
    rows, gradient = sorted(inner.all_input_nodes, key=lambda operand: step.is_backward(view_chain(operand)[-1]))
    if step.is_backward(view_chain(rows)[-1]) or len(set(map(shape_of_node, (rows, gradient, inner)))) > 1:
        return None
    for scaled in step.users(gradient):
        others = [source for source in scaled.all_input_nodes if source is not gradient]
        if name_of_node(scaled) == "aten::mul" and scaled is not inner and len(others) == 1 and gives_tensor(others[0]):
            is_per_row = shape_of_node(others[0]) == row_shape(rows, -1) and fake(others[0]).is_floating_point()
            if is_per_row and not step.is_backward(view_chain(others[0])[-1]):
                return _Weighting(rows, others[0], gradient, scaled, node)
    return None


def _batched_weighting(step: JointStep, node: fx.Node) -> _Weighting | None:
    """The same for O = s @ Y, with one such product for each token: ds = dO @ Yᵀ, beside sᵀ @ dO."""
    gradient, transposed = cast("Sequence[fx.Node]", node.args)
    if shape_of_node(gradient)[1] != 1 or name_of_node(transposed) not in TRANSPOSES:
        return None
    rows = transposed.all_input_nodes[0]
    if step.is_backward(view_chain(rows)[-1]) or not _is_same_matrix(transposed, rows, transposed=True):
        return None
    for scaled in step.users(gradient):
        weights = scaled.all_input_nodes[0]  # Inductor may have decomposed this outer product
        is_product = name_of_node(scaled) in ("aten::bmm", "aten::mul") and scaled.args[1] is gradient
        if (
            is_product
            and shape_of_node(weights) == row_shape(rows, -1)
            and not step.is_backward(view_chain(weights)[-1])
        ):
            return _Weighting(rows, weights, gradient, scaled, node)
    return None


def _forward_moves(rows: fx.Node) -> tuple[list[RowMove], fx.Node]:
    """The moves that gave some rows, in the order that they ran, and the node that they started from."""
    moves: list[RowMove] = []
    while (move := row_move(rows)) is not None:
        moves[:0] = [move] if move.kind else []
        rows = move.source
    return moves, rows


def _expert_product(source: fx.Node) -> fx.Node | None:
    """The product that gives some rows, to which a bias may have been added."""
    is_sum = name_of_node(source) == "aten::add" and not source.kwargs and all(map(gives_tensor, source.args))
    candidates = source.all_input_nodes if is_sum else [source]
    return next(
        (
            candidate
            for candidate in candidates
            if product_of(candidate) and shape_of_node(candidate) == shape_of_node(source)
        ),
        None,
    )


def _backward_moves(step: JointStep, scaled: fx.Node) -> tuple[list[fx.Node], list[RowMove]]:
    """The nodes through which s·dO passes unchanged but for its order, and the moves among them."""
    chain, moves = [scaled], []
    while len(users := step.users(chain[-1])) == 1 and (move := row_move(users[0])) and move.source is chain[-1]:
        chain.append(users[0])
        moves += [move] if move.kind else []
    return chain, moves


def _is_same_matrix(first: fx.Node, second: fx.Node, transposed: bool = False) -> bool:
    """Whether two nodes are views of the same elements, perhaps with the last two dimensions swapped."""
    layouts = [
        [*zip(fake(matrix).shape, fake(matrix).stride(), strict=True), (fake(matrix).storage_offset(),)]
        for matrix in (first, second)
    ]
    if transposed:
        layouts[1][-3:-1] = layouts[1][-2], layouts[1][-3]
    own, other = ([tuple(map(sympy_expression, pair)) for pair in layout] for layout in layouts)
    bases = [next(view for view in view_chain(node) if not is_view(view.target)) for node in (first, second)]
    return bases[0] is bases[1] and own == other


class _Derivatives(NamedTuple):
    """The readers of dY."""

    hidden: fx.Node  # dA
    weight: fx.Node | None  # dW
    others: list[fx.Node]  # such as a bias's gradient


def _derivatives(step: JointStep, gradient: fx.Node, product: fx.Node) -> _Derivatives:
    forward, hidden, weight, others = product_of(product), None, None, []
    assert forward is not None
    views, readers = [gradient], list[fx.Node]()
    while views:
        for user in step.users(views.pop()):
            (views if is_view(user.target) else readers).append(user)
    for reader in dict.fromkeys(readers):
        found = product_of(reader)
        is_same_kind = found and not found.bias and found.offsets is forward.offsets
        if found is None or not is_same_kind or (found.offsets and reader.target is not product.target):
            others.append(reader)
        elif _is_same_matrix(found.left, gradient) and _is_same_matrix(found.right, forward.right, transposed=True):
            hidden = reader
        elif any(
            _is_same_matrix(found.left, left, transposed=True) and _is_same_matrix(found.right, right)
            for left, right in ((gradient, forward.left), (forward.left, gradient))
        ):
            weight = reader
        else:
            others.append(reader)
    if hidden is None or not all(gives_tensor(reader) and is_built_in(reader.target) for reader in others):
        raise NotApplicable("backward does not multiply the experts' gradient by their transposed weight")
    return _Derivatives(hidden, weight, others)


def _offer(step: JointStep, weighting: _Weighting, moves: Sequence[RowMove], source: fx.Node) -> Offer:
    chain, returns = _backward_moves(step, weighting.scaled)
    check_reversed(moves, returns)
    product = _expert_product(source)
    forward = product_of(product) if product else None
    assert product is not None and forward is not None
    found = _derivatives(step, chain[-1], product)
    added = source.all_input_nodes if source is not product else []
    biases = [bias for bias in (forward.bias, *added) if bias and bias is not product]
    old = [found.hidden, *filter(None, [found.weight]), *found.others]
    ds = weighting.weights_gradient
    draft = Draft(step, step.last_before_readers([ds, *old], [ds, *old]), found.hidden)
    precise = torch.promote_types(fake(ds).dtype, torch.float32)

    def times(left: fx.Node, right: fx.Node) -> fx.Node:
        return draft.call(_aten.mul.Tensor, left, right)

    def dot(left: fx.Node, right: fx.Node) -> fx.Node:
        return draft.call(_aten.sum.dim_IntList, times(draft.cast(left, precise), right), [-1], True)

    count = math.prod(shape_of_node(weighting.weights))
    weights = move_rows(draft, draft.reshape(draft.early(weighting.weights), [count, 1]), returns)
    gradient = draft.cast(draft.early(weighting.gradient), fake(chain[-1]).dtype)
    gradient = draft.expand(gradient, shape_of_node(weighting.rows))
    gradient = move_rows(draft, draft.reshape(gradient, [count, shape_of_node(gradient)[-1]]), returns)
    hidden, gradient = draft.early(forward.left), draft.contiguous(gradient)
    if found.weight is not None:
        scaled = draft.cast(times(hidden, weights), fake(hidden).dtype)
        draft.replace(found.weight, _with_operands(draft, found.weight, {chain[-1]: gradient, forward.left: scaled}))
    if found.others:
        scaled = draft.cast(times(gradient, weights), fake(gradient).dtype)
        for reader in found.others:
            draft.replace(reader, _through_views(draft, reader, chain[-1], scaled))
    terms = [dot(gradient, draft.early(bias)) for bias in biases]
    unscaled = _with_operands(draft, found.hidden, {chain[-1]: gradient})
    total = functools.reduce(functools.partial(draft.call, _aten.add.Tensor), terms, dot(unscaled, hidden))
    draft.replace(found.hidden, times(unscaled, weights))
    # An exchange would part these sums from the activation's derivative, which reads the same rows. So it comes later.
    later = _just_before_readers(step, ds, draft, old) if any(move.kind == "exchange" for move in moves) else draft
    later.replace(ds, move_rows(later, total, moves))
    return Offer(_FORM, list(dict.fromkeys([draft, later])))


def _just_before_readers(step: JointStep, node: fx.Node, draft: Draft, replaced: Sequence[fx.Node]) -> Draft:
    """A draft that runs after another, and as late as a node's readers and the next product or collective allow."""
    here, ops, nodes = step.position[draft.anchor], step.graph.ops, step.lowered.op_nodes
    limit = min(step.readers[step.lowered.reads[node][0]], default=len(ops))
    heavy = (at for at in range(here + 1, limit) if ops[at].work in (*PRODUCTS, Work.TRANSPORT))
    limit = next((at for at in heavy if nodes[at] not in replaced), limit)
    return draft if limit <= here + 1 else Draft(step, nodes[limit - 1], node)


def _with_operands(draft: Draft, node: fx.Node, changed: Mapping[fx.Node, fx.Node]) -> fx.Node:
    """A product again, with other matrices in the place of some that it reads as they are or transposed."""
    operands = {}
    for operand in node.all_input_nodes[:2]:
        for old, new in changed.items():
            if fake(operand).dim() == 2 and _is_same_matrix(operand, old):
                operands[operand] = new
            elif fake(operand).dim() == 2 and _is_same_matrix(operand, old, transposed=True):
                operands[operand] = draft.move_dim(new, 0, 1)
    return draft.repeat(node, operands)


def _through_views(draft: Draft, node: fx.Node, old: fx.Node, new: fx.Node) -> fx.Node:
    """A node again, with `new` behind each view of `old` that it reads."""
    if node is old:
        return new
    reached = (source for source in node.all_input_nodes if old in view_chain(source))
    return draft.repeat(node, {source: _through_views(draft, source, old, new) for source in reached})
