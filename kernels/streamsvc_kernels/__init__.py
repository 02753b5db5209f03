"""The operations that models are written against, and their three implementations.

`ops.Ops` is the contract. `reference` implements it in plain torch, `gpu` in Triton, and
`cpu.recorder` in Numba kernels. This package is internal to streamsvc.
"""
