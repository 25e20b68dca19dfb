"""Settles one graph's options, from the backend's own, the graph's marks and the set-up that it is running under."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from recut import scope
from recut.backend.call_site import CallSite, options_for_piece
from recut.compat.aliases import tree_leaves
from recut.compat.dynamo import has_nested_graphs
from recut.compat.returned import Returned
from recut.errors import GraphBreakError, OptionError, warn_of_no_effect
from recut.integrations import torchtitan
from recut.options import SUB_BLOCK, Options, Policy, add_options
from recut.outputs import read_fields
from recut.passes.marks import MarkedCall, Marker, marked_calls, node_count, number_regions
from recut.passes.origins import Origins

Refusal = tuple[type[Exception], str]  # raised only if the graph turns out to have a backward

_SEVERAL_BUDGETS = "one graph holds several calls with budgets of their own. Give recut.apply the module around them."
_NESTED_GRAPHS = (
    "torch.compiler.nested_compile_region hides its insides from a budget and from a sub-block policy. "
    "Drop that decorator; to compile each block only once, compile them one by one."
)


@dataclass(frozen=True)
class GraphSettings:
    """All that decides how one Dynamo graph is compiled."""

    options: Options
    checkpoints: tuple[tuple[int, int], ...] = ()  # the spans of nodes that the options' marks number
    may_replay: bool = False  # a wrapper may run the graph again
    holds_budget: bool = False  # the graph is the whole of a model's call, and plans that model's budget itself
    refusal: Refusal | None = None
    unread: tuple[int, ...] = ()  # the graph's outputs that a training step does not read
    observes_sizes: bool = False  # a budget covers it, so it also returns its data-dependent sizes


def resolve_settings(graph: fx.GraphModule, site: CallSite, origins: Origins, own: Options) -> GraphSettings:
    """The settings for a graph, in this thread's present scope."""
    step, wrapped = scope.current.model_call, scope.current.region is not None
    calls = marked_calls(graph)
    models = [call.marker.options for call in calls if call.marker.options is not None]
    # A graph that ends at a break has no code, and a call that has entered a block has no entry. Those do not match.
    is_whole = step is not None and site.code is not None and site.code is step.entry and not wrapped
    is_piece = wrapped or (step is not None and not is_whole)
    if step is not None:
        calls.append(MarkedCall(Marker(options=step.options), 0, node_count(graph)))
        models.append(step.options if is_whole else step.options.without_budget())
    options = Options()
    for model in models:
        options = add_options(options, model.without_policy())
    holds_budget = options.budget is not None
    refusal: Refusal | None = None
    if sum(model.budget is not None for model in models) > 1:
        refusal = GraphBreakError, _SEVERAL_BUDGETS
    try:
        for path, module in site.modules[0].named_modules() if site.modules else ():
            torchtitan.refuse_halved_counts(path or "this block", module)
        if is_piece:
            calls.append(MarkedCall(Marker(options=Options(policy=_added_policies(site, own))), 0, node_count(graph)))
            own = own.without_budget().without_policy()
        else:
            own = options_for_piece(site, origins, own)
    except (GraphBreakError, OptionError) as error:
        refusal = type(error), str(error)
    options = add_options(options, own)
    policies = {*options.policy, *(policy for model in models for policy in model.policy)}
    if has_nested_graphs(graph) and (options.limits_bytes or policies.intersection(SUB_BLOCK)):
        refusal = refusal or (OptionError, _NESTED_GRAPHS)
    if wrapped:  # a wrapper drops these saves, and its replay needs them at once
        # It may also ask autograd for the weights' gradients, which it holds only until its own backward ends.
        options = dataclasses.replace(options.without_save_methods(), accumulate=False)
    checkpoints, marks = number_regions([] if wrapped else calls, wraps_blocks=options.budget is None)
    if is_whole and step is not None and step.wrappers and not marks and site.split is None and torch.is_grad_enabled():
        warn_of_no_effect(f"no module that its policy names, such as {step.wrappers[0][1]}, was called")
    is_budgeted_piece = step is not None and step.options.budget is not None and options.budget is None
    if is_budgeted_piece and options.rewrites == "auto":
        options = dataclasses.replace(options, rewrites="free")
    keys = (step.options.outputs if is_whole and step else None) or (None if is_piece or site.split else own.outputs)
    try:
        unread = _unread_outputs(site.returned, keys)
    except OptionError as error:
        unread, refusal = (), (OptionError, str(error))
    options = dataclasses.replace(options, marks=marks)
    observes_sizes = options.limits_bytes or is_budgeted_piece
    return GraphSettings(options, checkpoints, is_piece, holds_budget, refusal, unread, observes_sizes)


def _unread_outputs(returned: Returned | None, keys: Sequence[int | str] | None) -> tuple[int, ...]:
    if returned is None or keys is None or not torch.is_grad_enabled():
        return ()
    fields = list(zip(returned.positions, read_fields(returned.names, keys, returned.kind), strict=True))
    needed = returned.elsewhere.union(*(positions for positions, is_read in fields if is_read))
    return tuple(sorted(frozenset().union(*returned.positions) - needed))


def drop_outputs(graph: fx.GraphModule, unread: Collection[int]) -> None:
    """Makes a Dynamo graph return None in some places, so that what it returned there need never be made."""
    if unread:
        output = graph.graph.output_node()
        output.args = (tuple(None if at in unread else node for at, node in enumerate(tree_leaves(output.args))),)
        graph.recompile()


def _added_policies(site: CallSite, own: Options) -> tuple[Policy, ...]:
    """What torch.compile's options add to one piece of a set-up model: at most, regions that lie within it."""
    step, wrapped = scope.current.model_call, scope.current.region is not None
    given = step.options if step is not None else Options(policy=(Policy.PER_BLOCK,))
    added = tuple(policy for policy in own.policy if policy not in given.policy)
    holds = SUB_BLOCK if wrapped or site.code is not None else ()
    if own.budget not in (None, given.budget) or not set(added) <= set(holds):
        raise GraphBreakError(
            "this graph is one piece of a model's step, so torch.compile's options cannot hold its budget or policy. "
            "Give them to recut.apply."
        )
    return added
