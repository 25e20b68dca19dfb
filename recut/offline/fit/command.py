"""The steps of `recut fit`, from a model's name to the answer."""

from __future__ import annotations

import contextlib

import torch.distributed as dist

from recut.compat.faking import fake_ranks
from recut.offline.fit.advice import Suggestion, suggest
from recut.offline.fit.estimate import Estimate, FitAnswer
from recut.offline.fit.job import Job
from recut.offline.fit.models import open_model
from recut.offline.replan import Progress


def fit_job(target: str, job: Job, progress: Progress) -> tuple[Job, FitAnswer, list[Suggestion]]:
    """The job with its defaults filled in, its memory, and what to change if it does not fit."""
    source = open_model(target, progress)
    with contextlib.nullcontext() if dist.is_initialized() else fake_ranks(1, 0):
        job = source.complete(job)
        estimate = Estimate(job, source.traced(job))
        progress("planning")
        answer = estimate.answer()
        return job, answer, [] if answer.fits else suggest(source, job, answer, progress)
