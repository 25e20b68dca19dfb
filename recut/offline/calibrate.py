"""Measures a cost profile on the device at hand."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F

from recut.ir.hardware import FALLBACK, Hardware, shipped_hardware

_REPEATS = 15
_UNCACHED = 1 << 26  # elements: more than any last-level cache holds
_SIGMOID_OPS = 11  # a negation, an exponential at eight, an add and a division


def calibrate(device_name: str, progress: Callable[[str], None] = lambda what: None) -> Hardware:
    """Times one kernel of each kind. The link is measured only inside a process group of two or more ranks."""
    device = torch.device(device_name)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    rows, width = (2048, 256) if device.type == "cpu" else (16384, 4096)  # large enough to saturate the device
    narrow = torch.float32 if device.type == "cpu" else torch.bfloat16  # what the device trains in

    def seconds(what: str, kernel: Callable[[], object]) -> float:
        progress(what)
        return _median_seconds(kernel, device)

    def random(*shape: int, dtype: torch.dtype = narrow) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    def matmul_flops(dtype: torch.dtype) -> float:
        left, right = random(rows, width, dtype=dtype), random(width, width, dtype=dtype)
        return 2 * rows * width * width / seconds(f"matmul in {dtype}", lambda: left @ right)

    rates = {dtype: matmul_flops(dtype) for dtype in (torch.float32, torch.bfloat16)}
    routed, experts = random(2 * rows, width).chunk(16), random(16, width, width)
    grouped_s = seconds("grouped matmul", lambda: [a @ b for a, b in zip(routed, experts, strict=True)])
    query = random(8, width // 64, rows // 8, 64)
    attention_s = seconds("attention", lambda: F.scaled_dot_product_attention(query, query, query, is_causal=True))
    large, cached, single = random(2, _UNCACHED), random(2, rows // 4, width), random(1)
    memory_s = seconds("memory", lambda: torch.add(large[0], 1, out=large[1]))
    launch_s = seconds("launch", lambda: single + 1)
    sigmoid_s = seconds("elementwise", lambda: torch.sigmoid(cached[0], out=cached[1]))
    fallback = shipped_hardware(name) or FALLBACK
    fp8_speedup = fallback.matmul_fp8_flops and fallback.matmul_fp8_flops / fallback.matmul_bf16_flops
    link = _measure_link(random(4 * rows, width), seconds)
    return Hardware(
        name=name,
        matmul_fp32_flops=rates[torch.float32],
        matmul_bf16_flops=rates[torch.bfloat16],
        grouped_matmul_share=4 * rows * width * width / grouped_s / rates[narrow],
        attention_share=2 * query.numel() * query.shape[2] / attention_s / rates[narrow],
        elementwise_ops=_SIGMOID_OPS * cached[0].numel() / sigmoid_s,
        memory_bytes_per_s=large.nbytes / memory_s,
        link_bytes_per_s=link[0] if link else fallback.link_bytes_per_s,
        link_latency_ns=link[1] if link else fallback.link_latency_ns,
        launch_ns=round(launch_s * 1e9),
        matmul_fp8_flops=fp8_speedup and fp8_speedup * rates[torch.bfloat16],
        overlap_share=fallback.overlap_share,
        host_bytes_per_s=_measure_host_link(large[0], seconds) or fallback.host_bytes_per_s,
    )


def _measure_link(
    payload: torch.Tensor, seconds: Callable[[str, Callable[[], object]], float]
) -> tuple[float, int] | None:
    """An all-to-all's bytes per second and its latency."""
    if not dist.is_initialized() or dist.get_world_size() < 2:
        return None
    ranks = dist.get_world_size()

    def exchange(tensor: torch.Tensor) -> Callable[[], object]:
        return lambda: dist.all_to_all_single(torch.empty_like(tensor), tensor)

    payload = payload[: len(payload) // ranks * ranks]
    latency_s = seconds("link latency", exchange(payload[:ranks]))
    return payload.nbytes / seconds("link bandwidth", exchange(payload)), round(latency_s * 1e9)


def _measure_host_link(payload: torch.Tensor, seconds: Callable[[str, Callable[[], object]], float]) -> float | None:
    """The bytes per second of the slower direction between a GPU and pinned memory."""
    if not payload.is_cuda:
        return None
    host = torch.empty(payload.shape, dtype=payload.dtype, pin_memory=True)
    there = seconds("copy to the host", lambda: host.copy_(payload, non_blocking=True))
    back = seconds("copy from the host", lambda: payload.copy_(host, non_blocking=True))
    return payload.nbytes / max(there, back)


def _median_seconds(kernel: Callable[[], object], device: torch.device) -> float:
    def once() -> float:
        start = time.perf_counter()
        kernel()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - start

    once()
    return statistics.median(once() for _ in range(_REPEATS))
