"""What the encoder makes of a request. The grammar and the parser both start from it."""

from dataclasses import dataclass

from streamsvc.protocol.request import Request


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    request: Request
    prefilled: bool = False  # it ends in the client's text, which the model continues
