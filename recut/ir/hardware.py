"""Cost profiles: how long an op takes on a device. Only ratios between costs steer a plan."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from recut.errors import OptionError, unknown
from recut.ir.graph import PRODUCTS, Work

FORMAT = "recut-hardware"
VERSION = 1
MAX_FILE_BYTES = 1 << 16
AMPERE = (8, 0)  # the compute capability of the first cards with BF16 arithmetic and flash attention

# These read only the rows that they return.
_LOOKUPS = ("aten::embedding", "aten::_embedding_bag", "aten::embedding_dense_backward")


Rate = Annotated[float, msgspec.Meta(ge=1e3, le=1e24)]
Share = Annotated[float, msgspec.Meta(ge=1e-6, le=1e3)]
Nanoseconds = Annotated[int, msgspec.Meta(ge=0, le=10**10)]


@dataclass(frozen=True)
class Hardware:
    """Rates that a device sustains. docs/dumps.md describes each field and its sources."""

    name: str
    matmul_fp32_flops: Rate
    matmul_bf16_flops: Rate
    grouped_matmul_share: Share
    attention_share: Share
    elementwise_ops: Rate
    memory_bytes_per_s: Rate
    link_bytes_per_s: Rate
    link_latency_ns: Nanoseconds
    launch_ns: Nanoseconds
    matmul_fp8_flops: Rate | None = None  # with none, FP8 is priced as BF16
    overlap_share: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0  # of a collective's time, which compute can use
    host_bytes_per_s: Rate = 25e9  # one way, to or from pinned memory; the default is PCIe 4's

    def compute_ns(self, work: Work, flops: int, dtype: str) -> int:
        """The time for an op's arithmetic alone."""
        rate = self.matmul_fp32_flops if dtype in ("float32", "float64") else self.matmul_bf16_flops
        if dtype.startswith("float8"):
            rate = self.matmul_fp8_flops or rate
        if work is Work.GROUPED_MATMUL:
            rate *= self.grouped_matmul_share
        elif work is Work.ATTENTION:
            rate *= self.attention_share
        elif work is not Work.MATMUL:
            rate = self.elementwise_ops
        return int(flops * 1e9 / rate)

    def kernel_ns(self, target: str, work: Work, flops: int, dtype: str, read_bytes: int, written_bytes: int) -> int:
        """The time for a call of the operator `target` that runs as a kernel of its own."""
        moved_bytes = written_bytes + (written_bytes if target in _LOOKUPS else read_bytes)
        if work is Work.TRANSPORT:
            return self.link_latency_ns + int(moved_bytes / 2 * 1e9 / self.link_bytes_per_s)
        memory_ns = int(moved_bytes * 1e9 / self.memory_bytes_per_s)
        return self.launch_ns + max(self.compute_ns(work, flops, dtype), memory_ns)

    def launched_from_python(self) -> Hardware:
        """The same accelerator, for operators that each go through Python and the dispatcher, as eager code's do."""
        return dataclasses.replace(self, launch_ns=self.launch_ns + PROFILES["cpu"].launch_ns)

    def loop_ns(self, kernels: int, moved_bytes: int, exchanged_bytes: int) -> int:
        """The time that a loop over tiles takes besides its products."""
        seconds = moved_bytes / self.memory_bytes_per_s + exchanged_bytes / self.link_bytes_per_s
        return kernels * self.launch_ns + int(seconds * 1e9)

    def host_copy_ns(self, count: int) -> int:
        """The time to copy that many bytes to or from the host."""
        return int(count * 1e9 / self.host_bytes_per_s)


def arithmetic_dtype(work: Work, operands: Iterable[str], result: str) -> str:
    """The dtype in which an op computes, given those of its tensors. A product may give a wider result."""
    narrow = [dtype for dtype in operands if work in PRODUCTS and dtype.startswith(("float8", "float16", "bfloat16"))]
    return max(narrow, key=lambda dtype: dtype.startswith("float8"), default=result)


def _gpu(
    name: str,
    fp32_tflops: float,
    bf16_tflops: float,
    fp8_tflops: float | None,
    memory_tb: float,
    link_gb: float,
    host_gb: float,
) -> Hardware:
    """A profile from datasheet peaks (dense, the link both ways), at assumed shares of them."""
    return Hardware(
        name=name,
        matmul_fp32_flops=0.7 * fp32_tflops * 1e12,
        matmul_bf16_flops=0.7 * bf16_tflops * 1e12,
        grouped_matmul_share=0.8,
        attention_share=0.6,
        elementwise_ops=fp32_tflops / 2 * 1e12,
        memory_bytes_per_s=0.8 * memory_tb * 1e12,
        link_bytes_per_s=0.7 * link_gb / 2 * 1e9,
        link_latency_ns=30_000,
        launch_ns=4_000,
        matmul_fp8_flops=None if fp8_tflops is None else 0.7 * fp8_tflops * 1e12,
        overlap_share=0.9,
        host_bytes_per_s=host_gb * 1e9,
    )


PROFILES = {
    profile.name: profile
    for profile in (
        # `recut calibrate` on two gloo ranks, each one core of an AMD EPYC (Zen 5), rounded.
        Hardware("cpu", 80e9, 350e9, 0.9, 0.4, 24e9, 27e9, 1.2e9, 200_000, 6_000),
        _gpu("a10", 31.2, 125, None, 0.6, 64, 25),
        _gpu("a100", 19.5, 312, None, 2.039, 600, 25),
        _gpu("a800", 19.5, 312, None, 2.039, 400, 25),
        _gpu("l4", 30.3, 121, 242, 0.3, 64, 25),
        _gpu("l40s", 91.6, 362, 733, 0.864, 64, 25),
        _gpu("rtx4090", 82.6, 165.2, 330.3, 1.008, 64, 25),
        _gpu("h20", 44, 148, 296, 4.0, 900, 50),
        _gpu("h100", 67, 989, 1979, 3.35, 900, 50),
        _gpu("h200", 67, 989, 1979, 4.8, 900, 50),
        _gpu("h800", 67, 989, 1979, 3.35, 400, 50),
        _gpu("b200", 75, 2250, 4500, 8.0, 1800, 50),
        _gpu("b300", 75, 2250, 4500, 8.0, 1800, 50),
    )
}
# Other words by which a device's name gives its profile. A superchip has the GPU that it is named after.
_ALIASES = {"4090": "rtx4090", "gh200": "h200", "gb200": "b200", "gb300": "b300"}
FALLBACK = PROFILES["h100"]


def shipped_hardware(device: str) -> Hardware | None:
    """The profile that a whole word of a device's name gives, if any: an H200 is no H20."""
    words = (_ALIASES.get(word, word) for word in re.findall("[a-z0-9]+", device.lower()))
    return next((PROFILES[word] for word in words if word in PROFILES), None)


@functools.cache  # so that each device warns once
def default_hardware(device: str) -> Hardware:
    """The profile for a device name. An accelerator with none of its own is priced as an H100."""
    profile = shipped_hardware(device)
    if profile is None and device not in ("cuda", "meta"):  # a graph that was traced with no card at hand
        warnings.warn(
            f"recut has no hardware profile for {device!r}, and prices it as an H100, so a plan may be slower than "
            'the best. Run `recut calibrate -o mine.json`, and pass hardware="mine.json".',
            stacklevel=2,
        )
    return profile or FALLBACK


def load_hardware(name: str | os.PathLike[str]) -> Hardware:
    """A shipped profile by name, or a saved one by path."""
    text = os.fspath(name)
    if text.strip().lower() in PROFILES:
        return PROFILES[text.strip().lower()]
    path = Path(text).expanduser()
    if not path.is_file():
        raise OptionError(f"{unknown('hardware', text, PROFILES)} No profile file has that path either.")
    advice = "Write one with `recut calibrate`."
    if path.stat().st_size > MAX_FILE_BYTES:
        raise OptionError(f"{path} is over {MAX_FILE_BYTES} bytes, too large for a hardware profile. {advice}")
    try:
        document = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, object])
        if document.get("format") == FORMAT and document.get("version") in (VERSION, str(VERSION)):
            return msgspec.convert(document, Hardware, strict=False)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError, OSError) as error:
        raise OptionError(f"{path} is not a hardware profile in UTF-8 JSON: {error}. {advice}") from None
    if document.get("format") != FORMAT:
        raise OptionError(f"{path} is not a hardware profile: its format is not {FORMAT!r}. {advice}")
    raise OptionError(f"{path} has version {document.get('version')!r}; this recut reads {VERSION}. Upgrade recut.")


def encode_hardware(hardware: Hardware) -> bytes:
    """The file that `load_hardware` reads."""
    document = {"format": FORMAT, "version": VERSION, **msgspec.to_builtins(hardware)}
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"
