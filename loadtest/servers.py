"""Starts a server for a benchmark, on loopback, and reads what it uses. Linux only."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Server(NamedTuple):
    address: str  # host and port
    pid: int

    def cpu_seconds(self) -> float:
        """Of its own threads, not of its children."""
        return sum(int((task / "schedstat").read_text().split()[0]) for task in _tasks(self.pid)) / 1e9

    def children(self) -> list[int]:
        return [int(child) for task in _tasks(self.pid) for child in (task / "children").read_text().split()]

    def resident_bytes(self) -> int:
        """With its children's. Libraries that they share are counted for each."""
        sizes = (Path(f"/proc/{pid}/statm").read_text() for pid in (self.pid, *self.children()))
        return sum(int(size.split()[1]) for size in sizes) * os.sysconf("SC_PAGE_SIZE")

    async def is_healthy(self) -> bool:
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"http://{self.address}/health") as response:
                return response.ok
        return False

    async def metrics(self) -> dict[str, float]:
        """By name, without our prefix, and then any labels' values."""
        async with aiohttp.request("GET", f"http://{self.address}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {
            " ".join([sample.name.removeprefix("streamsvc:"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }


def _tasks(pid: int) -> Iterator[Path]:
    return Path(f"/proc/{pid}/task").iterdir()


@contextmanager
def start(module: str, *arguments: str) -> Iterator[Server]:
    """Run `python -m module`, which prints its ws:// address once it is ready."""
    command = [sys.executable, "-m", module, *arguments, "--port", "0"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            if not (found := process.stdout and re.search(r"ws://([^/\s]+)", process.stdout.readline())):
                log.seek(0)
                sys.exit(f"{module} did not start:\n{log.read()}")
            yield Server(found[1], process.pid)
        finally:
            process.terminate()
            process.communicate()
            log.seek(0)
            if "Traceback" in (logged := log.read()):
                sys.exit(f"{module} logged a bug:\n{logged[logged.index('Traceback') :][:4000]}")
