"""Keeps OpenMP's thread binding from leaving the engine's process one core, for `process.py`.

If a variable asks for binding, OpenMP divides the process's cores into "places" as torch loads it, and binds
the loading thread to the first. Every thread or process that this thread starts inherits that one place.
That would happen in the engine, whose kernels' threads are not OpenMP's. It may also have happened already
in the process that starts the engine.
"""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")

_OPENMP_LIBRARY = re.compile(rb" (/.*/libgomp[\w.-]*)$", re.MULTILINE)  # in a line of /proc/self/maps


@contextmanager
def unbound_thread() -> Iterator[None]:
    """If OpenMP has bound this thread, give it back its earlier cores until the block ends."""
    own_cores = os.sched_getaffinity(0)
    binders = [openmp for openmp in _loaded_openmp_libraries() if _places(openmp)[:1] == [own_cores]]
    if not binders:
        yield
        return
    first_loaded = max(binders, key=lambda openmp: openmp.omp_get_num_procs())  # later ones saw one place
    try:
        _undo_binding(first_loaded)
        yield
    finally:
        os.sched_setaffinity(0, own_cores)


def _undo_binding(openmp: ctypes.CDLL) -> None:
    """OpenMP says how many cores the thread had before, but not which."""
    earlier_count = openmp.omp_get_num_procs()
    os.sched_setaffinity(0, range(os.cpu_count() or 1))  # Linux leaves out those that a container lacks
    if len(os.sched_getaffinity(0)) != earlier_count:
        # The user set a limit, as with `taskset`. Only GOMP_CPU_AFFINITY makes places outside of that.
        cores_in_places = sorted(set().union(*_places(openmp)))
        os.sched_setaffinity(0, cores_in_places[:earlier_count])


def _loaded_openmp_libraries() -> list[ctypes.CDLL]:
    """There may be several, since packages such as torch and scikit-learn each bring a copy."""
    paths = set(_OPENMP_LIBRARY.findall(Path("/proc/self/maps").read_bytes()))
    return [ctypes.CDLL(os.fsdecode(path)) for path in paths]


def _places(openmp: ctypes.CDLL) -> list[set[int]]:
    """The cores of each place. There are no places if binding is off."""
    places = []
    for place in range(openmp.omp_get_num_places()):
        cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cores)
        places.append(set(cores))
    return places
