"""Starts a server on loopback for a benchmark or a test, and reads its use of CPU and memory from /proc."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Server(NamedTuple):
    address: str  # host and port
    pid: int

    def cpu_seconds(self) -> float:
        """The CPU time of the server's own threads. That of its children is left out."""
        schedstats = (_read_if_alive(thread / "schedstat") for thread in _thread_folders(self.pid))
        nanoseconds = sum(int(schedstat.split()[0]) for schedstat in schedstats if schedstat)
        return nanoseconds / 1e9

    def children(self, module: str = "") -> list[int]:
        """The live child processes that have `module` in their command line."""
        pids: list[int] = []
        for thread in _thread_folders(self.pid):
            pids += map(int, _read_if_alive(thread / "children").split())
        return [
            pid for pid in pids if (line := _read_if_alive(Path(f"/proc/{pid}/cmdline"))) and module in line
        ]

    def engine_pid(self) -> int:
        (pid,) = self.children("streamsvc.engine.worker")
        return pid

    def resident_bytes(self) -> int:
        return sum(self.resident_bytes_by_process())

    def resident_bytes_by_process(self) -> list[int]:
        """The server's memory, and then its children's. Libraries that they share are counted for each."""
        return [_resident_pages(pid) * os.sysconf("SC_PAGE_SIZE") for pid in (self.pid, *self.children())]

    def peak_resident_bytes(self) -> int:
        """An upper bound, since each process may have had its peak at another time."""
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in (self.pid, *self.children()))
        return sum(int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 for status in statuses)

    async def resident_bytes_during(self, task: asyncio.Task[Any], interval: float) -> list[int]:
        """A sample every `interval` seconds, until the task ends."""
        samples: list[int] = []
        while True:
            await asyncio.wait([task], timeout=interval)
            if task.done():
                return samples
            samples.append(self.resident_bytes())

    async def is_healthy(self) -> bool:
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"http://{self.address}/health") as response:
                return response.ok
        return False

    async def metrics(self) -> dict[str, float]:
        """Each key is a sample's name without `streamsvc:`, and then its labels' values, joined by spaces."""
        async with aiohttp.request("GET", f"http://{self.address}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {
            " ".join([sample.name.removeprefix("streamsvc:"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }


def _thread_folders(pid: int) -> Iterator[Path]:
    return Path(f"/proc/{pid}/task").iterdir()


def _resident_pages(pid: int) -> int:
    sizes = _read_if_alive(Path(f"/proc/{pid}/statm")).split()
    return int(sizes[1]) if sizes else 0


def _read_if_alive(file: Path) -> str:
    """Empty if the file's process or thread has just ended."""
    try:
        return file.read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


@contextmanager
def start(module: str, *arguments: str) -> Iterator[Server]:
    """Run `python -m module`, which must print its ws:// address once it is ready.

    If the server doesn't start, or has logged a traceback by the time it is stopped, this program exits.
    """
    command = [sys.executable, "-m", module, *arguments, "--port", "0"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            assert process.stdout
            address = re.search(r"ws://([^/\s]+)", process.stdout.readline())
            if not address:
                sys.exit(f"{module} did not start:\n{_read_all(log)}")
            yield Server(address[1], process.pid)
        finally:
            process.terminate()
            process.communicate()
            logged = _read_all(log)
            if "Traceback" in logged:
                traceback = logged[logged.index("Traceback") :]
                sys.exit(f"{module} logged a bug:\n{traceback[:4000]}")


def _read_all(file: IO[str]) -> str:
    file.seek(0)
    return file.read()
