"""Prints the answer of `recut fit`: first whether the job fits, then why, and then what to do."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from recut.offline.fit.job import Job
from recut.offline.views.text import say
from recut.quantities import show_bytes, show_parameters

if TYPE_CHECKING:
    from recut.offline.fit.command import FitAnswer


def print_fit(job: Job, answer: FitAnswer) -> None:
    """The whole answer."""
    suggestions = answer.suggestions
    peak, usable = show_bytes(answer.peak_bytes), show_bytes(answer.usable_bytes)
    where = f"each of {job.gpus} x {answer.gpu}" if job.gpus > 1 else f"one {answer.gpu}"
    if answer.fits:
        say(f"It fits on {where}: {peak} of {usable}, {_cost(answer.added_time)}.")
    else:
        say(f"It does not fit on {where}: it needs at least {peak}, and {usable} is usable.")
    say(_describe(job, answer))
    for omission in answer.omissions:
        say(omission)
    say()
    _print_memory(job, answer)
    say()
    _print_comparison(answer)
    say()
    if answer.fits:
        _print_options(job, answer)
    elif suggestions:
        say("It would fit with any one of these:")
        width = max(len(change.flags) for change in suggestions)
        for change in suggestions:
            outcome = f"{show_bytes(change.peak_bytes)}, {_cost(change.added_time)}"
            say(f"  {change.flags:<{width}}  {change.reason}: {outcome}")
    else:
        say("No change that recut tried makes it fit. Combine several: a shorter --seq, --lora and more --gpus.")
    say()
    for note in answer.notes:
        say(note)
    say(f"Every figure is predicted. Times come from the {job.options.get('hardware', job.card.profile)} profile.")


def _cost(added_time: float) -> str:
    return f"with about {added_time:.0%} more time" if added_time >= 0.005 else "with no added time"


def _describe(job: Job, answer: FitAnswer) -> str:
    parts = [f"{show_parameters(answer.parameters)} parameters", job.precision.value, job.optimizer.value]
    parts += [f"LoRA of rank {job.lora} ({show_parameters(answer.trained_parameters)} trained)"] if job.lora else []
    parts += [f"{answer.quantize} weights"] if answer.quantize != "none" else []
    parts.append(f"batch {job.batch}" + (f" x {job.seq:,} tokens" if job.seq else ""))
    parts += [f"{job.grad_accum} microbatches a step"] if job.grad_accum > 1 else []
    parts += [f"{job.images} image{'s' * (job.images > 1)} a sequence"] if job.images else []
    parts += [f"experts over {job.ep} GPUs"] if job.ep > 1 else []
    parts += [job.sharding.value] if job.gpus > 1 else []
    return ", ".join([*parts, "compiled" if job.compile else "uncompiled"])


def _print_memory(job: Job, answer: FitAnswer) -> None:
    gathered = ", with FSDP's gathered weights" if job.shards > 1 else ""
    reserved = show_bytes(answer.device_bytes - answer.usable_bytes)
    reference = f"with {show_bytes(answer.reference_bytes)} of the reference model's"
    rows = [
        ("Weights", answer.weight_bytes, reference if answer.reference_bytes else ""),
        ("Gradients", answer.gradient_bytes, ""),
        ("Optimizer", answer.optimizer_bytes, ""),
        ("Activations", answer.activation_bytes, f"what the peak adds to those{gathered}"),
        ("Total", answer.peak_bytes, f"in {answer.peak_place}"),
        ("Usable", answer.usable_bytes, f"{show_bytes(answer.device_bytes)}, less a reserve of {reserved}"),
    ]
    rows += [("Host", answer.host_bytes, "pinned for offload, for each GPU")] if "offload" in job.options else []
    for name, size, remark in rows:
        say(f"  {name:<12}{show_bytes(size):>11}  {remark}".rstrip())


def _print_comparison(answer: FitAnswer) -> None:
    rows = [
        ("recut", answer.peak_bytes, answer.added_time, answer.longest_seq),
        ("Stock checkpointing", answer.stock_peak_bytes, answer.stock_added_time, answer.stock_longest_seq),
    ]
    say(f"{'Peak':>33}  Added time  Longest sequence")
    for name, peak_bytes, added_time, longest in rows:
        say(f"  {name:<20}{show_bytes(peak_bytes):>11}{added_time:>12.0%}{_length(longest):>18}")


def _length(tokens: int | None) -> str:
    return "unknown" if tokens is None else f"{tokens:,}" if tokens else "none fits"


def _print_options(job: Job, answer: FitAnswer) -> None:
    options = ", ".join(f"{name}={_literal(value)}" for name, value in answer.options.items())
    if answer.rewrites:
        say(f"The plan uses {', '.join(answer.rewrites)}.")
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
