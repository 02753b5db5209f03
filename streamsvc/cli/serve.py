"""`streamsvc serve`."""

import asyncio
import gc
import signal
import sys
from argparse import Namespace
from pathlib import Path

import uvloop

from streamsvc.engine.messages import EngineOptions
from streamsvc.engine.upstream import UpstreamOptions
from streamsvc.model import CodecOptions
from streamsvc.server.access import Access
from streamsvc.server.port import listen
from streamsvc.server.routes import STREAM, App
from streamsvc.service import ServiceOptions, open_pipeline


def run(args: Namespace) -> None:
    engine = EngineOptions.checked(**{name: getattr(args, name) for name in EngineOptions.__struct_fields__})
    codec = CodecOptions(args.format, args.chat_template, args.reasoning_in_content, args.trust_remote_code)
    upstream = UpstreamOptions.given(
        args.upstream, args.upstream_kind, args.upstream_api_key, args.upstream_timeout
    )
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # while loading, don't wait for a download's thread
    uvloop.run(_serve(args, ServiceOptions(args.model, args.served_model_name, codec, engine, upstream)))


async def _serve(args: Namespace, options: ServiceOptions) -> None:
    app = App(Access(args.api_key, args.allow_origin), args.reasoning_field)
    # The port comes first: a busy one is reported at once, and /health answers while the model loads.
    async with (
        listen(app, args.host, args.port) as port,
        open_pipeline(options) as pipeline,
    ):
        asked_to_stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, asked_to_stop.set)
        gc.freeze()  # or a full collection walks all of transformers between two tokens
        app.pipeline = pipeline

        address = f"[{args.host}]:{port}" if ":" in args.host else f"{args.host}:{port}"
        facts = f"format {pipeline.codec.format.name}, window {pipeline.backend.max_model_len}"
        print(f"Serving {pipeline.name} ({facts}) at ws://{address}{STREAM}")
        print(f"The playground is at http://{address}/ and OpenAI's API at http://{address}/v1")
        print(f"Talk to it with: {_command()} chat --url ws://{address}", flush=True)

        await asked_to_stop.wait()
        app.pipeline = None


def _command() -> str:
    """How to run this program from another terminal, where its environment may not be active."""
    return sys.argv[0] if Path(sys.argv[0]).name == "streamsvc" else f"{sys.executable} -m streamsvc"
