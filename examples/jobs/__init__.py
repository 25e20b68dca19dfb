"""Whole training jobs under other libraries, each with one line of recut: python -m examples.jobs [JOB ...]

Each is a function of `prepare`, which is given the model, and a number of steps. Its library's own checkpointing is on.
"""

import importlib

from examples.jobs.common import Job

_MODULES = {
    "sft": "post_training",
    "dpo": "post_training",
    "grpo": "post_training",
    "distillation": "post_training",
    "qlora": "trainer",
    "vision_language": "trainer",
    "encoder_decoder": "trainer",
    "diffusion_transformer": "diffusion",
    "unet": "diffusion",
    "fsdp2": "sharded",
}
NAMES = list(_MODULES)


def find_job(name: str) -> Job:
    """Imports only the libraries that it needs."""
    return getattr(importlib.import_module(f"examples.jobs.{_MODULES[name]}"), name)
