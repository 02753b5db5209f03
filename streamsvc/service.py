"""Loads a model into a pipeline, for the server and the offline API alike."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from streamsvc.engine.config import read_config
from streamsvc.engine.messages import EngineOptions
from streamsvc.engine.process import start_engine
from streamsvc.model import CodecOptions, Model
from streamsvc.pipeline import Pipeline

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServiceOptions:
    model: str | os.PathLike[str]
    served_model_name: str | None
    codec: CodecOptions
    engine: EngineOptions


@asynccontextmanager
async def open_pipeline(options: ServiceOptions) -> AsyncIterator[tuple[Pipeline, "asyncio.Task[str]"]]:
    """A pipeline that is ready, and a task that ends, with the reason, if its engine stops."""
    log.info("Loading %s", options.model)
    model = await asyncio.to_thread(Model.find, options.model)
    read_config(model.folder)  # what would be refused is refused before gigabytes are downloaded
    defaults, codec = model.sampling_defaults(), None
    if not model.has_weights():
        codec = await asyncio.to_thread(model.load_codec, options.codec)
        await asyncio.to_thread(model.fetch_weights)
    async with start_engine(model.folder, options.engine) as engine:
        codec = codec or await asyncio.to_thread(model.load_codec, options.codec)
        await engine.ready(codec.token_table())
        yield Pipeline(options.served_model_name or model.name, codec, engine, defaults), engine.stopped
