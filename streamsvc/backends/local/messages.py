"""What the front end and the engine process say to each other: length-prefixed MessagePack."""

import struct
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from streamsvc.backends.interface import Job, Output, Stats
from streamsvc.protocol.constraint import TokenTable
from streamsvc.protocol.errors import LoadError

Device = Literal["auto", "cpu", "cuda"]
DType = Literal["auto", "bfloat16", "float16", "float32"]

HEADER = struct.Struct("<I")
HEARTBEAT_SECONDS = 0.5  # an idle engine sends an empty step this often
ENGINE_TIMEOUT = 120.0


class EngineOptions(Struct, frozen=True):
    device: Device = "auto"
    dtype: DType = "auto"
    max_model_len: Annotated[int, Meta(ge=4)] | None = None
    max_running: Annotated[int, Meta(ge=1, le=4096)] | None = None
    kv_cache_size: Annotated[int, Meta(ge=1)] | None = None
    trust_remote_code: bool = False
    engine_timeout: Annotated[float, Meta(ge=1, le=10**6)] = ENGINE_TIMEOUT  # a longer silence is a hang

    @classmethod
    def checked(cls, **given: object) -> "EngineOptions":
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise LoadError(f"bad option: {error}".replace("$.", "")) from None


class Learn(Struct, tag=True, array_like=True):
    """The first command, and the only one before `Ready`."""

    table: TokenTable


class Submit(Struct, tag=True, array_like=True):
    id: int
    job: Job


class Abort(Struct, tag=True, array_like=True):
    id: int


class Progress(Struct, tag=True):
    text: str
    warning: bool = False
    unfinished: bool = False  # it is a progress bar, which the next message redraws


class Ready(Struct, tag=True):
    max_model_len: int
    vocab_size: int


class Failed(Struct, tag=True):
    message: str


class StepOutputs(Struct, tag=True):
    outputs: dict[int, Output | str]  # text says why a job's grammar failed
    stats: Stats = Stats()


Command = Learn | Submit | Abort
Event = Progress | Ready | Failed | StepOutputs

_decode_event = msgspec.msgpack.Decoder(Event).decode


def pack(message: Command | Event) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body


def unpack_events(received: bytearray) -> list[Event]:
    """Take out the whole ones. Steps that came together become one, so a busy front end catches up."""
    events: list[Event] = []
    while len(received) >= HEADER.size and len(received) >= (
        end := HEADER.size + HEADER.unpack_from(received)[0]
    ):
        event = _decode_event(received[HEADER.size : end])
        del received[:end]
        if isinstance(event, StepOutputs) and events and isinstance(earlier := events[-1], StepOutputs):
            for id, output in event.outputs.items():
                if isinstance(output, Output) and isinstance(before := earlier.outputs.get(id), Output):
                    output.token_ids[:0], output.logprobs[:0] = before.token_ids, before.logprobs
                earlier.outputs[id] = output
            earlier.stats = event.stats
        else:
            events.append(event)
    return events
