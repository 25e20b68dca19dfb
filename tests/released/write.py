"""Writes the files that stand for users' old ones. Run it once for a release, in a checkout of that release.

python -m tests.released.write FOLDER
"""

import contextlib
import dataclasses
import functools
import json
import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import recut
from tests.generated.crossing import one_rank
from tests.released.models import DecoratedBlock, Model, batch
from tests.support import TINY, routed

OPTIONS = {
    "none": {},
    "per_block": {"policy": "per_block"},
    "chunk": {"policy": "chunk"},
    "selected_blocks": {"policy": "selected_blocks", "blocks": [0, "blocks.2"]},
    "sub_block": {"policy": ["attention", "moe_expert"], "structure": {"router": "*.router", "transport": "ops::*"}},
    "unpermute": {"policy": "unpermute"},
    "reentrant": {"policy": "per_block", "reentrant": True},
    "lowest": {"budget": "min", "hardware": "h100", "in_flight": 2, "imbalance": 1.1, "replay_transport": "never"},
    "budget": {"budget": "1MiB", "inductor": {"max_autotune": False}, "mode": "default"},
    "packed": {"save_format": "mxfp8", "save_exact": "blocks.0", "save_packed": "blocks.1"},
}
_MACHINES_PATH = r'"[^"]*/(tests/|benchmarks/|recut/|torch/)'


def set_up_models():
    """A model for each kind of set-up, by name."""
    torch.manual_seed(0)
    models = {name: recut.apply(Model(), **options) for name, options in OPTIONS.items()}
    models["block_alone"] = recut.apply(Model(), policy="per_block").blocks[1]
    models["one_region"] = recut.recompute(Model())
    models["decorated"] = Model(DecoratedBlock)
    models["nested"] = recut.apply(Model(), policy="attention")
    recut.apply(models["nested"].blocks[0], policy="moe_expert")
    own = models["own_attributes"] = Model()
    own.pool, own.checkpoint = recut.BufferPool(1, (2, 2)), recut.checkpoint
    own.blocks[0].forward = functools.partial(type(own.blocks[0]).forward, own.blocks[0])
    recut.apply(own, policy="per_block")
    for model in (models["one_region"], models["decorated"]):  # a decorated instance is set up at its first call
        model(batch()).sum().backward()
        model.zero_grad()
    return models


class _Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = dict.fromkeys(["bmm", "mm", "addmm", "index", "clamp"], 0)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (name := op.overloadpacket.__name__) in self.ops:
            self.ops[name] += 1
        return op(*args, **(kwargs or {}))


def work_of_a_step(model):
    """How often a steady step runs the operators that show what it replays and packs."""
    model(batch()).sum().backward()
    model.zero_grad()
    with _Count() as count:
        model(batch()).sum().backward()
    return count.ops


def compiled_step(options, is_marked=False):
    model = recut.apply(Model(), policy="attention") if is_marked else Model()
    torch.compile(model, backend="recut", options=options, fullgraph=True)(batch())


def recorded_step(options):
    recut.apply(Model(), **options)(batch()).sum().backward()


def overlapped_step(options):
    """Its plan replays under collectives, and takes rewrites."""
    with one_rank():
        model, inputs = routed(dataclasses.replace(TINY, blocks=2, seq=128), dist.group.WORLD)
        torch.compile(model, backend="recut", options=options, fullgraph=True)(*inputs)


DUMPS = {
    "packed": (compiled_step, {"save_format": "mxfp8", "save_exact": "blocks.0", "compiler": "eager"}),
    "over_budget": (compiled_step, {"budget": 100, "inductor": {"max_autotune": False}}),
    "marked": (functools.partial(compiled_step, is_marked=True), {"compiler": "eager"}),
    "recorded": (recorded_step, {"budget": "min"}),
    "overlapped": (overlapped_step, {"policy": "per_block", "budget": "min", "hardware": "h100", "compiler": "eager"}),
}


def write_dump(path, step, options):
    torch.compiler.reset()
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(recut.BudgetError):
            step({**options, "dump": folder})
        (written,) = Path(folder).iterdir()
        path.write_text(re.sub(_MACHINES_PATH, r'"\1', written.read_text()))


if __name__ == "__main__":
    folder, models = Path(sys.argv[1]), set_up_models()
    torch.save(models, folder / "models.pt")
    work = {name: work_of_a_step(model) for name, model in models.items()}
    (folder / "work.json").write_text(json.dumps(work) + "\n")
    for name, (step, options) in DUMPS.items():
        write_dump(folder / f"dump_{name}.json", step, options)
