"""A request's tools, as functions. One in a namespace is shown to the model as `namespace__name`."""

from typing import Literal

from msgspec import Struct

from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json, checked

_FUNCTION_FIELDS = "name", "description", "parameters", "strict"


class _Namespace(Struct):
    name: str
    tools: list[Json]
    description: str | None = None


class _Member(Struct):
    name: str
    description: str | None = None


class _Allowed(Struct):
    tools: list[Json]
    mode: Literal["auto", "required"] = "auto"


def qualified(name: object, namespace: object) -> object:
    return f"{namespace}__{name}" if namespace else name


class Tools:
    def __init__(self, tools: list[Json]) -> None:
        self.functions: list[Json] = []  # in the shape of chat completions
        self.used: list[Json] = []
        self.skipped: list[Json] = []
        self.members: dict[object, Json] = {}  # the `namespace` and `name` behind each qualified name
        for index, tool in enumerate(tools):
            if tool.get("type") == "namespace":
                self._add_namespace(checked(tool, _Namespace, f"tools[{index}]"))
                self.used.append(tool)
            elif self._add(tool):
                self.used.append(tool)

    def choice(self, choice: str | Json) -> str | Json:
        match choice:
            case str():
                return choice
            case {"type": "function", "name": name}:
                return {"type": "function", "function": {"name": qualified(name, choice.get("namespace"))}}
            case {"type": "allowed_tools"}:
                allowed = checked(choice, _Allowed, "tool_choice")
                if tools := [self.choice(tool) for tool in allowed.tools if tool.get("type") == "function"]:
                    return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": tools}}
                if allowed.mode == "auto":
                    return "none"
        problem = "`tool_choice` can ask only for functions, by their `name`"
        raise RequestError(problem, code="unsupported_parameter", param="tool_choice")

    def _add_namespace(self, namespace: _Namespace) -> None:
        """Its own description is shown once, before its first function's."""
        preface = namespace.description
        for tool in namespace.tools:
            if tool.get("type") == "function":
                member = checked(tool, _Member, "tools")
                name = qualified(member.name, namespace.name)
                self.members[name] = {"namespace": namespace.name, "name": member.name}
                description, preface = "\n\n".join(filter(None, (preface, member.description))), None
                tool = tool | {"name": name, "description": description or None}
            self._add(tool)

    def _add(self, tool: Json) -> bool:
        if tool.get("type") != "function":
            self.skipped.append({"type": tool.get("type"), "name": tool.get("name")})
            return False
        if "function" in tool:
            problem = (
                "on this route a tool's `name` and `parameters` stand beside its `type`, not in `function`"
            )
            raise RequestError(problem, param="tools")
        function = {name: tool[name] for name in _FUNCTION_FIELDS if tool.get(name) is not None}
        self.functions.append({"type": "function", "function": function})
        return True
