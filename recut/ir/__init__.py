"""The data that every other package shares: the graph, its sizes, plans and hardware. It never imports torch."""
