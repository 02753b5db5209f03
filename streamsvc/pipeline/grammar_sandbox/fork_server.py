"""A process that loads the vocabulary once, and then forks for each grammar, which takes milliseconds.

The front end can't fork by itself, since it has threads. It holds a `ForkServer`, which runs this module.
It passes one end of a new socket for each grammar. The forked process reads a pickled `GrammarSpec` from
that socket, and writes an `Outcome` in MessagePack. Each process exits when its socket closes.
"""

import gc
import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent import futures
from contextlib import suppress

import msgspec

from streamsvc.chat.grammar.compiler import GrammarCompiler
from streamsvc.chat.grammar.requirements import GrammarSpec
from streamsvc.pipeline.grammar_sandbox.trial import GrammarTrial, Outcome, OutOfTime
from streamsvc.protocol import limits
from streamsvc.protocol.constraint import TokenTable

# Half of what Linux gives a thread, so that a grammar which passes here can't overflow an engine's stack.
_STACK_BYTES = 4 * 2**20
_NICENESS = 5  # running streams come first
_POLL_SECONDS = 0.05


class ForkServer:
    """Starts its process when it is first needed, and again if that has died. Threads may share it."""

    def __init__(self, compiler: GrammarCompiler, table: TokenTable) -> None:
        self._trial_arguments = (compiler, table)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket

    def fork(self, cpu_seconds: float) -> socket.socket:
        """A socket to a new process, which may compute for this long. The first call blocks for a second."""
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                self._start()
            socket.send_fds(self._control, [str(cpu_seconds).encode()], [theirs.fileno()])
        return ours

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C must reach only the front end
            )
        assert self._process.stdin
        with self._process.stdin as stdin:
            pickle.dump(self._trial_arguments, stdin)
        if not self._control.recv(1):
            raise RuntimeError("the process that compiles grammars did not start")

    def _stop(self) -> None:
        if self._process:
            self._control.close()
            self._process.kill()
            self._process.wait()
            self._process = None


def _serve(control: socket.socket) -> None:
    trial = GrammarTrial(*pickle.load(sys.stdin.buffer))
    gc.freeze()  # a collection would touch the vocabulary's pages, and so copy them into each process
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Linux then reaps the forked processes
    control.send(b"+")
    while True:
        cpu_seconds, descriptors, _, _ = socket.recv_fds(control, bufsize=64, maxfds=1)
        if not descriptors:
            return
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _run_one(trial, connection, float(cpu_seconds))
                finally:
                    os._exit(0)


def _run_one(trial: GrammarTrial, connection: socket.socket, cpu_seconds: float) -> None:
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the operator's own limit is lower
        resource.setrlimit(resource.RLIMIT_DATA, (limits.GRAMMAR_BYTES, limits.GRAMMAR_BYTES))
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a panic's message may quote the schema
    threading.stack_size(_STACK_BYTES)

    spec: GrammarSpec = pickle.load(connection.makefile("rb"))
    running = futures.ThreadPoolExecutor(1).submit(trial.run, spec)
    outcome: Outcome = OutOfTime(cpu_seconds)
    while time.process_time() < cpu_seconds:
        if futures.wait([running], _POLL_SECONDS).done:
            outcome = running.result()
            break
        poll = select.poll()
        poll.register(connection, select.POLLHUP)
        if poll.poll(0):  # the request's client has left
            return
    connection.sendall(msgspec.msgpack.encode(outcome))


if __name__ == "__main__":
    with suppress(ConnectionError, EOFError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
