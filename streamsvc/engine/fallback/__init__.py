"""The fallback path: transformers' own model code, under our scheduler, sampler and grammars.

It serves the checkpoints that `engine/models/` doesn't cover. Start with `startup.py`.
"""
