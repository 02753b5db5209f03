"""Rewrites of a JSON schema on its way to a grammar. The prompt shows it as it was sent."""

from collections.abc import Callable, Iterator
from typing import Any

from streamsvc.protocol.request import Json

_DATA = ("enum", "const", "default", "examples")
_TABLES = ("properties", "patternProperties", "$defs", "definitions")  # their keys are names, not keywords

_VACUOUS: dict[str, list[Any]] = {  # common in generated schemas, and unknown to llguidance
    "propertyNames": [{"type": "string"}],
    "uniqueItems": [False],
    "format": ["path", "file-path", "directory-path", "binary", "password"],
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def tidied(schema: Json) -> Json:
    def edit(node: Json) -> Json:
        if node.get("nullable") is True and isinstance(node.get("type"), str):  # OpenAPI's spelling
            node["type"] = [node["type"], "null"]
        return {key: value for key, value in node.items() if value not in _VACUOUS.get(key, ())}

    return _edited(schema, edit)


def loosened(schema: Json) -> Iterator[Json]:
    """The schema, and then versions without the keywords that are likeliest to be beyond llguidance."""
    yield schema
    yield _without(schema, "pattern")
    yield _without(schema, "pattern", *_BOUNDS)


def rebased(schema: Json, root: str) -> Json:
    """With its references leading into `root`."""

    def edit(node: Json) -> Json:
        if isinstance(reference := node.get("$ref"), str) and reference[:2] in ("#", "#/"):
            node["$ref"] = root + reference[1:]
        return node

    return _edited(_without(schema, "$id"), edit)


def _without(schema: Json, *keywords: str) -> Json:
    return _edited(schema, lambda node: {key: value for key, value in node.items() if key not in keywords})


def _edited(schema: Json, edit: Callable[[Json], Json]) -> Json:
    def inside(key: str, value: Any) -> Any:
        if key in _DATA or not isinstance(value, dict | list):
            return value
        if isinstance(value, list):
            return [inside("", item) for item in value]
        return (
            {name: inside("", item) for name, item in value.items()}
            if key in _TABLES
            else _edited(value, edit)
        )

    return edit({key: inside(key, value) for key, value in schema.items()})
