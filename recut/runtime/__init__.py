"""Recompute for uncompiled code, and for steps that span several graphs."""
