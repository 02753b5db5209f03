"""Prints the JSON Schema of the frames: `python -m streamsvc.protocol.schema > docs/frames.schema.json`."""

import json

import msgspec

from streamsvc.protocol.frames import Error, Frame
from streamsvc.protocol.request import Json, Request


class Generate(Request, frozen=True, kw_only=True, tag="generate"):
    id: str
    store: bool = False
    previous_response_id: str | None = None


class Cancel(msgspec.Struct, tag="cancel"):
    id: str


def schema() -> Json:
    (server, client), components = msgspec.json.schema_components([Frame | Error, Generate | Cancel])
    unions = {
        "ServerFrame": {"anyOf": server["anyOf"]},
        "ClientFrame": {"anyOf": client["anyOf"]},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "streamsvc frames",
        "anyOf": [{"$ref": f"#/$defs/{name}"} for name in unions],
        "$defs": unions | components,
    }


if __name__ == "__main__":
    print(json.dumps(schema(), indent=1))
