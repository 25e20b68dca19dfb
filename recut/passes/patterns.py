"""What the rewrites recognise in a node of the joint graph: views, casts, constants, ranges and products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import sympy
import torch
from torch import fx

from recut.compat.nodes import is_mutating, node_argument
from recut.ir.graph import Work
from recut.ops import aten, facts_of, is_built_in, is_discrete
from recut.ops.schema import names
from recut.passes.drafts import fake, gives_tensor
from recut.passes.layout import is_pointwise
from recut.passes.nodes import name_of_node, tensors

RESHAPES = names("aten", "view _unsafe_view reshape squeeze unsqueeze")
TRANSPOSES = names("aten", "permute t transpose")
IDENTITIES = names("aten", "clone alias detach")
CASTS = names("aten", "_to_copy") | names("prims", "convert_element_type")
SLICES = names("aten", "slice slice_scatter slice_backward")
_UNTAGGED_POINTWISE = names(
    "aten", "gelu gelu_backward silu_backward threshold_backward hardtanh hardtanh_backward masked_fill floor_divide"
) | names("prims", "fma")
_CONSTANTS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether the products of some sizes are equal, whatever their symbols are."""
    if tuple(first) == tuple(second):
        return True
    difference = math.prod(first) - math.prod(second)
    return bool((difference if isinstance(difference, int) else sympy.expand(difference)) == 0)


def is_elementwise(node: fx.Node) -> bool:
    """Whether each element of a node's result comes from the same element of its broadcast inputs."""
    name = name_of_node(node)
    is_plain = is_pointwise(node) or name in CASTS or name in _UNTAGGED_POINTWISE
    return is_plain and is_built_in(node.target) and not is_mutating(node.target)


def dimensions_of(node: fx.Node) -> list[int]:
    """The dimensions along which an operator works, counted from the end of its first tensor."""
    count, given = tensors(node.args[0])[0].dim(), node_argument(node, "dim")
    listed = [given] if isinstance(given, int) else given or range(count)
    return sorted(dim % max(count, 1) - count for dim in listed)


def permutation_of(node: fx.Node) -> list[int]:
    """For each dimension of a transposed view, the source's. Both count from the end."""
    count = fake(node).dim()
    order = list(range(count))
    if name_of_node(node) == "aten::permute":
        order = list(node_argument(node, "dims"))
    elif count > 1:
        first, second = cast("Sequence[int]", node.args[1:]) or (0, 1)
        order[first], order[second] = order[second], order[first]
    return [dim % count - count for dim in order]


def counts_up(node: fx.Node) -> bool:
    """Whether a node is 0, 1, 2 and so on."""
    is_range = name_of_node(node) in ("prims::iota", "aten::arange") and fake(node).dtype in (torch.int32, torch.int64)
    return is_range and node_argument(node, "start") in (0, None) and node_argument(node, "step") in (1, None)


def constant_of(node: fx.Node) -> float | None:
    """The number with which a node fills its result, if it does."""
    name = name_of_node(node)
    number = node.args[0] if name == "aten::scalar_tensor" else node_argument(node, "fill_value")
    number = _CONSTANTS.get(name.removeprefix("aten::"), number)
    return number if isinstance(number, int | float) and (name in aten.FILLS or name == "aten::scalar_tensor") else None


class Product(NamedTuple):
    """A matmul, or a grouped one with the end of each group's rows."""

    left: fx.Node
    right: fx.Node
    bias: fx.Node | None = None
    offsets: fx.Node | None = None


def product_of(node: fx.Node) -> Product | None:
    """A node's operands, if it is a product of matrices that treats all the rows of a group alike."""
    name, operands = name_of_node(node), [arg for arg in node.args if isinstance(arg, fx.Node)]
    if any(arg is not None for arg in (*node.kwargs.values(), *node.args[len(operands) :])) or not gives_tensor(node):
        return None
    if name == "aten::mm":
        return Product(*operands)
    if name == "aten::addmm":
        return Product(operands[1], operands[2], bias=operands[0])
    is_grouped = name and len(operands) == 3 and facts_of(node.target).work is Work.GROUPED_MATMUL
    if (
        is_grouped
        and all(map(gives_tensor, operands))
        and fake(operands[0]).dim() == 2
        and is_discrete(fake(operands[2]))
    ):
        return Product(operands[0], operands[1], offsets=operands[2])
    return None


def matmul_of(node: fx.Node) -> Product | None:
    """A node's operands, if it is a product that treats all its rows alike."""
    return product if (product := product_of(node)) and product.offsets is None else None
