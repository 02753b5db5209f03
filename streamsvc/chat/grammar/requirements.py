"""What a request requirements of the reply's form, whichever fields it says so in."""

from typing import NamedTuple

from streamsvc.chat.grammar.lark import Tool
from streamsvc.chat.grammar.schema_edits import tidied
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import AllowedTools, Json, NamedTool, Request

ANY_OBJECT: Json = {"type": "object"}
_OPEN_ENDED = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}


class Requirements(NamedTuple):
    tools: list[Tool]  # those that may be called
    must_call: bool
    parallel: bool
    answer: Json | None  # its schema
    strict_answer: bool


def requirements_of(request: Request) -> Requirements | None:
    """None if the model is free."""
    declared = {tool["function"]["name"]: tool["function"] for tool in request.tools}
    names, must_call, parallel = (
        list(declared),
        request.tool_choice == "required",
        request.parallel_tool_calls,
    )
    match request.tool_choice:
        case NamedTool(function):
            names, must_call, parallel = [function.name], True, False
        case AllowedTools(allowed):
            names, must_call = [tool.function.name for tool in allowed.tools], allowed.mode == "required"
        case "none":
            names = []
    for name in names:
        if name not in declared:
            raise RequestError(
                f"`tool_choice` names {name[:100]!r}, which is not in `tools`", param="tool_choice"
            )
    if must_call and not names:
        raise RequestError("`tool_choice` asks for a call, but there are no `tools`", param="tool_choice")

    tools = [_tool(declared[name], held=must_call) for name in names]
    answer, strict_answer = _answer(request)
    limits_calls = len(names) < len(declared) or any(tool.strict or not parallel for tool in tools)
    if must_call or limits_calls or answer is not None:
        return Requirements(tools, must_call, parallel, answer, strict_answer)
    return None


def free(request: Request) -> Requirements:
    return Requirements(
        [_tool(tool["function"], held=False) for tool in request.tools], False, True, None, False
    )


def _tool(function: Json, *, held: bool) -> Tool:
    """A call that the model is free to make is held to its schema only if the tool is strict."""
    strict = bool(function.get("strict"))
    schema: Json = ANY_OBJECT | ((function.get("parameters") or {"properties": {}}) if strict or held else {})
    keys, required = schema.get("properties"), schema.get("required", [])
    lists_all = (
        isinstance(keys, dict) and isinstance(required, list) and all(key in [*keys] for key in required)
    )
    if lists_all and _OPEN_ENDED.isdisjoint(schema):  # a function takes no arguments but its own
        schema["additionalProperties"] = False
    return Tool(function["name"], tidied(schema) | ANY_OBJECT, strict)


def _answer(request: Request) -> tuple[Json | None, bool]:
    format = request.response_format
    if format.type == "text":
        return None, False
    schema = format.json_schema.schema if format.json_schema else format.schema
    if schema is None and format.type == "json_schema":
        raise RequestError("`response_format` needs `json_schema.schema`", param="response_format")
    lenient = format.json_schema is not None and format.json_schema.strict is False
    return ANY_OBJECT if schema is None else tidied(schema), not lenient
