"""Inductor's fusion, held to the order of a graph."""

from __future__ import annotations

from typing import Any

from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.dependencies import MemoryDep, StarDep, WeakDep
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet


class FuseWithinRuns(InductorChoices):
    """Refuses a fusion across an extern kernel or a template, which would move a replay from where the plan put it."""

    def __init__(self) -> None:
        self._runs: dict[Any, dict[int, int]] = {}

    def can_fuse(self, scheduler: Any, node1: Any, node2: Any, shared_data_score: int) -> bool:  # type: ignore[override]
        if scheduler not in self._runs:
            runs, run = self._runs.setdefault(scheduler, {}), 0
            for node in scheduler.nodes:
                if node.is_extern() or node.is_template():
                    run += 1
                runs.update(dict.fromkeys(range(node.min_order, node.max_order + 1), run))
                if isinstance(node, SchedulerNode):
                    _keep_dependencies(node)
        runs = self._runs[scheduler]
        together = runs.get(node1.min_order) == runs.get(node2.min_order) or _only_stores(scheduler, node1, node2)
        return together and InductorChoices.can_fuse(scheduler, node1, node2, _score(node1, node2, shared_data_score))

    def can_fuse_horizontal(self, scheduler: Any, node1: Any, node2: Any, shared_data_score: int) -> bool:  # type: ignore[override]
        return InductorChoices.can_fuse_horizontal(scheduler, node1, node2, _score(node1, node2, shared_data_score))


def _score(node1: Any, node2: Any, shared_bytes: int) -> int:
    """The bytes that two nodes share, for which Inductor counts none of a tensor whose size depends on data.

    It would then run each loop over routed rows by itself, and read those rows again in each.
    """
    first, second = (node.read_writes.reads | node.read_writes.writes for node in (node1, node2))
    shares_rows = any(
        isinstance(dependency, MemoryDep) and dependency.has_unbacked_symbols() for dependency in first & second
    )
    return max(shared_bytes, config.score_fusion_memory_threshold) if shares_rows else shared_bytes


def _only_stores(scheduler: Any, node1: Any, node2: Any) -> bool:
    """Whether the later node only copies what the earlier has made into a graph input, as a counter's update does.

    That allocates nothing, and nothing else has to move for it.
    """
    written = [name for output in node2.get_outputs() for name in output.get_mutations()]
    is_update = isinstance(node2, SchedulerNode) and bool(written) and set(written) <= V.graph.graph_inputs.keys()
    return is_update and all(scheduler.name_to_node[name].max_order <= node1.max_order for name in node2.ancestors)


def _keep_dependencies(node: Any) -> None:
    """Mends a node of this compile, as PyTorch 2.16 does for all.

    To fuse unlike loops on the CPU, Inductor works a node's reads out again. Earlier releases then forget that it
    reads a buffer only after a scatter into it, and may run it first.
    """
    recompute = node.recompute_size_and_body

    def recompute_and_keep(*args: Any, **kwargs: Any) -> None:
        orderings = OrderedSet(read for read in node.read_writes.reads if isinstance(read, WeakDep | StarDep))
        recompute(*args, **kwargs)
        node.set_read_writes(node.read_writes.with_read(orderings).rename(node.mutation_renames))

    node.recompute_size_and_body = recompute_and_keep
