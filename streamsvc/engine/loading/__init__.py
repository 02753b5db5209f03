"""Reads a checkpoint's config and weights, and sizes the KV cache for the machine's memory.

`engine/startup.py` calls these in order. Start with `weights.py`, through which models read their tensors.
"""
