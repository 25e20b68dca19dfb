"""Checks from an emitted graph alone that no buffer is touched while a transfer on another stream may be using it.

It knows nothing of the plan, so that one fault cannot hide in both. A compiler frees a buffer after its last reader,
and may reuse it there, so a wait that reads the buffer is also what keeps it allocated.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from torch import fx

from recut.compat.aliases import tree_leaves
from recut.ops import WAIT, aten, is_view
from recut.ops.custom.offload import OFFLOAD, RELOAD, WAIT_COPY
from recut.ops.schema import written_arguments
from recut.passes.drafts import gives_tensor
from recut.passes.nodes import name_of_node


class TransferError(RuntimeError):
    """An emitted graph has a race. That is a fault in recut."""


def check_transfers(graph: fx.Graph) -> None:
    """Raises unless each offload, reload and awaited collective has its buffers to itself until its wait."""
    written: dict[fx.Node, fx.Node] = {}  # the storages that a transfer is writing, each with the node that began it
    read: dict[fx.Node, fx.Node] = {}  # and those that one is reading
    for node in graph.nodes:
        name = name_of_node(node)
        if name in (WAIT_COPY, WAIT):
            launch = _launch_of(node, written)
            for pending in (written, read):
                for storage in [storage for storage, began in pending.items() if began is launch]:
                    del pending[storage]
            continue
        if written and _reads_values(node, name):
            _refuse(node, "reads", map(_storage, node.all_input_nodes), written)
        if read:
            _refuse(node, "writes", _targets(node, name), read)
        if name == RELOAD or (name.startswith("_c10d_functional::") and _is_waited_for(node)):
            written[node] = node
        if name == OFFLOAD or (name != RELOAD and node in written):
            read.update(dict.fromkeys(map(_storage, filter(gives_tensor, node.all_input_nodes)), node))
    for launch in (*written.values(), *read.values()):
        raise TransferError(f"{launch.name} is never waited for, so its buffer would be freed while it is in use")


def _storage(node: fx.Node) -> fx.Node:
    """The node that allocated what a node refers to."""
    while is_view(node.target) or name_of_node(node) == WAIT:
        node = node.all_input_nodes[0]
    return node


def _launch_of(wait: fx.Node, written: Mapping[fx.Node, fx.Node]) -> fx.Node | None:
    """The transfer that a wait ends. A wait for a copy must name both its buffer and its ticket."""
    buffer = _storage(wait.all_input_nodes[0])
    if name_of_node(wait) == WAIT:
        return written.get(buffer)
    ticket = wait.all_input_nodes[1]
    if name_of_node(ticket) == OFFLOAD:
        return ticket if _storage(ticket.all_input_nodes[0]) is buffer else None
    return buffer if name_of_node(buffer) == RELOAD and buffer.args[0] is ticket else None


def _is_waited_for(node: fx.Node) -> bool:
    """A graph may also leave a collective's wait to its caller, or to its backward."""
    return any(name_of_node(user) == WAIT for user in node.users)


def _reads_values(node: fx.Node, name: str) -> bool:
    return not is_view(node.target) and "::sym_" not in name and name not in aten.SHAPED_LIKE


def _targets(node: fx.Node, name: str) -> Iterator[fx.Node]:
    """The storages that a node writes in place."""
    if name == "recut::overwrite":
        yield _storage(node.all_input_nodes[-1])
    for position, _ in written_arguments(node.target):
        yield from (
            _storage(target)
            for target in tree_leaves(node.args[position : position + 1])
            if isinstance(target, fx.Node)
        )


def _refuse(node: fx.Node, verb: str, storages: Iterable[fx.Node], pending: Mapping[fx.Node, fx.Node]) -> None:
    for storage in storages:
        if storage in pending:
            raise TransferError(f"{node.name} {verb} {storage.name} before the wait for {pending[storage].name}")
