"""The steps of `recut fit`, from a model's name to the answer."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from recut.compat.faking import fake_ranks
from recut.integrations import transformers_models
from recut.offline.fit.advice import LONGEST, Advisor, Suggestion
from recut.offline.fit.estimate import Estimate, Models, Outcome
from recut.offline.fit.job import SELF, Job, Optimizer, Precision
from recut.offline.replan import Progress
from recut.quantities import show_bytes


@dataclass(frozen=True)
class FitAnswer:
    """The JSON of `recut fit`, so a key is never taken away. docs/fit.md describes each. Every figure is predicted."""

    fits: bool
    omissions: list[str]
    weight_bytes: int
    reference_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    peak_bytes: int
    host_bytes: int
    device_bytes: int
    usable_bytes: int
    budget_bytes: int
    step_peak_bytes: int
    peak_place: str
    added_time: float
    longest_seq: int | None
    stock_peak_bytes: int
    stock_added_time: float
    stock_longest_seq: int | None
    options: dict[str, Any]
    rewrites: list[str]
    lora_targets: str | list[str] | None
    quantize: str
    parameters: int
    trained_parameters: int
    gpu: str
    gpus: int
    batch: int | None
    seq: int | None
    suggestions: list[Suggestion]
    notes: list[str]


def fit_job(target: str, job: Job, progress: Progress) -> tuple[Job, FitAnswer]:
    """The job with its defaults filled in, and the answer."""
    with estimating(target, job, progress) as estimate:
        progress("planning")
        return estimate.job, _answer(estimate, estimate.outcome(), Advisor(estimate))


@contextlib.contextmanager
def estimating(target: str, job: Job, progress: Progress) -> Iterator[Estimate]:
    """A job's estimate, in the context that it and those of its variants need."""
    with fake_ranks(min(job.ep, 2), 0), transformers_models.quietly(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they concern weights and steps that do not exist
        models = Models(target, progress)
        model = models.trained(job)
        estimate = Estimate(model.source.complete(model.built, job), models)
        if job.compile and model.dry_run.has_other_results:  # one graph makes all that it returns
            estimate = estimate.changed(options={"outputs": ["loss"], **job.options})
        yield estimate


def _answer(estimate: Estimate, outcome: Outcome, advisor: Advisor) -> FitAnswer:
    job, state, built, plan = estimate.job, estimate.state, estimate.model.built, outcome.plan
    gradient_bytes, (longest, stock_longest) = state.gradient_bytes + state.bucket_bytes, advisor.longest(outcome)
    return FitAnswer(
        fits=outcome.fits,
        omissions=list(_omissions(estimate, plan.notes)),
        weight_bytes=state.weight_bytes + estimate.reference_bytes,
        reference_bytes=estimate.reference_bytes,
        gradient_bytes=gradient_bytes,
        optimizer_bytes=state.optimizer_bytes,
        activation_bytes=outcome.peak_bytes - estimate.state_bytes,
        peak_bytes=outcome.peak_bytes,
        host_bytes=plan.host_bytes,
        device_bytes=job.card.memory_bytes,
        usable_bytes=estimate.usable_bytes,
        budget_bytes=estimate.budget_bytes,
        step_peak_bytes=plan.peak_bytes,
        peak_place=outcome.peak_place,
        added_time=outcome.added_time,
        longest_seq=longest,
        stock_peak_bytes=estimate.stock_bytes(),
        stock_added_time=estimate.stock_added_time(),
        stock_longest_seq=stock_longest,
        options=job.keywords(outcome.fits),
        rewrites=sorted({name for name, _, _ in plan.rewrites}),
        lora_targets=built.lora_targets,
        quantize=built.quantization.value,
        parameters=built.parameters,
        trained_parameters=built.trained_parameters,
        gpu=job.card.name,
        gpus=job.gpus,
        batch=job.batch,
        seq=job.seq,
        suggestions=[] if outcome.fits else advisor.suggestions(outcome),
        notes=list(_notes(estimate, outcome.fits, longest)),
    )


def _omissions(estimate: Estimate, plan_notes: tuple[str, ...]) -> Iterator[str]:
    """What the figures leave out or assume, which a reader must know before trusting them."""
    job, model = estimate.job, estimate.model
    yield from model.source.omissions(model.built, job)
    if not model.dry_run.has_loss:
        yield "The model returns no scalar, so the memory of its loss is not counted."
    if model.dry_run.has_guessed:
        yield "The model's code reads values that depend on its weights or its data. They were taken to be zero."
    if job.ep > 1:
        rows = f"{estimate.options.imbalance:g} times its share of rows"
        yield f"Each GPU receives {rows}, in a captured all-to-all. DeepEP's buffers and wrappers are not counted."
    if job.reference:
        weights = "the adapters off" if job.reference == SELF and job.lora else "all its weights on each GPU"
        yield f"The reference runs first, with {weights}. A loss that keeps its logits, as in distillation, takes more."
    yield from (f"In this plan, {note}." for note in plan_notes)


def _notes(estimate: Estimate, fits: bool, longest: int | None) -> Iterator[str]:
    job, source, built = estimate.job, estimate.model.source, estimate.model.built
    positions, extra_bytes = source.positions(built), estimate.state.gradient_bytes
    if longest == (source.lengths(built, job)[1] or LONGEST):
        cause = "the model has no more positions" if longest == positions else "recut tries no more"
        yield f"The longest sequence is not limited by memory: {cause}."
    if positions and max(job.seq or 0, longest or 0) > positions:
        yield f"The config has only {positions:,} positions. Longer sequences are counted for their memory alone."
    if source.may_use_flash(built):
        yield "Attention is transformers' eager form, which holds every score. --attention flash would not."
    if fits and job.optimizer is Optimizer.ADAMW and estimate.state_bytes + extra_bytes > estimate.usable_bytes:
        yield f"Give AdamW fused=True. Its default form takes {show_bytes(extra_bytes)} more, which would not fit."
    if job.precision is Precision.BF16 and job.card.is_before_ampere:
        yield f"A {job.card.name} has no BF16 arithmetic, so attention is not fused. Use --precision mixed."
