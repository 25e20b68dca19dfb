"""The GPUs that `recut fit` knows, and the ways in which people spell their names."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass

from recut.errors import OptionError
from recut.ir.hardware import AMPERE, Hardware

_MIB = 1 << 20
_DRIVER_MIB = 475  # by which PyTorch sees less than nvidia-smi: it reports 79.19 GiB on an H100, and 23.52 on a 4090


@dataclass(frozen=True)
class Card:
    """One kind of GPU."""

    name: str
    memory_bytes: int
    profile: str  # the shipped hardware profile that times it: its own, or that of the most similar card
    capability: tuple[int, int]

    @property
    def device(self) -> str:
        return "cpu" if self.profile == "cpu" else "cuda"

    @property
    def is_before_ampere(self) -> bool:
        """Whether it lacks BF16 arithmetic and flash attention."""
        return self.device == "cuda" and self.capability < AMPERE


def _card(name: str, memory_mib: int, profile: str, major: int, minor: int) -> Card:
    return Card(name, (memory_mib - _DRIVER_MIB) * _MIB, profile, (major, minor))


# Memory is the total that nvidia-smi shows, with ECC as the card is shipped. A name alone means its first size.
CARDS = (
    _card("t4-16gb", 15_360, "l4", 7, 5),
    _card("v100-32gb", 32_768, "a10", 7, 0),
    _card("v100-16gb", 16_384, "a10", 7, 0),
    _card("a10-24gb", 23_028, "a10", 8, 6),
    _card("a10g-24gb", 23_028, "a10", 8, 6),
    _card("a30-24gb", 24_576, "a100", 8, 0),
    _card("a40-48gb", 46_068, "a10", 8, 6),
    _card("a100-80gb", 81_920, "a100", 8, 0),
    _card("a100-40gb", 40_960, "a100", 8, 0),
    _card("a800-80gb", 81_920, "a800", 8, 0),
    _card("l4-24gb", 23_034, "l4", 8, 9),
    _card("l40-48gb", 46_068, "l40s", 8, 9),
    _card("l40s-48gb", 46_068, "l40s", 8, 9),
    _card("h20-96gb", 97_871, "h20", 9, 0),
    _card("h100-80gb", 81_559, "h100", 9, 0),
    _card("h100-94gb", 95_830, "h100", 9, 0),
    _card("h800-80gb", 81_559, "h800", 9, 0),
    _card("h200-141gb", 143_771, "h200", 9, 0),
    _card("gh200-96gb", 97_871, "h200", 9, 0),
    _card("b200-180gb", 183_359, "b200", 10, 0),
    _card("gb200-186gb", 189_471, "b200", 10, 0),
    _card("b300-288gb", 275_040, "b300", 10, 3),
    _card("rtx3060-12gb", 12_288, "a10", 8, 6),
    _card("rtx3070-8gb", 8_192, "a10", 8, 6),
    _card("rtx3080-10gb", 10_240, "a10", 8, 6),
    _card("rtx3090-24gb", 24_576, "a10", 8, 6),
    _card("rtx4060-8gb", 8_188, "rtx4090", 8, 9),
    _card("rtx4060ti-16gb", 16_380, "rtx4090", 8, 9),
    _card("rtx4070-12gb", 12_282, "rtx4090", 8, 9),
    _card("rtx4080-16gb", 16_376, "rtx4090", 8, 9),
    _card("rtx4090-24gb", 24_564, "rtx4090", 8, 9),
    _card("rtx5070-12gb", 12_227, "rtx4090", 12, 0),
    _card("rtx5080-16gb", 16_303, "rtx4090", 12, 0),
    _card("rtx5090-32gb", 32_607, "rtx4090", 12, 0),
    _card("rtxa4000-16gb", 16_376, "a10", 8, 6),
    _card("rtxa5000-24gb", 24_564, "a10", 8, 6),
    _card("rtxa6000-48gb", 49_140, "a10", 8, 6),
    _card("rtx6000ada-48gb", 49_140, "l40s", 8, 9),
    _card("rtxpro6000-96gb", 97_887, "l40s", 12, 0),
)
CPU = Card("cpu", 0, "cpu", (0, 0))

_SIZE = re.compile(r"(?<![a-z0-9])(\d+) ?(?:gi?b|g)(?![a-z0-9])")
_FILLER = re.compile(
    r"\b(nvidia|geforce|tesla|generation|blackwell|(server|workstation) edition)\b|sxm\d?|pcie|hbm\d?e?"
)
_OTHER_NAMES = {"h100nvl": "h100-94gb", "h200nvl": "h200-141gb", "b200192": "b200-180gb"}


def find_card(name: str) -> Card:
    """The card that a name such as "H100", "a100-40gb", "4090" or "NVIDIA H100 80GB HBM3" stands for."""
    text = _FILLER.sub(" ", re.sub(r"[\s_-]+", " ", name.lower()))
    size = _SIZE.search(text)
    model, gigabytes = _SIZE.sub("", text).replace(" ", ""), size[1] if size else ""
    if model == CPU.name:
        return CPU
    names = {card.name.replace("-", ""): card.name for card in CARDS if not size} | _OTHER_NAMES
    if other := names.get(model + gigabytes) or names.get(model):
        return next(card for card in CARDS if card.name == other)
    family = [card for card in CARDS if _model(card) in (model, f"rtx{model}")]
    if sized := [card for card in family if not size or card.name.endswith(f"-{gigabytes}gb")]:
        return sized[0]
    models = list(dict.fromkeys(map(_model, CARDS)))
    nearest = [card.name for card in family] or difflib.get_close_matches(model, models, n=3, cutoff=0)
    raise OptionError(
        f"unknown GPU {name!r}. The nearest names are {', '.join(nearest)}. "
        "For any other card, name a similar one and add its size, such as --memory 32GiB."
    )


def card_for_profile(hardware: Hardware | None) -> Card:
    """The card that a shipped profile describes, or else an H100."""
    return next((card for card in CARDS if hardware and _model(card) == hardware.name), find_card("h100"))


def _model(card: Card) -> str:
    return card.name.partition("-")[0]
