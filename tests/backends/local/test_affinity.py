"""The cores that the engine's process gets when OpenMP is asked to bind its threads."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

CORES = sorted(os.sched_getaffinity(0))
OPENMP = next(Path(find_spec("torch").origin).parent.glob("lib/libgomp*"), None)
pytestmark = pytest.mark.skipif(
    len(CORES) < 2 or not OPENMP, reason="needs two cores, and torch's own OpenMP"
)

# Importing torch takes seconds, so both processes load only its OpenMP library, which does the binding.
ENGINE = f"""#!{sys.executable}
import ctypes, os
ctypes.CDLL("{OPENMP}")
print(sorted(os.sched_getaffinity(0)), flush=True)
"""
FRONT_END = f"""
import asyncio, ctypes, os, sys
from streamsvc.backends.local.messages import EngineOptions
from streamsvc.backends.local.process import start_engine

def load_openmp():
    ctypes.CDLL("{OPENMP}")

async def main():
    own_cores = os.sched_getaffinity(0)
    async with start_engine("model", EngineOptions()) as engine:
        await engine.wait_until_stopped(60)
    assert os.sched_getaffinity(0) == own_cores

_, sys.executable, prelude = sys.argv
exec(prelude)
asyncio.run(main())
"""
EVERY_CORE = " ".join(map(str, CORES))
LIMIT_TO_FIRST_CORE = f"os.sched_setaffinity(0, [{CORES[0]}])"
LIMIT_TO_LAST_CORE = f"os.sched_setaffinity(0, [{CORES[-1]}])"


@pytest.mark.parametrize(
    ("variables", "prelude", "cores"),
    [
        ({"OMP_PROC_BIND": "true"}, "", CORES),
        ({"OMP_PLACES": "threads", "GOMP_CPU_AFFINITY": EVERY_CORE}, "", CORES),
        ({"OMP_PROC_BIND": "true"}, "load_openmp()", CORES),
        ({"OMP_PLACES": "threads"}, "load_openmp()", CORES),
        ({"GOMP_CPU_AFFINITY": EVERY_CORE}, "load_openmp()", CORES),
        ({"GOMP_CPU_AFFINITY": EVERY_CORE}, f"{LIMIT_TO_FIRST_CORE}; load_openmp()", CORES[:1]),
        pytest.param(
            {"GOMP_CPU_AFFINITY": "0"},
            "load_openmp()",
            CORES,
            marks=pytest.mark.skipif(len(CORES) != os.cpu_count(), reason="the tests have only some cores"),
        ),
        ({"OMP_PROC_BIND": "true"}, f"{LIMIT_TO_LAST_CORE}; load_openmp()", CORES[-1:]),
        ({"OMP_PROC_BIND": "true"}, f"load_openmp(); {LIMIT_TO_LAST_CORE}", CORES[-1:]),
    ],
)
def test_the_engine_gets_every_core_that_the_user_allows(tmp_path, variables, prelude, cores):
    engine = tmp_path / "engine"
    engine.write_text(ENGINE)
    engine.chmod(0o755)
    command = [sys.executable, "-c", FRONT_END, engine, prelude]
    assert json.loads(subprocess.check_output(command, env=os.environ | variables)) == cores
