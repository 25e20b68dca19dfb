"""A training job, as the flags of `recut fit` describe it. Nothing here imports PyTorch, so bad flags fail at once."""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, TypeVar

from recut.errors import OptionError, unknown
from recut.offline.fit.cards import Card, find_card
from recut.options import DeviceShare, parse_options

_Choice = TypeVar("_Choice", bound=enum.Enum)
_CHOSEN = {"budget", "policy", "blocks", "modules", "device_memory", "largest", "compiler", "dump"}
SELF = "self"
_AUTO = DeviceShare()
_MAX_COUNT = 1 << 24
_MAX_MEMORY_BYTES = 1 << 50


class Precision(enum.Enum):
    """The dtypes of weights and activations. Gradients and optimizer state have that of their weight."""

    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"
    MIXED = "mixed"  # FP32 weights, under autocast


class Optimizer(enum.Enum):
    """What updates the weights."""

    ADAMW = "adamw"
    ADAMW_8BIT = "adamw-8bit"
    SGD = "sgd"
    SGD_MOMENTUM = "sgd-momentum"


class Sharding(enum.Enum):
    """How several GPUs share a model."""

    FSDP = "fsdp"
    DDP = "ddp"


class AttentionKernel(enum.Enum):
    """transformers' `attn_implementation`."""

    AUTO = "auto"
    SDPA = "sdpa"
    FLASH = "flash"
    EAGER = "eager"


class Quantization(enum.Enum):
    """How frozen weights are stored."""

    NONE = "none"
    NF4 = "nf4"
    INT8 = "int8"
    MXFP4 = "mxfp4"
    FP8 = "fp8"


# By their letters and digits alone.
_SPELLINGS: dict[str, enum.Enum] = {
    "bfloat16": Precision.BF16,
    **dict.fromkeys(("float16", "half"), Precision.FP16),
    **dict.fromkeys(("float32", "float", "full"), Precision.FP32),
    **dict.fromkeys(("amp", "autocast", "bf16mixed", "fp16mixed", "16mixed", "mixedbf16"), Precision.MIXED),
    **dict.fromkeys(("adam", "adamwtorch", "adamwtorchfused", "adamwfused"), Optimizer.ADAMW),
    **dict.fromkeys(("adam8bit", "adamw8", "adamwbnb8bit", "adamwtorch8bit", "pagedadamw8bit"), Optimizer.ADAMW_8BIT),
    "momentum": Optimizer.SGD_MOMENTUM,
    **dict.fromkeys(("fsdp2", "zero3", "fullshard"), Sharding.FSDP),
    **dict.fromkeys(("none", "noshard"), Sharding.DDP),
    **dict.fromkeys(("flashattention", "flashattention2", "flashattention3", "fa2", "fa3"), AttentionKernel.FLASH),
    **dict.fromkeys(("4bit", "fp4", "qlora"), Quantization.NF4),
    "8bit": Quantization.INT8,
}


@dataclass(frozen=True)
class Job:
    """All that decides how much memory one GPU needs."""

    card: Card
    batch: int | None = None  # sequences in one GPU's microbatch; with none, the model's own default
    seq: int | None = None
    precision: Precision = Precision.BF16
    optimizer: Optimizer = Optimizer.ADAMW
    lora: int | None = None  # the adapters' rank
    lora_targets: tuple[str, ...] = ()  # with none, those that suit the model
    quantize: Quantization | None = None  # with none, as the config says
    gpus: int = 1
    ep: int = 1  # among how many of them each layer's experts are divided
    sharding: Sharding = Sharding.FSDP
    grad_accum: int = 1  # microbatches in one step of the optimizer
    attention: AttentionKernel = AttentionKernel.AUTO
    compile: bool = False
    reference: str | None = None  # a frozen model that scores each batch too, or SELF
    is_frozen: bool = False  # this is the job of such a model
    images: int = 0  # in each sequence
    share: DeviceShare = _AUTO  # of the card, for the whole process
    options: Mapping[str, Any] = field(default_factory=dict)  # recut's own, but for the budget

    def __post_init__(self) -> None:
        for name in self.options.keys() & _CHOSEN:
            raise OptionError(f"recut fit chooses {name} itself. Drop that option.")
        parse_options({**self.options, "budget": "min"})
        if self.lora_targets and self.lora is None:
            raise OptionError("--lora-targets needs a rank. Add one, such as --lora 16.")
        if self.quantize not in (None, Quantization.NONE) and not (self.lora or self.is_frozen):
            raise OptionError("quantized weights cannot be trained, so --quantize needs adapters. Add --lora 16.")
        if self.gpus % self.ep:
            raise OptionError(f"--ep {self.ep} does not divide --gpus {self.gpus}. Give a multiple, or drop --gpus.")
        if self.options.get("offload") is not None and self.card.device == "cpu":
            raise OptionError("--offload does not apply to a CPU, whose memory is the host's. Drop it.")
        if self.compile and self.gpus > 1:
            raise OptionError("--compile predicts one whole graph, which FSDP and DDP would split. Drop it.")
        if self.attention is AttentionKernel.FLASH and self.precision is Precision.FP32:
            raise OptionError("flash attention does not compute in FP32. Drop it, or use --precision mixed.")
        if self.attention is AttentionKernel.FLASH and self.card.is_before_ampere:
            raise OptionError(f"flash attention does not run on a {self.card.name}. Use --attention sdpa.")

    def keywords(self, fits: bool) -> dict[str, Any]:
        """For `recut.apply`. A share finds accumulated gradients by itself, but one graph must add to them."""
        keywords = {"budget": str(self.share) if fits else "min", **self.options}
        keywords |= {"device_memory": self.card.memory_bytes} if fits and self.card.device == "cpu" else {}
        return keywords | ({"accumulate": True} if self.accumulates and self.compile else {})

    @property
    def accumulates(self) -> bool:
        """Whether gradients are resident, and outside the budget."""
        return self.grad_accum > 1 or bool(self.options.get("accumulate"))

    @property
    def shards(self) -> int:
        """Among how many GPUs FSDP divides the weights."""
        return self.gpus if self.sharding is Sharding.FSDP else 1


def parse_choice(kind: type[_Choice], flag: str, text: str) -> _Choice:
    """A member by its name or another that is in common use, in any case and with any punctuation."""
    names: dict[str, enum.Enum] = {member.value.replace("-", ""): member for member in kind}
    found = (_SPELLINGS | names).get(re.sub(r"[\W_]", "", text.lower()))
    if not isinstance(found, kind):
        raise unknown(flag, text, [member.value for member in kind])
    return found


def parse_count(flag: str, text: str, most: int = _MAX_COUNT, least: int = 1) -> int:
    """A whole number such as 8192, 8,192 or 8k. As in a context length, k is 1,024."""
    match = re.fullmatch(r"(\d{1,3}(?:[,_]\d{3}){1,3}|\d{1,12}(?:\.\d{1,3}(?= ?[km]))?) ?([km]?)", text.strip().lower())
    count = Fraction(re.sub("[,_]", "", match[1])) * 1024 ** " km".index(match[2] or " ") if match else Fraction(-1)
    if count.denominator != 1 or not least <= count <= most:
        raise OptionError(
            f"{flag} {text!r} is not valid: give a whole number from {least} to {most:,}, such as 16 or 8k."
        )
    return int(count)


def parse_share(text: str) -> DeviceShare:
    """A share of the card, as the budget option spells one."""
    share = parse_options({"budget": text}).budget if text.strip().lower().endswith(("%", "auto")) else None
    if not isinstance(share, DeviceShare):
        raise OptionError(
            f"--budget {text!r} is not valid: give auto or a share, such as 85%. For a size, use --memory."
        )
    return share


def parse_card(gpu: str | None, memory: str | None) -> Card:
    """The card that --gpu names, with the size that --memory gives. A size alone is taken for a card like an H100."""
    if memory is None and gpu is not None and re.fullmatch(r"[\d._ ]+[kmgt]i?b ?", gpu.lower()):
        gpu, memory = None, gpu
    if gpu is None and memory is None:
        raise OptionError("which GPU is the job for? Add its name, such as --gpu h100, or its size, as --memory 24GiB.")
    card = find_card("h100" if gpu is None else gpu)
    if memory is None and not card.memory_bytes:
        raise OptionError("a CPU has no size of its own. Add one, such as --memory 16GiB.")
    if memory is None:
        return card
    return dataclasses.replace(card, name=card.name.partition("-")[0] if gpu else "GPU", memory_bytes=_size(memory))


def _size(text: str) -> int:
    """Sizes are spelled as a budget's are. A bare number is refused, since 80 would be read as bytes."""
    try:
        size = parse_options({"budget": text}).budget
    except OptionError:
        size = None
    if not isinstance(size, int) or not 1024 <= size <= _MAX_MEMORY_BYTES:
        raise OptionError(f'--memory {text!r} is not valid: give the size of one GPU, such as 24GiB or "80 GB".')
    return size
