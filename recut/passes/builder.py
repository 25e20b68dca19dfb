"""Describes a joint graph's nodes as the planner's ops and values."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from recut import ops
from recut.compat.distributed import group_name_of_node
from recut.compat.meta import FAKE_VALUE
from recut.compat.nodes import NUMBER_TYPES, binds_sizes, is_mutating, node_argument
from recut.ir.graph import Argument, Kernel, Op, Owner, Pin, Value, Work
from recut.ir.sizes import Size, product, total
from recut.ops.call import dtype_name
from recut.options import Compiler, Options
from recut.passes.arguments import constant_arguments
from recut.passes.custom_ops import ReplayNeeds, draw_needs_of, replay_needs_of
from recut.passes.layout import all_contiguous_alike, dense_bytes, is_pointwise, memory_order, storage_bytes
from recut.passes.nodes import call_of, elements, kernel_op, name_of_node, picks_of, readers_of, result_nodes, tensors
from recut.passes.origins import Origin, Origins
from recut.passes.pins import checkpoint_of, pin_of
from recut.passes.signatures import Signatures, renamed
from recut.passes.symbols import size_of
from recut.save_methods.exactness import MASK_ARGUMENTS

_MOST_INLINED_PARTS = 8  # of a concatenation, in Inductor's lowering


def any_on_cuda(some: Collection[torch.Tensor]) -> bool:
    """Whether any of some tensors, which may be fake, is on a GPU."""
    return any(tensor.device.type == "cuda" for tensor in some)


class _CallFacts(NamedTuple):
    """The fields of an op that are the same for all calls with one signature."""

    target: str
    kernel: Kernel
    work: Work
    flops: Size
    scratch_bytes: Size
    pin: Pin | None
    widens: bool
    group: str
    arguments: tuple[tuple[str, Argument], ...]
    is_cuda: bool
    is_built_in: bool
    has_results: bool  # an operator that writes in place returns only its argument


class Descriptions:
    """What has been worked out about the nodes of one joint graph, by their signatures."""

    def __init__(self) -> None:
        self.signatures = Signatures()
        self.values: dict[Hashable, Value] = {}
        self.calls: dict[Hashable, tuple[_CallFacts, tuple[str, ...]]] = {}  # each with the symbols that it is in
        self.alignments: dict[Hashable, bool] = {}


class GraphBuilder:
    """Sorts nodes into ops, which allocate or act, and the views and arithmetic that only refer to values."""

    def __init__(
        self, origins: Origins, options: Options, known: Descriptions | None = None, replays_draws: bool = False
    ) -> None:
        self._origins, self._options, self._replays_draws = origins, options, replays_draws
        self._known = known or Descriptions()
        self.values: list[Value] = []
        self.value_nodes: list[fx.Node] = []
        self.restart(0)

    def restart(self, kept_values: int) -> None:
        """Forgets all that has been added, except that many values from the first."""
        del self.values[kept_values:], self.value_nodes[kept_values:]
        self.ops: list[Op] = []
        self.op_nodes: list[fx.Node] = []
        self.reads: dict[fx.Node, tuple[int, ...]] = {}
        self.waits: dict[fx.Node, fx.Node] = {}
        self.precautions: dict[fx.Node, ReplayNeeds] = {}
        self._latest = Origin()

    def add_value(self, node: fx.Node, owner: Owner = Owner.STEP, tensor: Any = None) -> int:
        """`tensor` is for a result that nothing reads, which has no node of its own."""
        if tensor is None:
            key = self._known.signatures.of_layout(node), owner
            if (like := self._known.values.get(key)) is None:
                like = self._known.values[key] = self._describe_value(node.meta.get(FAKE_VALUE), owner)
            self.reads[node] = (len(self.values),)
        else:
            like = self._describe_value(tensor, owner)
        self.values.append(Value(node.name, like.bytes, like.dtype, like.shape, owner, like.is_dense))
        self.value_nodes.append(node)
        return len(self.values) - 1

    def _describe_value(self, value: Any, owner: Owner) -> Value:
        if not isinstance(value, torch.Tensor):
            return Value("", 0, "object", (), owner)
        dtype, shape = dtype_name(value.dtype), tuple(map(size_of, value.shape))
        if owner is not Owner.STEP:
            return Value("", dense_bytes(value), dtype, shape, owner)
        size = storage_bytes(value, pads=self._options.compiler is Compiler.INDUCTOR)
        return Value("", size, dtype, shape, owner, is_dense=memory_order(value) is not None)

    def add(self, node: fx.Node, backward: bool) -> None:
        if node in self.reads:  # one result of an op
            return
        name, sources = name_of_node(node), node.all_input_nodes
        reads = tuple(dict.fromkeys([value for source in sources for value in self.reads[source]]))
        number = isinstance(node.meta.get(FAKE_VALUE), NUMBER_TYPES) and not binds_sizes(node)
        self.reads[node] = reads
        if name == ops.WAIT:
            self._add_wait(node, backward)
        elif number and "::sym_" in name and not backward:  # a size, which forward always has to give
            self.add_value(node, Owner.INPUT)
        elif node.op == "get_attr" or node.target is operator.getitem or (number and not tensors(sources)):
            return
        elif not ops.is_view(node.target) or binds_sizes(node):
            self._add_op(node, reads, backward)

    def return_from_backward(self, gradients: Sequence[int], output: fx.Node) -> None:
        """A gradient can be a forward value, which backward must then have."""
        computed = {value for op in self.ops if op.backward for value in op.outputs}
        if passed := tuple(value for value in gradients if value not in computed):
            self.ops.append(Op("return", "return", passed, (), backward=True, kernel=Kernel.FUSED, pin=Pin.EFFECT))
            self.op_nodes.append(output)

    def _add_op(self, node: fx.Node, reads: tuple[int, ...], backward: bool) -> None:
        value, origin = node.meta.get(FAKE_VALUE), self._locate(node)
        like = self._facts_of_call(node, origin.mask)
        for name in MASK_ARGUMENTS if like.work is Work.ATTENTION else ():
            for masking in self.reads.get(node_argument(node, name), ()):
                self.values[masking] = dataclasses.replace(self.values[masking], is_mask=True)
        routes: list[fx.Node] = []
        if like.pin is Pin.RANDOM and self._replays_draws and not backward and (needs := draw_needs_of(node)):
            reads += self._add_precautions(node, needs)
        elif not like.pin and not backward and not like.is_built_in:
            facts = ops.facts_of((call := call_of(node)).op, self._options.structure.transport)
            reads += self._add_precautions(node, replay_needs_of(node, call, facts))
            kinds = zip(result_nodes(node), ops.results_of(call, facts), strict=True)
            routes = [result for result, kind in kinds if result is not None and kind is ops.ResultKind.ROUTE]
        outputs = tuple(self._add_results(node, value)) if like.has_results else ()
        op = Op(
            name=node.name,
            target=like.target,
            inputs=reads,
            outputs=outputs,
            backward=backward,
            kernel=like.kernel,
            work=like.work,
            flops=like.flops,
            scratch_bytes=total(
                like.scratch_bytes, self.precautions[node].scratch_bytes if node in self.precautions else 0
            ),
            pin=like.pin,
            widens=like.widens,
            group=like.group,
            call=origin.call,
            checkpoint=checkpoint_of(node),
            source=origin.source,
            aligned_inputs=self._aligned_inputs(node) if like.is_cuda and like.kernel is Kernel.FUSED else (),
            arguments=like.arguments,
        )
        self.ops.append(op)
        self.op_nodes.append(node)
        for route in routes:
            self._add_route(route, op)

    def _facts_of_call(self, node: fx.Node, is_users_mask: bool) -> _CallFacts:
        if name_of_node(node) in ops.aten.CONCATENATIONS:  # how Inductor runs one depends on its readers as well
            return self._describe_call(node, is_users_mask)
        key, symbols = self._known.signatures.of_call(node)
        if (first := self._known.calls.get((key, is_users_mask))) is None:
            first = self._known.calls[key, is_users_mask] = self._describe_call(node, is_users_mask), symbols
        like, first_symbols = first
        if symbols == first_symbols:
            return like
        names = dict(zip(first_symbols, symbols, strict=True))
        flops, scratch_bytes, arguments = renamed((like.flops, like.scratch_bytes, like.arguments), names)
        return like._replace(flops=flops, scratch_bytes=scratch_bytes, arguments=arguments)

    def _describe_call(self, node: fx.Node, is_users_mask: bool) -> _CallFacts:
        call = call_of(node)
        facts = ops.facts_of(call.op, self._options.structure.transport)
        pin = pin_of(node, call, facts, is_users_mask)
        if facts.transport and name_of_node(node).startswith("_c10d") and not _is_awaited(node):
            pin = pin or Pin.EFFECT
        is_cuda = any_on_cuda(call.results)
        kernel = self._kernel(node, call, is_cuda)
        return _CallFacts(
            target=ops.name_of(call.op),
            kernel=kernel,
            work=facts.work if call.results else Work.ELEMENTWISE,
            flops=product(*map(size_of, ops.flop_factors(call, facts.work))),
            scratch_bytes=size_of(ops.scratch_bytes(call, facts, is_cuda, is_generated=kernel is not Kernel.EXTERN)),
            pin=pin,
            widens=_widens(node, call.results),
            group=group_name_of_node(node) if facts.transport else "",
            arguments=constant_arguments(node),
            is_cuda=is_cuda,
            is_built_in=ops.is_built_in(kernel_op(node)),
            has_results=not is_mutating(node.target) and node.meta.get(FAKE_VALUE) is not None,
        )

    def _kernel(self, node: fx.Node, call: ops.OpCall, is_cuda: bool) -> Kernel:
        if not call.results and not binds_sizes(node):
            return Kernel.EXTERN if name_of_node(node) in ops.aten.ASSERTIONS else Kernel.FUSED
        if self._options.compiler is not Compiler.INDUCTOR:
            return Kernel.EXTERN
        if is_cuda and name_of_node(node) in ops.aten.CONCATENATIONS and not self._is_inlined_cat(node):
            return Kernel.REALIZED
        return Kernel.FUSED if name_of_node(node) == "aten::copy_" else ops.kernel_of(node.target, is_cuda)

    def _is_inlined_cat(self, node: fx.Node) -> bool:
        """Inductor inlines a concatenation only between fused work and pointwise readers."""
        sources = [self.value_nodes[value] for source in node.all_input_nodes for value in self.reads[source]]
        follows_fused = any(source.op == "call_function" and is_pointwise(source) for source in sources)
        is_cat = name_of_node(node) == "aten::cat" and len(node.all_input_nodes) <= _MOST_INLINED_PARTS
        return is_cat and follows_fused and all(map(is_pointwise, readers_of(node)))

    def _aligned_inputs(self, node: fx.Node) -> tuple[int, ...]:
        """The values that a fused node reads only at the offset that it writes."""
        if not is_pointwise(node):
            return ()
        ways = [(value, source) for source in node.all_input_nodes for value in self.reads[source]]
        askew = {value for value, view in ways if not self._are_aligned([node, view, self.value_nodes[value]])}
        return tuple(dict.fromkeys(value for value, _ in ways if value not in askew))

    def _are_aligned(self, nodes: Sequence[fx.Node]) -> bool:
        key = tuple(map(self._known.signatures.of_layout, nodes))
        if key not in self._known.alignments:
            self._known.alignments[key] = all_contiguous_alike(nodes)
        return self._known.alignments[key]

    def _add_precautions(self, node: fx.Node, precautions: ReplayNeeds | None) -> tuple[int, ...]:
        """What a replay of an unknown operator takes from forward counts as state, which is copied if it is read."""
        if precautions is None:
            return ()
        self.precautions[node] = precautions
        self.values.append(Value(f"{node.name}_replay_state", precautions.saved_bytes, "object", (), Owner.STATE))
        self.value_nodes.append(node)
        return (len(self.values) - 1,)

    def _add_route(self, result: fx.Node, maker: Op) -> None:
        """Pins one result of an op whose others may be replayed. Taking it from the tuple becomes an op of its own."""
        (computed,) = self.reads[result]
        self.values[computed] = dataclasses.replace(self.values[computed], name=f"{result.name}_computed")
        self.value_nodes[computed] = result.all_input_nodes[0]
        pick = Op(result.name, maker.target, (computed,), (self.add_value(result),), kernel=Kernel.FUSED, pin=Pin.ROUTE)
        self.ops.append(dataclasses.replace(pick, call=maker.call, checkpoint=maker.checkpoint, source=maker.source))
        self.op_nodes.append(result)

    def _add_results(self, node: fx.Node, value: Any) -> list[int]:
        if (parts := elements(value)) is None:
            return [self.add_value(node)]
        self.reads[node] = ()
        results = []
        for key, element in parts:
            if picks := picks_of(node, key):
                results += self._add_results(picks[0], element)
                for twin in picks[1:]:
                    twin.replace_all_uses_with(picks[0])
                    self.reads[twin] = ()
            else:
                results += [self.add_value(node, tensor=unread) for unread in ops.tensors_in([element])]
        return results

    def _add_wait(self, node: fx.Node, backward: bool) -> None:
        """A wait belongs to its collective. If other ops run in between, an op here holds the buffers until then."""
        source = node.all_input_nodes[0]
        launch = source.all_input_nodes[0] if source.target is operator.getitem else source
        if (
            name_of_node(launch) not in ("", ops.WAIT)
            and ops.transport_of(launch.target) is ops.TransportKind.COLLECTIVE
        ):
            self.waits.setdefault(source, node)
        if not self.op_nodes or self.op_nodes[-1] is not launch:
            sent = (value for sender in launch.all_input_nodes for value in self.reads[sender] if source in self.waits)
            held = tuple(dict.fromkeys([*self.reads[source], *sent]))
            self.ops.append(Op(node.name, ops.WAIT, held, (), backward, pin=Pin.EFFECT, call=self._latest.call))
            self.op_nodes.append(node)

    def _locate(self, node: fx.Node) -> Origin:
        """A node that a rewrite left with no origin takes that of the nearest reader with one, or of the last op."""
        reader = node
        for _ in range(8):
            if origin := self._origins.of(reader):
                self._latest = origin
                break
            reader = next(iter(reader.users), reader)
        return self._latest


def _is_awaited(node: fx.Node) -> bool:
    results = [user for user in node.users if user.target is operator.getitem] or [node]
    return all(any(name_of_node(user) == ops.WAIT for user in result.users) for result in results)


def _widens(node: fx.Node, results: Sequence[torch.Tensor]) -> bool:
    if name_of_node(node) not in ("prims::convert_element_type", "aten::_to_copy"):
        return False
    source = tensors(node.args[0])[0]
    return source.is_floating_point() and results[0].element_size() > source.element_size()
