"""Unusual use of a step is right or clearly refused, and a long run neither grows nor recompiles."""

import concurrent.futures
import copy
import gc
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo import eval_frame
from torch.utils.flop_counter import register_flop_formula

import recut
from tests.backend.test_faults import Counting, batch
from tests.distributed.ranks import in_processes
from tests.runtime.paths import compile_blocks
from tests.support import Residual, Stack, assert_matches, compiled, one_step, routed, worst_error

WAYS = {
    "region": lambda model, compiler: compiled(model, {"policy": "per_block"}, compiler),
    "budget": lambda model, compiler: compiled(model, {"budget": "min"}, compiler),
    "captured": lambda model, _: recut.apply(model, budget="min"),
    "wrappers": lambda model, _: recut.apply(model, policy="per_block", capture=False),
    "reentrant": lambda model, _: recut.apply(model, policy="per_block", reentrant=True),
    "chunk": lambda model, _: recut.apply(model, policy="chunk"),
    "wrappers with a budget": lambda model, _: recut.apply(model, budget="min", capture=False),
    "wrapped graphs": lambda model, compiler: compile_blocks(recut.apply(model, policy="per_block"), "recut", compiler),
}
every_way = pytest.mark.parametrize("way", WAYS)
fails = {"now": False}


def pair(way, block=Residual, compiler="eager", count=2):
    """A model, its call under recut, and a copy with no recompute."""
    model = Stack(block, count)
    reference = copy.deepcopy(model)
    return model, WAYS[way](model, compiler), reference


@pytest.mark.parametrize(("way", "compiler"), [*((way, "eager") for way in WAYS), ("region", "inductor")])
def test_a_graph_is_retained_after_one_that_was_not(way, compiler):
    model, call, reference = pair(way, compiler=compiler)
    for run, module in ((call, model), (reference, reference)):
        run(batch()).backward()
        loss = run(x := batch(seed=1).requires_grad_())
        module.blocks[0].up.bias.grad[:16] += torch.autograd.grad(loss, x, retain_graph=True)[0].sum(0)
        loss.backward(retain_graph=True)
        loss.backward(inputs=[module.blocks[1].up.weight])
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
    assert worst_error(model, reference) < 1e-5


@every_way
def test_a_second_derivative_is_right_or_refused(way):
    def penalise(run):
        x = batch().requires_grad_()
        loss = run(x)
        (loss + 1e4 * torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()).backward()

    model, call, reference = pair(way)
    if way in ("captured", "wrappers", "chunk", "wrappers with a budget"):
        penalise(call)
        penalise(reference)
        assert worst_error(model, reference) < 1e-4
    else:
        with pytest.raises(RuntimeError, match=r"double backward|second derivative"):
            penalise(call)


@torch.library.custom_op("unusual::fragile", mutates_args=())
def fragile(x: torch.Tensor) -> torch.Tensor:
    """A test double for a kernel that runs out of memory."""
    if fails["now"]:
        raise torch.OutOfMemoryError("in the replay")
    return x.clone()


fragile.register_fake(torch.empty_like)
fragile.register_autograd(lambda ctx, grad: grad)
register_flop_formula(torch.ops.unusual.fragile)(lambda shape, **_: 1)


class Fragile(Counting):
    def forward(self, x):
        x = torch.nn.functional.dropout(super().forward(x), 0.1)
        return self.down(fragile(self.up(x)).sin())


@every_way
def test_an_exception_in_a_replay_leaves_no_trace(way, monkeypatch):
    model, call, reference = pair(way, Fragile, count=3)  # so that the lowest peak needs a replay
    states = []
    for run, module in ((call, model), (reference, reference)):
        torch.manual_seed(1)
        loss = run(batch())
        if module is model:
            with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match="in the replay"):
                patch.setitem(fails, "now", True)
                loss.backward()
        module.zero_grad()
        run(batch(seed=1)).backward()
        states.append([torch.get_rng_state(), *module.buffers(), [block.steps for block in module.blocks]])
    torch.testing.assert_close(*states)
    assert worst_error(model, reference) < 1e-3


@pytest.fixture
def nested_frames_compiled_again():
    """Two threads in `fullgraph=True` calls can leave PyTorch 2.11 skipping nested frames for the whole process."""
    yield
    if torch.__version__ < "2.12":
        eval_frame.set_eval_frame_override(eval_frame._EvalFrameOverride.NONE)


@every_way
@pytest.mark.usefixtures("nested_frames_compiled_again")
def test_threads_train_a_model_each_and_may_hand_backward_on(way):
    pairs = [pair(way) for _ in range(2)]

    def train(run):
        for seed in range(8):
            run(batch(seed=seed)).backward()
        return run(batch())

    for _, call, reference in pairs:  # Dynamo compiles on one thread at a time
        call(batch())
        train(reference).backward()
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        losses = list(threads.map(train, [call for _, call, _ in pairs]))
    sum(losses).backward()
    assert max(worst_error(model, reference) for model, _, reference in pairs) < 1e-5


@pytest.mark.parametrize("way", ["wrappers", "reentrant"])
def test_threads_may_draw_from_one_generator(way):
    """Another thread draws in the middle of a forward, so the generator's state at its start no longer replays it."""

    class Interrupted(Residual):
        def forward(self, x):
            hidden = torch.nn.functional.dropout(self.up(x), 0.5)
            if fails["now"]:
                with concurrent.futures.ThreadPoolExecutor(1) as threads:
                    threads.submit(torch.rand, 8).result()
            return self.down(torch.nn.functional.dropout(hidden, 0.5))

    model, call, reference = pair(way, Interrupted)
    for run in (reference, call):
        torch.manual_seed(1)
        fails["now"] = True
        loss, fails["now"] = run(batch()), False
        loss.backward()
    assert worst_error(model, reference) < 1e-5


@every_way
def test_nested_regions_replay_once(way):
    @recut.recompute
    class Inner(Counting):
        def forward(self, x):
            return recut.checkpoint(super().forward, x).tanh()

    model, reference = Stack(Inner, count=2), Stack(Counting, count=2)
    reference.load_state_dict(model.state_dict())
    for block in reference.blocks:
        block.register_forward_hook(lambda module, args, result: result.tanh())
    WAYS[way](model, "eager")(batch()).backward()
    reference(batch()).backward()
    assert worst_error(model, reference) < 1e-3
    assert [(block.steps, block.count.item()) for block in model.blocks] == [(1, 1)] * 2


def test_reduce_overhead():
    model = Stack(Residual, count=2)
    reference = copy.deepcopy(model)
    for run in (reference, compiled(model, {"policy": "per_block", "mode": "reduce-overhead"}, "inductor")):
        for seed in range(3):
            run(batch(seed=seed)).backward()
    assert worst_error(model, reference) < 1e-5


@pytest.mark.parametrize("way", ["budget", "captured", "reentrant", "wrappers with a budget", "wrapped graphs"])
def test_200_steps_neither_grow_nor_recompile(way):
    def live():
        things = gc.get_objects()
        ours = sum(str(type(thing).__module__).startswith("recut.") for thing in things)
        return sum(thing.nbytes for thing in things if type(thing) is torch.Tensor), ours, len(recut.plans(model))

    model, call, _ = pair(way)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.01), []
    gc.collect()
    gc.disable()
    try:
        for step in range(200):
            with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
                optimizer.zero_grad()
                call(batch(32, step)).backward()
                optimizer.step()
            seen += [live()] if step in (9, 199) else []
    finally:
        gc.enable()
    assert seen[0] == seen[1]


def survive_a_dead_rank():
    """The second rank dies between a forward and its backward, whose replay needs it. So does the next step."""
    errors, losses = [], []
    for way in ("budget", "wrappers", "wrappers with a budget"):
        model, inputs = routed(group=dist.group.WORLD)
        model.blocks = model.blocks[1:2]
        call = WAYS[way](model, "eager")
        losses.append((call(*inputs), call, inputs))
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(9)
    for loss, call, inputs in losses:
        for attempt in (loss.backward, lambda call=call, inputs=inputs: call(*inputs)):
            with pytest.raises(RuntimeError) as error:
                attempt()
            errors.append(str(error.value))
    return errors


def test_a_rank_that_dies_gives_the_others_an_error():
    (errors,) = in_processes(survive_a_dead_rank, timeout=120, statuses=[0, 9])  # well under the group's own timeout
    assert len(errors) == 6 and all("peer" in error or "pipe" in error for error in errors)


class Nested(Residual):
    @torch.compiler.nested_compile_region
    def forward(self, x):
        return x + self.down(self.up(x).tanh())


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_nested_compile_region_is_replayed_whole(compiler):
    model, x = Stack(Nested), torch.randn(8, 16, requires_grad=True)
    assert_matches(model, one_step(x), {"policy": "per_block"}, compiler)
    (plan,) = recut.plans(model)
    assert [kind for kind, _ in plan.regions] == ["per_block"] * 3
    assert plan.saved_bytes <= 3 * x.nbytes


@pytest.mark.parametrize("options", [{"budget": "1GiB"}, {"policy": "attention"}])
def test_what_would_have_to_see_inside_one_is_refused(options):
    with pytest.raises(ValueError, match="nested_compile_region hides"):
        compiled(Stack(Nested), options)(torch.randn(8, 16))


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize(
    "draw", [lambda x: F.dropout(x, 0.5), lambda x: x * torch.randn_like(x)], ids=["mask", "noise"]
)
def test_a_region_that_draws_and_needs_no_gradient(draw, compiler):
    frozen, x = compiled(lambda x: recut.checkpoint(draw, x), {}, compiler), torch.ones(64, 64)
    first, second = frozen(x), frozen(x)
    assert 0.9 < first.std() < 1.1
    assert not torch.equal(first, second)
