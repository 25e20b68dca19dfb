"""DeepEP, and its fork HybridEP. docs/distributed.md describes how recut replays them."""

from __future__ import annotations

from recut.integrations.base import Integration


class DeepEp(Integration):
    transport_namespaces = ("deepep", "deep_ep", "hybridep")
    unaliased_namespaces = ("deepep", "deep_ep")
    buffer_classes = ("ElasticBuffer", "EPBuffer", "HybridEPBuffer")
    buffer_queries = ("get_dispatch_layout", "get_*_config")

    def is_buffer_class(self, kind: type) -> bool:
        is_first_version = kind.__name__ == "Buffer" and hasattr(kind, "dispatch") and hasattr(kind, "combine")
        return is_first_version or super().is_buffer_class(kind)
