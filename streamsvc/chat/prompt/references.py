"""Replaces each `$ref` in a tool's schema with its target, for a template that shows no `$defs`.

`hidden_schemas.py` calls this. References may form a cycle, a long chain or a tree that doubles at each
level, so both depth and size are limited. The outer references are replaced first. One that is past a limit
is given only its target's name and type. Nothing has checked the schema, so what is malformed is left alone.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from streamsvc.chat.grammar.schema_types import TYPE_NAMES, resolve_reference
from streamsvc.protocol.request import Json

# The keywords whose value is a schema, or a list of schemas.
CONTAINERS = ("items", "prefixItems", "additionalProperties")
COMBINATORS = ("anyOf", "oneOf", "allOf")

_MAX_DEPTH = 40  # Templates recurse, so this and the depth of a request's JSON must fit Python's stack.


class _Place(NamedTuple):
    schema: Json  # a copy, which is edited
    depth: int  # the number of schemas and references that lead here
    enclosing: frozenset[int]  # the ids of the targets that lead here


def inline_references(root: Json, byte_limit: int) -> Json:
    """A copy of `root`, to which about `byte_limit` bytes of JSON are added at most."""
    inlined = dict(root)
    bytes_left = byte_limit
    places = deque([_Place(inlined, 0, frozenset([id(root)]))])
    while places:
        schema, depth, enclosing = places.popleft()
        target = resolve_reference(schema, root)
        if not isinstance(target, dict):
            places += (_Place(child, depth + 1, enclosing) for child in _copy_children(schema))
            continue

        reference = schema.pop("$ref")
        may_inline = bytes_left > 0 and depth < _MAX_DEPTH and id(target) not in enclosing
        if may_inline:
            bytes_left -= len(msgspec.json.encode(target))
        schema.update(merge_schemas([target if may_inline else _outline(target, reference), schema]))
        places.append(_Place(schema, depth + 1, enclosing | {id(target)}))
    return inlined


def merge_schemas(schemas: list[Json]) -> Json:
    """One schema with the properties of them all. For any other keyword, the last schema wins."""
    merged: Json = {}
    properties: Json = {}
    required: dict[str, None] = {}  # an ordered set
    for schema in schemas:
        merged |= schema
        if isinstance(schema.get("properties"), dict):
            properties |= schema["properties"]
        if isinstance(schema.get("required"), list):
            required |= {name: None for name in schema["required"] if isinstance(name, str)}
    if properties:
        merged["properties"] = properties
    if required:
        merged["required"] = list(required)
    return merged


def _copy_children(schema: Json) -> Iterator[Json]:
    """Replace each schema directly inside this one with a shallow copy, and yield the copies."""
    children = []
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = {name: _copy(child) for name, child in schema["properties"].items()}
        children += schema["properties"].values()
    for keyword in CONTAINERS + COMBINATORS:
        if isinstance(schema.get(keyword), list):
            schema[keyword] = [_copy(child) for child in schema[keyword]]
            children += schema[keyword]
        elif keyword in schema:
            schema[keyword] = _copy(schema[keyword])
            children.append(schema[keyword])
    return (child for child in children if isinstance(child, dict))


def _copy(value: Any) -> Any:
    return dict(value) if isinstance(value, dict) else value


def _outline(target: Json, reference: str) -> Json:
    outline: Json = {"description": reference.rpartition("/")[2]}
    if target.get("type") in TYPE_NAMES.values():
        outline["type"] = target["type"]
    if target.get("type") == "object":
        outline["properties"] = {}  # Some templates would otherwise list its keywords as its properties.
    return outline
