"""Custom operators inside regions, in graphs and in wrappers alike."""

import copy
import itertools
import random
import threading

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import recut
from recut.compat.operators import some_overload
from recut.ops import name_of
from tests.backend.test_faults import batch
from tests.ops.doubles import flash_attention_double, permute_double, rotating_dispatch_double
from tests.runtime import paths
from tests.support import Residual, Stack, compiled, worst_error

PER_BLOCK = {"policy": "per_block"}
WAYS = {
    "graph": lambda model: compiled(model, PER_BLOCK),
    "inductor": lambda model: compiled(model, PER_BLOCK, "inductor"),
    "wrapper": lambda model: paths.set_up(model, "eager"),
    "reentrant": lambda model: paths.set_up(model, "reentrant"),
    "wrapped graphs": lambda model: paths.set_up(model, "breaks"),
}
every_way = pytest.mark.parametrize("way", WAYS)
state = {}
names = (f"custom_ops::op{number}" for number in itertools.count())


def stack(function, count=2):
    class Block(Residual):
        def forward(self, x):
            return x + self.down(function(self.up(x).tanh()).sin())

    return Stack(Block, count)


def assert_right(model, way, x=None):
    """Gradients and generators are as with no recompute. Returns the calls that each step counted in `state`."""
    reference, seen = copy.deepcopy(model), []
    for call in (reference, WAYS[way](model)):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(7)
        state.update(calls=0, generator=torch.Generator().manual_seed(7))
        call(batch() if x is None else x).backward()
        seen.append((state["calls"], torch.rand(()).item(), random.random(), numpy.random.rand()))
    assert worst_error(model, reference) < 1e-4
    assert seen[0][1:] == seen[1][1:]
    return seen[0][0], seen[1][0]


def like_its_input(body, name=None, dtype=None):
    @torch.library.custom_op(name or next(names), mutates_args=())
    def op(x: Tensor) -> Tensor:
        state["calls"] += 1
        return body(x)

    op.register_fake(lambda x: torch.empty_like(x, dtype=dtype))
    return op


DRAWS = {
    "pytorch": like_its_input(torch.rand_like),
    "python": like_its_input(lambda x: torch.full_like(x, random.random())),
    "numpy": like_its_input(lambda x: torch.from_numpy(numpy.random.rand(*x.shape)).float()),
}


@every_way
@pytest.mark.parametrize("source", DRAWS)
def test_an_untagged_draw_is_replayed_with_the_same_numbers(source, way):
    plain, ours = assert_right(stack(lambda x: x * DRAWS[source](x.detach())), way)
    assert ours == 2 * plain


@every_way
def test_a_draw_from_a_private_generator_can_be_declared(way):
    noise = like_its_input(lambda x: torch.rand(x.shape, generator=state["generator"]))
    recut.declare_op(noise, results="random")
    assert_right(stack(lambda x: x * noise(x.detach())), way)


@every_way
@pytest.mark.parametrize("how", ["declared", "tagged"])
def test_a_zero_dropout_rate_does_not_hide_an_operators_other_draws(how, way):
    tags = [torch.Tag.nondeterministic_seeded] if how == "tagged" else []

    @torch.library.custom_op(next(names), mutates_args=(), tags=tags)
    def jitter(x: Tensor, dropout_p: float) -> tuple[Tensor, Tensor]:
        return torch.rand(x.shape, generator=None if tags else state["generator"]), x.cos()

    jitter.register_fake(lambda x, dropout_p: (torch.empty_like(x), torch.empty_like(x)))
    if how == "declared":
        recut.declare_op(jitter, results="random")
    assert_right(stack(lambda x: x * torch.mul(*jitter(x.detach(), 0.0))), way)


@every_way
def test_a_draw_from_registered_state_is_kept_or_rewound(way):
    noise = like_its_input(lambda x: torch.rand(x.shape, generator=state["generator"]))
    with recut.register_replay_state(
        lambda: state["generator"].get_state(), lambda it: state["generator"].set_state(it)
    ):
        assert_right(stack(lambda x: x * noise(x.detach())), way)


@every_way
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_flash_attention(dropout_p, way):
    def attend(x):
        q, k, v = (x.view(4, 64, 2, 32) * scale for scale in (1, 0.5, 2))
        return flash_attention_double(q, k, v, dropout_p, False)[0].view_as(x)

    assert_right(model := stack(attend), way)
    for plan in recut.plans(model) if way == "graph" else ():  # its output is replayed or saved, and never both
        kept, replayed = ({it.bytes for it in some if "flash" in it.op} for some in (plan.saved, plan.replayed))
        assert (4 * 256 * 64 in kept, 4 * 256 * 64 in replayed) == (dropout_p > 0, dropout_p == 0)


ROUTERS = {
    name: like_its_input(
        lambda x: (torch.arange(x.numel()).view_as(x) + state["calls"]) % 2, f"routers::{name}", torch.long
    )
    for name in ("choose", "pick_from_pool", "attention_router", "batch_norm_gate")
}


@every_way
@pytest.mark.parametrize("name", ROUTERS)
def test_integers_stay_forwards_whatever_the_operators_name(name, way):
    assert_right(stack(lambda x: x * ROUTERS[name](x.detach()), count=3), way)


@every_way
def test_float_results_can_be_declared_as_routes(way):
    gate = like_its_input(lambda x: torch.full_like(x, state["calls"]))
    recut.declare_op(gate, results="route")
    assert_right(stack(lambda x: x * gate(x.detach())), way)


@every_way
def test_a_declared_effect_runs_once(way):
    counted = like_its_input(torch.clone)
    recut.declare_op(counted, results="effect")
    plain, ours = assert_right(stack(lambda x: x * counted(x.detach())), way)
    assert ours == plain


def routing(permute):
    def layer(x):
        rows, order = permute(x, x[:, :16].topk(8).indices)
        return torch.zeros_like(x).index_add(
            0, order[: len(rows)] // 8, rows.sin() * torch.linspace(0, 1, len(rows))[:, None]
        )

    return stack(layer)


PERMUTES = {
    "listed": permute_double("te_moe::permute_index_map"),
    "unknown": permute_double(next(names)),
    "padded": permute_double(next(names), padding=5),
}
shuffling = permute_double(next(names), lambda routes: torch.arange(routes.numel()).roll(next(turns)))
turns = itertools.count()


@every_way
@pytest.mark.parametrize("kind", PERMUTES)
def test_permuted_rows_are_replayed_and_only_their_map_is_kept(kind, way):
    assert_right(routing(PERMUTES[kind]), way)
    call, x = WAYS[way](routing(PERMUTES[kind])), batch()
    call(x).backward()
    rows_bytes = 8 * 256 * 64 * 4
    assert paths.held_bytes(lambda: call(x))[0] < rows_bytes


@every_way
def test_an_unknown_operator_that_maps_rows_otherwise_in_its_replay_is_refused(way):
    with pytest.raises(recut.ReplayError, match=r"custom_ops::op\d+.*declare_op"):
        WAYS[way](routing(shuffling))(batch()).backward()


@every_way
@pytest.mark.parametrize("kind", PERMUTES)
def test_a_map_that_only_backward_reads(kind, way):
    assert_right(stack(lambda x: PERMUTES[kind](x, x[:, :16].topk(8).indices)[0].view(256, 8, 64).sin().sum(1)), way)


@every_way
def test_another_threads_draw_is_not_taken_for_the_operators(way):
    def body(x):
        if state["calls"] <= 2:  # in forward alone
            (other := threading.Thread(target=torch.rand, args=(3,))).start()
            other.join()
        return x.cos()

    cosine = like_its_input(body)
    assert_right(stack(lambda x: x * cosine(x.detach())), way)


def filling(body):
    """Calls a kernel that writes to a fresh tensor, and returns that tensor."""

    @torch.library.custom_op(next(names), mutates_args=["out"])
    def op(out: Tensor, x: Tensor | None) -> None:
        state["calls"] += 1
        body(out)

    def call(shape, x=None):
        op(out := torch.empty(shape), x)
        return out

    return op, call


def private_noise(out):
    out.uniform_(generator=state["generator"])


@every_way
def test_a_hidden_effect_that_writes_a_token_runs_once(way):
    log = filling(Tensor.zero_)[1]
    plain, ours = assert_right(stack(lambda x: x * (1 + log((1,), x.detach()))), way)
    assert ours == plain


@pytest.mark.parametrize("way", ["graph", "inductor", "wrapper", "reentrant"])
@pytest.mark.parametrize("rows", [256, 2048])
def test_a_kernel_that_fills_a_tensor_from_nothing_runs_once(rows, way):
    noise = filling(private_noise)[1]
    assert_right(stack(lambda x: x * noise(x.shape)), way, torch.randn(rows, 16))


@every_way
@pytest.mark.parametrize("kind", ["random", "route", "effect"])
def test_a_declaration_holds_for_a_kernel_that_writes(kind, way):
    op, fill = filling(private_noise if kind == "random" else lambda out: out.fill_(state["calls"]))
    recut.declare_op(op, results=kind)
    assert_right(stack(lambda x: x * fill(x.shape, x.detach())), way, torch.randn(2048, 16))


def test_a_formula_is_given_the_lists_and_views_that_a_kernel_writes():
    @torch.library.custom_op(next(names), mutates_args=["parts", "rest"])
    def split_into(parts: list[Tensor], rest: Tensor, x: Tensor) -> None:
        for part in (*parts, rest):
            part.copy_(x[:, : part.shape[1]])

    def layer(x):
        out = torch.empty_like(x)
        split_into([out[:, :8], out[:, 8:24]], out[:, 24:], x.detach())
        return x * out

    widths = set()
    recut.declare_op(split_into, flops=lambda parts, rest, x: widths.update(it.shape[1] for it in (*parts, rest)) or 1)
    state["calls"] = 0
    assert_right(stack(layer), "graph")
    assert widths == {8, 16, 40}


@torch.library.custom_op("custom_ops::silu_into", mutates_args=["out"])
def silu_into(out: Tensor, x: Tensor) -> None:
    state["calls"] += 1
    out.copy_(F.silu(x))


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        silu_into(out := torch.empty_like(x), x)
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx, grad):
        return torch.ops.aten.silu_backward(grad, *ctx.saved_tensors)


@pytest.mark.parametrize("way", ["graph", "inductor", "wrapper", "reentrant"])
def test_a_kernel_that_fills_a_fresh_tensor_is_replayed(way):
    plain, ours = assert_right(stack(Silu.apply), way, torch.randn(2048, 16))
    assert ours == 2 * plain


ROTATING = {name: rotating_dispatch_double(f"{name}::dispatch") for name in ("minimal_async_ep", "hybridep", "my_ep")}
ROTATING |= {
    style: rotating_dispatch_double(next(names), style)
    for style in ("writes", "effect", "waits on rows", "waits on a handle")
}


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize("name", ROTATING)
def test_a_transports_buffer_is_copied_once_it_has_arrived(name, compiler):
    op, exchange = ROTATING[name]
    if name not in ("minimal_async_ep", "hybridep"):
        recut.declare_op(op, results="transport")
    model, reference = stack(exchange, count=4), stack(nn.Identity(), count=4)
    reference.load_state_dict(model.state_dict())
    reference(batch()).backward()
    compiled(model, {}, compiler)(batch()).backward()
    assert worst_error(model, reference) < 1e-4


def test_a_budget_replays_only_an_operator_of_known_cost_and_counts_its_scratch():
    square = like_its_input(torch.square)

    def plan():
        torch.compiler.reset()
        state["calls"] = 0
        compiled(model := stack(lambda x: x * square(x.detach()), count=4), {"budget": "min"})(batch()).backward()
        return recut.plans(model)[-1], state["calls"]

    assert plan()[1] == 4
    recut.declare_op(square, results="value", flops=lambda x: x.numel())
    priced, calls = plan()
    assert calls > 4 and priced.overhead_bytes == 0
    recut.declare_op(square, results="value", flops=1, scratch_bytes=lambda x: 1000 * x.numel())
    assert plan()[0].peak_bytes > 1000 * 256 * 64 > priced.peak_bytes


@pytest.mark.parametrize("options", [{"policy": "per_block"}, {"budget": "min"}], ids=str)
@pytest.mark.parametrize("how", ["declare_op", "structure"])
def test_a_graph_never_replays_a_transport_that_the_user_names(how, options):
    dispatch = like_its_input(torch.clone)
    if how == "declare_op":
        recut.declare_op(dispatch, results="transport")
    named = {"structure": {"transport": name_of(some_overload(dispatch))}} if how == "structure" else {}
    state["calls"] = 0
    compiled(stack(lambda x: x * dispatch(x.detach()), count=4), options | named)(batch()).backward()
    assert state["calls"] == 4
