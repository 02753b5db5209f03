"""`streamsvc serve`."""

import asyncio
import logging
import os
import resource
import signal
import sys
from argparse import Namespace
from pathlib import Path

import uvloop

from streamsvc.backends.local.messages import EngineOptions
from streamsvc.backends.upstream import UpstreamOptions
from streamsvc.cli.background_log import background_log
from streamsvc.heap import settle_after_loading
from streamsvc.pipeline.model_files import CodecOptions
from streamsvc.pipeline.startup import ServiceOptions, open_pipeline
from streamsvc.server.access import Access
from streamsvc.server.app import App
from streamsvc.server.routes import STREAM_PATH
from streamsvc.server.transport.port import listen, tls_context

log = logging.getLogger(__name__)

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def run(args: Namespace) -> None:
    engine = EngineOptions.checked(**{name: getattr(args, name) for name in EngineOptions.__struct_fields__})
    codec = CodecOptions(args.format, args.chat_template, args.reasoning_in_content, args.trust_remote_code)
    upstream = UpstreamOptions.given(
        args.upstream, args.upstream_kind, args.upstream_api_key, args.upstream_timeout
    )
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop_at_once)  # while loading, don't wait for a download's thread
    _open_more_files(args.max_connections)
    with background_log():
        uvloop.run(_serve(args, ServiceOptions(args.model, args.served_model_name, codec, engine, upstream)))


async def _serve(args: Namespace, options: ServiceOptions) -> None:
    access = Access(args.api_key, args.allow_origin, [*args.allow_host, args.host])
    app = App(access, args.reasoning_field, max_connections=args.max_connections)
    tls = tls_context(args.tls_cert, args.tls_key)
    # The port comes first: a busy one is reported at once, and /health answers while the model loads.
    async with listen(app, args.host, args.port, tls) as port, open_pipeline(options) as pipeline:
        asked_to_stop = asyncio.Event()
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, asked_to_stop.set)
        settle_after_loading()
        pipeline.max_queue = args.max_queue
        app.state.pipeline = pipeline

        address = f"[{args.host}]:{port}" if ":" in args.host else f"{args.host}:{port}"
        ws, http = (f"{scheme}{'s' * bool(tls)}://{address}" for scheme in ("ws", "http"))
        facts = f"format {pipeline.codec.format.name}, window {pipeline.backend.max_model_len}"
        print(f"Serving {pipeline.name} ({facts}) at {ws}{STREAM_PATH}")
        print(f"The playground is at {http}/ and OpenAI's API at {http}/v1")
        print(f"Talk to it with: {_command()} chat --url {ws}", flush=True)

        await asked_to_stop.wait()
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, _stop_at_once, number)
        if count := len(pipeline.requests.open):
            log.info("Waiting up to %g s for %d requests; Ctrl-C stops at once", args.drain_timeout, count)
        await pipeline.drain(args.drain_timeout)


def _open_more_files(connections: int) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if most < connections:
        log.warning("Warning: the system allows %d open files, which is less than --max-connections", most)


def _stop_at_once(number: int, *_: object) -> None:
    """The engine follows. A signal's default action would do, but a container's first process has none."""
    os._exit(128 + number)


def _command() -> str:
    """How to run this program from another terminal, where its environment may not be active."""
    return sys.argv[0] if Path(sys.argv[0]).name == "streamsvc" else f"{sys.executable} -m streamsvc"
