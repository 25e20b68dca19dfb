"""Turns a share of the device into a budget in bytes, and again whenever what is resident changes."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recut.distributed.agreement import own_rank
from recut.errors import BudgetError, OptionError, show_bytes
from recut.ir.graph import PRODUCTS, Graph
from recut.ir.plan import Plan
from recut.ir.sizes import evaluate
from recut.options import DeviceShare, Options
from recut.runtime.residents import find_optimizers, measure_residents, storage_bytes_on

_STEPS = 200  # a budget is a whole number of these parts of the device, so that small changes leave it alone
_WORTH_RAISING = 10  # such parts
_REMEMBERED = 16  # calls, whose least room is the budget
_SEARCHES = 2  # calls at which optimizers are looked for


class DeviceBudget:
    """The budget of one model or graph whose options give a share of the device."""

    def __init__(self, options: Options) -> None:
        assert isinstance(options.budget, DeviceShare)
        self._options, self._share = options, options.budget
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._searches = 0
        self._first_bytes = 0  # what was resident, but for gradients, at the first call that found no optimizer
        self._rooms: deque[int] = deque(maxlen=_REMEMBERED)
        self._account = ""  # how the budget came about, for messages
        self._has_announced = False
        self.bytes = 0
        self.accumulates = options.accumulate  # a call has found gradients there already, so later ones may too

    def update(self, tensors: Sequence[Tensor]) -> int:
        """The budget for a call, given the model's tensors and the inputs. No other forward may be in flight."""
        weights = [it for it in tensors if isinstance(it, nn.Parameter)]
        device = next((it.device for it in (*weights, *tensors) if not it.is_cpu), torch.device("cpu"))
        if any(it.is_cuda and it.device != device for it in weights):
            raise OptionError(
                f'budget="{self._share}" is a share of one device, but the model is on several. Give it in bytes.'
            )
        size = self._device_bytes(device)
        found = measure_residents(device, tensors, optimizers := self._optimizers_of(weights))
        if not optimizers:  # what has been added since the first call is taken for the state that was expected
            self._first_bytes = self._first_bytes or found.tensors - found.gradients
            added = max(0, found.tensors - found.gradients - self._first_bytes)
            found = found._replace(coming_state=max(0, found.coming_state - added))
        self.accumulates |= found.gradients > 0
        trained = storage_bytes_on(device, (it for it in weights if it.requires_grad))
        coming = found.coming_state + (max(0, trained - found.gradients) if self.accumulates else 0)
        percent = self._share.percent_of(device.type)
        part = max(1, size // _STEPS)
        self._rooms.append((int(size * percent / 100) - found.tensors - coming - found.outside) // part * part)
        room = max(1, min(self._rooms))
        if not self.bytes <= room < self.bytes + _WORTH_RAISING * part or not self.bytes:
            self.bytes = room
            held = {"resident": found.tensors, "to come": coming, "outside this process's tensors": found.outside}
            parts = ", ".join(f"{show_bytes(count)} {what}" for what, count in held.items() if count)
            self._account = f"{percent:g}% of {show_bytes(size)}, less {parts or 'nothing'}"
        return self.bytes

    def _device_bytes(self, device: torch.device) -> int:
        if self._options.device_memory is not None:
            return self._options.device_memory
        if device.type != "cuda":
            raise OptionError(
                f'budget="{self._share}" is a share of the device, and recut cannot ask a {device.type} for its size. '
                'Add device_memory="16GiB", or give the budget in bytes.'
            )
        return torch.cuda.mem_get_info(device)[1]

    def _optimizers_of(self, weights: Sequence[Tensor]) -> list[torch.optim.Optimizer]:
        alive = [it for reference in self._optimizers if (it := reference()) is not None]
        if len(alive) < len(self._optimizers) or (not alive and self._searches < _SEARCHES):
            alive, self._searches = find_optimizers(weights), self._searches + 1
            self._optimizers = list(map(weakref.ref, alive))
        return alive

    def explain(self, error: BudgetError) -> BudgetError:
        """A refusal, with where its budget came from."""
        advice = "Weights, gradients and optimizer state shrink only with sharding, LoRA or a smaller optimizer."
        lines = [*str(error).partition("\nThe budget is ")[:1], f"The budget is {self._account}. {advice}"]
        return BudgetError("\n".join(lines), error.minimum_bytes)

    def announce(self, graph: Graph, plan: Plan) -> None:
        """Says on rank 0, once, what was chosen and what it costs."""
        if not self._has_announced and own_rank() == 0:
            sizes, names = dict(plan.sizes), sorted({name for name, _, _ in plan.rewrites})
            share = plan.replay_flops / max(
                1, sum(evaluate(op.flops, sizes) for op in graph.ops if op.work in PRODUCTS)
            )
            print(
                f"recut: a step may take {show_bytes(self.bytes)} ({self._account}). Its predicted peak is "
                f"{show_bytes(plan.peak_bytes)}{', with ' if names else ''}{' and '.join(names)}; it repeats "
                f"{share:.0%} of its FLOPs and {plan.replayed_transport} collectives.",
                file=sys.stderr,
            )
        self._has_announced = True
