"""A test double for DeepEP's ElasticBuffer over gloo, and a routed block in each stack's style of calling it.

It follows DeepEP's interface: a fresh dispatch shuffles its rows, padding is NaN, combine sums without weights, and
nothing is known to autograd. Like the real kernels, it works out of the dispatcher's sight, on tensors that it
allocates in sight. It differs in taking FP32. It shows how recut treats that interface, and nothing about DeepEP.
"""

import collections
import itertools
import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from recut.compat.modes import without_dispatch_modes
from tests.backend.test_faults import jitter

WIDTH, EXPERTS, TOP_K, ALIGNMENT = 16, 4, 2, 4
counts = collections.Counter()


@dataclass
class EPHandle:
    """`sources` holds each received row's rank, token and lane; None for padding."""

    sources: list
    tokens: int
    ends: list


def _gathered(value, group):
    everyone = [None] * group.size()
    dist.all_gather_object(everyone, value, group)
    return everyone


def _delivered(tensor, out=None):
    out = torch.empty(tensor.shape, dtype=tensor.dtype) if out is None else out[: len(tensor)]
    with without_dispatch_modes():
        return out.copy_(tensor)


class ElasticBuffer:
    def __init__(self, group):
        self.group = group
        counts["buffers"] += 1

    @torch.compiler.disable
    def dispatch(
        self, x, topk_idx=None, topk_weights=None, *, handle=None, do_expand=False, stats=None, weights_out=None
    ):
        with without_dispatch_modes(), torch.no_grad():
            everyone = _gathered([it if it is None else it.tolist() for it in (x, topk_idx, topk_weights)], self.group)
            handle = handle or self._route([routes for _, routes, _ in everyone], len(x), do_expand, stats)

            def rows(pick, padding):
                return torch.tensor([pick(*source) if source else padding for source in handle.sources])

            received = rows(lambda rank, token, _: everyone[rank][0][token], [float("nan")] * WIDTH).view(-1, WIDTH)
            ids = weights = None
            if topk_idx is not None and do_expand:
                weights = rows(lambda rank, token, lane: everyone[rank][2][token][lane], float("nan"))
            elif topk_idx is not None:
                weights = rows(lambda rank, token, _: everyone[rank][2][token], None).view(-1, TOP_K)
                ids = rows(lambda rank, token, _: [self._local(e) for e in everyone[rank][1][token]], None)
                ids = ids.view(-1, TOP_K).long()
        ids = ids if ids is None else _delivered(ids)
        return _delivered(received), ids, weights if weights is None else _delivered(weights, weights_out), handle, None

    def _local(self, expert):
        local = EXPERTS // self.group.size()
        return expert % local if expert // local == self.group.rank() else -1

    def _route(self, routes, tokens, expand, stats):
        counts["fresh"] += 1
        shuffle = random.Random(counts["fresh"]).shuffle
        groups = [[] for _ in range(EXPERTS // self.group.size())]
        for rank, table in enumerate(routes):
            for token, lane in itertools.product(range(len(table)), range(TOP_K)):
                if (local := self._local(table[token][lane])) >= 0:
                    groups[local].append((rank, token, lane))
        if stats is not None:
            stats += torch.tensor([len(group) for group in groups])
        if not expand:
            shuffle(sources := sorted({(rank, token, None) for group in groups for rank, token, _ in group}))
            return EPHandle(sources, tokens, [])
        sources, ends = [], []
        for group in groups:
            shuffle(group)
            ends.append((len(sources), len(sources) + len(group)))
            sources += group + [None] * (-len(group) % ALIGNMENT)
        return EPHandle(sources, tokens, ends)

    @torch.compiler.disable
    def combine(self, x, handle, topk_weights=None):
        with without_dispatch_modes(), torch.no_grad():
            sent = handle.sources, x.tolist(), topk_weights if topk_weights is None else topk_weights.tolist()
            total, weights = torch.zeros(handle.tokens, WIDTH), torch.zeros(handle.tokens, TOP_K)
            for sources, rows, lanes in _gathered(sent, self.group):
                for row, source in enumerate(sources):
                    if source and source[0] == self.group.rank():
                        total[source[1]] += torch.tensor(rows[row])
                        if lanes is not None:
                            weights[source[1], slice(None) if source[2] is None else source[2]] += torch.tensor(
                                lanes[row]
                            )
        return _delivered(total), _delivered(weights), None


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(count, WIDTH, WIDTH) / 4) for _ in range(2))

    @torch.compiler.disable  # its sizes differ at every call
    def forward(self, rows, ends):
        """Rows come grouped by expert, and what lies between the groups is left alone."""
        out = torch.zeros_like(rows)
        for expert, (start, stop) in enumerate(ends):
            out[start:stop] = (rows[start:stop] @ self.up[expert]).tanh() @ self.down[expert]
        return out


class Block(nn.Module):
    """Tied scores, a metric that counts only with grad enabled, and a stashed auxiliary loss."""

    def __init__(self):
        super().__init__()
        self.up, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = Experts(EXPERTS // dist.get_world_size())
        nn.init.zeros_(self.router.weight)
        self.register_buffer("load", torch.zeros(EXPERTS, dtype=torch.long))
        self.register_buffer("received", torch.zeros(len(self.experts.up), dtype=torch.long))

    def forward(self, x):
        hidden = self.up(x).tanh()
        scores = jitter(self.router(hidden)).softmax(-1)
        weights, routes = scores.topk(TOP_K)
        if torch.is_grad_enabled():
            self.load += F.one_hot(routes, EXPERTS).sum((0, 1))
        self.auxiliary = scores[:, 0].square().sum()
        return x + self.routed(hidden, routes, weights)

    def compact(self, rows, ids, weights):
        """Sorts the received rows by expert, which is a decision about their order."""
        order = ids.flatten().argsort(stable=True)[int((ids < 0).sum()) :]
        stops = torch.bincount(ids.flatten()[order], minlength=len(self.experts.up)).cumsum(0).tolist()
        out = self.experts(rows[order // TOP_K], list(itertools.pairwise([0, *stops])))
        return torch.zeros_like(rows).index_add(0, order // TOP_K, out * weights.flatten()[order, None])


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, routes, weights, block):
        into = torch.zeros(4096)
        rows, _, scales, ctx.handle, _ = block.buffer.dispatch(
            x, routes, weights, do_expand=True, stats=block.received, weights_out=into
        )
        with torch.enable_grad():
            rows, scales = rows.detach().requires_grad_(), scales.detach().requires_grad_()
            heavy = rows[:, :1].nan_to_num() * into[: len(rows), None] > 0
            out = block.experts(rows, ctx.handle.ends) * scales.nan_to_num()[:, None] * (1 + heavy)
        ctx.save_for_backward(rows, scales, out)
        ctx.buffer = block.buffer
        return block.buffer.combine(out, ctx.handle)[0]

    @staticmethod
    def backward(ctx, grad):
        rows, scales, out = ctx.saved_tensors
        torch.autograd.backward(out, ctx.buffer.dispatch(grad, handle=ctx.handle, do_expand=True)[0].nan_to_num())
        if rows.grad is None:
            raise RuntimeError("the private graph's leaves received no gradient")
        x, weights, _ = ctx.buffer.combine(rows.grad, ctx.handle, scales.grad)
        return x, None, weights, None


class PrivateGraphBlock(Block):
    """OLMo-core's style: one Function spans dispatch, experts and combine. The buffer is made on first use."""

    buffer = None

    def routed(self, x, routes, weights):
        self.buffer = self.buffer or ElasticBuffer(dist.group.WORLD)
        return _Whole.apply(x, routes, weights, self)


_GLOBAL = {}


def global_buffer():
    if "buffer" not in _GLOBAL:
        _GLOBAL["buffer"] = ElasticBuffer(dist.group.WORLD)
    return _GLOBAL["buffer"]


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, routes, weights, stats):
        rows, ids, scales, ctx.handle, _ = global_buffer().dispatch(x, routes, weights, stats=stats)
        return rows, ids, scales, ctx.handle

    @staticmethod
    def backward(ctx, rows, ids, scales, handle):
        x, weights, _ = global_buffer().combine(rows, ctx.handle, scales)
        return x, None, weights, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, handle):
        ctx.handle = handle
        return global_buffer().combine(rows, handle)[0]

    @staticmethod
    def backward(ctx, grad):
        return global_buffer().dispatch(grad, handle=ctx.handle)[0], None


class TwoFunctionBlock(Block):
    """Megatron's style: a Function for each call, which keeps the handle, around a buffer that is a global."""

    def routed(self, x, routes, weights):
        rows, ids, scales, self.handle = _Dispatch.apply(x, routes, weights, self.received)
        return _Combine.apply(self.compact(rows, ids, scales), self.handle)


_HANDLES = {}
_LIBRARY = torch.library.Library("deepep", "DEF")
_LIBRARY.define("dispatch(Tensor x, Tensor routes, Tensor weights) -> (Tensor, Tensor, Tensor, Tensor)")
_LIBRARY.define("combine(Tensor x, Tensor handle_id) -> Tensor")


def _dispatch_op(x, routes, weights):
    rows, ids, scales, handle, _ = global_buffer().dispatch(x, routes, weights)
    _HANDLES[counts["fresh"]] = handle
    return rows, ids, scales, torch.tensor(counts["fresh"])


def _keep_dispatch_handle(ctx, inputs, output):
    ctx.handle = _HANDLES[output[3].item()]


def _keep_combine_handle(ctx, inputs, output):
    ctx.handle = _HANDLES.pop(inputs[1].item())


_LIBRARY.impl("dispatch", torch.compiler.disable(_dispatch_op), "CPU")
_LIBRARY.impl("combine", lambda x, number: global_buffer().combine(x, _HANDLES[number.item()])[0], "CPU")
torch.library.register_autograd(
    "deepep::dispatch", lambda *args: _Dispatch.backward(*args)[:3], setup_context=_keep_dispatch_handle
)
torch.library.register_autograd("deepep::combine", _Combine.backward, setup_context=_keep_combine_handle)


class OperatorBlock(Block):
    """torchtitan's style: two operators with no fake kernels, and a number that keys a global cache of handles."""

    @torch.compiler.disable
    def routed(self, x, routes, weights):
        rows, ids, scales, number = torch.ops.deepep.dispatch(x, routes, weights)
        return torch.ops.deepep.combine(self.compact(rows, ids, scales), number)


STYLES = {"private_graph": PrivateGraphBlock, "operators": OperatorBlock, "two_functions": TwoFunctionBlock}
