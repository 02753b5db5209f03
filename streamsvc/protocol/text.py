"""Decodes JSON as clients really send it, and makes it safe to tokenize and to send back.

Real requests have byte order marks and lone surrogates. They may also be too large or too deep to process.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError

# The decoder is written in C, and holds the GIL except while it calls a function that is written in Python.
_HOOKS_THAT_SHARE_THE_GIL = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
    "object_hook": lambda value: value,
}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def load_json(data: str | bytes, **hooks: Any) -> Any:
    """Unlike msgspec's decoder, this takes a BOM and lone surrogates. Raises `ValueError`."""
    if isinstance(data, str):
        data = data.removeprefix("\ufeff")
    try:
        return json.loads(data, parse_constant=_refuse_constant, **hooks)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def decode_json(data: str | bytes, *, share_gil: bool = False) -> Any:
    """Decode a request's body. Raises `RequestError`. With `share_gil`, other threads run meanwhile."""
    if len(data) > limits.MAX_JSON_DELIMITERS:
        check_delimiter_count(count_delimiters(data))
    try:
        return load_json(data, **_HOOKS_THAT_SHARE_THE_GIL) if share_gil else load_json(data)
    except ValueError as error:
        raise RequestError(f"invalid JSON: {error}", code="invalid_json") from None


def count_delimiters(data: str | bytes) -> int:
    """Commas and opening brackets, even inside strings. The JSON has at most one more value than that."""
    delimiters: Any = ",[{" if isinstance(data, str) else b",[{"
    return sum(data.count(delimiter) for delimiter in delimiters)


def check_delimiter_count(count: int) -> None:
    if count > limits.MAX_JSON_DELIMITERS:
        problem = f"the request has more than {limits.MAX_JSON_DELIMITERS:,} commas and opening brackets"
        raise RequestError(problem, code="request_too_large", status=413)


def well_formed(value: Any, depth: int = 0) -> Any:
    """A copy in plain JSON types, with U+FFFD for each lone surrogate (half of an emoji that was cut)."""
    if isinstance(value, str):
        if value.isascii():
            return value
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, float) and not math.isfinite(value):  # from MessagePack, or as 1e999
        raise RequestError(f"the request holds the number {value}, which JSON doesn't have")
    if value is None or isinstance(value, int | float):
        return value
    if depth > limits.MAX_JSON_DEPTH:
        raise RequestError(f"the request is nested more than {limits.MAX_JSON_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {well_formed(str(key)): well_formed(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [well_formed(item, depth + 1) for item in value]
    raise RequestError(f"the request holds a value of type {type(value).__name__}, which JSON doesn't have")


def as_object(arguments: Any) -> dict[str, Any] | None:
    """A call's arguments, given as text or parsed, as a dict. None if they are not a JSON object."""
    try:
        value = well_formed(load_json(arguments)) if isinstance(arguments, str) else arguments
    except (ValueError, RequestError):
        return None
    return value if isinstance(value, dict) else None
