"""Runs `streamsvc serve` on a free loopback port, with its output left visible."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_STOP_SECONDS = 30


@contextmanager
def serve(arguments: list[str]) -> Iterator[str]:
    """Gives the server's host and port, once it is ready."""
    command = [sys.executable, "-m", "streamsvc", "serve", *arguments, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield _wait_for_address(process)
        finally:
            _stop(process)


def _wait_for_address(process: subprocess.Popen[str]) -> str:
    for line in process.stdout or ():
        print(line, end="", flush=True)
        if found := re.search(r"ws://(127\.0\.0\.1:\d+)", line):
            return found[1]
    sys.exit("model-check: the server did not start")


def _stop(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        process.communicate(timeout=_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        print(f"model-check: the server did not stop in {_STOP_SECONDS} seconds", file=sys.stderr)
    finally:
        process.kill()  # does nothing if it has ended
