"""Runs a planned step on a device: the forward pass, and then sampling.

Start with `interface.py`. The fast path has two runners: `cpu_runner.py`, and `tensor_runner.py` for CUDA.
"""
