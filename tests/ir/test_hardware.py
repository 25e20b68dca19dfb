import dataclasses
import json

import pytest

from recut.ir.graph import Work
from recut.ir.hardware import PROFILES, default_hardware, encode_hardware, load_hardware

# A version 1 profile, as released. It must keep opening.
VERSION_1 = """{"format": "recut-hardware", "version": 1, "name": "laptop", "matmul_fp32_flops": 8e10,
"matmul_bf16_flops": 3.5e11, "grouped_matmul_share": 0.9, "attention_share": 0.4, "elementwise_ops": 2.4e10,
"memory_bytes_per_s": 2.7e10, "link_bytes_per_s": 1.2e9, "link_latency_ns": 200000, "launch_ns": 6000}
"""


@pytest.mark.parametrize(
    "text",
    [
        VERSION_1,
        "\ufeff" + VERSION_1,
        VERSION_1.replace("\n", "\r\n"),
        VERSION_1.replace("6000", "6000.0").replace('"version": 1', '"version": "1"').replace("8e10", '"8e10"'),
    ],
    ids=["plain", "byte-order mark", "CRLF", "retyped numbers"],
)
def test_a_released_profile_opens_whole(tmp_path, text):
    (path := tmp_path / "profile.json").write_bytes(text.encode())
    fields = {key: value for key, value in json.loads(VERSION_1).items() if key not in ("format", "version")}
    assert fields.items() <= dataclasses.asdict(load_hardware(path)).items()


@pytest.mark.parametrize("name", PROFILES)
def test_a_profile_survives_a_file(tmp_path, name):
    (path := tmp_path / "profile.json").write_bytes(encode_hardware(PROFILES[name]))
    assert load_hardware(path) == load_hardware(f" {name.upper()} ")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VERSION_1[:90].encode(), "not a hardware profile"),
        (VERSION_1.encode("utf-16"), "UTF-8"),
        (b"[]", "not a hardware profile"),
        (b'{"format": "other"}', "its format is not"),
        (VERSION_1.replace('"version": 1', '"version": 2').encode(), "Upgrade recut"),
        (VERSION_1.replace("8e10", "0").encode(), "matmul_fp32_flops"),
        (b" " * 70_000, "too large"),
        (b'{"a":' + b"[" * 60_000, "not a hardware profile"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (path := tmp_path / "profile.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"profile.json.*{cause}"):
        load_hardware(path)


@pytest.mark.parametrize(
    ("device", "profile"),
    [
        ("cpu", "cpu"),
        ("cuda", "h100"),
        ("NVIDIA A10", "a10"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A800 80GB PCIe", "a800"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA H20-3e", "h20"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H200 NVL", "h200"),
        ("NVIDIA GH200 480GB", "h200"),
        ("NVIDIA H800", "h800"),
        ("NVIDIA GB200", "b200"),
        ("NVIDIA GB300", "b300"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_default_follows_the_device(device, profile):
    assert default_hardware(device) is PROFILES[profile]


@pytest.mark.parametrize("device", ["NVIDIA RTX A1000", "NVIDIA L40", "AMD Instinct MI300X"])
def test_an_unknown_card_warns_once(device):
    with pytest.warns(UserWarning, match=f"{device}.*recut calibrate") as caught:
        assert default_hardware(device) is default_hardware(device) is PROFILES["h100"]
    assert len(caught) == 1


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("work", [Work.MATMUL, Work.GROUPED_MATMUL])
def test_fp8_has_its_own_rate_where_a_profile_gives_one(tmp_path, work, dtype):
    (path := tmp_path / "profile.json").write_text(VERSION_1)
    for profile, speedup in ((PROFILES["h100"], 1979 / 989), (PROFILES["a100"], 1), (load_hardware(path), 1)):
        times = [profile.compute_ns(work, 10**15, name) for name in ("bfloat16", dtype)]
        assert times[0] / times[1] == pytest.approx(speedup)


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_traffic():
    cpu = PROFILES["cpu"]
    assert cpu.kernel_ns("aten::mm", Work.MATMUL, int(cpu.matmul_fp32_flops), "float32", 4, 4) == cpu.launch_ns + 10**9
    assert cpu.kernel_ns("aten::mm", Work.MATMUL, 8, "float32", int(cpu.memory_bytes_per_s), 0) == cpu.launch_ns + 10**9
