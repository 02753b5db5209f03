"""The tests. Their folders mirror the source."""

import gc
import os

# As in the engine's process, and before torch loads: the two test processes share their cores.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
gc.set_threshold(200_000, 50, 100)  # vocabularies and compilers make millions of objects that stay
