"""Decides what each module of a model does, and installs that in place of its `forward`."""
