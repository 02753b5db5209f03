"""Loads a model into a pipeline, for the server and the offline API alike."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from streamsvc.backends.interface import Backend
from streamsvc.backends.local.messages import EngineOptions
from streamsvc.backends.local.process import check_before_download
from streamsvc.backends.local.supervisor import supervise
from streamsvc.backends.upstream import UpstreamOptions
from streamsvc.chat.codec import Codec
from streamsvc.pipeline.core import Pipeline
from streamsvc.pipeline.model_files import CodecOptions, ModelFiles
from streamsvc.protocol.errors import LoadError

log = logging.getLogger(__name__)

_OUR_ENGINE_ONLY = ("device", "dtype", "max_running", "kv_cache_size", "engine_timeout")


@dataclass(frozen=True)
class ServiceOptions:
    model: str | os.PathLike[str]
    served_model_name: str | None
    codec: CodecOptions
    engine: EngineOptions
    upstream: UpstreamOptions | None = None

    def __post_init__(self) -> None:
        for name in _OUR_ENGINE_ONLY if self.upstream else ():
            if getattr(self.engine, name) != getattr(EngineOptions(), name):
                flag = name.replace("_", "-")
                raise LoadError(f"--{flag} does nothing with --upstream: set it on that engine")


@asynccontextmanager
async def open_pipeline(options: ServiceOptions) -> AsyncIterator[Pipeline]:
    log.info("Loading %s", options.model)
    model = await asyncio.to_thread(
        ModelFiles.find, options.model, with_code=options.engine.trust_remote_code
    )
    defaults, upstream = model.sampling_defaults(), options.upstream
    async with _remote(model, options, upstream) if upstream else _local(model, options) as (codec, backend):
        yield Pipeline(options.served_model_name or model.name, codec, backend, defaults)


@asynccontextmanager
async def _local(model: ModelFiles, options: ServiceOptions) -> AsyncIterator[tuple[Codec, Backend]]:
    codec = None
    if not model.has_weights():
        await asyncio.to_thread(check_before_download, model.folder, options.engine)
        codec = await asyncio.to_thread(model.load_codec, options.codec)
        await asyncio.to_thread(model.fetch_weights)
    async with supervise(model.folder, options.engine) as engine:
        codec = codec or await asyncio.to_thread(model.load_codec, options.codec)
        await engine.ready(codec.token_table())
        yield codec, engine


@asynccontextmanager
async def _remote(
    model: ModelFiles, options: ServiceOptions, upstream: UpstreamOptions
) -> AsyncIterator[tuple[Codec, Backend]]:
    from streamsvc.backends.upstream.backend import open_upstream  # its HTTP client is slow to import

    codec = await asyncio.to_thread(model.load_codec, options.codec)
    table = codec.token_table()
    table = replace(table, pieces=table.pieces[: model.vocab_size()])
    async with open_upstream(upstream, table, options.engine.max_model_len) as backend:
        yield codec, backend
