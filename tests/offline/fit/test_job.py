"""The flags of `recut fit`, as people type them."""

import pytest

from recut.ir.hardware import PROFILES
from recut.offline.fit.cards import CARDS, find_card
from recut.offline.fit.job import Optimizer, Precision, parse_card, parse_choice, parse_count
from tests.offline.support import refusal


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("h100-80gb", ["H100", " h100 ", "h100-80gb", "H100 80 GB", "NVIDIA H100 80GB HBM3", "h100_sxm5", "H100-PCIe"]),
        ("h100-94gb", ["NVIDIA H100 NVL"]),
        ("a100-80gb", ["A100", "a100-80g", "NVIDIA A100-SXM4-80GB", "a10080gb"]),
        ("a100-40gb", ["A100 40GB", "NVIDIA A100-PCIE-40GB"]),
        ("a10g-24gb", ["A10G", "NVIDIA A10G"]),
        ("h20-96gb", ["H20"]),
        ("t4-16gb", ["Tesla T4"]),
        ("rtx4090-24gb", ["4090", "RTX 4090", "NVIDIA GeForce RTX 4090"]),
        ("rtxa6000-48gb", ["A6000", "NVIDIA RTX A6000"]),
        ("rtx6000ada-48gb", ["NVIDIA RTX 6000 Ada Generation"]),
    ],
)
def test_the_names_of_a_card(name, spellings):
    assert {find_card(spelling).name for spelling in spellings} == {name}


def test_every_card_answers_to_its_own_name_and_has_a_profile_and_about_its_nominal_size():
    for card in CARDS:
        nominal = int(card.name.rpartition("-")[2].removesuffix("gb"))
        assert find_card(card.name) is card and card.profile in PROFILES
        assert 0.9 * nominal <= card.memory_bytes / 2**30 <= nominal


def test_sizes_counts_and_choices():
    assert parse_card("80 GB", None).memory_bytes == parse_card("a100", "80 gb").memory_bytes == 80 * 10**9
    assert parse_card(None, "24GiB").memory_bytes == 24 << 30
    assert {parse_count("--seq", text) for text in ("8k", "8K", " 8 k", "8192", "8,192", "8_192")} == {8192}
    assert [parse_count("--seq", text) for text in ("1.5k", "1M")] == [1536, 1 << 20]
    assert {parse_choice(Optimizer, "", text) for text in ("AdamW8bit", "adamw_bnb_8bit")} == {Optimizer.ADAMW_8BIT}
    assert [parse_choice(Precision, "", text) for text in ("BFloat16", "bf16-mixed")] == [
        Precision.BF16,
        Precision.MIXED,
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--gpu h100"),
        ("--gpu h1000", "nearest names are h100"),
        ("--gpu a100-60gb", "a100-80gb, a100-40gb"),
        ("--gpu cpu", "--memory"),
        ("--memory 80", "such as 24GiB"),
        ("--memory 80G", "such as 24GiB"),
        ("--gpu h100 --budget 120%", "up to 100%"),
        ("--gpu h100 --budget 24GiB", "use --memory"),
        ("--gpu h100 --seq 0", "--seq '0' is not valid"),
        ("--gpu h100 --seq 8.192", "--seq '8.192' is not valid"),
        ("--gpu h100 --batch -1", "--batch '-1' is not valid"),
        ("--gpu h100 --gpus 1m", "from 1 to 131,072"),
        ("--gpu h100 --optimizer adamx", "Did you mean 'adamw'?"),
        ("--gpu h100 --precision sgd", "unknown precision"),
        ("--gpu h100 --lora-targets q_proj", "needs a rank"),
        ("--gpu h100 --quantize nf4", "needs adapters"),
        ("--gpu h100 --lora 8 --quantize nf3", "Did you mean 'nf4'?"),
        ("--gpu h100 --ep 8 --gpus 4", "does not divide --gpus 4"),
        ("--gpu h100 --images many", "from 0 to"),
        ("--gpu h100 --offload lots", "offload"),
        ("--gpu cpu --memory 1GiB --offload 1GiB", "does not apply to a CPU"),
        ("--gpu h100 --gpus 2 --compile", "one whole graph"),
        ("--gpu t4 --attention flash", "does not run on a t4"),
        ("--gpu h100 --attention flash --precision fp32", "does not compute in FP32"),
        ("--gpu h100 --option policy=chunk", "chooses policy itself"),
        ("--gpu h100 --rewrites tile_los", "Did you mean 'tile_loss'?"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_is_read(flags, cause):
    assert cause in refusal("fit", "absent.json", *flags.split())
