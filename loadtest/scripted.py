"""The real front end over a backend that computes nothing: `python -m loadtest.scripted [MODEL]`.

MODEL gives the tokenizer and template. Every running request gets one token a step, as from an engine.
"""

import argparse
import gc
from collections.abc import Callable
from dataclasses import dataclass

import uvloop

from loadtest.pace import steps
from loadtest.servers import SMOLLM
from streamsvc.backends.interface import Job, Output, Receiver
from streamsvc.pipeline.core import Pipeline
from streamsvc.pipeline.model_files import CodecOptions, ModelFiles
from streamsvc.server.app import App
from streamsvc.server.transport.port import listen


@dataclass(eq=False)
class _Running:
    receive: Receiver
    left: int


class PacedBackend:
    max_model_len, fault, stats = 2**20, None, None

    def __init__(self, script: list[int], vocab_size: int) -> None:
        self.vocab_size, self._script = vocab_size, script
        self._running: dict[_Running, None] = {}

    def check(self, job: Job) -> None:
        """It runs any."""

    def submit(self, job: Job, receive: Receiver) -> Callable[[], None]:
        self._running[running := _Running(receive, job.max_tokens)] = None
        return lambda: self._running.pop(running, None)

    async def run(self, step_seconds: float) -> None:
        async for _ in steps(step_seconds):
            for running in list(self._running):
                running.left -= 1
                token = self._script[running.left % len(self._script)]
                running.receive(Output([token], None if running.left else "length"))


async def serve(model: str, port: int, step_seconds: float) -> None:
    codec = ModelFiles.find(model).load_codec(CodecOptions())
    words = [
        id for id, text in enumerate(codec.vocabulary.texts) if text and text[0] == " " and text[1:].isalpha()
    ]
    app, backend = App(), PacedBackend(words[:1000], len(codec.vocabulary.bytes))
    app.state.pipeline = Pipeline("scripted", codec, backend, {})
    async with listen(app, "127.0.0.1", port) as bound:
        gc.freeze()
        print(f"Serving scripted tokens at ws://127.0.0.1:{bound}/v1/stream", flush=True)
        await backend.run(step_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--step-ms", type=float, default=20, help="from one step to the next (20)")
    args = parser.parse_args()
    uvloop.run(serve(args.model, args.port, args.step_ms / 1e3))


if __name__ == "__main__":
    main()
