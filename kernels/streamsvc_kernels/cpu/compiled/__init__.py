"""The source of the CPU's kernels, in Numba. Only the compiler's process imports it.

A kernel takes a `calling.Task`, then the array that it writes, then its inputs. It may neither allocate nor
raise: `scratch` arguments have memory for each thread. A row of an activation may be followed by padding.
"""
