"""Crosses generated models with options, ways in and uses, and holds each against the same model with no recompute.

`python -m tests.generated.cases FIRST LAST [--compiler NAME] [--device cuda] [--shrink]` runs those seeds, and prints
a line for each and a count.
"""

import contextlib
import dataclasses
import functools
import random
import sys

import torch
from torch._functorch.partitioners import default_partition
from torch._inductor.custom_graph_pass import CustomPartitionerFn

import recut
from recut.compat.recompiling import draws_independent_of_fusion
from tests.generated import crossing, models
from tests.generated.models import BEYOND_A_SUBGRAPH, BREAKING, DRAWS, DYNAMIC, MOVES, WIDTH, Block, Model, Recipe

OPTIONS = [
    {},
    {"policy": "per_block"},
    {"policy": "chunk"},
    {"policy": "selected_blocks", "blocks": [0]},
    {"policy": "attention"},
    {"policy": "moe_expert"},
    {"policy": "unpermute"},
    {"policy": ["attention", "moe_expert"], "budget": "min"},
    {"budget": "min"},
    {"budget": "min", "in_flight": 40},
    {"budget": 0.1},  # a share of the way from the floor to twice the floor
    {"budget": 0.5},
]
TAKE_NESTED_GRAPHS = [*OPTIONS[:4], {"budget": "min"}]
# The way in, what is compiled, and the backend if it is not recut's.
WAYS = [
    *[("backend", "model")] * 2,
    *[(entry, "nothing") for entry in ("apply", "apply", "reentrant", "decorator")] * 3,
    *((entry, compiled) for entry in ("apply", "decorator") for compiled in ("model", "blocks")),
    *(("apply", compiled, backend) for compiled in ("one graph", "blocks") for backend in ("eager", "aot_eager")),
]
USES = ["once", "two in flight", "two shapes", "autograd.grad", "retain_graph", "no backward first"]
LOSS_KEYS = {"tuple": 0, "dict": "loss"}


@dataclasses.dataclass(frozen=True)
class Case:
    recipe: Recipe
    options: dict
    way: tuple
    use: str = "once"
    compiler: str = "eager"
    device: str = "cpu"

    @property
    def summary(self):
        return f"{', '.join(self.way)}; {self.options}; {self.use}"


def _moves_for(way, options):
    """The moves that a way takes with these options."""
    names = [*MOVES, *DYNAMIC, *BREAKING]
    left_out = {*BREAKING} if way[0] == "backend" or way[1] == "one graph" else set()
    if way[1] == "one graph":
        left_out.update(DYNAMIC, BEYOND_A_SUBGRAPH if way[2] == "eager" else ())
    if way[1] != "nothing" and (options not in TAKE_NESTED_GRAPHS or way[2:] == ("eager",)):
        left_out.add("nested")
    if way[2:] == ("aot_eager",):  # whose own partitioner gets these wrong
        left_out.update(["read_then_write", "write_then_read"])
    return [name for name in names if name not in left_out]


def generate(seed, compiler=None, device="cpu"):
    """With a compiler, or "none", the case takes a way that uses just that. On CUDA the default is Inductor."""
    draw = random.Random(seed)
    ways = [way for way in WAYS if compiler is None or (way[1] == "nothing") == (compiler == "none")]
    ways = [way for way in ways if compiler != "inductor" or len(way) == 2]
    options, way = draw.choice(OPTIONS), draw.choice(ways)
    by_default = compiler is None and device == "cuda" and len(way) == 2 and way[1] != "nothing"
    compiler = "inductor" if compiler == "inductor" or by_default else "eager"
    if way[1] == "one graph":  # another backend's, which holds no budget
        unmet = ("moe_expert", "unpermute") if way[2] == "eager" else ()
        options = draw.choice([it for it in OPTIONS if "budget" not in it and it.get("policy") not in unmet])
    names = _moves_for(way, options)
    needed = {"attention": ["attention"], "moe_expert": ["route"], "unpermute": ["route"]}
    policies = options.get("policy") if isinstance(options.get("policy"), list) else [options.get("policy")]

    def moves():
        chosen = draw.choices(names, k=draw.randint(1, 4)) + [name for it in policies for name in needed.get(it, [])]
        draw.shuffle(chosen)
        return tuple((name, draw.choice([0, 0, 0, 1, 2]), draw.randrange(5)) for name in chosen)

    count = draw.randint(2, 5) if way[1] == "nothing" else 2
    blocks = (moves(),) * count if draw.random() < 0.4 else tuple(moves() for _ in range(count))
    recipe = Recipe(blocks, draw.random() < 0.2, draw.random() < 0.2)
    if way[1] == "nothing" and seed % 2:  # the others are captured where they can be
        options = options | {"capture": False}
    return Case(recipe, options, way, draw.choice(USES), compiler, device)


def cross(case, seed):
    """A case with more options, and a model and a use on which they have an effect.

    It draws apart from `generate`, so that the seeds which tests name keep their programs.
    """
    draw, recipe, options = random.Random(f"cross {seed}"), case.recipe, case.options
    if options.get("policy") in (None, "selected_blocks") and draw.random() < 0.3:
        called = ["*.linear", "blocks.1", *(["Routed", "*.experts"] if recipe.uses(["route"]) else [])]
        called += ["*.attention"] if recipe.uses(["attention"]) else []
        options = options | {"policy": "modules", "blocks": None, "modules": draw.sample(called, draw.randint(1, 2))}
    if case.way[1] != "one graph" and "budget" not in options and not recipe.uses(["nested"]) and draw.random() < 0.2:
        options = options | {"budget": draw.choice(["min", 0.1, 0.5])}
    options = crossing.more_options(draw, options, case.device, largest={"batch": 64})
    recipe = dataclasses.replace(recipe, has_logits=draw.random() < 0.5)
    if draw.random() < 0.3:
        recipe = dataclasses.replace(recipe, result=draw.choice(list(LOSS_KEYS)))
        options |= {"outputs": [LOSS_KEYS[recipe.result]]} if draw.random() < 0.8 else {}
    if case.device == "cpu" and draw.random() < (0.7 if "replay_transport" in options else 0.15):
        recipe = dataclasses.replace(recipe, blocks=tuple((*moves, ("exchange", 0, 0)) for moves in recipe.blocks))
    # Wrappers follow a plan only from their second step on. `accumulate` refuses `autograd.grad`.
    is_refused = case.use == "autograd.grad" and "accumulate" in options
    use = "three steps" if is_refused or draw.random() < (0.5 if "budget" in options else 0.1) else case.use
    return dataclasses.replace(case, recipe=recipe, options=options, use=use)


class SavingEverything(CustomPartitionerFn):
    def __call__(self, joint, inputs, *, num_fwd_outputs, **_):
        return default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs)

    def uuid(self):
        return "saving everything"


def build(case, options, dtype=torch.float64):
    """With no options, the reference: uncompiled, unless Inductor's own draws call for stock Inductor."""
    entry, compiled, backend = (*case.way, "recut")[:3]
    kind, stack = Block, Model
    if options is not None and entry == "decorator":
        if options.get("policy") in (None, "per_block"):
            kind = recut.recompute(capture=options.get("capture"))(type("Decorated", (Block,), {}))
        if options.keys() - {"policy", "capture"} or kind is Block:
            stack = recut.recompute(**options)(type("DecoratedModel", (Model,), {}))
    torch.manual_seed(0)
    model = stack(case.recipe, kind).to(case.device, dtype)
    for block in model.blocks:
        block.has_regions = options is not None and entry != "nothing"
    if options is not None and entry in ("apply", "reentrant"):
        reenters = entry == "reentrant" and options.get("policy") != "chunk"
        recut.apply(model, **options, reentrant=True if reenters else "auto")
    if options is None:
        if _has_stock_reference(case):
            # The stock partitioner may replay a read of a buffer from the value that was written after it.
            rewrites = case.recipe.uses(["read_then_write", "write_then_read"])
            model.compile(fullgraph=True, options={"custom_partitioner_fn": SavingEverything()} if rewrites else None)
        return model
    own = {"compiler": case.compiler, **(options if entry == "backend" else {})}
    if case.compiler == "inductor" and entry != "backend":  # or its draws would depend on where the graphs end
        own["inductor"] = {"fallback_random": True}
    whole = entry == "backend" or compiled == "one graph"
    for module in {"nothing": [], "blocks": model.blocks}.get(compiled, [model]):
        module.compile(backend=backend, options=own if backend == "recut" else None, fullgraph=whole)
    return model


def _loss(model, x, case):
    result = model(x)
    loss = result if case.recipe.result == "tensor" else result[LOSS_KEYS[case.recipe.result]]
    return loss + sum(it.auxiliary for it in model.blocks if it.auxiliary is not None)


def _train(model, case):
    """Everything that a use leaves behind."""
    torch.manual_seed(1)
    models.calls.update(noisy=0, logged=0)
    sizes = {"two in flight": (24, 24), "two shapes": (24, 18), "no backward first": (24, 24)}.get(case.use, (24,))
    earlier = 2 if case.use == "three steps" else 0
    sizes = [2 * rows if case.recipe.has_logits else rows for rows in (*[24] * earlier, *sizes)]  # for two tiles
    inputs = [torch.randn(rows, WIDTH, dtype=torch.float64).to(case.device) for rows in sizes]
    inputs = [x.requires_grad_(not case.recipe.frozen) for x in inputs]
    for x in inputs if "largest" in case.options else ():
        torch._dynamo.maybe_mark_dynamic(x, 0)
    for step, x in enumerate(inputs[:earlier], start=1):
        _loss(model, x, case).backward()
        models.calls["noisy"] = 1000 * step  # replays have moved it on, and it decides the next routes
    losses = [_loss(model, x, case) for x in inputs[earlier:]]
    leaves = {**dict(model.named_parameters()), **{f"input {index}": x for index, x in enumerate(inputs)}}
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    after_forward = {name: buffer.clone() for name, buffer in model.named_buffers()}
    if case.use == "autograd.grad":
        gradients = torch.autograd.grad(losses[0], list(leaves.values()), allow_unused=True)
        assert all(leaf.grad is None for leaf in leaves.values())
    else:
        if case.use == "retain_graph":
            losses[0].backward(retain_graph=True)
        for loss in losses[case.use == "no backward first" :]:
            loss.backward()
        gradients = [leaf.grad for leaf in leaves.values()]
    crossing.note_plans(model)
    return {
        "losses": [loss.detach() for loss in losses],
        "state after forward": after_forward,
        "state": dict(model.named_buffers()),
        "history": [block.history for block in model.blocks],
        "logged": models.calls["logged"],
        "generator": torch.get_rng_state(),
        "CUDA generator": torch.cuda.get_rng_state() if case.device == "cuda" else None,
        # A compiled graph gives zeros where autograd would give nothing.
        "gradients": {n: leaf * 0 if g is None else g for (n, leaf), g in zip(leaves.items(), gradients, strict=True)},
    }


def _run(case, options):
    """Returns what the use left, and whether it took a second try: the advice for when Dynamo gives up on a frame."""
    torch.compiler.reset()
    if options is None:  # stock Inductor would refuse `retain_graph`
        with torch._functorch.config.patch(donated_buffer=False):
            return _train(build(case, None), case), False
    try:
        return _train(build(case, options), case), False
    except recut.ReplayError as error:
        if "Dynamo gave up" not in str(error):
            raise
    return _train(build(case, options), case), True


def _with_budget(case):
    """The case's options, with a share turned into bytes."""
    return crossing.in_bytes(case.options, functools.partial(_run, case), Model(case.recipe).double(), case.device)


def _assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-7, atol=1e-9)


def _is_close(got, expected):
    with contextlib.suppress(AssertionError):
        _assert_close(got, expected)
        return True
    return False


def check(case):
    """Raises unless the case matches its reference. Returns "matched", or what it took."""
    with crossing.surroundings(case.recipe.uses(models.COLLECTIVE)):
        return _check(case)


def _check(case):
    expected, _ = _run(case, None)
    with torch._dynamo.config.patch(recompile_limit=64):
        got, refused = _run(case, _with_budget(case))
        if case.way[1] != "nothing" and not _is_close(got, expected):
            bare, _ = _run(dataclasses.replace(case, way=("nothing", case.way[1], "eager")), {})
            if _is_close(got, bare):  # docs/limits.md lists the fault that Dynamo has by itself
                return "wrong under Dynamo alone, and no more so with recompute"
        if _has_stock_reference(case) and not _is_close(got, expected):
            return _check_with_like_masks(case) if case.device == "cuda" else _check_with_atens_draws(case)
    _assert_close(got, expected)
    return "refused at its first step, and then matched" if refused else "matched"


def _has_stock_reference(case):
    return case.compiler == "inductor" and case.way[0] == "backend" and case.recipe.uses(DRAWS)


def _check_with_atens_draws(case):
    """With ATen's draws, uncompiled code can be the reference. It is taken only if stock Inductor fails against it."""
    expected = _assert_matches_uncompiled(case)
    with torch._inductor.config.patch(fallback_random=True):
        assert not _is_close(_run(case, None)[0], expected), "recut differs from stock Inductor, which is right"
    return "matched uncompiled code, which stock Inductor does not"


def _assert_matches_uncompiled(case):
    expected, _ = _run(dataclasses.replace(case, compiler="eager"), None)
    with torch._inductor.config.patch(fallback_random=True):
        _assert_close(_run(case, _with_budget(case))[0], expected)
    return expected


def _check_with_like_masks(case):
    """Two forwards that fuse a draw differently get other numbers. Both are run again with one way of drawing.

    That would hide a draw that is replayed with another fusion, so recut's backward may hold no draw at all.
    Stock Inductor may also run draws out of the program's order. Then its losses differ, and it is no reference.
    """
    with draws_independent_of_fusion() as draws:
        got, _ = _run(case, _with_budget(case))
        assert not draws.in_backward
        stock, _ = _run(case, None)
        if _is_close(got["losses"], stock["losses"]):
            _assert_close(got, stock)
            return "matched, with Inductor held to one way of drawing"
        _assert_close(got, _run(case, {})[0])
    _assert_matches_uncompiled(case)
    return "matched uncompiled code and no options, where stock Inductor's forward differs"


def smaller(case):
    """The cases that lack one thing which this one has."""
    blocks = case.recipe.blocks
    recipes = [{"again": False}, {"frozen": False}, {"has_logits": False}]
    recipes += [{"blocks": blocks[:at] + blocks[at + 1 :]} for at in range(len(blocks)) if len(blocks) > 1]
    for at, moves in enumerate(blocks):
        fewer = (moves[:index] + moves[index + 1 :] for index in range(len(moves)))
        recipes += [{"blocks": (*blocks[:at], some, *blocks[at + 1 :])} for some in fewer]
    candidates = [dataclasses.replace(case, use="once"), dataclasses.replace(case, compiler="eager")]
    candidates += [dataclasses.replace(case, recipe=dataclasses.replace(case.recipe, **change)) for change in recipes]
    candidates += [dataclasses.replace(case, options=options) for options in crossing.fewer_options(case.options)]
    return [candidate for candidate in candidates if candidate != case]


if __name__ == "__main__":
    from tests.generated.runner import main

    main(sys.modules[__name__])
