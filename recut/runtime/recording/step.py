"""A recorded step as the planner's graph, and a plan for that graph as what each block is to do."""

from __future__ import annotations

import bisect
import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from recut.compat.autograd import nodes_since, sequence_number
from recut.compat.tensors import local_tensors
from recut.ir.graph import GATHERED, Graph, Op, Owner, RecordedBlock, Value, Work
from recut.ir.plan import Plan, Schedule
from recut.options import CAPTURE, Options
from recut.passes.rewrites.expose_sizes import Sizes
from recut.runtime.capture.call import Offloaded
from recut.runtime.capture.graph import BlockGraph
from recut.runtime.controller.meter import OutsideMemory
from recut.runtime.deferred.heads import Heads
from recut.runtime.deferred.running import LOOP_TARGETS
from recut.runtime.recording.backward import SHARDED_COPIES, RecordedBackward, sharding_bytes
from recut.runtime.recording.deliveries import Delivered, Place
from recut.runtime.recording.largest import with_more_tokens
from recut.runtime.recording.nodes import BackwardMeter, Edge, NodeRecord, PeakEstimate, edge_to
from recut.runtime.recording.recorder import BlockRecord, ForwardRecorder
from recut.runtime.recording.splice import BlockShare, Spliced, shares_of, splice
from recut.runtime.recording.tables import GraphTables, routed_size, rows_symbol, symbols_of
from recut.runtime.replay.recorded_results import ResultKey
from recut.save_methods import SAVE_METHODS
from recut.save_methods.base import SaveMethod
from recut.save_methods.offload import Offload


@dataclass(frozen=True)
class BlockPlan:
    """What one call of a block does, if it is not captured."""

    is_wrapped: bool = True
    kept: Mapping[ResultKey, SaveMethod | None] = field(default_factory=dict)
    repeats_collectives: bool = True
    offloaded_inputs: frozenset[int] | None = None  # by position; with no plan, all that the host has room for


class CapturedPlan(NamedTuple):
    """What one call of a captured block does."""

    graph: BlockGraph
    schedule: Schedule
    offloaded: Offloaded
    sizes: Sizes  # those that it is planned for
    given_bytes: int


class StepGraph(NamedTuple):
    """A recorded step, as the planner takes it."""

    graph: Graph
    sizes: dict[str, int]  # the rows of each delivery that was larger than `imbalance` allows for
    spliced: dict[int, Spliced]  # the captured blocks, by position


class RecordedStep:
    """One forward of `model`, which is `root` or a part of it, and what is known so far of its backward."""

    def __init__(
        self,
        recorder: ForwardRecorder,
        root: nn.Module,
        model: nn.Module,
        outputs: Sequence[Tensor],
        heads: Sequence[Heads],
    ) -> None:
        self.recorder = recorder
        self.scale = 1.0  # how many times as many tokens the largest input has
        self.heads = [logits.record for own in heads for logits in own.logits]
        self._declined = tuple(line for own in heads for line in own.declined)
        self._declined += tuple((CAPTURE, *pair) for pair in recorder.uncaptured)
        self.outside = PeakEstimate()  # for a part of the root: what the rest of the step takes
        self.after_return = OutsideMemory()  # under a share: what other code was measured to add before backward
        self.has_backward = False
        roots = [
            out for out in outputs if out.grad_fn is not None and sequence_number(out.grad_fn) >= recorder.first_node
        ]
        nodes = nodes_since(roots, recorder.first_node)
        recorder.note_saves(nodes)
        # An output from which a scalar is computed, as logits give the loss, gets its gradient from that.
        scalars = [root for root in roots if not root.dim()]
        behind_scalars = set(nodes_since(scalars, recorder.first_node))
        seeded = [*scalars, *(out for out in roots if out.grad_fn not in behind_scalars)]
        self._roots = [edge_to(out.grad_fn, out.output_nr) for out in seeded]
        self._scalar_count = len(scalars)
        self._nodes, self._meter = list(map(NodeRecord.of, nodes)), BackwardMeter(nodes, recorder.is_sharded)
        tables = recorder.tables
        self._returned = {
            value for out in outputs for value in map(tables.find, local_tensors(out)) if value is not None
        }
        self._alive, self._at_return = set(tables.live.values()), frozenset(tables.live.values())
        tables.release_inputs()
        weights, own = [weight for weight in root.parameters() if weight.requires_grad], set(model.parameters())
        self._shard = _shard_of(root, recorder.unsharded) if recorder.is_sharded else 1.0
        self._other_gradient_bytes = sum(weight.nbytes for weight in weights if weight not in own)
        self._weight_bytes = recorder.gathered_bytes(root.parameters())

    def assume_sharding(self, gathered_bytes: Mapping[str, int], shard: float) -> None:
        """Counts the step as if FSDP gathered these weights, by path, and left a rank this share of each gradient."""
        self.recorder.is_sharded, self._shard = bool(gathered_bytes), shard
        self._weight_bytes = sum(gathered_bytes.values())
        for block in self.recorder.blocks:
            prefix = f"{block.region.name}."
            block.weight_bytes = sum(size for path, size in gathered_bytes.items() if path.startswith(prefix))

    @property
    def _root_weight_bytes(self) -> int:
        in_blocks = sum({block.region.name: block.weight_bytes for block in self.recorder.blocks}.values())
        return max(0, self._weight_bytes - in_blocks) if in_blocks else 0

    def backward_began(self) -> None:
        """Notes which of forward's results the caller still holds."""
        self.has_backward = True
        self._alive.intersection_update(self.recorder.tables.live.values())

    @property
    def knowledge(self) -> object:
        """A value that changes whenever more is learned of the step. A loss may come after the model has returned."""
        tiled = [len(head.runs) for head in self.heads]
        return self.has_backward, len(self._meter.costs), self.outside, self.after_return.bounds, tiled

    def graph(self, options: Options, is_lower_bound: bool = False, as_recorded: bool = False) -> StepGraph:
        """With `is_lower_bound`, all that is only estimated is left out. `as_recorded` is the step as it ran.

        Routed bytes follow `imbalance`, for which a budget must leave room. FLOPs stay as they were recorded. With
        `accumulate`, each weight's gradient is resident, and is added to as soon as autograd has it.
        """
        recorder, tables = self.recorder, self.recorder.tables.copy()
        deliveries, count = recorder.deliveries.all, len(tables.ops)
        outputs, held = self._outputs_and_held(tables, is_lower_bound)
        if is_lower_bound:
            _forget_late_frees(tables)
        builder = RecordedBackward(recorder, tables, self._meter.costs, is_lower_bound)
        others = self._add_backward(builder, tables, held, options.accumulate, is_lower_bound)
        captured = {at: block.captured for at, block in enumerate(recorder.blocks) if block.captured is not None}
        others += [value for at in captured if at not in builder.captured_ops for value in recorder.blocks[at].saves]
        values, ops = _with_routed_sizes(tables, deliveries)
        if is_lower_bound and not self.has_backward:
            ops = [op if op.backward else dataclasses.replace(op, scratch_bytes=0) for op in ops]
        graph = Graph(
            values=tuple(values),
            ops=tuple(ops),
            outputs=tuple(sorted(outputs)),
            gradients=(*(builder.unreduced() if options.accumulate else builder.gradients.values()), *others),
            calls=tuple(tables.calls),
            symbols=symbols_of(deliveries),
            device=recorder.device,
            caching_allocator=recorder.is_cuda,
            splits_runs=recorder.is_cuda,
            applied=tuple(line for head in self.heads for line in head.applied()),
            declined=(*self._declined, *(line for head in self.heads for line in head.declined)),
            blocks=tuple(
                _block_of(block, ops[:count], held[at], at in builder.unreached, builder.captured_ops.get(at))
                for at, block in enumerate(recorder.blocks)
            ),
        )
        over = (pair for pair in enumerate(deliveries) if pair[1].rows > options.imbalance * pair[1].balanced_rows)
        sizes = {rows_symbol(at): delivery.rows for at, delivery in over}
        scale = 1.0 if is_lower_bound or as_recorded else self.scale
        if scale > 1:
            graph = with_more_tokens(graph, scale, [*builder.gradients.values(), *others])
        reached = () if as_recorded else sorted(builder.captured_ops)
        runs = {
            at: (captured[at].graph, captured[at].sizes if is_lower_bound else captured[at].assumed) for at in reached
        }
        graph, spliced = splice(graph, runs, scale)
        return StepGraph(graph, sizes, spliced)

    def _add_backward(
        self,
        builder: RecordedBackward,
        tables: GraphTables,
        held: Mapping[int, Sequence[int]],
        accumulates: bool,
        is_lower_bound: bool,
    ) -> list[int]:
        """Adds all that follows forward's return. Gives the values that last to the end, besides the gradients."""
        after = self.after_return.bounds
        after_bytes = after.least_bytes if is_lower_bound else after.most_bytes
        if after_bytes or not is_lower_bound:  # what the caller drops before backward has still lived until here
            tables.add_op("return", sorted(self._at_return - self._alive), scratch_bytes=after_bytes)
        other_bytes = 0 if accumulates else self._other_gradient_bytes
        others = [tables.add_bytes(other_bytes)] if other_bytes else []
        outside_bytes = self.outside.least_bytes if is_lower_bound else self.outside.likely_bytes
        if outside_bytes or others:
            builder.add_op("outside", (), others, scratch_bytes=max(0, outside_bytes - other_bytes))
        others += [] if is_lower_bound else self._add_late_losses(builder, tables, accumulates)
        builder.seed(self._used_roots(is_lower_bound))
        builder.run(self._nodes, held, self._at_return, self._shard)
        if sharding := sharding_bytes(self.recorder.blocks) + self._root_weight_bytes:
            others.append(tables.add_bytes(sharding // SHARDED_COPIES if is_lower_bound else sharding, Owner.TANGENT))
            tables.values[-1] = dataclasses.replace(tables.values[-1], name=GATHERED)
        if not is_lower_bound:  # `backward()` holds a loss's own gradient until it returns
            others += [tables.add_bytes(root.bytes, Owner.TANGENT) for root in self._roots[: self._scalar_count]]
        return others

    def _add_late_losses(self, builder: RecordedBackward, tables: GraphTables, accumulates: bool) -> list[int]:
        """One op for the tiled losses that the caller ran, which nothing recorded. Returns their weights' gradients."""
        if not (runs := [run for head in self.heads for run in head.runs if run.is_late]):
            return []
        gradient_bytes = 0 if accumulates else sum(run.gradient_bytes for run in runs)
        peak_bytes = sum(run.operand_bytes + run.chain.made_bytes for run in runs)
        peak_bytes += max(run.chain.tile_bytes for run in runs)
        gradients = [tables.add_bytes(gradient_bytes)]
        builder.add_op(LOOP_TARGETS[0], (), gradients, scratch_bytes=max(0, peak_bytes - gradient_bytes))
        return gradients

    def _used_roots(self, is_lower_bound: bool) -> list[Edge]:
        """The outputs that get a gradient. Beside a loss there may be some that get none, such as a cache."""
        losses, others = self._roots[: self._scalar_count], self._roots[self._scalar_count :]
        if self.has_backward and losses:
            return [*losses, *(root for root in others if root.node not in self._meter.idle)]
        return losses if losses and is_lower_bound else self._roots

    def _outputs_and_held(self, tables: GraphTables, is_lower_bound: bool) -> tuple[set[int], dict[int, list[int]]]:
        """The step's outputs, and each block's tensors that are held outside autograd."""
        recorder = self.recorder
        made = {value: at for at, op in enumerate(tables.ops) for value in op.outputs}
        saved = {value for values in recorder.node_saves.values() for value in values}
        saved.update(value for block in recorder.blocks for value in block.inputs)
        returned = set() if is_lower_bound and not self.has_backward else self._returned
        outputs, held = self._alive.intersection(returned, made), defaultdict(list)
        starts = [block.start for block in recorder.blocks]
        for value in sorted(self._alive.intersection(made) - self._returned):
            at = bisect.bisect_right(starts, made[value]) - 1
            if at >= 0 and made[value] < recorder.blocks[at].stop and value not in recorder.blocks[at].escaping:
                held[at].append(value)
            elif value not in saved:
                outputs.add(value)
        return outputs, held

    def block_plans(self, step: StepGraph, plan: Plan) -> dict[Place, BlockPlan | CapturedPlan]:
        """What each of the budget's blocks must do to follow a plan."""
        schedule, plans = plan.schedule, dict[Place, BlockPlan | CapturedPlan]()
        graph = step.graph.with_alternatives(schedule.alternatives)
        ops, shares = graph.ops, shares_of(step.graph, schedule, step.spliced)
        saves, replayed, methods = set(schedule.saves), set(schedule.steps), dict(schedule.stored)
        for at, (block, placed) in enumerate(zip(self.recorder.blocks, graph.blocks or (), strict=True)):
            offloaded = frozenset(
                index for index, value in block.offloadable.items() if methods.get(value) == Offload.name
            )
            if block.captured is not None:
                run, share = block.captured, shares.get(at, BlockShare(block.captured.schedule, frozenset()))
                plans[block.place] = CapturedPlan(
                    run.graph, share.schedule, Offloaded(offloaded, share.offloaded), run.assumed, run.given_bytes
                )
            if block.region.selection is None:
                continue
            kept = {}
            for index, key in ((at + placed.start - block.start, key) for at, key in block.keys.items()):
                if index not in replayed and not saves.isdisjoint(ops[index].outputs):
                    name = methods.get(ops[index].outputs[0])
                    kept[key] = None if name is None else SAVE_METHODS[name]
            repeats = any(
                ops[index].work is Work.TRANSPORT for index in replayed.intersection(range(placed.start, placed.stop))
            )
            plans[block.place] = BlockPlan(at in schedule.wrapped, kept, repeats, offloaded)
        return plans


def _with_routed_sizes(tables: GraphTables, deliveries: Sequence[Delivered]) -> tuple[list[Value], list[Op]]:
    """The values and ops, with each size that follows a delivery as an expression in that delivery's rows."""
    routed, ops = tables.routed, []
    values = [
        dataclasses.replace(value, bytes=routed_size(value.bytes, deliveries, routed[at])) if at in routed else value
        for at, value in enumerate(tables.values)
    ]
    for op in tables.ops:
        delivery = next((routed[value] for value in op.outputs if value in routed), None)
        ops.append(dataclasses.replace(op, scratch_bytes=routed_size(op.scratch_bytes, deliveries, delivery)))
    return values, ops


def _forget_late_frees(tables: GraphTables) -> None:
    """A process group's own thread lets go of a collective's tensors, so how long they lived was a matter of chance."""
    sent = {value for op in tables.ops if op.work is Work.TRANSPORT for value in (*op.inputs, *op.outputs)}
    for at, op in enumerate(tables.ops):
        if op.target == "free":
            tables.ops[at] = dataclasses.replace(op, inputs=tuple(value for value in op.inputs if value not in sent))


def _block_of(
    block: BlockRecord, ops: Sequence[Op], held: Sequence[int], is_unreached: bool, captured_op: int | None
) -> RecordedBlock:
    """The graph does not show how long the saves of a block with no backward live, so that block keeps its wrapper."""
    own = {value for op in ops[block.start : block.stop] for value in op.outputs}
    keepable = [value for index in block.keys for value in ops[index].outputs]
    if not block.is_indivisible:
        keepable += [value for op in ops[block.start : block.stop] if op.work is Work.TRANSPORT for value in op.outputs]
    by_policy = block.region.selection is None
    must_wrap = (by_policy or is_unreached) and block.captured is None
    return RecordedBlock(
        path=block.region.name,
        start=block.start,
        stop=block.stop,
        replay_stop=block.replay_stop,
        saves=tuple(sorted(own.intersection(block.saves))),
        keepable=() if must_wrap else tuple(keepable),
        held=tuple(held),
        is_compiled=block.captured is not None,
        backward=(0, 0) if captured_op is None else (captured_op, captured_op + 1),
        must_wrap=must_wrap,
        may_chain=block.may_chain and (block.region.chained or not by_policy),
        must_chain=by_policy and block.region.chained,
        inputs=tuple(block.offloadable.values()),
    )


def _shard_of(model: nn.Module, unsharded: Collection[Tensor]) -> float:
    """The share of a model's weights that this rank holds. A weight that is gathered at present does not count."""
    sharded = [weight for weight in model.parameters() if type(weight.data) is not Tensor or weight in unsharded]
    local = sum(part.numel() for weight in sharded for part in local_tensors(weight))
    return local / sum(weight.numel() for weight in sharded) if sharded else 1.0
