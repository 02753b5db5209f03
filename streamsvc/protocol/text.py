"""JSON as clients really send it, made safe to tokenize and to send back."""

import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def load_json(data: str | bytes) -> Any:
    """Unlike msgspec's decoder, this takes a BOM and lone surrogates. Raises `ValueError`."""
    try:
        return json.loads(
            data.removeprefix("\ufeff") if isinstance(data, str) else data, parse_constant=_refuse_constant
        )
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def decode_json(data: str | bytes) -> Any:
    if len(data) > (most := limits.PUNCTUATION):
        marks: Any = ",[{" if isinstance(data, str) else b",[{"
        if sum(map(data.count, marks)) > most:
            problem = f"the request has more than {most:,} commas and opening brackets"
            raise RequestError(problem, code="request_too_large", status=413)
    try:
        return load_json(data)
    except ValueError as error:
        raise RequestError(f"invalid JSON: {error}", code="invalid_json") from None


def well_formed(value: Any, depth: int = 0) -> Any:
    """A copy in plain JSON types, with U+FFFD for each lone surrogate (half of an emoji that was cut)."""
    if isinstance(value, str):
        return (
            value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )
    if isinstance(value, float) and not math.isfinite(value):  # from MessagePack, or as 1e999
        raise RequestError(f"the request holds the number {value}, which JSON doesn't have")
    if value is None or isinstance(value, int | float):
        return value
    if depth > limits.DEPTH:
        raise RequestError(f"the request is nested more than {limits.DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {well_formed(str(key)): well_formed(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [well_formed(item, depth + 1) for item in value]
    raise RequestError(f"the request holds a value of type {type(value).__name__}, which JSON doesn't have")


def as_object(arguments: Any) -> dict[str, Any] | None:
    """Arguments as a dict, or None if they are no JSON object."""
    try:
        value = well_formed(load_json(arguments)) if isinstance(arguments, str) else arguments
    except (ValueError, RequestError):
        return None
    return value if isinstance(value, dict) else None
