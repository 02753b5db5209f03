"""Benchmarks, one script each. `docs/performance.md` has their commands and figures.

`decode.py` is the simplest. `device.py` and `machine.py` are not scripts: they measure the hardware's
limits, for `gpu_check.py` and `llamacpp.py`.
"""
