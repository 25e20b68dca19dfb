"""Measurements of recut beside its peers. See docs/benchmarks.md."""
