"""Which JSON types a tool's schema allows a parameter, through references and unions."""

from typing import Any
from urllib.parse import unquote

from streamsvc.protocol.request import Json

TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number"}
TYPE_NAMES |= {str: "string", list: "array", dict: "object"}


def _alternatives(schema: Any, root: Json) -> list[Json]:
    """A schema and every one that it refers to or combines."""
    found: dict[int, Json] = {}
    pending = [schema]
    while pending:
        if not isinstance(schema := pending.pop(), dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            target: Any = root
            for step in unquote(reference).split("/")[1:]:
                target = (
                    target.get(step.replace("~1", "/").replace("~0", "~"))
                    if isinstance(target, dict)
                    else None
                )
            pending.append(target)
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _listed(schema.get(keyword))
    return list(found.values())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def allowed_types(parameters: Json, key: str) -> set[str]:
    """Empty where the schema doesn't say."""
    objects = _alternatives(parameters, parameters)
    tables = [schema["properties"] for schema in objects if isinstance(schema.get("properties"), dict)]
    declared = [table[key] for table in tables if key in table]
    declared = declared or [schema.get("additionalProperties") for schema in objects]
    types: set[str] = set()
    for schema in _alternatives({"anyOf": declared}, parameters):
        values = [*_listed(schema.get("enum")), *([schema["const"]] if "const" in schema else [])]
        types.update(str(name).lower() for name in _listed(schema.get("type")))
        if "type" not in schema:
            types.update(TYPE_NAMES[type(value)] for value in values)
            types.update(
                name for name, sign in (("object", "properties"), ("array", "items")) if sign in schema
            )
        if schema.get("nullable") is True:
            types.add("null")
    return types | {"integer"} if "number" in types else types
