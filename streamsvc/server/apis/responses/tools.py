"""Translates a Responses request's tools into functions.

A function in a namespace is shown to the model as `namespace__name`.
"""

from typing import Literal

from msgspec import Struct

from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json, checked

_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")


class _ToolNamespace(Struct):
    name: str
    tools: list[Json]
    description: str | None = None


class _NamespacedFunction(Struct):
    name: str
    description: str | None = None


class _AllowedToolsChoice(Struct):
    tools: list[Json]
    mode: Literal["auto", "required"] = "auto"


def qualified_name(name: object, namespace: object) -> object:
    return f"{namespace}__{name}" if namespace else name


class ResponseTools:
    def __init__(self, tools: list[Json]) -> None:
        self.functions: list[Json] = []  # in the shape of chat completions
        self.used: list[Json] = []  # as the request gave them
        self.skipped: list[Json] = []  # the `type` and `name` of each tool that is no function
        self._namespaced: dict[object, Json] = {}  # by qualified name
        for index, tool in enumerate(tools):
            if tool.get("type") == "namespace":
                self._add_namespace(checked(tool, _ToolNamespace, f"tools[{index}]"))
                self.used.append(tool)
            elif tool.get("type") == "function":
                self._add_function(tool)
                self.used.append(tool)
            else:
                self._skip(tool)

    def name_fields(self, called_name: str) -> Json:
        """The `name`, and any `namespace`, by which the client knows a function that the model called."""
        return self._namespaced.get(called_name, {"name": called_name})

    def chat_choice(self, choice: str | Json) -> str | Json:
        """`tool_choice` in the shape of chat completions."""
        match choice:
            case str():
                return choice
            case {"type": "function", "name": name}:
                name = qualified_name(name, choice.get("namespace"))
                return {"type": "function", "function": {"name": name}}
            case {"type": "allowed_tools"}:
                allowed = checked(choice, _AllowedToolsChoice, "tool_choice")
                tools = [self.chat_choice(tool) for tool in allowed.tools if tool.get("type") == "function"]
                if tools:
                    return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": tools}}
                if allowed.mode == "auto":
                    return "none"
        problem = "`tool_choice` can ask only for functions, by their `name`"
        raise RequestError(problem, code="unsupported_parameter", param="tool_choice")

    def _add_namespace(self, namespace: _ToolNamespace) -> None:
        """The namespace's own description is shown once, before that of its first function."""
        introduction = namespace.description
        for tool in namespace.tools:
            if tool.get("type") != "function":
                self._skip(tool)
                continue
            function = checked(tool, _NamespacedFunction, "tools")
            name = qualified_name(function.name, namespace.name)
            self._namespaced[name] = {"namespace": namespace.name, "name": function.name}
            description = "\n\n".join(text for text in (introduction, function.description) if text)
            introduction = None
            self._add_function(tool | {"name": name, "description": description or None})

    def _add_function(self, tool: Json) -> None:
        if "function" in tool:
            problem = (
                "on this route a tool's `name` and `parameters` stand beside its `type`, not in `function`"
            )
            raise RequestError(problem, param="tools")
        function = {name: tool[name] for name in _FUNCTION_FIELDS if tool.get(name) is not None}
        self.functions.append({"type": "function", "function": function})

    def _skip(self, tool: Json) -> None:
        self.skipped.append({"type": tool.get("type"), "name": tool.get("name")})
