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
    (server, client), parts = msgspec.json.schema_components([Frame | Error, Generate | Cancel])
    sides = {"ServerFrame": server, "ClientFrame": client}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "streamsvc frames",
        "anyOf": [{"$ref": f"#/$defs/{side}"} for side in sides],
        "$defs": {side: {"anyOf": union["anyOf"]} for side, union in sides.items()} | parts,
    }


if __name__ == "__main__":
    print(json.dumps(schema(), indent=1))
