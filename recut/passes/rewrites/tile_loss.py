"""The `tile_loss` rewrite: runs a head and its loss a few rows at a time, so that the logits never exist whole.

Where the loss is one number, backward is linear in that number's gradient. The loop in forward then makes the head's
gradients as well, for a gradient of one, and backward only scales them. That repeats no FLOPs. Results for each token
have no such number, so a second loop, in backward, computes each tile's logits again.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from recut.compat.aliases import tree_leaves
from recut.compat.joint import decompositions_of, is_tangent
from recut.compat.nodes import DataDependentError, node_argument
from recut.ir.sizes import evaluate
from recut.ops.call import dtype_name
from recut.ops.schema import names
from recut.options import SKIP_ROWS, TILE_LOSS, Options
from recut.passes.alternatives import Offer, Site, declined_site
from recut.passes.drafts import Draft, JointStep, NotApplicable, fake, gives_tensor, shape_of_node
from recut.passes.heads.head import FoundHead, Head
from recut.passes.heads.writer import HeadLoop, replaying_loops
from recut.passes.loops.loop import is_loop, skips_rows
from recut.passes.nodes import name_of_node, tensors
from recut.passes.patterns import CASTS, IDENTITIES, RESHAPES, TRANSPOSES, constant_of
from recut.passes.rewrites import skip_rows

TILE_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256, 512)
IN_FORWARD, REPLAYED = "makes the head's gradients in forward", "computes the logits again in backward"
SKIPS_IN_EVERY_LOOP = "computes only the rows that count"
_aten = torch.ops.aten
_Form = Callable[[Head, bool, type[HeadLoop]], Offer]
_MEAN, _SUM = 1, 2  # a loss's `reduction`

# Operators that are linear in their first tensor, in any one tensor, or in all the floats that they combine.
_LINEAR_IN_FIRST = (
    RESHAPES
    | TRANSPOSES
    | IDENTITIES
    | CASTS
    | names(
        "aten",
        "expand neg div sum mean slice slice_backward select select_backward gather split _log_softmax_backward_data "
        "_softmax_backward_data tanh_backward sigmoid_backward gelu_backward silu_backward threshold_backward",
    )
)
_LINEAR_IN_EACH = names("aten", "mul mm")
_LINEAR_IN_ALL = names(
    "aten", "add sub where cat slice_scatter select_scatter scatter scatter_add index_put masked_fill constant_pad_nd"
)


def loss_decompositions() -> dict[Any, Any]:
    """With compiler="eager" these operators would stay whole, and each sums over all rows as it picks from them."""
    forwards = decompositions_of([_aten.nll_loss_forward, _aten.nll_loss2d_forward])
    backwards = decompositions_of([_aten.nll_loss_backward, _aten.nll_loss2d_backward])
    return {op: functools.partial(_nll_loss, stock) for op, stock in forwards.items()} | backwards


def _nll_loss(
    stock: Callable[..., Any], scores: Tensor, labels: Tensor, weights: Tensor | None, reduction: int, ignored: int
) -> Any:
    """The class weights are summed before the loop, and must leave it to that to report a label out of range."""
    if weights is None or reduction != _MEAN:
        return stock(scores, labels, weights, reduction, ignored)
    picked = weights.gather(0, labels.flatten().clamp(0, len(weights) - 1))
    total = torch.where(labels.flatten() != ignored, picked, 0).sum()
    return stock(scores, labels, weights, _SUM, ignored)[0] / total, total


def loss_sites(step: JointStep, heads: Iterable[FoundHead], options: Options, is_compiled: bool) -> Iterator[Site]:
    """Two sites for each head: one for each form."""
    for seed, head in heads:
        path = step.path_of(seed)
        if isinstance(head, str):
            yield declined_site(TILE_LOSS, path, head)
            continue
        flops = evaluate(step.graph.ops[step.position[seed]].flops, step.symbols)
        refusal = skip_rows.refusal(options, flops, dtype_name(fake(seed).dtype), step.graph.device)
        masked, skips = head if refusal else skip_rows.through_masks(head), False
        for form in (_in_forward, _replayed):
            offer = None if refusal else _skipping(form, masked, is_compiled)
            skips |= offer is not None and bool(offer.along)
            yield Site(TILE_LOSS, path, functools.partial(_offer, offer, form, head, is_compiled))
        if not skips and SKIP_ROWS in options.offered_rewrites:
            yield declined_site(SKIP_ROWS, path, refusal or "no ignore index or mask rules a row out")


def _offer(made: Offer | None, form: _Form, head: Head, is_compiled: bool) -> Offer:
    return made or form(head, is_compiled, HeadLoop)


def _skipping(form: _Form, head: Head, is_compiled: bool) -> Offer | None:
    try:
        offer = form(head, is_compiled, skip_rows.SkippingLoop)
    except (NotApplicable, DataDependentError):
        return None
    skips = [skips_rows(node) for draft in offer.drafts for node in draft.nodes if is_loop(node)]
    text = SKIPS_IN_EVERY_LOOP if all(skips) else "differentiates only the rows that get a gradient"
    return dataclasses.replace(offer, along=((SKIP_ROWS, text),) if any(skips) else ())


def _replayed(head: Head, is_compiled: bool, kind: type[HeadLoop]) -> Offer:
    return Offer(REPLAYED, replaying_loops(head, is_compiled, kind), head.tile_counts(TILE_COUNTS))


def _in_forward(head: Head, is_compiled: bool, kind: type[HeadLoop]) -> Offer:
    tiles, gradients = head.tile_counts(TILE_COUNTS), head.needed_exits(is_backward=True)
    reason = "its results are not summed into one loss"
    if head.is_returned:
        reason = 'the model returns the logits; if a training step does not read them, set outputs=["loss"]'
    elif any(fake(node).dtype is torch.float16 for node in head.wide):
        reason = "in FP16 they could underflow without the loss's scale"
    elif gradients:
        carrying = _carrying_gradient(head.step, gradients)
        for scale in _scales(head.step, gradients, carrying):
            try:
                drafts = _scaled_afterwards(head, gradients, scale, carrying, is_compiled, kind)
                return Offer(IN_FORWARD, drafts, tiles)
            except NotApplicable as error:
                reason = str(error)
    raise NotApplicable(f"the gradients cannot be made in forward: {reason}")


def _scaled_afterwards(
    head: Head,
    gradients: Sequence[fx.Node],
    scale: fx.Node,
    carrying: Collection[fx.Node],
    is_compiled: bool,
    kind: type[HeadLoop],
) -> list[Draft]:
    """One loop in forward, for which `scale` is one, and a product with `scale` in the place of each gradient."""
    step, results = head.step, head.needed_exits(is_backward=False)
    inside = {*head.descendants(False), *head.descendants(True, across=True, stop=scale)}
    forward = head.draft_for(results, is_backward=False)
    forward.substitutes[scale] = forward.full(shape_of_node(scale), 1, fake(scale))
    loop = kind(head, [*results, *gradients], inside, True, is_compiled)
    loop.probe(gradients, scale, carrying)
    made = loop.add_to(forward)
    drafts, unscaled, probes = [forward], made[len(results) : -len(gradients)], made[-len(gradients) :]
    for old, result in zip(results, made, strict=False):
        forward.replace(old, loop.finish(forward, old, result))
    for old, gradient, probe in zip(gradients, unscaled, probes, strict=True):
        drafts.append(draft := Draft(step, step.lowered.op_nodes[step.producers[step.lowered.reads[old][0]]], old))
        depends = draft.call(_aten.isnan.default, probe)
        factor = draft.call(_aten.where.self, depends, draft.early(scale), draft.full([], 0, fake(scale)))
        # A GPU's kernel promotes a narrow gradient by itself, but it would round a factor with no dimensions to that.
        if fake(gradient).is_cpu or not fake(factor).dim():
            gradient = draft.cast(gradient, torch.promote_types(fake(gradient).dtype, fake(scale).dtype))
        draft.replace(old, loop.finish(draft, old, draft.call(_aten.mul.Tensor, gradient, factor)))
    return drafts


def _carrying_gradient(step: JointStep, gradients: Sequence[fx.Node]) -> set[fx.Node]:
    """The nodes that follow from the gradients of the step's outputs, up to the last of `gradients`."""
    last = max(map(step.order.__getitem__, gradients))
    carrying = {node for node in step.joint.find_nodes(op="placeholder") if is_tangent(node)}
    worklist = list(carrying)
    while worklist:
        for user in step.users(worklist.pop()):
            if user not in carrying and step.order[user] <= last:
                carrying.add(user)
                worklist.append(user)
    return carrying


def _scales(step: JointStep, gradients: Sequence[fx.Node], carrying: set[fx.Node]) -> list[fx.Node]:
    """The numbers in backward to which all the gradients are proportional, the nearest to the loss first.

    The loss's own gradient is usually one, and so costs no rounding.
    """
    frontier, found = set(gradients), []
    while frontier and frontier <= carrying:
        node = max(frontier, key=step.order.__getitem__)
        if len(frontier) == 1 and gives_tensor(node) and not fake(node).dim():
            found.append(node)
        if not _is_linear(node, carrying):
            break
        frontier.remove(node)
        frontier.update(carrying.intersection(node.all_input_nodes))
    return found[::-1]


def _is_linear(node: fx.Node, varying: Collection[fx.Node]) -> bool:
    """Whether a node is proportional to its varying inputs. A hook or a custom derivative need not be."""
    name, arguments = name_of_node(node), tree_leaves((node.args, node.kwargs))
    changing = [argument for argument in arguments if isinstance(argument, fx.Node) and argument in varying]
    if node.target is operator.getitem:
        return True
    if not name or not all(tensor.is_floating_point() for tensor in tensors([node, *changing])):
        return False
    if name in _LINEAR_IN_FIRST:
        return changing == [node.args[0]] and node.kwargs.get("rounding_mode") is None
    if name in _LINEAR_IN_EACH:
        return len(changing) == 1
    if name == "prims::fma":
        return len(changing) == 2 and changing[1] is node.args[2]
    terms = [argument for argument in arguments if gives_tensor(argument) and fake(argument).is_floating_point()]
    numbers = [node_argument(node, key) for key in ("self", "other", "value")]
    if name not in _LINEAR_IN_ALL or node_argument(node, "reduce"):
        return False
    is_offset = any(number is not None and not gives_tensor(number) and number != 0 for number in numbers)
    counts = name in ("aten::add", "aten::sub") and len(terms) < len(tensors(node.args))  # it adds integers
    return not is_offset and not counts and all(term in varying or constant_of(term) == 0 for term in terms)
