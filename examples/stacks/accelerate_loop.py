"""A plain loop under Accelerate, with gradient accumulation and BF16: python -m examples.stacks.accelerate_loop"""

import torch
from accelerate import Accelerator
from torch import Tensor, nn

import recut
from examples.stacks.common import History, Prepare, compare, snapshot
from examples.stacks.fine_tuning import ACCUMULATION, LEARNING_RATE, build_loader, build_model, weights


def forward_and_backward(accelerator: Accelerator, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    loss = model(**batch).loss
    accelerator.backward(loss)
    return loss.detach()


def train(prepare: Prepare) -> History:
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=ACCUMULATION)
    model, history = prepare(build_model()), []
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    model, optimizer, loader = accelerator.prepare(model, optimizer, build_loader())
    for batch in loader:
        with accelerator.accumulate(model):
            loss = forward_and_backward(accelerator, model, batch)
            history.append({"loss": loss, **snapshot(model)})
            optimizer.step()
            optimizer.zero_grad()
    return [*history, weights(model)]


if __name__ == "__main__":
    compare(train, lambda model: recut.apply(model, budget="min"))
