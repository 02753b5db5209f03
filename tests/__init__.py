import os

# As in the engine's process, and before torch loads: the two test processes share their cores.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
