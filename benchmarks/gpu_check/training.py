"""Training steps of a transformers model in BF16: their gradients, peaks and times, under each set-up."""

from __future__ import annotations

import functools
import gc
import statistics
import time
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import recut
import recut.backend
from benchmarks.gpu_check.checks import Compiled, SetUp
from benchmarks.gpu_check.processes import SKIPPED, Result, verdict
from benchmarks.gpu_check.sizes import GIB, Size
from recut.ops.host.pool import pool_for

WARM_UPS = 3  # the first step records, the second compiles the plan, and the third fills the allocator's cache
TIMED_STEPS = 7
HOST_BYTES = 2 * GIB
BF16_EPSILON = 2**-8
# Two BF16 runs that round independently are about 1.4 times as far from each other as from FP32.
NOISE_FACTOR = 3
# A prediction leaves out library workspaces, autotuning's buffers, and cached blocks that are a little too large.
PEAK_MARGIN = 0.05
GPU_WORKSPACE_BYTES = 128 << 20  # Inductor times a new kernel with a buffer as large as the L2 cache


@dataclass(frozen=True)
class Step:
    """What one forward and backward took, and how far its results are from the reference's."""

    peak_bytes: int
    host_bytes: int  # offloaded, when forward ended
    seconds: float
    loss: float
    errors: dict[str, float]  # each gradient's, relative to its norm


@dataclass(frozen=True)
class Reference:
    """An uncompiled BF16 step with no recompute."""

    loss: float
    gradients: dict[str, Tensor]
    # Each gradient's distance from an FP32 run's. In an MoE that includes the tokens that rounding sends elsewhere.
    noise: dict[str, float]


def build(size: Size) -> nn.Module:
    """The same random weights at every call."""
    settings: dict[str, Any] = {
        "vocab_size": size.vocab,
        "hidden_size": size.width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.key_heads,
        "head_dim": size.head_width,
        "tie_word_embeddings": size.is_tied,
        "use_cache": False,  # as the Trainer sets it
    }
    if size.experts:
        settings |= {"num_experts": size.experts, "num_experts_per_tok": size.top_k, "norm_topk_prob": True}
        config = transformers.Qwen3MoeConfig(
            moe_intermediate_size=size.intermediate, experts_implementation="grouped_mm", **settings
        )
    else:
        config = transformers.Qwen3Config(intermediate_size=size.intermediate, **settings)
    gc.collect()  # the last model must be gone before this one is made
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def distance(got: Tensor | None, expected: Tensor) -> float:
    """The relative error, which is infinite for a gradient that is missing or not finite."""
    if got is None:
        return float("inf")
    norms = [torch.linalg.vector_norm(tensor, dtype=torch.float32).item() for tensor in (got - expected, expected)]
    error = norms[0] / max(norms[1], 1e-30)
    return error if error == error else float("inf")


def judge_gradients(steps: list[Step], reference: Reference) -> tuple[Result, list[str]]:
    """The gradient that comes closest to its tolerance in any step, and the problems."""
    allowed = {name: NOISE_FACTOR * max(noise, BF16_EPSILON) for name, noise in reference.noise.items()}
    _, error, name = max((error / allowed[name], error, name) for step in steps for name, error in step.errors.items())
    problems = []
    if error > allowed[name]:
        problems.append(f"the gradient of {name} is off by {error:.2%}, and rounding explains {allowed[name]:.2%}")
    elif allowed[name] >= 1:
        problems.append(f"the reference's gradient of {name} is too far from FP32's to judge by")
    if wrong := [step.loss for step in steps if not abs(step.loss - reference.loss) <= BF16_EPSILON * reference.loss]:
        problems.append(f"the loss is {wrong[0]:.4f}, and {reference.loss:.4f} with no recompute")
    figures = {"gradient": name, "gradient_error": error, "gradient_tolerance": allowed[name]}
    return figures | {"losses": [step.loss for step in steps], "reference_loss": reference.loss}, problems


def judge_plan(plan: recut.Plan, peak_bytes: int, workspace_bytes: int) -> tuple[Result, list[str]]:
    """What a plan predicted, and the problems."""
    figures = {"predicted_bytes": plan.peak_bytes, "budget_bytes": plan.budget_bytes, "plan": str(plan)}
    if peak_bytes <= (1 + PEAK_MARGIN) * plan.peak_bytes + workspace_bytes:
        return figures, []
    return figures, [f"the peak is {peak_bytes / plan.peak_bytes - 1:.1%} above the prediction"]


class Job:
    """One model and batch. `has_values` is false where the rig skips every kernel."""

    def __init__(self, size: Size, compiled: Compiled, has_values: bool, is_gpu: bool) -> None:
        self._size, self._compiled, self._has_values, self._is_gpu = size, compiled, has_values, is_gpu
        tokens = torch.randint(size.vocab, (size.batch, size.seq), generator=torch.Generator().manual_seed(1))
        labels = tokens.clone()
        labels[:, : size.seq // 4] = -100  # a prompt
        self._batch = {"input_ids": tokens.cuda(), "labels": labels.cuda()}

    @functools.cached_property
    def reference(self) -> Reference:
        model = build(self._size)
        loss = model(**self._batch).loss
        loss.backward()
        gradients = {name: weight.grad for name, weight in model.named_parameters()}
        model.zero_grad()
        model.float().gradient_checkpointing_enable()
        torch.cuda.empty_cache()
        for row in range(self._size.batch):  # one sequence at a time, to fit; each has as many labels
            sequence = {key: rows[row : row + 1] for key, rows in self._batch.items()}
            (model(**sequence).loss / self._size.batch).backward()
        noise = {name: distance(gradients[name], weight.grad) for name, weight in model.named_parameters()}
        return Reference(loss.item(), gradients, noise)

    def run(self, set_up: SetUp) -> Result:
        """One row of the table."""
        reference, options = self.reference, self._options(set_up)
        model = self._model(set_up, options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", recut.BudgetWarning)
            steps = [self._step(model, reference) for _ in range(WARM_UPS + TIMED_STEPS * self._is_gpu)]
        peaks = [step.peak_bytes for step in steps]
        row: Result = {"options": options, "peak_bytes": max(peaks), "step_peak_bytes": peaks}
        row["host_bytes"] = steps[-1].host_bytes
        row["warnings"] = list(dict.fromkeys(str(warning.message)[:400] for warning in caught))
        if self._is_gpu:
            row["step_seconds"] = [step.seconds for step in steps]
            row["median_seconds"] = statistics.median(row["step_seconds"][WARM_UPS:])
        judged = [judge_gradients(steps, reference)] if self._has_values else []
        if "budget" in options or self._compiled is Compiled.WHOLE:  # otherwise no plan covers the step
            judged.append(judge_plan(recut.plans(model)[-1], max(peaks), GPU_WORKSPACE_BYTES * self._is_gpu))
        for figures, _ in judged:
            row |= figures
        problems = [problem for _, found in judged for problem in found]
        if set_up is SetUp.TIGHT and not recut.plans(model)[-1].replayed:
            problems.append("nothing was replayed")
        if set_up is SetUp.OFFLOAD and not row["host_bytes"]:
            problems.append("nothing was offloaded")
        if self._compiled is not Compiled.NOTHING and not counters["inductor"]:  # Dynamo also traces captured blocks
            problems.append("nothing was compiled")
        problems += [note for plan in recut.plans(model) for note in plan.notes if "could not be captured" in note]
        if set_up is SetUp.TIGHT_OFFLOAD and not row["host_bytes"] and not problems:
            return row | {"status": SKIPPED, "reason": "the planner found nothing worth offloading"}
        return row | verdict(problems)

    def _options(self, set_up: SetUp) -> dict[str, Any]:
        """What `recut.apply` is given besides `outputs`. With none, it is not called."""
        if set_up is SetUp.AUTO:
            return {"budget": "auto"}
        if set_up is SetUp.TIGHT:
            return {"budget": self._tight_budget}
        if set_up is SetUp.TIGHT_OFFLOAD:
            return {"budget": self._tight_budget, "offload": HOST_BYTES}
        if set_up is SetUp.OFFLOAD:  # with no budget, offload is not weighed against a replay
            return {"policy": "per_block", "rewrites": ["tile_loss"], "offload": HOST_BYTES}
        return {}

    def _model(self, set_up: SetUp, options: dict[str, Any]) -> nn.Module:
        torch.compiler.reset()
        counters.clear()
        model = build(self._size)
        if options:
            recut.apply(model, outputs=["loss"], **options)
        backend = recut.backend.backend if options else "inductor"  # "recut" is known only if the package is installed
        if self._compiled is Compiled.WHOLE:
            model.compile(backend=backend, fullgraph=True)
        for layer in model.model.layers:
            if set_up is SetUp.STOCK:  # as transformers' switch does, which in some releases undoes `layer.compile`
                forward = torch.compile(layer.forward) if self._compiled is Compiled.LAYERS else layer.forward
                layer.forward = functools.partial(checkpoint, forward, use_reentrant=False)
            elif self._compiled is Compiled.LAYERS:
                layer.compile(backend=backend)
        return model

    @functools.cached_property
    def _tight_budget(self) -> int:
        """The lowest uncompiled peak, and an eighth of what the layers save, so that a plan both saves and replays."""
        model = build(self._size)
        resident = torch.cuda.memory_allocated()
        hidden = model.model(input_ids=self._batch["input_ids"])
        saved_bytes = torch.cuda.memory_allocated() - resident
        del hidden
        recut.apply(model, budget="min", outputs=["loss"])(**self._batch).loss.backward()
        return recut.plans(model)[-1].peak_bytes + saved_bytes // 8

    def _step(self, model: nn.Module, reference: Reference) -> Step:
        pool = pool_for(HOST_BYTES, self._batch["labels"].device)
        model.zero_grad()
        gc.collect()  # or a full collection would fall inside some steps' times
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        resident, began = torch.cuda.memory_allocated(), time.perf_counter()
        loss = model(**self._batch).loss  # the logits are dropped here, as the Trainer drops them
        host_bytes = HOST_BYTES - pool.free_bytes()
        loss.backward()
        torch.cuda.synchronize()
        seconds, peak_bytes = time.perf_counter() - began, torch.cuda.max_memory_allocated() - resident
        errors = {name: distance(weight.grad, reference.gradients[name]) for name, weight in model.named_parameters()}
        return Step(peak_bytes, host_bytes, seconds, loss.item(), errors)
