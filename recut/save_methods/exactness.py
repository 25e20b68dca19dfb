"""The operators whose tensors no lossy save method may touch, in graphs and in wrappers alike.

A graph knows an operator by its ATen name. A wrapper sees only autograd's nodes, and asks `operator_of_node`.
"""

from __future__ import annotations

import re


def _aten(short_names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in short_names.split())


# The derivative of each looks for its result among its inputs, with `==`.
EXTREMA = _aten(
    "amax amin aminmax max min median nanmedian linalg_vector_norm scatter_reduce index_reduce segment_reduce"
)
# The arguments of an attention kernel that hold a mask.
MASK_ARGUMENTS = ("attn_mask", "attn_bias")

_STATISTIC = re.compile(r"::(mean|var|std|var_mean|norm|linalg_vector_norm|amax|logsumexp|prepare_softmax_online)$")
_READS_LOGITS = re.compile(r"softmax|::(amax|logsumexp)$")


def makes_statistic(operator: str) -> bool:
    """Whether an operator's result normalises a whole row, so that its error would bias every element of that row."""
    return bool(_STATISTIC.search(operator))


def reads_logits(operator: str) -> bool:
    """Whether an operator's inputs go into an exponential, which magnifies their error."""
    return bool(_READS_LOGITS.search(operator))


def operator_of_node(node_name: str) -> str:
    """The operator that an autograd node differentiates: "LogSoftmaxBackward0" gives "aten::log_softmax"."""
    words = re.findall("[A-Z][^A-Z]*", node_name.partition("Backward")[0])
    return f"aten::{'_'.join(words).lower()}"
