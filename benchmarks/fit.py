"""Checks `recut fit`: how long it takes on public configs, and how near its total is to a measured peak.

python -m benchmarks.fit speed
python -m benchmarks.fit accuracy
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
import gc
import json
import pickle
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import recut
from benchmarks import launch, meter
from recut.integrations.transformers_models import example_inputs
from recut.offline.fit.command import estimating
from recut.offline.fit.experts import is_split, split_experts
from recut.offline.fit.job import Job, Optimizer, Precision, Quantization, Sharding, parse_card, parse_share


def _sizes(kind: str, vocab: int, width: int, hidden: int, layers: int, heads: int, key_heads: int) -> dict[str, Any]:
    sizes = {"model_type": kind, "vocab_size": vocab, "hidden_size": width, "intermediate_size": hidden}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    return sizes | {"max_position_embeddings": 8192, "tie_word_embeddings": False}


# Written out from their published sizes.
PUBLIC = {
    "Llama-3.1-8B": _sizes("llama", 128256, 4096, 14336, 32, 32, 8) | {"max_position_embeddings": 131072},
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
    | {"max_position_embeddings": 131072, "quantization_config": {"quant_method": "mxfp4"}},
    "Qwen3.5-35B-A3B": _sizes("qwen3_5_moe_text", 248320, 2048, 512, 40, 16, 2)
    | {"head_dim": 256, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"max_position_embeddings": 262144},
    "Qwen3-VL-8B": {
        "model_type": "qwen3_vl",
        "text_config": _sizes("qwen3_vl_text", 151936, 4096, 12288, 36, 32, 8) | {"max_position_embeddings": 262144},
        "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 4096},
        "tie_word_embeddings": False,
    },
}
SMALL = {
    "llama": PUBLIC["Llama-3.1-8B"] | _sizes("llama", 4096, 128, 448, 6, 4, 2),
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
    | {"head_dim": 32, "num_local_experts": 8, "num_experts_per_tok": 2, "quantization_config": None},
    "qwen3_vl": PUBLIC["Qwen3-VL-8B"]
    | {"image_token_id": 5, "video_token_id": 6, "vision_start_token_id": 7, "vision_end_token_id": 8}
    | {"text_config": _sizes("qwen3_vl_text", 4096, 128, 384, 4, 4, 2) | {"head_dim": 128}}
    | {
        "vision_config": {"depth": 4, "hidden_size": 64, "intermediate_size": 256, "out_hidden_size": 128}
        | {"num_heads": 2, "patch_size": 4, "deepstack_visual_indexes": [1, 2]}
    },
}


# The flags for each command that `speed` times.
JOBS = {
    "Llama-3.1-8B": "--gpu 4090 --lora 16 --quantize nf4",
    "Qwen3-30B-A3B": "--gpu h100 --ep 8",
    "Qwen3.5-35B-A3B": "--gpu h100 --lora 16",
    "gpt-oss-20b": "--gpu h100 --lora 16",
    "Qwen3-VL-8B": "--gpu h100 --lora 16 --images 1",
}
# The device's size, from the job's lowest peak (0) to its peak with no recompute (1).
ROOM = {"tight": 1 / 3, "lowest": 0.02}


@dataclass(frozen=True)
class Case:
    """A scaled-down job, with the fields of `Job` that it sets."""

    model: str
    room: str = "loose"  # or a key of ROOM; or "stock", for transformers' own checkpointing
    fields: dict[str, Any] = field(default_factory=dict)

    def job(self, gpu: str) -> Job:
        return Job(parse_card(gpu, "64GiB"), **{"batch": 2, "seq": 256, "share": parse_share("100%"), **self.fields})

    def __str__(self) -> str:
        settings = (f"{name}={getattr(value, 'value', value)}" for name, value in self.fields.items())
        return " ".join([self.model, self.room, *settings])


class Prediction(NamedTuple):
    """What `recut fit` says of a case."""

    job: Job  # on a device of the case's size
    peak_bytes: int
    budget_bytes: int
    lora_targets: Any


def predict(case: Case, gpu: str = "cpu") -> Prediction:
    """The total that `recut fit` prints, without its search for the longest sequence."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SMALL[case.model]))
        with estimating(folder, case.job(gpu), lambda what: None) as estimate:
            if case.room in ROOM:
                card, high = estimate.job.card, estimate.outcome().peak_bytes
                low = estimate.changed(card=dataclasses.replace(card, memory_bytes=1)).outcome().peak_bytes
                small = estimate.changed(card=dataclasses.replace(card, memory_bytes=high))
                memory_bytes = int((low + ROOM[case.room] * (high - low)) * high / small.usable_bytes)
                estimate = estimate.changed(card=dataclasses.replace(card, memory_bytes=memory_bytes))
            peak_bytes = estimate.stock_bytes() if case.room == "stock" else estimate.outcome().peak_bytes
            return Prediction(estimate.job, peak_bytes, estimate.budget_bytes, estimate.model.built.lora_targets)


def measure(case: Case, predicted: Prediction) -> int:
    """The peak of all tensors over four training steps, with the line that `recut fit` prints."""
    torch.compiler.reset()
    while gc.collect():  # an earlier case's model would count against the share
        pass
    with tempfile.TemporaryDirectory() as folder:
        if predicted.job.quantize:  # bitsandbytes quantizes a checkpoint as it is loaded
            _new_model(case, predicted.job).save_pretrained(folder)
        return meter.peak_of(lambda: _train(case, predicted, folder), on_gpu=predicted.job.card.device == "cuda")


def _new_model(case: Case, job: Job, checkpoint: str = "") -> Any:
    torch.manual_seed(0)
    settings = {key: value for key, value in SMALL[case.model].items() if key != "quantization_config"}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings), use_cache=False)
    kind = transformers.AutoModelForImageTextToText if job.images else transformers.AutoModelForCausalLM
    dtype = torch.bfloat16 if job.precision is Precision.BF16 else torch.float32
    if not checkpoint:
        return kind.from_config(config, dtype=dtype).to(job.card.device)
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    packing = transformers.BitsAndBytesConfig(**nf4 if job.quantize is Quantization.NF4 else {"load_in_8bit": True})
    model = kind.from_pretrained(checkpoint, dtype=dtype, quantization_config=packing, device_map=job.card.device)
    for weight in model.parameters():  # or they would stay in the mapped file, where no allocator counts them
        weight.data = weight.data.clone()
    return model


def _train(case: Case, predicted: Prediction, checkpoint: str) -> None:
    job, device = predicted.job, predicted.job.card.device
    model = _new_model(case, job, checkpoint if job.quantize else "").train()
    inputs = _inputs(model, job)
    reference = _new_model(case, job).requires_grad_(False) if job.reference and not job.lora else None
    if job.ep > 1:
        _split_experts(model, job)
    if job.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=job.lora, target_modules=predicted.lora_targets))
    if case.room == "stock":
        model.gradient_checkpointing_enable()
    else:  # the rig's card is not the job's, so there the share is given in bytes
        recut.apply(model, **job.keywords(fits=True) | ({"budget": predicted.budget_bytes} if device == "cuda" else {}))
    if job.compile:
        model.compile(backend="recut", fullgraph=True)
    call = _distributed(model, job)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    kinds = dict.fromkeys(map(type, trained))  # one fused call cannot take both DTensors and plain ones
    groups = [{"params": [weight for weight in trained if type(weight) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, fused=True) if job.optimizer is Optimizer.ADAMW else torch.optim.SGD(groups)
    for _ in range(4):
        for _ in range(job.grad_accum):
            with torch.autocast(device, torch.bfloat16, enabled=job.precision is Precision.MIXED):
                if job.reference:
                    with torch.no_grad(), contextlib.nullcontext() if reference else model.disable_adapter():
                        (reference or model)(**inputs)
                loss = call(**inputs).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _inputs(model: Any, job: Job) -> dict[str, torch.Tensor]:
    inputs = example_inputs(model, job.batch, job.seq, job.images)
    text = torch.randint(16, model.config.get_text_config().vocab_size, (job.batch, job.seq))
    inputs["labels"] = inputs["input_ids"] = text.where(inputs["input_ids"] == 1, inputs["input_ids"])
    if job.images:
        inputs["pixel_values"] = torch.randn(inputs["pixel_values"].shape)
    return {name: tensor.to(job.card.device) for name, tensor in inputs.items()}


def _split_experts(model: Any, job: Job) -> None:
    split_experts(model, job.ep)
    for experts in filter(is_split, model.modules()):
        for weight in experts.parameters():
            torch.nn.init.normal_(weight, std=0.02)


def _distributed(model: Any, job: Job) -> Any:
    """Experts that are split belong to one rank each, so FSDP and DDP leave them alone."""
    own = {weight for experts in filter(is_split, model.modules()) for weight in experts.parameters()}
    if job.shards > 1:
        for module in (*(one for one in model.modules() if type(one).__name__.endswith("DecoderLayer")), model):
            fully_shard(module, ignored_params=own)
    elif job.gpus > 1:
        ignored = [name for name, weight in model.named_parameters() if weight in own]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
        return DistributedDataParallel(model)
    return model


def accuracy_cases(ranks: int) -> list[Case]:
    """Every model with and without LoRA and recompute, and then each other choice on one of them."""
    lora, ddp, ep = {"lora": 16}, {"sharding": Sharding.DDP}, {"ep": 2}
    if ranks > 1:
        ways = [("llama", {}), ("llama", lora), ("llama", ddp), ("qwen3_moe", ep), ("qwen3_moe", ep | ddp)]
        return [Case(model, room, {"gpus": ranks, **way}) for model, way in ways for room in ("loose", "tight")]
    models = [model for model in SMALL if model != "qwen3_vl"]
    cases = [Case(model, room, way) for model in models for way in ({}, lora) for room in ("loose", *ROOM, "stock")]
    ways = [{"precision": Precision.FP32}, {"precision": Precision.MIXED}, {"optimizer": Optimizer.SGD}]
    ways += [{"grad_accum": 2}, {"compile": True}, {"reference": "self"}, {"reference": "self"} | lora]
    ways += [{"quantize": kind} | lora for kind in (Quantization.NF4, Quantization.INT8)]
    others = [("llama", way) for way in ways]
    others += [("qwen3_moe", lora | {"lora_targets": ("all-linear",)})]
    others += [("qwen3_vl", {"images": 1, "batch": 1, "seq": 1280} | way) for way in ({}, lora)]
    return cases + [Case(model, room, way) for model, way in others for room in ("loose", "tight")]


def accuracy(only: Sequence[str], ranks: int) -> None:
    """Predicts here, with simulated ranks, and measures on real ones."""
    cases = [case for case in accuracy_cases(ranks) if any(re.search(pattern, str(case)) for pattern in only)]
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps([(case, predict(case)) for case in cases]))
        launch.launch("benchmarks.fit", [file.name], ranks)


def compare(predictions: Path) -> None:
    """On each rank: prints each case's predicted and measured totals."""
    launch.join()
    refused = []
    for case, predicted in pickle.loads(predictions.read_bytes()):
        try:
            measured = max(meter.across_ranks(measure(case, predicted)))
        except recut.BudgetError as error:
            if dist.get_world_size() > 1:  # another rank may be inside a collective
                raise
            refused.append(str(case))
            short_bytes = error.minimum_bytes - predicted.budget_bytes
            print(f"{case!s:52} REFUSED by training, which needs {short_bytes / meter.MIB:.1f} MiB more", flush=True)
            continue
        figures = f"{predicted.peak_bytes / meter.MIB:7.1f} MiB predicted {measured / meter.MIB:7.1f} MiB measured"
        used = f"{measured / predicted.job.card.memory_bytes:.1%} of the device" if case.room in ROOM else ""
        if dist.get_rank() == 0:
            print(f"{case!s:52} {figures} {predicted.peak_bytes / measured - 1:+7.1%}  {used}", flush=True)
    dist.destroy_process_group()
    if refused:
        raise SystemExit(f"training refused what recut fit accepts: {', '.join(refused)}")


def speed(only: Sequence[str], flags: Sequence[str]) -> None:
    """Runs the command in a new process for each job, and prints its times and its answer."""
    command = [sys.executable, "-c", "from recut.offline.cli import app; app()", "fit"]
    for name in (name for name in JOBS if any(re.search(pattern, name) for pattern in only)):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(PUBLIC[name]))
            start, cpu_start = time.perf_counter(), _child_seconds()
            done = subprocess.run([*command, folder, *JOBS[name].split(), *flags], capture_output=True, text=True)
        seconds = f"{time.perf_counter() - start:5.1f} s wall {_child_seconds() - cpu_start:5.1f} s CPU"
        print(f"{name:18} {seconds}\n{done.stdout or done.stderr}", flush=True)


def _child_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "accuracy"], help="speed passes any other flags to recut fit")
    parser.add_argument(
        "--ranks", type=int, default=1, help="for accuracy: with several, FSDP2, DDP and --ep are checked"
    )
    parser.add_argument("--only", nargs="*", default=[""], help="patterns, of which a case's label must match one")
    arguments, flags = parser.parse_known_args()
    if arguments.what == "speed":
        speed(arguments.only, flags)
    else:
        accuracy(arguments.only, arguments.ranks)


if __name__ == "__main__":
    compare(Path(sys.argv[1])) if launch.is_rank() else main()
