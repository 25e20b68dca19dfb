"""Accelerate's own FSDP2 set-up, with its activation checkpointing. It needs torchrun."""

import accelerate
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from examples.jobs.common import BATCH, ROWS, TOKENS, Prepare, language_model, token_rows


def _accelerator() -> accelerate.Accelerator:
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", activation_checkpointing=True
    )
    if torch.accelerator.is_available():
        return accelerate.Accelerator(fsdp_plugin=plugin)
    # Accelerate chooses FSDP only for accelerators, though its set-up runs on a CPU too.
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    accelerator, ranks = accelerate.Accelerator(cpu=True), dist.get_world_size()
    accelerator.state.distributed_type, accelerator.state.fsdp_plugin = accelerate.DistributedType.FSDP, plugin
    accelerator.state.parallelism_config = accelerate.ParallelismConfig(dp_shard_size=ranks)
    accelerator.state.device_mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=("dp_shard_cp",))
    return accelerator


def fsdp2(prepare: Prepare, steps: int) -> None:
    accelerator, model = _accelerator(), prepare(language_model().train())
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-6))
    rows = torch.tensor(token_rows(TOKENS, seed=dist.get_rank()), device=accelerator.device)
    for step in range(steps):
        tokens = rows[step * BATCH % ROWS :][:BATCH]
        accelerator.backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
