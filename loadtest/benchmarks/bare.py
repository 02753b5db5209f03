"""The floor for a front end: websockets sending ready-made frames, paced like `loadtest.scripted`."""

import argparse
import gc

import msgspec
import uvloop
from websockets.asyncio.server import ServerConnection, serve

from loadtest.pace import steps
from streamsvc.protocol.frames import Content, Done, Start, Usage

_encode = msgspec.json.encode


async def _serve(port: int, step_seconds: float) -> None:
    running: dict[ServerConnection, list[bytes]] = {}  # the frames still to send, last first

    async def accept(socket: ServerConnection) -> None:
        async for message in socket:
            request = msgspec.json.decode(message)
            id, count = request["id"], request["max_tokens"]
            deltas = (Content(id, seq, " word") for seq in range(count, 0, -1))
            frames = [Done(id, count + 1, "length", Usage(2, count, 0, 0)), *deltas, Start(id, 0, "bare", 2)]
            running[socket] = list(map(_encode, frames))

    async with serve(accept, "127.0.0.1", port, compression=None, backlog=1024) as server:
        gc.freeze()
        print(f"Serving at ws://127.0.0.1:{next(iter(server.sockets)).getsockname()[1]}", flush=True)
        async for _ in steps(step_seconds):
            for socket, frames in list(running.items()):
                if len(frames) == 1:
                    del running[socket]
                await socket.send(frames.pop(), text=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--step-ms", type=float, default=20)
    args = parser.parse_args()
    uvloop.run(_serve(args.port, args.step_ms / 1e3))
