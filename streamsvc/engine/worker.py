"""The engine's process: `python -m streamsvc.engine.worker FOLDER OPTIONS_JSON SOCKET_FD`.

It lives until its socket closes, so it can't outlive the front end.
"""

import os
import select
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

import msgspec
import torch

from streamsvc.backends.local.messages import (
    HEADER,
    HEARTBEAT_SECONDS,
    Abort,
    Command,
    EngineOptions,
    Event,
    Failed,
    Learn,
    Ready,
    StepOutputs,
    Submit,
    pack,
)
from streamsvc.engine.core import Engine
from streamsvc.engine.running.grammar import grammar_tokenizer
from streamsvc.engine.startup import load_engine
from streamsvc.heap import settle_after_loading
from streamsvc.protocol.errors import LoadError


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._decode = msgspec.msgpack.Decoder(Command).decode

    def send(self, event: Event) -> None:
        self._socket.sendall(pack(event))

    def has_command(self, within: float) -> bool:
        return bool(self._poll.poll(within * 1000))

    def receive(self) -> Command:
        command: Command = self._decode(self._read(*HEADER.unpack(self._read(HEADER.size))))
        return command

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data))):
                raise ConnectionResetError
            data += more
        return data


def _serve(engine: Engine, link: _Link) -> None:
    runner = engine.runner
    while True:
        patience = 0 if engine.busy else HEARTBEAT_SECONDS
        while link.has_command(patience):
            patience = 0
            match link.receive():
                case Submit(id, job):
                    engine.add(id, job)
                case Abort(id):
                    engine.remove(id)
                case Learn(table):
                    engine.tokenizer = grammar_tokenizer(table, runner.vocab_size)
                    settle_after_loading()
                    link.send(Ready(runner.capacity.max_len, runner.vocab_size))
        link.send(StepOutputs(engine.step() if engine.busy else {}, engine.scheduler.stats()))


def _exit_on_hang_up(descriptor: int) -> None:
    """Loading and compiling take minutes, in which the main thread doesn't look at the socket."""
    poll = select.poll()
    poll.register(descriptor, select.POLLHUP)
    poll.poll()
    os._exit(0)


def main(folder: str, options: str, descriptor: str) -> None:
    threading.Thread(target=_exit_on_hang_up, args=[int(descriptor)], daemon=True).start()
    link = _Link(socket.socket(fileno=int(descriptor)))
    with suppress(ConnectionError), torch.inference_mode():
        try:
            _serve(
                load_engine(Path(folder), msgspec.json.decode(options, type=EngineOptions), link.send), link
            )
        except (LoadError, torch.OutOfMemoryError) as error:
            link.send(Failed(str(error)))


if __name__ == "__main__":
    main(*sys.argv[1:])
