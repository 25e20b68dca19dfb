"""The options that both kinds of generated program add to their own, and what it takes to run with them."""

import contextlib

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives

import recut
from recut.options import REWRITES
from tests.ops.copy_double import late_copies

# Each option, the chance that a case has it, and its values.
_ANY = {
    "rewrites": (0.5, ["auto", "none", *([name] for name in REWRITES), list(REWRITES)]),
    "accumulate": (0.25, [True]),
    "offload": (0.15, ["1GiB", "1GiB", "24KiB"]),  # only CUDA offloads, so it is likelier there
    "save_format": (0.2, ["mxfp8"]),
    "in_flight": (0.2, [2, 3]),
    "hardware": (0.25, ["h100"]),  # whose plans replay under collectives
}
_WITH_A_BUDGET = {"replay_transport": (0.5, ["never", "if_needed", "if_cheaper"])}
_SHARES = {"auto": 0.9, "60%": 0.6}  # the least that each stands for on any device
exercised = set()  # what the plans of the latest cases did, which shows that a run is not idle


def more_options(draw, options, device, largest):
    """Some options with others added at random. `largest` is that option's value, if it is drawn.

    A budget or a `device_memory` that is a float leaves that share of the floor as room. See `in_bytes`.
    """
    options, has_budget = dict(options), "budget" in options
    for name, (chance, values) in (_ANY | _WITH_A_BUDGET if has_budget else _ANY).items():
        if draw.random() < (0.7 if (name, device) == ("offload", "cuda") else chance):
            options.setdefault(name, draw.choice(values))
    if has_budget and draw.random() < 0.3:
        options["largest"] = largest
    if has_budget and draw.random() < 0.3:
        options |= {"budget": draw.choice(list(_SHARES)), "device_memory": draw.choice([0.1, 0.5])}
    return options


def in_bytes(options, run, model, device):
    """The options with each float turned into bytes. `run(options)` trains a model that is like `model`."""
    room = options.get("device_memory", options.get("budget"))
    if not isinstance(room, float):
        return options
    try:
        run(options | {"budget": 1, "device_memory": None})
    except recut.BudgetError as error:
        budget = int(error.minimum_bytes * (1 + room))
    else:
        raise AssertionError("a budget of one byte was accepted")
    if "device_memory" not in options:
        return options | {"budget": budget}
    # The weights, their gradients, the two moments that "auto" expects, and the inputs, as an allocator rounds them.
    held = sum(-(-it.nbytes // 512) * 512 for it in (*model.parameters(), *model.buffers()))
    resident = 4 * held + (1 << 14) + (torch.cuda.memory_allocated() if device == "cuda" else 0)
    return options | {"device_memory": int(1.01 * (budget + resident) / _SHARES[options["budget"]])}


def fewer_options(options):
    """The same options without each one in turn."""
    together = {"policy": ("blocks", "modules"), "budget": ("device_memory", "largest")}
    names = (name for name in options if name not in ("blocks", "modules", "device_memory"))
    dropped = ((name, *together.get(name, ())) for name in names)
    return [{name: value for name, value in options.items() if name not in some} for some in dropped]


def exchange(rows):
    """An all-to-all within a group of one rank."""
    return collectives.all_to_all_single_autograd(rows.contiguous(), None, None, dist.group.WORLD)


@contextlib.contextmanager
def one_rank():
    """A default process group of this process alone."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def surroundings(has_collectives):
    """Gives a case its process group, and makes each copy to or from the host as late as it may be."""
    with one_rank() if has_collectives else contextlib.nullcontext(), late_copies() as stream:
        yield
    if stream.started:
        exercised.add("offload")


def note_plans(model):
    for plan in recut.plans(model):
        exercised.update(name for name, _, _ in plan.rewrites)
        done = {
            "packing": any(it.packed for it in plan.saved),
            "replayed collective": plan.replayed_transport,
            "replay under a collective": plan.hidden_ns,
        }
        exercised.update(filter(done.get, done))
