"""Decodes JSON as clients really send it, and makes it safe to tokenize and to send back.

Real requests have byte order marks and lone surrogates. They may also be too large or too deep to process.
"""

import json
import json.scanner
import math
from collections.abc import Mapping
from typing import Any, NoReturn

from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError


class _InterruptibleDecoder(json.JSONDecoder):
    """The standard library's decoder in Python. The one in C would hold the GIL for up to a second."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, object_pairs_hook=self._to_dict)
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    @staticmethod
    def _to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs}  # noqa: C416 (`dict` would hold the GIL too)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def load_json(data: str | bytes, decoder: type[json.JSONDecoder] = json.JSONDecoder) -> Any:
    """Unlike msgspec's decoder, this takes a BOM and lone surrogates. Raises `ValueError`."""
    if isinstance(data, str):
        data = data.removeprefix("\ufeff")
    try:
        return json.loads(data, cls=decoder, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def decode_json(data: str | bytes, *, share_gil: bool = False) -> Any:
    """Decode a request's body. Raises `RequestError`. With `share_gil`, other threads run meanwhile."""
    try:
        return load_json(data, _InterruptibleDecoder if share_gil else json.JSONDecoder)
    except ValueError as error:
        raise RequestError(f"invalid JSON: {error}", code="invalid_json") from None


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
