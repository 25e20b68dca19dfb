"""torchtitan's token dispatchers, and its counts of tokens for each expert."""

from __future__ import annotations

from torch import nn

from recut.compat.modules import is_checkpoint_wrapper
from recut.errors import OptionError
from recut.integrations.base import Integration


class Torchtitan(Integration):
    transport_namespaces = ("minimal_async_ep",)
    reversed_transport_ops = ("minimal_async_ep::dispatch_backward", "minimal_async_ep::combine_backward")
    dispatcher_classes = ("DeepEPTokenDispatcher", "HybridEPTokenDispatcher", "MinimalAsyncEPTokenDispatcher")
    traceable_packages = ("torchtitan.models",)  # in a graph they skip assertions, and call functional collectives

    def refuse_checkpointing(self, name: str, module: nn.Module) -> None:
        """recut counts each token once, yet torchtitan's optimizer hook halves the counts under its own wrapper."""
        if is_checkpoint_wrapper(module) and any("tokens_per_expert" in path for path, _ in module.named_buffers()):
            raise OptionError(
                f"{name} is in torchtitan's checkpoint wrapper, so its optimizer hook would halve token counts that "
                "recut makes once. Turn its activation checkpointing off, and give recut a policy."
            )

    def refuse_in_graph(self, model: nn.Module) -> None:
        for path, module in model.named_modules():
            self.refuse_checkpointing(path or "this block", module)
