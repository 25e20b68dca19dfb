"""Records a training step on fake tensors, with the code that `recut.apply` installs.

Each kind of block is traced once, with symbolic sizes, so a record at other sizes takes a fraction of a second.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from recut.compat.aliases import tree_leaves
from recut.compat.faking import FakeCopies
from recut.compat.meta import FAKE_VALUE
from recut.dumps.load import DumpError
from recut.ir.plan import Schedule
from recut.ir.sizes import evaluate
from recut.offline.fit.cards import Card
from recut.offline.trace import ModelStep, blaming, standing_in
from recut.ops import tensors_in
from recut.options import Options
from recut.passes.symbols import size_of
from recut.runtime.capture.call import CapturedCall, Halves, Offloaded
from recut.runtime.capture.graph import BlockGraph, ForwardResult
from recut.runtime.capture.schedules import BlockPlanner
from recut.runtime.recording.budget import StepBudget
from recut.runtime.recording.captured import CapturedBlocks, ChosenSchedule, Leeway
from recut.runtime.recording.nodes import BackwardMeter
from recut.runtime.recording.splice import CapturedRun
from recut.runtime.recording.step import CapturedPlan, RecordedStep
from recut.runtime.recording.step_planner import StepPlanner
from recut.runtime.setup.configure import configure_modules
from recut.runtime.setup.install import install, uninstall


class DryRun:
    """A model with fake weights on a card that need not be there. `options` have the budget "min"."""

    def __init__(self, model: nn.Module, options: Options, card: Card) -> None:
        self._model, self._options, self._card = model, options, card
        self._copies = FakeCopies(card.device)
        uninstall(model)
        install(configs := configure_modules(model, options))
        root = configs[model].root
        assert root is not None
        self._root, root.capture.graph_type = root, _DryBlockGraph
        self.reached: set[str] = set()  # the weights that have had a gradient
        self.has_loss = self.has_other_results = False

    @property
    def has_guessed(self) -> bool:
        """Whether the model's Python has read values that depend on its weights."""
        return self._copies.mode.has_guessed

    def record(self, step: ModelStep, budget_bytes: int | None) -> RecordedStep:
        """The first step of training under a budget. With none, it runs as under PyTorch's own checkpointing."""
        root = self._root
        options = self._options if budget_bytes is not None else dataclasses.replace(self._options, rewrites=())
        root.options, root.with_all_outputs = options, dataclasses.replace(options, outputs=None)
        root.budget = budget = _DryBudget(root.options, root.budget_blocks, budget_bytes)
        with self._calling(step) as call:
            result = call()
            roots = self._roots(result)
            if not self._options.outputs:  # as a trainer drops the logits
                del result
            torch.autograd.backward(roots, list(map(torch.ones_like, roots)))
            self.reached |= {path for path, weight in self._model.named_parameters() if weight.grad is not None}
            self._model.zero_grad()
        for run in (run for head in budget.recorded.heads for run in head.runs):
            run.flops = run.chain.whole_flops  # its loop did not run, and would have skipped no row
        return budget.recorded

    def inference_bytes(self, step: ModelStep) -> int:
        """The peak of a call with no gradients."""
        meter = BackwardMeter((), is_sharded=False)
        with self._calling(step) as call, torch.no_grad(), meter:
            call()
        return meter.peak_bytes

    def _roots(self, result: Any) -> list[Tensor]:
        """The loss, or else every result that needs a gradient."""
        results = [tensor for tensor in tensors_in(tree_leaves(result)) if tensor.requires_grad]
        loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
        losses = [loss] if isinstance(loss, Tensor) else [tensor for tensor in results if not tensor.dim()]
        if not results:
            raise DumpError("the model has no backward: none of its outputs needs a gradient.")
        self.has_loss, self.has_other_results = bool(losses), loss is not None and len(results) > 1
        return losses or results

    @contextlib.contextmanager
    def _calling(self, step: ModelStep) -> Iterator[Callable[[], Any]]:
        copies = self._copies
        with (
            blaming("cannot run the model on fake tensors", "It must run PyTorch's operators alone."),
            standing_in(self._card),
            copies.inside(self._model),
        ):
            args, kwargs = copies.of((step.args, dict(step.kwargs)))

            def call() -> Any:
                with step.casting(self._card.device):
                    return self._model(*args, **kwargs)

            with copies.mode.beneath_observers(), torch.enable_grad():
                yield call


class _DryBlockGraph(BlockGraph):
    """Makes a block's results and gradients, and runs nothing between. A record takes all the rest from the graph."""

    def run(
        self, schedule: Schedule, args: Sequence[Any], offloaded: Offloaded, on_refusal: Callable[[str], None]
    ) -> ForwardResult:
        symbols, count = self.graph.bind(1.0, dict(self.sizes_of(args))), self._output_count
        outputs = tree_leaves(self._joint.graph.output_node().args)

        def number(size: Any) -> int:
            return evaluate(size_of(size), symbols)

        def made(node: Any) -> Any:
            value = node.meta[FAKE_VALUE] if isinstance(node, fx.Node) else node
            if isinstance(value, Tensor):
                shape, strides = list(map(number, value.shape)), list(map(number, value.stride()))
                return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
            return number(value) if isinstance(value, torch.SymInt) else value

        def half(nodes: Sequence[Any]) -> Callable[[list[Any]], Sequence[Any]]:
            return lambda _: list(map(made, nodes))

        halves = Halves(count, (), 0, (), half(outputs[:count]), lambda _: half(outputs[count:]))
        results = CapturedCall(self._traced, halves, args, Offloaded(()), False, on_refusal).run(self._call)
        return ForwardResult(self._signature.users_results(results), {})


class _DryBudget(StepBudget):
    """Records one step, and leaves the planning to its caller."""

    recorded: RecordedStep

    def __init__(self, options: Options, blocks: dict[str, bool], budget_bytes: int | None) -> None:
        super().__init__(options, blocks, ())
        self._budget_bytes = budget_bytes

    def _captured_blocks(self, *_: Any) -> CapturedBlocks:
        kind = _StockBlocks if self._budget_bytes is None else CapturedBlocks
        return kind(self.controller.options.in_flight * len(self._blocks), self._budget_bytes, Leeway())

    def _backward_ended(self, step: StepPlanner, in_flight: int) -> None:
        self.recorded = step.recorded


class _StockBlocks(CapturedBlocks):
    """Each block saves only its inputs, and replays all of its forward before any of its backward."""

    def choose(self, planner: BlockPlanner, plan: CapturedPlan | None, args: Sequence[Any]) -> ChosenSchedule:
        graph = planner.graph
        schedule = Schedule((), tuple(range(len(graph.graph.ops))), fused=False)
        return ChosenSchedule(schedule, Offloaded(()), graph.sizes_of(args), None)

    def record(self, *call: Any) -> tuple[Sequence[Any], CapturedRun]:
        results, run = super().record(*call)
        return results, run._replace(copied_bytes=0)
