"""What has been learned from the calls of one input signature, and whether a later call still fits their plan."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from recut.distributed.imbalance import warn_over_budget
from recut.quantities import show_bytes
from recut.runtime.controller.meter import Measured
from recut.runtime.recording.call import BudgetedCall
from recut.runtime.recording.captured import Leeway
from recut.runtime.recording.deliveries import Place
from recut.runtime.recording.signature import InputSignature
from recut.runtime.recording.step_planner import StepPlan, StepPlanner

_MOST_GROWTH = 4  # a plan with room to spare serves inputs up to twice as large as its own
_PEAK_PER_SAVE = 2  # what forward saves a byte more of is taken to grow by this many at the peak, with its gradient
_CAPTURED = ("", -1)  # the place to which the growth of captured blocks is put down


class KnownInputs:
    """The planner of a recorded call, and the sizes by which a later call is seen to have outgrown it."""

    def __init__(self, inputs: InputSignature, planner: StepPlanner, recorded: BudgetedCall) -> None:
        self.inputs, self.planner = inputs, planner
        self.is_outgrown = False  # the next such call is recorded again
        self._input_elements, self._saved_bytes = recorded.input_elements, recorded.saved_bytes
        self._most_saved_bytes: Counter[Place] = Counter()  # in any call with these inputs

    def replace(self, outgrown: KnownInputs) -> None:
        """Leaves room for the most that the calls of an earlier record saved."""
        self._most_saved_bytes |= outgrown._most_saved_bytes
        self.planner.allow(reserved_bytes=self._growth_bytes(self._most_saved_bytes))

    def serves(self, inputs: InputSignature) -> bool:
        """Whether a call needs no record of its own. Smaller inputs do, if larger ones were refused or unmeasured."""
        planner = self.planner
        if self.is_outgrown or (growth := self.inputs.growth(inputs)) > _MOST_GROWTH:
            return False
        if growth == 1 and (self.inputs == inputs or planner.awaits_backward()):
            return True
        return not planner.is_waiting and isinstance(planned := planner.plan(), StepPlan) and growth <= planned.slack

    def outside_bytes(self, inputs: InputSignature) -> int:
        """The most that code outside the model should take for other inputs, from what it took for these."""
        return math.ceil(self.inputs.growth(inputs) * self.planner.recorded.after_return.bounds.most_bytes)

    def leeway(self, inputs: InputSignature, planned: StepPlan, budget: int) -> Leeway:
        """How far the captured blocks of a call may be from their plan."""
        scale, growth = self.inputs.scale, self.inputs.growth(inputs)
        return Leeway(scale * growth, scale * planned.slack, max(0, budget - int(planned.plan.peak_bytes * growth)))

    def compare(self, inputs: InputSignature, planned: StepPlan, call: BudgetedCall, excess: str | None) -> None:
        """Warns if a forward has outgrown its plan, and has the next recorded. `excess` is a cause found elsewhere."""
        growth, captured, saved_bytes = self.inputs.growth(inputs), call.captured, call.saved_bytes
        scale, budget, planned_bytes = self.inputs.scale * growth, planned.plan.budget_bytes, planned.plan.peak_bytes
        peak_bytes = max(int(planned_bytes * growth), planned_bytes + call.head_growth_bytes)
        peak_bytes += self._growth_bytes(saved_bytes, scale) + captured.growth_bytes - captured.relief_bytes
        if captured.is_short:
            self.planner.allow(reserved_bytes=max(self.planner.allowances.reserved_bytes, captured.growth_bytes))
        saved_bytes[_CAPTURED] = captured.growth_bytes
        if growth == 1:
            self._most_saved_bytes |= saved_bytes
        given, recorded = call.input_elements, self._input_elements
        grown = [name for name, count in given.items() if 0 < math.ceil(scale * recorded[name]) < count]
        causes = [
            f"{name} was given more than in the call that was planned: {given[name]} values, not {recorded[name]}."
            for name in grown[:1]
        ]
        causes += filter(None, [excess])
        if budget is not None and peak_bytes > max(budget, planned_bytes):
            causes.append(
                f"Its tensors are larger than those that were recorded, so it may peak at {show_bytes(peak_bytes)} of "
                f"a budget of {show_bytes(budget)}."
            )
        self.is_outgrown |= bool(causes)
        if causes and budget is not None:
            warn_over_budget(f"{' '.join(causes)} The next call plans again.")

    def _growth_bytes(self, saved_bytes: Mapping[Place, int], scale: float = 1.0) -> int:
        """How much higher than planned a forward that saved these bytes may peak. Routed rows have an allowance."""
        recorded, allowed = self.planner.recorded, dict.fromkeys(saved_bytes, 1.0)
        for delivery in recorded.recorder.deliveries.all:
            allowance = delivery.assumed_rows(self.planner.controller.options.imbalance) / max(1, delivery.rows)
            allowed[delivery.place] = max(allowed.get(delivery.place, 1.0), allowance)
        scale = max(scale, recorded.scale)
        grown = (size - scale * allowed[place] * self._saved_bytes[place] for place, size in saved_bytes.items())
        return _PEAK_PER_SAVE * int(sum(max(0, size) for size in grown))

    def learn(self, inputs: InputSignature, planned: StepPlan | None, measured: Measured) -> int | None:
        """Takes a step that was measured. Returns the peak that one of its calls should have had, if that is known."""
        planner, is_full_size = self.planner, self.inputs.shapes == inputs.shapes
        outside = planner.recorded.after_return
        before_bytes = outside.bounds.most_bytes
        outside.learn(measured.outside, is_full_size, planner.controller.tolerance_bytes)
        if planned is None:
            if planner.controller.options.dump is not None:
                planner.plan()
            return planner.recorded_peak(in_flight=measured.in_flight) if is_full_size else None
        grown_bytes = max(0, outside.bounds.most_bytes - before_bytes)
        is_foreseen = measured.in_flight <= planned.plan.in_flight
        return int(planned.plan.peak_bytes * self.inputs.growth(inputs)) + grown_bytes if is_foreseen else None
