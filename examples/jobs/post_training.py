"""TRL's trainers."""

import datasets
import trl
from trl.experimental.gkd import GKDConfig, GKDTrainer

from examples.jobs.common import TOKENS, Prepare, language_model, texts, tokenizer, trainer_arguments


def sft(prepare: Prepare, steps: int) -> None:
    data, args = datasets.Dataset.from_dict({"text": texts(TOKENS)}), trl.SFTConfig(**trainer_arguments(steps))
    trl.SFTTrainer(prepare(language_model()), args, train_dataset=data, processing_class=tokenizer()).train()


def dpo(prepare: Prepare, steps: int) -> None:
    """With a reference model."""
    columns = {name: texts(TOKENS // 2, seed) for seed, name in enumerate(("prompt", "chosen", "rejected"))}
    trl.DPOTrainer(
        prepare(language_model()),
        ref_model=language_model(seed=1),
        args=trl.DPOConfig(**trainer_arguments(steps, per_device_train_batch_size=2)),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer(),
    ).train()


def _reward(completions: list[str], **_: object) -> list[float]:
    return [float(sum(map(ord, completion)) % 7) for completion in completions]


def grpo(prepare: Prepare, steps: int) -> None:
    """The model that trains also generates."""
    trl.GRPOTrainer(
        prepare(language_model()),
        reward_funcs=_reward,
        args=trl.GRPOConfig(**trainer_arguments(steps, num_generations=4, max_completion_length=8)),
        train_dataset=datasets.Dataset.from_dict({"prompt": texts(TOKENS)}),
        processing_class=tokenizer(),
    ).train()


def distillation(prepare: Prepare, steps: int) -> None:
    """The teacher and the loss run between the student's forward and its backward."""
    pairs = zip(texts(TOKENS // 4), texts(TOKENS // 2, seed=1), strict=True)
    turns = [[{"role": "user", "content": ask}, {"role": "assistant", "content": reply}] for ask, reply in pairs]
    GKDTrainer(
        prepare(language_model()),
        teacher_model=language_model(seed=1),
        args=GKDConfig(**trainer_arguments(steps, lmbda=0.0)),
        train_dataset=datasets.Dataset.from_dict({"messages": turns}),
        processing_class=tokenizer(),
    ).train()
