"""OLMo-core's dense model, with its own checkpointing config read as options: python -m examples.stacks.olmo

It needs ai2-olmo-core 3.0.0. Under torchrun, each rank trains a shard.
"""

import torch
import torch.distributed as dist
from olmo_core.nn.transformer import TransformerConfig
from torch.distributed.device_mesh import init_device_mesh

import recut
from examples.stacks.common import SHAPE, History, Prepare, batch, compare, fit

CONFIG = TransformerConfig.llama_like(
    d_model=SHAPE.width, vocab_size=SHAPE.vocab, n_layers=3, n_heads=SHAPE.heads, hidden_size_multiple_of=32
)
CHECKPOINTING = {"mode": "selected_blocks", "block_interval": 2}  # a TransformerActivationCheckpointingConfig will do


def train(prepare: Prepare, sharded: bool = True) -> History:
    model, rank = CONFIG.build(), dist.get_rank() if dist.is_initialized() else 0
    model.init_weights(device=torch.device("cpu"))
    call = prepare(model)
    if sharded and dist.is_initialized():
        model.apply_fsdp(init_device_mesh("cpu", (dist.get_world_size(),)))

    def step(index: int) -> None:
        tokens, targets = batch(index, rank)
        call(tokens, labels=targets).loss.backward()

    return fit(model, step)


if __name__ == "__main__":
    compare(train, lambda model: recut.apply(model, **recut.from_olmo_core(CONFIG, CHECKPOINTING)))
