"""Limits on what an engine may generate, in terms of ids alone."""

from msgspec import Struct


class Cutoff(Struct, frozen=True):
    """If the output starts with `prefix`, and reaches `length` with no `unless` in it, `forced` follows."""

    prefix: list[int]
    unless: int
    length: int
    forced: list[int]


class Constraint(Struct, frozen=True):
    """The output must match `grammar`, which is in llguidance's Lark, and then stop."""

    grammar: str
    cutoff: Cutoff | None = None  # the grammar must allow what it forces
    schema: bytes | None = None  # in JSON, if the whole output is one value: for engines without Lark


class TokenTable(Struct, frozen=True):
    """What an engine needs to know of a vocabulary to follow a grammar."""

    pieces: list[bytes]  # by id
    control_ids: list[int]  # no text in a grammar matches these
    stop_ids: list[int]
