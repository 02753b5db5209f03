"""The decoder's operations, three times: `reference` (plain torch), `gpu` (Triton) and `cpu` (Numba).

`ops.Ops` is the contract that the three modules share. This package is internal to streamsvc.
"""
