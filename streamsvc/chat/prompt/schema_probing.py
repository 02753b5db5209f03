"""Learns which keywords of a tool's schema a template hides, by rendering a sample under each of them.

`probing.py` calls this at load, and `hidden_schemas.py` uses the result.
"""

from collections.abc import Callable

from streamsvc.chat.prompt import samples
from streamsvc.chat.prompt.hidden_schemas import HiddenSchemas
from streamsvc.protocol.request import Json

_WORD = "Wagtail"
_ENUM: Json = {"type": "string", "enum": [_WORD]}
_NULL: Json = {"type": "null"}
# It has several properties, since a template may hide only what is long.
_OBJECT: Json = {"type": "object", "properties": dict.fromkeys([_WORD, "Whimbrel", "Wigeon"], _NULL)}

# For each keyword, a parameter that has the word nowhere but under it.
_PARAMETERS: dict[str, Json] = {
    "$ref": {"$ref": "#/$defs/bird"},
    "anyOf": {"anyOf": [_ENUM, _NULL]},
    "oneOf": {"oneOf": [_ENUM, _NULL]},
    "allOf": {"allOf": [_ENUM]},
    "type": _ENUM | {"type": ["string", "null"]},
    "enum": _ENUM | {"type": "integer"},
    "const": {"type": "string", "const": _WORD},
    "items": {"type": "array", "items": _OBJECT},
    "prefixItems": {"type": "array", "prefixItems": [_OBJECT]},
    "additionalProperties": {"type": "object", "additionalProperties": _OBJECT},
}


def probe_hidden_schemas(render_with_tool: Callable[[Json], str]) -> HiddenSchemas:
    """`render_with_tool` gives a prompt that offers this tool, or nothing if the template refuses it."""

    def render(parameter: Json) -> str:
        parameters = {"type": "object", "properties": {samples.PARAMETER: parameter}}
        if "$ref" in parameter:
            parameters["$defs"] = {"bird": _ENUM}
        tool = samples.tool()
        return render_with_tool(tool | {"function": tool["function"] | {"parameters": parameters}})

    plain = render(_ENUM)
    if _WORD not in plain:  # it would not show these schemas in any other form either
        return HiddenSchemas()
    hidden = {keyword for keyword, parameter in _PARAMETERS.items() if _WORD not in render(parameter)}
    if render(_ENUM | {"nullable": True}).count("null") == plain.count("null"):
        hidden.add("nullable")
    union_in_items = render({"type": "array", "items": _PARAMETERS["anyOf"]})
    return HiddenSchemas(frozenset(hidden), shows_unions_in_items=_WORD in union_in_items)
