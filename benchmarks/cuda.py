"""Holds recut's plans against the peak of Inductor's CUDA code, on a GPU or else on the rig of docs/contributing.md.

`python -m benchmarks.cuda --models reference --vocabs 50280 --variants per_block` runs one row.
A variant is stock (Inductor with no recut), none (recut with no options), a policy, min, a share of the peak with no
options such as 0.7, or recut's options as JSON.
"""

from __future__ import annotations

import argparse
import json
from dataclasses import dataclass
from typing import Any

import torch

import recut
from benchmarks.model import LanguageModel, Shape
from tests import rig
from tests.rig import observe

MODELS = ("reference", "mixtral", "llama")
SIZES = {"blocks": 4, "width": 1024, "heads": 8, "batch": 8, "seq": 2048}
VARIANTS = ("stock", "none", "per_block", "0.85", "0.7", "min")


@dataclass(frozen=True)
class Row:
    """What a step took, and what recut predicted, which is None for stock Inductor."""

    measured: observe.Measurement
    plan: recut.Plan | None


def _transformers_model(name: str, shape: Shape) -> torch.nn.Module:
    import transformers

    common = {"vocab_size": shape.vocab, "hidden_size": shape.width, "num_hidden_layers": shape.blocks}
    common |= {"num_attention_heads": shape.heads, "use_cache": False}
    if name == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=4 * shape.width, **common))
    experts = {"num_local_experts": 8, "num_experts_per_tok": 2, "experts_implementation": "grouped_mm"}
    config = transformers.MixtralConfig(
        intermediate_size=2 * shape.width, num_key_value_heads=shape.heads // 2, **experts, **common
    )
    return transformers.MixtralForCausalLM(config)


def measure(name: str, options: dict[str, Any] | None, **sizes: int) -> Row:
    """One BF16 step of a model under recut's options, or under stock Inductor for None."""
    rig.install()
    torch.compiler.reset()
    shape = Shape(**(SIZES | sizes))
    with rig.without_arithmetic():
        with torch.device("cuda"):
            model = (LanguageModel(shape) if name == "reference" else _transformers_model(name, shape)).bfloat16()
        tokens, targets = (torch.randint(shape.vocab, (shape.batch, shape.seq)).cuda() for _ in range(2))
        backend = {} if options is None else {"backend": "recut", "options": options}
        call = torch.compile(model, fullgraph=True, **backend)

        def step() -> None:
            outputs = call(tokens, targets) if name == "reference" else call(input_ids=tokens, labels=tokens)
            getattr(outputs, "loss", outputs).backward()  # the logits stay live, as a trainer holds them

        return Row(observe.measure(step, model), None if options is None else recut.plans(model)[-1])


def tensor_peak_bytes(plan: recut.Plan) -> int:
    """The predicted peak with kernel scratch and the allocator's rounding left out."""
    return plan.peak_bytes - plan.overhead_bytes


def _options(variant: str) -> dict[str, Any] | None:
    named = {"stock": None, "none": {}, "min": {"budget": "min"}}
    if variant in named:
        return named[variant]
    return json.loads(variant) if variant.startswith("{") else {"policy": variant}


def _show(row: Row, stock: Row | None) -> str:
    measured = row.measured
    text = f"peak {measured.peak_bytes / 2**20:.2f} MiB (requested {measured.requested_peak_bytes / 2**20:.2f}, "
    text += f"tensors {measured.tensor_peak_bytes / 2**20:.2f})"
    if row.plan:
        planned, tensors = row.plan.peak_bytes, tensor_peak_bytes(row.plan)
        text += f"; plan {planned / 2**20:.2f} ({measured.peak_bytes / planned - 1:+.2%}"
        text += ", ABOVE THE PLAN)" if measured.peak_bytes > planned else ")"
        text += f", tensors {tensors / 2**20:.2f} ({measured.tensor_peak_bytes / tensors - 1:+.2%})"
    text += f"; {measured.kernels} kernels, {measured.extern_calls.total()} extern calls"
    text += f", {measured.moved_bytes / 2**20:.0f} MiB moved"
    if stock and row.plan:
        text += f"; against stock {measured.launches / stock.measured.launches - 1:+.1%} launches"
        text += f", {measured.moved_bytes / stock.measured.moved_bytes - 1:+.1%} bytes"
    return text


def _run(name: str, vocab: int, args: argparse.Namespace) -> None:
    rows: dict[str, Row] = {}
    sizes = {"vocab": vocab, **args.sizes}
    for variant in args.variants:
        options = _options(variant)
        if variant.replace(".", "").isdigit():
            rows["none"] = rows.get("none") or measure(name, {}, **sizes)
            options = {"budget": int(float(variant) * rows["none"].plan.peak_bytes)}
        try:
            rows[variant] = measure(name, options, **sizes)
        except recut.BudgetError as error:
            print(f"{name}, vocabulary {vocab}, {variant}: below the lowest peak, {error.minimum_bytes} bytes")
            continue
        print(f"{name}, vocabulary {vocab}, {variant}: {_show(rows[variant], rows.get('stock'))}", flush=True)
        if args.extern_calls:
            print("   ", dict(rows[variant].measured.extern_calls))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--vocabs", nargs="+", type=int, default=[4096, 50280])
    parser.add_argument("--variants", nargs="+", default=VARIANTS)
    parser.add_argument("--sizes", type=json.loads, default={}, help=f"JSON that overrides some of {SIZES}")
    parser.add_argument("--extern-calls", action="store_true", help="also list the extern calls by operator")
    args = parser.parse_args()
    rig.install()
    print(torch.cuda.get_device_name(), "(a real GPU)" if rig.has_gpu() else "(the rig)")
    for name in args.models:
        for vocab in args.vocabs:
            _run(name, vocab, args)


if __name__ == "__main__":
    main()
