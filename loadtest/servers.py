"""Starts a server for a benchmark, on loopback, and reads what it uses. Linux only."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Server(NamedTuple):
    address: str  # host and port
    pid: int

    def cpu_seconds(self) -> float:
        """Of its own threads, not of its children."""
        return sum(int((task / "schedstat").read_text().split()[0]) for task in _tasks(self.pid)) / 1e9

    def resident_bytes(self) -> int:
        """With its children's. Libraries that they share are counted for each."""
        children = [
            int(child) for task in _tasks(self.pid) for child in (task / "children").read_text().split()
        ]
        pages = (int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in (self.pid, *children))
        return sum(pages) * os.sysconf("SC_PAGE_SIZE")


def _tasks(pid: int) -> Iterator[Path]:
    return Path(f"/proc/{pid}/task").iterdir()


@contextmanager
def start(module: str, *arguments: str) -> Iterator[Server]:
    """Run `python -m module`, which prints its ws:// address once it is ready."""
    command = [sys.executable, "-m", module, *arguments, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (found := process.stdout and re.search(r"ws://([^/\s]+)", process.stdout.readline())):
                sys.exit(f"{module} did not start")
            yield Server(found[1], process.pid)
        finally:
            process.terminate()
            process.communicate()
