"""Checks `recut fit`: how long it takes on five public configs, and how near its total is to a measured peak.

python -m benchmarks.fit speed
python -m benchmarks.fit accuracy
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import recut
from benchmarks import launch, meter
from recut.offline.cli import app
from recut.offline.fit.estimate import Estimate
from recut.offline.fit.job import Job, Optimizer, Precision, Sharding, parse_card, parse_share
from recut.offline.fit.memory import usable_bytes
from recut.offline.fit.models import open_model


def _sizes(kind: str, vocab: int, width: int, hidden: int, layers: int, heads: int, key_heads: int) -> dict[str, Any]:
    sizes = {"model_type": kind, "vocab_size": vocab, "hidden_size": width, "intermediate_size": hidden}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    return sizes | {"max_position_embeddings": 8192, "tie_word_embeddings": False}


# Written out from their published sizes.
PUBLIC = {
    "Llama-3-8B": _sizes("llama", 128256, 4096, 14336, 32, 32, 8),
    "Qwen3-30B-A3B": _sizes("qwen3_moe", 151936, 2048, 6144, 48, 32, 4)
    | {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True},
    "Mixtral-8x7B": _sizes("mixtral", 32000, 4096, 14336, 32, 32, 8)
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "DeepSeek-V2-Lite": _sizes("deepseek_v2", 102400, 2048, 10944, 27, 16, 16)
    | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
    | {"first_k_dense_replace": 1, "kv_lora_rank": 512, "q_lora_rank": None, "n_group": 1, "topk_group": 1}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    "gpt-oss-20b": _sizes("gpt_oss", 201088, 2880, 2880, 24, 64, 8)
    | {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
    | {"max_position_embeddings": 131072},
}
SMALL = {
    "llama": PUBLIC["Llama-3-8B"] | _sizes("llama", 4096, 128, 448, 6, 4, 2),
    "qwen3_moe": PUBLIC["Qwen3-30B-A3B"]
    | _sizes("qwen3_moe", 4096, 128, 384, 6, 4, 2)
    | {"head_dim": 64, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "mixtral": PUBLIC["Mixtral-8x7B"] | _sizes("mixtral", 1024, 128, 448, 5, 4, 2) | {"num_local_experts": 4},
    "deepseek_v2": PUBLIC["DeepSeek-V2-Lite"]
    | _sizes("deepseek_v2", 4096, 128, 640, 5, 4, 4)
    | {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "kv_lora_rank": 32}
    | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32},
    "gpt_oss": PUBLIC["gpt-oss-20b"]
    | _sizes("gpt_oss", 4096, 128, 128, 8, 4, 2)
    | {"head_dim": 32, "num_local_experts": 8, "num_experts_per_tok": 2},
}


# The device's size, from the job's lowest peak (0) to its peak with no recompute (1).
ROOM = {"tight": 1 / 3, "lowest": 0.005}


@dataclass(frozen=True)
class Case:
    """A scaled-down job."""

    model: str
    lora: int | None = None
    room: str = "loose"  # or a key of ROOM
    precision: str = "bf16"
    optimizer: str = "adamw"
    grad_accum: int = 1
    compile: bool = False
    sharding: str = "fsdp"
    batch: int = 2
    seq: int = 256

    def flags(self) -> list[str]:
        names = "lora", "precision", "optimizer", "grad_accum", "sharding", "batch", "seq"
        flags = [f"--{name.replace('_', '-')}={getattr(self, name)}" for name in names if getattr(self, name)]
        return [*flags, f"--gpus={_ranks()}", "--compile" if self.compile else "--no-compile"]


def predict(case: Case, gpu: str = "cpu") -> dict[str, Any]:
    """The JSON of `recut fit`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SMALL[case.model]))
        memory = 64 << 30 if case.room == "loose" else _device_bytes(case, folder, gpu)
        arguments = ["fit", folder, f"--gpu={gpu}", f"--memory={memory}", "--budget=100%", "--json", *case.flags()]
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
            if app(arguments, standalone_mode=False):
                raise RuntimeError(errors.getvalue())
    return json.loads(out.getvalue())


def _device_bytes(case: Case, folder: str, gpu: str) -> int:
    choices = {"precision": Precision(case.precision), "optimizer": Optimizer(case.optimizer)}
    choices |= {
        "sharding": Sharding(case.sharding),
        "share": parse_share("100%"),
        "gpus": _ranks(),
        "compile": case.compile,
    }
    source, peaks = open_model(folder, lambda what: None), []
    for memory in ("1KiB", "1GiB"):
        job = Job(parse_card(gpu, memory), case.batch, case.seq, lora=case.lora, grad_accum=case.grad_accum, **choices)
        job = source.complete(job)
        peaks.append(Estimate(job, source.traced(job)).answer().peak_bytes)
    usable_share = usable_bytes(job) / job.card.memory_bytes
    return int((peaks[0] + ROOM[case.room] * (peaks[1] - peaks[0])) / usable_share)


def _ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def measure(case: Case, answer: dict[str, Any], device: str = "cpu") -> int:
    """The peak of all tensors, from building the model to the end of the third step, with the options pasted in."""
    return meter.peak_of(lambda: _train(case, answer, device), on_gpu=device == "cuda")


def _train(case: Case, answer: dict[str, Any], device: str) -> None:
    torch.compiler.reset()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SMALL[case.model], use_cache=False)
    dtype = torch.bfloat16 if case.precision == "bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).train()
    layers = model.model.layers
    if case.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=case.lora, target_modules=answer["lora_targets"]))
    recut.apply(model, **answer["options"], capture=False)  # uncompiled, the prediction is for wrappers
    if case.compile:
        model.compile(backend="recut", fullgraph=True)
    if _ranks() > 1 and case.sharding == "fsdp":
        for module in (*layers, model):
            fully_shard(module)
    elif _ranks() > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True) if case.optimizer == "adamw" else torch.optim.SGD(trained)
    tokens = torch.randint(config.vocab_size, (case.batch, case.seq), device=device)
    for _ in range(3):
        for _ in range(case.grad_accum):
            with torch.autocast(device, torch.bfloat16, enabled=case.precision == "mixed"):
                loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def accuracy_cases(ranks: int) -> list[Case]:
    """Every model with and without LoRA and recompute, and then each other choice on one of them."""
    if ranks > 1:
        ways = [("fsdp", None), ("fsdp", 16), ("ddp", None)]
        return [Case("llama", lora, room, sharding=way) for way, lora in ways for room in ("loose", "tight")]
    cases = [Case(model, lora, room) for model in SMALL for lora in (None, 16) for room in ("loose", *ROOM)]
    others = [{"precision": "fp32"}, {"precision": "mixed"}, {"optimizer": "sgd"}, {"grad_accum": 2}, {"compile": True}]
    others += [{"precision": "mixed", "lora": 16}, {"compile": True, "lora": 16}]
    return cases + [Case("llama", room=room, **other) for other in others for room in ("loose", "tight")]


def accuracy(only: Sequence[str]) -> None:
    """Prints each case's predicted and measured totals."""
    launch.join()
    for case in accuracy_cases(dist.get_world_size()):
        label = " ".join([case.model, case.room, *_changed(case)])
        if all(word in label for word in only):
            answer = predict(case)
            measured = max(meter.across_ranks(measure(case, answer)))
            figures = f"{answer['peak_bytes'] / meter.MIB:7.1f} MiB predicted {measured / meter.MIB:7.1f} MiB measured"
            used = f"{measured / answer['usable_bytes']:.1%} of the device" if case.room in ROOM else ""
            if dist.get_rank() == 0:
                print(f"{label:52} {figures} {answer['peak_bytes'] / measured - 1:+7.1%}  {used}", flush=True)
    dist.destroy_process_group()


def _changed(case: Case) -> list[str]:
    return [flag for flag in case.flags() if flag not in Case(case.model).flags()]


def speed(flags: Sequence[str]) -> None:
    """Runs the command in a new process for each public config, and prints its times and its answer."""
    command = [sys.executable, "-c", "from recut.offline.cli import app; app()", "fit"]
    for name, config in PUBLIC.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            start, cpu_start = time.perf_counter(), _child_seconds()
            done = subprocess.run([*command, folder, "--gpu=h100", "--seq=8k", *flags], capture_output=True, text=True)
        seconds = f"{time.perf_counter() - start:5.1f} s wall {_child_seconds() - cpu_start:5.1f} s CPU"
        print(f"{name:18} {seconds}\n{done.stdout or done.stderr}", flush=True)


def _child_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "accuracy"], help="speed passes any other flags to recut fit")
    parser.add_argument("--ranks", type=int, default=1, help="for accuracy: with several, FSDP2 and DDP are checked")
    parser.add_argument("--only", nargs="*", default=[], help="for accuracy: words that a case's label must have")
    arguments, flags = parser.parse_known_args()
    if arguments.what == "speed":
        speed(flags)
    elif launch.is_rank():
        accuracy(arguments.only)
    else:
        launch.launch("benchmarks.fit", sys.argv[1:], arguments.ranks)


if __name__ == "__main__":
    main()
