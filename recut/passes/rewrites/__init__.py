"""Edits that keep a graph's results, and make it safe or cheap to partition. Each is one file."""
