"""Decides which tokens each step computes, and which pages of the KV cache store them. It has no tensors.

Start with `scheduler.py`. `pages.py` is its allocator and prefix cache, and `pacing.py` its token budget on
a slow device.
"""
