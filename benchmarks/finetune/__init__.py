"""Measures `recut.apply` on a fine-tuning job: unedited, uncompiled transformers models with LoRA."""
