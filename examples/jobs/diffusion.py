"""diffusers' models, in a loop like that of its training scripts. The loss is outside the model."""

from typing import Any

import diffusers
import torch
import torch.nn.functional as F

from examples.jobs.common import BATCH, Prepare

_CHANNELS, _SIZE = 4, 32


def _train(model: diffusers.ModelMixin, prepare: Prepare, steps: int, **condition: Any) -> None:
    model.enable_gradient_checkpointing()
    model, scheduler = prepare(model.train()), diffusers.DDPMScheduler()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    for _ in range(steps):
        latents, noise = torch.randn(2, BATCH, _CHANNELS, _SIZE, _SIZE)
        timesteps = torch.randint(scheduler.config.num_train_timesteps, (BATCH,))
        predicted = model(scheduler.add_noise(latents, noise, timesteps), timesteps, **condition).sample
        F.mse_loss(predicted, noise).backward()
        optimizer.step()
        optimizer.zero_grad()


def diffusion_transformer(prepare: Prepare, steps: int) -> None:
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 4, "attention_head_dim": 32, "num_layers": 4, "num_embeds_ada_norm": 10}
    model = diffusers.DiTTransformer2DModel(in_channels=_CHANNELS, sample_size=_SIZE, **sizes)
    _train(model, prepare, steps, class_labels=torch.arange(BATCH))


def unet(prepare: Prepare, steps: int) -> None:
    torch.manual_seed(0)
    model = diffusers.UNet2DConditionModel(
        sample_size=_SIZE,
        block_out_channels=(32, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=2,
        cross_attention_dim=32,
    )
    _train(model, prepare, steps, encoder_hidden_states=torch.randn(BATCH, 16, 32))
