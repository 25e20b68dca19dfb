"""Prints the answer of `recut fit`: first whether the job fits, then why, and then what to do."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from recut.errors import show_bytes
from recut.offline.fit.job import Job
from recut.offline.views.text import say

if TYPE_CHECKING:
    from recut.offline.fit.advice import Suggestion
    from recut.offline.fit.estimate import FitAnswer


def print_fit(job: Job, answer: FitAnswer, suggestions: Sequence[Suggestion]) -> None:
    """The whole answer."""
    peak, usable = show_bytes(answer.peak_bytes), show_bytes(answer.usable_bytes)
    where = f"each of {job.gpus} x {answer.gpu}" if job.gpus > 1 else f"one {answer.gpu}"
    if answer.fits:
        say(f"It fits on {where}: {peak} of {usable}, {_cost(answer.added_time)}.")
    else:
        say(f"It does not fit on {where}: it needs at least {peak}, and {usable} is usable.")
    say(_describe(job, answer))
    say()
    _print_memory(job, answer)
    say()
    if answer.fits:
        _print_options(job, answer)
    elif suggestions:
        say("It would fit with any one of these:")
        width = max(len(it.flags) for it in suggestions)
        for it in suggestions:
            say(f"  {it.flags:<{width}}  {it.reason}: {show_bytes(it.peak_bytes)}, {_cost(it.added_time)}")
    else:
        say("No change that recut tried makes it fit. Combine several: a shorter --seq, --lora and more --gpus.")
    say()
    for note in answer.notes:
        say(note)
    say(f"Every figure is predicted. Times come from the {job.options.get('hardware', job.card.profile)} profile.")


def _cost(added_time: float) -> str:
    return f"with about {added_time:.0%} more time" if added_time >= 0.005 else "with no added time"


def _count(number: int) -> str:
    return next(
        (f"{number / size:.3g}{unit}" for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M")) if number >= size),
        f"{number:,}",
    )


def _describe(job: Job, answer: FitAnswer) -> str:
    parts = [f"{_count(answer.parameters)} parameters", job.precision.value, job.optimizer.value]
    parts += [f"LoRA of rank {job.lora} ({_count(answer.trained_parameters)} trained)"] if job.lora else []
    parts.append(f"batch {job.batch}" + (f" x {job.seq:,} tokens" if job.seq else ""))
    parts += [f"{job.grad_accum} microbatches a step"] if job.grad_accum > 1 else []
    parts += [job.sharding.value] if job.gpus > 1 else []
    return ", ".join([*parts, "compiled" if job.compile else "uncompiled"])


def _print_memory(job: Job, answer: FitAnswer) -> None:
    gathered = ", with FSDP's gathered weights" if job.shards > 1 else ""
    reserved = show_bytes(answer.device_bytes - answer.usable_bytes)
    rows = [
        ("Weights", answer.weight_bytes, ""),
        ("Gradients", answer.gradient_bytes, ""),
        ("Optimizer", answer.optimizer_bytes, ""),
        ("Activations", answer.activation_bytes, f"what the peak adds to those{gathered}"),
        ("Total", answer.peak_bytes, f"in {answer.peak_place}"),
        ("Usable", answer.usable_bytes, f"{show_bytes(answer.device_bytes)}, less a reserve of {reserved}"),
    ]
    for name, size, remark in rows:
        say(f"  {name:<12}{show_bytes(size):>11}  {remark}".rstrip())


def _print_options(job: Job, answer: FitAnswer) -> None:
    options = ", ".join(f"{name}={_literal(value)}" for name, value in answer.options.items())
    if answer.rewrites:
        say(f"The plan uses {' and '.join(answer.rewrites)}.")
    say("Add this before training:")
    if job.lora:
        say(
            f"  model = get_peft_model(model, LoraConfig(r={job.lora}, target_modules={_literal(answer.lora_targets)}))"
        )
    say(f"  recut.apply(model, {options})")
    if job.compile:
        say('  model.compile(backend="recut", fullgraph=True)')


def _literal(value: object) -> str:
    """Python for an option's value, with the double quotes that the manual uses."""
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
