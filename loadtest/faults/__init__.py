"""Bounded fault runs, each against a server that it starts on loopback.

Start at `__main__.py`. `soak`, `kills`, `stalls` and `scaling` each have a `run` that returns `Findings`.
The first three send their requests through `bad_clients`.
"""
