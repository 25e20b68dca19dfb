"""The dump file's format. docs/dump-format.md describes every key.

Old dumps must open whole, so a key may be added here, with a default, but never renamed, narrowed or removed. Nothing
but `recut.dumps.convert` uses these classes, so the planner's own are free to change.
"""

from __future__ import annotations

from typing import Literal

import msgspec

from recut.ir.hardware import Hardware  # a hardware profile is a file format of its own

FORMAT = "recut-dump"
NEWEST_VERSION = 4  # the one that is written. It rises when an older reader would misread a file.
DEFAULT_SAVE_METHOD = "mxfp8"

_Size = int | str
_Constant = int | float | bool | str | None
_Policy = Literal["none", "per_block", "chunk", "selected_blocks", "attention", "moe_expert", "unpermute", "modules"]


class ValueJson(msgspec.Struct, gc=False):
    name: str
    bytes: _Size
    dtype: str = "float32"
    shape: tuple[_Size, ...] = ()
    owner: Literal["step", "weight", "input", "state", "tangent"] = "step"
    packable: bool = False  # the default save method suits it, so it is dense whatever `dense` says
    dense: bool = False
    mask: bool = False


class OpJson(msgspec.Struct, gc=False):
    name: str
    target: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    backward: bool = False
    kernel: Literal["fused", "stored", "extern"] = "extern"
    work: Literal["elementwise", "matmul", "grouped_matmul", "attention", "transport", "unknown"] = "elementwise"
    flops: _Size = 0
    scratch_bytes: _Size = 0
    pin: Literal["route", "random", "effect", "user"] | None = None
    widens: bool = False
    group: str = ""
    call: int = -1
    checkpoint: int = -1
    source: str = ""
    aligned_inputs: tuple[int, ...] = ()
    arguments: tuple[tuple[str, _Constant | tuple[_Constant, ...]], ...] = ()
    inner_bytes: _Size = 0
    inner_kernels: int = 0
    streamed_bytes: _Size = 0


class CallJson(msgspec.Struct):
    path: str
    kind: str
    parent: int = -1


class SymbolJson(msgspec.Struct):
    name: str
    size: _Size
    received: bool = False


class AlternativeJson(msgspec.Struct):
    rewrite: str
    replacements: tuple[tuple[int, tuple[OpJson, ...]], ...]
    values: tuple[ValueJson, ...] = ()
    path: str = ""
    form: str = ""
    tiles: int = 1
    along: tuple[tuple[str, str], ...] = ()


class BlockJson(msgspec.Struct):
    path: str
    start: int
    stop: int
    replay_stop: int
    saves: tuple[int, ...]
    keepable: tuple[int, ...] = ()
    held: tuple[int, ...] = ()
    is_compiled: bool = False
    must_wrap: bool = False
    may_chain: bool = False
    must_chain: bool = False
    inputs: tuple[int, ...] = ()
    backward: tuple[int, int] = (0, 0)


class GraphJson(msgspec.Struct):
    values: tuple[ValueJson, ...]
    ops: tuple[OpJson, ...]
    outputs: tuple[int, ...]
    gradients: tuple[int, ...]
    calls: tuple[CallJson, ...] = ()
    symbols: tuple[SymbolJson, ...] = ()
    device: str = "cpu"
    caching_allocator: bool = False
    splits_runs: bool = False
    donates_saves: bool = False
    frees_tangents: bool = False
    alternatives: tuple[AlternativeJson, ...] = ()
    applied: tuple[tuple[str, str, str], ...] = ()
    declined: tuple[tuple[str, str, str], ...] = ()
    blocks: tuple[BlockJson, ...] | None = None


class TensorJson(msgspec.Struct, gc=False):
    name: str
    op: str
    bytes: int
    module: str
    source: str
    reason: str
    packed: bool = False
    save_method: str | None = None


class ScheduleJson(msgspec.Struct):
    saves: tuple[int, ...]
    steps: tuple[int, ...]
    packed: tuple[int, ...] = ()
    save_methods: tuple[str, ...] = ()  # one for each of `packed`; empty if all use the default save method
    unpacks: tuple[tuple[int, int], ...] = ()
    fused: bool = True
    overwrites: tuple[tuple[int, int], ...] = ()
    alternatives: tuple[int, ...] = ()
    wrapped: tuple[int, ...] = ()
    chained: bool = False
    offloads: tuple[tuple[int, int, int], ...] = ()
    waits: tuple[tuple[int, int], ...] = ()


class PlanJson(msgspec.Struct):
    peak_bytes: int
    saved_bytes: int
    replay_ns: int
    replay_flops: int
    replayed_transport: int
    budget_bytes: int | None
    regions: tuple[tuple[str, str], ...]
    sizes: tuple[tuple[str, int], ...]
    peak_place: str
    saved: tuple[TensorJson, ...]
    replayed: tuple[TensorJson, ...]
    held_at_peak: tuple[tuple[str, int], ...]
    in_flight: int
    schedule: ScheduleJson
    overhead_bytes: int = 0
    host_bytes: int = 0
    hidden_ns: int = 0
    notes: tuple[str, ...] = ()
    rewrites: tuple[tuple[str, str, str], ...] = ()


class StructureJson(msgspec.Struct):
    blocks: tuple[str, ...] = ()
    attention: tuple[str, ...] = ()
    router: tuple[str, ...] = ()
    experts: tuple[str, ...] = ()
    transport: tuple[str, ...] = ()


class MarkJson(msgspec.Struct):
    policy: _Policy
    checkpoints: tuple[int, ...]
    within: bool = False


class OptionsJson(msgspec.Struct):
    policy: tuple[_Policy, ...] = ()
    blocks: tuple[int | str, ...] = ()
    modules: tuple[str, ...] = ()
    budget: int | Literal["min"] | None = None
    device_memory: int | None = None
    largest: tuple[tuple[str, int], ...] = ()
    replay_transport: Literal["if_needed", "never", "if_cheaper"] = "if_needed"
    in_flight: int = 1
    imbalance: float = 1.25
    hardware: Hardware | None = None
    structure: StructureJson = msgspec.field(default_factory=StructureJson)
    save_format: str | None = None
    save_exact: tuple[str, ...] = ()
    save_packed: tuple[str, ...] = ()
    rewrites: tuple[str, ...] | Literal["auto", "free"] = "auto"
    outputs: tuple[int | str, ...] | None = None
    accumulate: bool = False
    offload: int | None = None
    capture: bool = True
    reentrant: bool | Literal["auto"] = "auto"
    two_batch_overlap: bool = False
    dump: str | None = None
    compiler: Literal["inductor", "eager"] = "inductor"
    inductor: tuple[tuple[str, _Constant], ...] = ()
    mode: str | None = None
    marks: tuple[MarkJson, ...] = ()


class DumpJson(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = 1
    rank: int = 0
    error: str | None = None
    options: OptionsJson
    sizes: dict[str, int] = {}
    transport: tuple[int, ...] | None = None
    agreed_alternatives: tuple[int, ...] | None = None
    wrappers: tuple[tuple[str, str], ...] = ()
    plan: PlanJson
    graph: GraphJson
