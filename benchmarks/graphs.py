"""Small graphs built by hand or at random, for the planner's benchmarks and tests."""

from __future__ import annotations

import random
from collections.abc import Sequence

from recut.ir.graph import Graph, Kernel, ModuleCall, Op, Owner, Pin, Value, Work

UNIT = 1 << 20


class Builder:
    """Takes forward ops, and derives a backward in which each op's gradient reads what that op `needs`."""

    def __init__(self) -> None:
        self.values = [Value("x", UNIT, owner=Owner.INPUT)]
        self.ops: list[Op] = []
        self.calls: list[ModuleCall] = []
        self._needs: list[tuple[int, ...]] = []

    def block(self, path: str) -> None:
        """Puts the ops that follow in a new module call."""
        self.calls.append(ModuleCall(path, "Block"))

    def op(self, inputs: Sequence[int], size: int = UNIT, needs: Sequence[int] | None = None, **fields: object) -> int:
        """Adds an op, by default a matmul whose gradient reads its inputs. In `needs`, -1 is its own result."""
        result = self._value(size)
        fields = {"work": Work.MATMUL, "flops": 10**8, "call": len(self.calls) - 1, **fields}
        self.ops.append(Op(f"op{result}", "op", tuple(inputs), (result,), **fields))
        self._needs.append(tuple(result if value < 0 else value for value in (inputs if needs is None else needs)))
        return result

    def _value(self, size: int, owner: Owner = Owner.STEP) -> int:
        self.values.append(Value(f"v{len(self.values)}", size, owner=owner))
        return len(self.values) - 1

    def finish(self) -> Graph:
        """Ends forward with a scalar loss over whatever nothing has read."""
        read = {value for op in self.ops for value in op.inputs}
        loss = self.op([op.outputs[0] for op in self.ops if op.outputs[0] not in read], 4, needs=(), flops=0)
        arriving = {loss: [self._value(4, Owner.TANGENT)]}
        backward = []
        for op, needs in zip(reversed(self.ops), reversed(self._needs), strict=True):
            gradients = tuple(self._value(self.values[value].bytes) for value in op.inputs)
            reads = tuple(dict.fromkeys([*arriving[op.outputs[0]], *needs]))
            backward.append(Op(f"{op.name}_grad", "grad", reads, gradients, True, work=Work.MATMUL, flops=op.flops))
            for value, gradient in zip(op.inputs, gradients, strict=True):
                arriving.setdefault(value, []).append(gradient)
        return Graph(tuple(self.values), (*self.ops, *backward), (loss,), tuple(arriving[0]), tuple(self.calls))


def random_graph(seed: int, ops: int, pins: bool = True) -> Graph:
    """A chain with skips, uneven sizes and costs, some fused ops and perhaps some routes."""
    draw, builder = random.Random(seed), Builder()
    for last in range(ops):
        inputs = sorted({last, *([draw.randint(max(0, last - 4), last)] if draw.random() < 0.4 else [])})
        fields: dict[str, object] = {"flops": draw.randint(1, 20) * 10**7}
        if draw.random() < 0.3:
            fields = {"work": Work.ELEMENTWISE, "kernel": Kernel.FUSED, "flops": draw.randint(1, 20) * 10**5}
        if pins and draw.random() < 0.1:
            fields["pin"] = Pin.ROUTE
        builder.op(inputs, draw.choice([1, 1, 2, 3, 4]) * UNIT, draw.choice([inputs, inputs, [-1], []]), **fields)
    return builder.finish()


def residual_stack(blocks: int, named: bool = True, transport: bool = False, skips: bool = False) -> Graph:
    """Blocks that widen, narrow and add. With `skips`, the second half also reads the first, as a U-Net does."""
    builder, stream = Builder(), [0]
    for index in range(blocks):
        if named:
            builder.block(f"blocks.{index}")
        rows = stream[-1]
        if transport:
            rows = builder.op([rows], 4 * UNIT, needs=(), work=Work.TRANSPORT, group="0")
        narrow = builder.op([builder.op([builder.op([rows], 4 * UNIT)], 4 * UNIT)])
        added = [stream[-1], narrow, *([stream[blocks - index]] if skips and 2 * index > blocks else [])]
        stream.append(builder.op(added, needs=(), work=Work.ELEMENTWISE, kernel=Kernel.FUSED, flops=10**5))
    builder.calls.append(ModuleCall("loss", "torch.nn.modules.loss.MSELoss"))
    return builder.finish()
