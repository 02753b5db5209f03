"""The least that a front end could cost: the websockets library sending ready-made frames.

It is paced like `loadtest.scripted`, with which `loadtest.benchmarks.frontend` compares it.
"""

import argparse
import gc

import msgspec
import uvloop
from websockets.asyncio.server import ServerConnection, serve

from loadtest.pace import paced_steps
from streamsvc.protocol.frames import Content, Done, Start, Usage


def _reversed_reply(id: str, tokens: int) -> list[bytes]:
    """A reply's encoded frames, last first, so that each can be popped from the end."""
    frames = [
        Start(id, 0, "bare", 2),
        *(Content(id, seq, " word") for seq in range(1, tokens + 1)),
        Done(id, tokens + 1, "length", Usage(2, tokens, 0, 0)),
    ]
    return list(map(msgspec.json.encode, reversed(frames)))


async def _serve(port: int, step_seconds: float) -> None:
    unsent_frames: dict[ServerConnection, list[bytes]] = {}

    async def read_requests(socket: ServerConnection) -> None:
        async for message in socket:
            request = msgspec.json.decode(message)
            unsent_frames[socket] = _reversed_reply(request["id"], request["max_tokens"])

    async with serve(read_requests, "127.0.0.1", port, compression=None, backlog=1024) as server:
        gc.freeze()
        (listener,) = server.sockets
        _, bound_port = listener.getsockname()
        print(f"Serving at ws://127.0.0.1:{bound_port}", flush=True)
        async for _ in paced_steps(step_seconds):
            for socket, frames in list(unsent_frames.items()):
                frame = frames.pop()
                if not frames:
                    del unsent_frames[socket]
                await socket.send(frame, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--step-ms", type=float, default=20)
    args = parser.parse_args()
    uvloop.run(_serve(args.port, args.step_ms / 1e3))


if __name__ == "__main__":
    main()
