"""The dump file's format. docs/dumps.md gives its limits.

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


class ValueJson(msgspec.Struct, gc=False):  # a storage; a view has none
    name: str
    bytes: _Size  # a size is a whole number, or text that `recut.ir.sizes` parses
    dtype: str = "float32"
    shape: tuple[_Size, ...] = ()
    owner: Literal["step", "weight", "input", "state", "tangent"] = "step"
    packable: bool = False  # the default save method suits it, so it is dense whatever `dense` says
    dense: bool = False  # it has no gaps in memory
    mask: bool = False  # it is an attention mask


class OpJson(msgspec.Struct, gc=False):
    name: str  # the node's
    target: str  # its operator
    inputs: tuple[int, ...]  # the values that it reads
    outputs: tuple[int, ...]  # the values that it writes
    backward: bool = False
    kernel: Literal["fused", "stored", "extern"] = "extern"  # stored is fused, and always written
    work: Literal["elementwise", "matmul", "grouped_matmul", "attention", "transport", "unknown"] = "elementwise"
    flops: _Size = 0
    scratch_bytes: _Size = 0  # allocated and freed within the call
    pin: Literal["route", "random", "effect", "user"] | None = None  # why it never runs twice
    widens: bool = False  # it casts to a wider float
    group: str = ""  # a collective's process group
    call: int = -1  # its innermost module call
    checkpoint: int = -1  # the number of the user's checkpoint around it
    source: str = ""  # its source line
    aligned_inputs: tuple[int, ...] = ()  # those that it reads only at the offset that it writes
    # Those that are no tensors, by name. A dtype, a symbolic number or an infinity is text.
    arguments: tuple[tuple[str, _Constant | tuple[_Constant, ...]], ...] = ()
    inner_bytes: _Size = 0  # for a loop over tiles: its memory traffic besides its products'
    inner_kernels: int = 0  # the kernels that such a loop launches
    streamed_bytes: _Size = 0  # its products' traffic in weights and sums


class CallJson(msgspec.Struct):  # a call of a module
    path: str
    kind: str  # its class
    parent: int = -1


class SymbolJson(msgspec.Struct):
    name: str
    size: _Size  # the traced number, or an estimate over earlier symbols
    received: bool = False  # it counts rows that `imbalance` scales


class AlternativeJson(msgspec.Struct):  # other ops for a span
    rewrite: str  # a plan takes together all those of one rewrite, form and number of tiles
    replacements: tuple[tuple[int, tuple[OpJson, ...]], ...]  # an op's position, and the ops in its place
    values: tuple[ValueJson, ...] = ()  # its own, which its ops number from the end of the graph's
    path: str = ""  # the module that it rewrites
    form: str = ""
    tiles: int = 1
    along: tuple[tuple[str, str], ...] = ()  # the name and description of each other rewrite that comes with it


class BlockJson(msgspec.Struct):  # a call of a block in a recorded step
    path: str
    start: int  # with `stop`, its span of forward ops
    stop: int
    replay_stop: int  # the op after its last save
    saves: tuple[int, ...]  # the values that autograd saves
    keepable: tuple[int, ...] = ()  # those that a wrapper can keep
    held: tuple[int, ...] = ()  # those that something else holds until its backward ends
    is_compiled: bool = False  # it was captured
    must_wrap: bool = False  # it always has a wrapper
    may_chain: bool = False  # it may be part of a chunk
    must_chain: bool = False  # it must be
    inputs: tuple[int, ...] = ()  # the values that it holds as inputs, and could offload
    backward: tuple[int, int] = (0, 0)  # if captured: its first backward op, and the op after its last


class GraphJson(msgspec.Struct):  # things refer to each other by position, and -1 is none
    values: tuple[ValueJson, ...]
    ops: tuple[OpJson, ...]  # forward ops come first, in the order that they run
    outputs: tuple[int, ...]  # with `gradients`, the values that outlive the step
    gradients: tuple[int, ...]
    calls: tuple[CallJson, ...] = ()
    symbols: tuple[SymbolJson, ...] = ()
    device: str = "cpu"
    caching_allocator: bool = False  # storages are rounded as on CUDA
    splits_runs: bool = False  # unrelated parts of a run are separate kernels
    donates_saves: bool = False  # a backward with no recompute may overwrite its saves
    frees_tangents: bool = False  # backward frees the outputs' gradients
    alternatives: tuple[AlternativeJson, ...] = ()
    applied: tuple[tuple[str, str, str], ...] = ()  # rewrites already in its ops: name, module path and description
    declined: tuple[tuple[str, str, str], ...] = ()  # rewrites that do not apply: name, module path and reason
    blocks: tuple[BlockJson, ...] | None = None  # null unless the step was recorded


class TensorJson(msgspec.Struct, gc=False):
    name: str
    op: str
    bytes: int
    module: str
    source: str
    reason: str
    packed: bool = False  # its save method is lossy
    save_method: str | None = None


class ScheduleJson(msgspec.Struct):  # positions are in the graph once `alternatives` have replaced their spans
    saves: tuple[int, ...]  # values
    steps: tuple[int, ...]  # every op that backward runs, replays included
    packed: tuple[int, ...] = ()  # the saves that are kept as stand-ins
    save_methods: tuple[str, ...] = ()  # one for each of `packed`; empty if all use the default save method
    unpacks: tuple[tuple[int, int], ...] = ()  # a position in `steps`, and the value that is loaded before it
    fused: bool = True  # Inductor runs the unpacks
    overwrites: tuple[tuple[int, int], ...] = ()  # a position, counting unpacks and waits, and the value replaced
    alternatives: tuple[int, ...] = ()
    wrapped: tuple[int, ...] = ()  # in a recorded step, the blocks that have a wrapper
    chained: bool = False  # those are replayed as one chunk
    offloads: tuple[tuple[int, int, int], ...] = ()  # a value, and the forward ops before its copy and its wait
    waits: tuple[tuple[int, int], ...] = ()  # a position in `steps`, and the value that is waited for before it


class PlanJson(msgspec.Struct):  # as `recut.Plan`, which docs/options.md describes
    peak_bytes: int
    saved_bytes: int
    replay_ns: int
    replay_flops: int
    replayed_transport: int
    budget_bytes: int | None
    regions: tuple[tuple[str, str], ...]  # each one's kind and module path
    sizes: tuple[tuple[str, int], ...]  # each symbol's value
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
    rewrites: tuple[tuple[str, str, str], ...] = ()  # each one's name, module path and description


class StructureJson(msgspec.Struct):
    blocks: tuple[str, ...] = ()
    attention: tuple[str, ...] = ()
    router: tuple[str, ...] = ()
    experts: tuple[str, ...] = ()
    transport: tuple[str, ...] = ()


class MarkJson(msgspec.Struct):  # a region from `recut.apply` or the decorator
    policy: _Policy
    checkpoints: tuple[int, ...]  # the numbers in its ops' `checkpoint`
    within: bool = False  # the policy applies within them


class OptionsJson(msgspec.Struct):  # as in docs/options.md, with the budget in bytes and the profile spelled out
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
    rank: int = 0  # the one that wrote it
    error: str | None = None  # the budget error; with one, `plan` has the lowest peak
    options: OptionsJson
    sizes: dict[str, int] = {}  # symbols whose values replace the traced ones
    transport: tuple[int, ...] | None = None  # the forward collectives, by order, that the ranks agreed to replay
    agreed_alternatives: tuple[int, ...] | None = None  # likewise; both are null if no agreement was needed
    wrappers: tuple[tuple[str, str], ...] = ()  # the kind and module path of each wrapper around this graph
    plan: PlanJson
    graph: GraphJson
