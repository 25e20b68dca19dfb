"""Pipelines on two ranks: every kind of schedule, what each stage holds, and refusals that reach every rank."""

import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import recut
from benchmarks import meter
from examples.stacks import pipeline
from examples.stacks.common import SHAPE, fit
from recut.compat.distributed import local_stages
from tests.distributed.ranks import assert_passes
from tests.stacks.support import applied, assert_same_training, both, whole, wrapped
from tests.support import Residual, Stack, compiled, routed, worst_error

FOUR_BLOCKS = dataclasses.replace(SHAPE, blocks=4)


def compile_stages(schedule):
    for stage in local_stages(schedule):
        whole()(stage.submod)


def trains_alike(name, way):
    prepare = {
        "captured": applied(policy="per_block"),
        "wrappers": wrapped(policy="per_block"),
        "chunk": applied(policy="chunk"),
        "wrappers with a budget": wrapped(budget="min"),
        "graphs with a budget": both(applied(budget="min"), compile_stages),
    }[way]
    assert_same_training(pipeline.train, prepare, name, is_captured="captured" in way)


def the_count_is_what_the_schedule_really_holds(name):
    schedule, modules, step = pipeline.build(name, FOUR_BLOCKS)
    stages, most = local_stages(schedule), {}

    def note(stage, *_):
        held = stage.fwd_cache if hasattr(stage, "fwd_cache") else stage._forward_chunk_states  # from PyTorch 2.16
        most[stage.stage_index] = max(most.get(stage.stage_index, 0), len(held) + 1)

    for stage, module in zip(stages, modules, strict=True):
        module.register_forward_hook(functools.partial(note, stage))
    step(0)
    counts = recut.in_flight(schedule)
    assert list(counts) == list(range(2 * len(stages)))
    assert most.items() <= counts.items()


def every_rank_is_within_its_budget(name, way):
    shape = dataclasses.replace(SHAPE, blocks=4 if way == "graphs" else 8, width=64, seq=128)
    schedule, modules, step = pipeline.build(name, shape)

    def peak():
        modules.zero_grad()
        return meter.peak_of(lambda: step(0))

    step(0)
    budget = int((0.9 if name != "1F1B" else 0.38 if way == "graphs" else 0.55) * max(meter.across_ranks(peak())))
    # The schedule's own: the gradient that it is sending, and the loss's two tensors, which here are no larger.
    recut.apply(schedule, budget=budget - 3 * 4 * shape.batch * shape.seq * shape.width, capture=way != "wrappers")
    if way == "graphs":
        compile_stages(schedule)
    assert max(peak(), peak()) <= budget
    early, late = meter.across_ranks(recut.plans(modules[0])[-1].replay_flops)
    assert early > late or name != "1F1B"


def a_policy_need_only_match_in_one_stage():
    schedule, modules, step = pipeline.build("1F1B", SHAPE)  # the first stage has only the dense block
    for options in ({"policy": "moe_expert"}, {"policy": "selected_blocks", "blocks": [1]}):
        recut.apply(schedule, **options, capture=False)
        step(0)
    recut.remove(schedule)
    assert "forward" not in vars(modules[0])


def a_refusal_reaches_every_rank():
    schedule, modules, _ = pipeline.build("1F1B", SHAPE)
    for options, message in [
        ({"policy": "selected_blocks", "blocks": [1, 7]}, "block 7 matches nothing in any stage"),
        ({"policy": "per_block", "structure": {"experts": "*.experts"}}, "stage 0: unknown module for experts"),
        ({"budget": "1GiB", "in_flight": 2}, "its own in_flight"),
    ]:
        with pytest.raises(ValueError, match=message):
            recut.apply(schedule, **options)
    if dist.get_rank() == 1:
        block = modules[0].blocks["1"]
        block.register_buffer("tokens_per_expert", torch.zeros(1))
        modules[0].blocks["1"] = checkpoint_wrapper(block)
    with pytest.raises(ValueError, match=r"stage 1: blocks\.1 is in torchtitan's checkpoint wrapper"):
        recut.apply(schedule, policy="per_block")
    assert "forward" not in vars(modules[0])


CASES = [
    ("trains_alike", "GPipe", "chunk"),
    *(("trains_alike", name, "wrappers") for name in ("1F1B", "Interleaved1F1B", "ZBVZeroBubble")),
    *(("trains_alike", name, "wrappers with a budget") for name in ("GPipe", "InterleavedZeroBubble")),
    ("trains_alike", "ZBVZeroBubble", "captured"),
    *(("trains_alike", name, "graphs with a budget") for name in ("1F1B", "ZBVZeroBubble")),
    *(("the_count_is_what_the_schedule_really_holds", name) for name in ("GPipe", "1F1B", "Interleaved1F1B")),
    *(("every_rank_is_within_its_budget", "1F1B", way) for way in ("captured", "wrappers", "graphs")),
    *(("every_rank_is_within_its_budget", name, "wrappers") for name in ("Interleaved1F1B", "ZBVZeroBubble")),
    ("a_policy_need_only_match_in_one_stage",),
    ("a_refusal_reaches_every_rank",),
]
if torch.__version__ < "2.12":  # whose zero-bubble schedules fail on this model over gloo, with no recompute
    CASES = [case for case in CASES if "ZeroBubble" not in str(case)]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_on_two_ranks(case):
    assert_passes(__name__, CASES, case)


def with_expert_parallelism():
    """Two stages, each on a pair of ranks that hold its experts between them."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stages", "experts"))
    index = mesh.get_local_rank("stages")

    def train(prepare):
        model, (tokens, targets) = routed(SHAPE, mesh.get_group("experts"), mesh.get_local_rank("experts"))
        module = pipeline.Stage(model, index, 2)
        stage = PipelineStage(module, index, 2, torch.device("cpu"), group=mesh.get_group("stages"))
        schedule = prepare(Schedule1F1B(stage, 2, loss_fn=pipeline.loss))

        def step(_):
            schedule.step(target=targets) if index else schedule.step(tokens)

        step(-1)  # the first step also runs each stage on blank inputs, whose routes are arbitrary
        for metric in module.buffers():
            metric.zero_()
        return fit(module, step)

    assert_same_training(train, applied(policy="per_block", budget="1GiB", rewrites="none"), is_captured=True)


FOUR = [("with_expert_parallelism",)]


def test_experts_on_four_ranks():
    assert_passes(__name__, FOUR, FOUR[0], ranks=4)


@pytest.mark.parametrize("way", ["backend", "wrappers"])
def test_with_many_in_flight_a_budget_takes_a_chunk(way):
    model, reference, x = Stack(Residual, count=18), Stack(Residual, count=18), torch.randn(512, 16)
    reference.load_state_dict(model.state_dict())
    options = {"budget": "min", "in_flight": 256}
    call = compiled(model, options) if way == "backend" else recut.apply(model, **options, capture=False)
    for run in (call, reference):
        sum(run(x) for _ in range(2)).backward()
    assert worst_error(model, reference) < 1e-5
    assert recut.plans(model)[-1].saved_bytes < 8 * x.nbytes  # per_block would keep 18 inputs


def test_in_flight_takes_only_a_schedule():
    with pytest.raises(TypeError, match="pipeline schedule"):
        recut.in_flight("1F1B")
