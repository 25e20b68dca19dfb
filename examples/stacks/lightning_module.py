"""Lightning's Trainer on a LightningModule that holds Qwen3-MoE: python -m examples.stacks.lightning_module"""

import lightning
import torch
from torch import Tensor

import recut
from examples.stacks.common import History, Prepare, compare, snapshot
from examples.stacks.fine_tuning import ACCUMULATION, LEARNING_RATE, build_loader, build_model, weights


class FineTune(lightning.LightningModule):
    """Like many LightningModules, it has a `training_step` and no `forward`."""

    def __init__(self) -> None:
        super().__init__()
        self.model = build_model()
        self.history: History = []

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=LEARNING_RATE)

    def on_before_backward(self, loss: Tensor) -> None:
        self.history.append({"loss": loss.detach()})

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.history.append(snapshot(self))


def train(prepare: Prepare) -> History:
    module = prepare(FineTune())
    lightning.Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=ACCUMULATION, barebones=True).fit(
        module, build_loader()
    )
    return [*module.history, weights(module)]


if __name__ == "__main__":
    compare(train, lambda module: recut.apply(module, budget="min"))
