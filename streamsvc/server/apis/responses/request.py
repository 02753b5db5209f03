"""The body that creates a response, as our request. Fields that both have pass through."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json, checked, given_fields
from streamsvc.server.apis.responses.items import messages_of
from streamsvc.server.apis.responses.tools import Tools

_LACKING = "background", "conversation", "prompt", "moderation", "messages"


class _Text(Struct, frozen=True):
    format: Json | None = None
    verbosity: str | None = None


class _Fields(Struct, frozen=True):
    input: str | list[Json] = []
    instructions: str = ""
    previous_response_id: str | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    text: _Text = field(default_factory=_Text)
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    include: list[str] = []
    metadata: dict[str, str] = {}
    store: bool = True
    generate: bool = True


class Create:
    def __init__(self, body: Any) -> None:
        given = given_fields(body)
        for name in filter(given.get, _LACKING):
            advice = "; this route takes `input`" if name == "messages" else ""
            raise RequestError(f"`{name}` is not supported{advice}", code="unsupported_parameter", param=name)
        self.fields = fields = checked(given, _Fields, strict=False)
        self._rest = {name: value for name, value in given.items() if name not in _Fields.__struct_fields__}
        self.tools = Tools(fields.tools)
        self.input = messages_of(
            [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input
        )
        if fields.generate and not (self.input or fields.previous_response_id or fields.instructions):
            raise RequestError("the request has no `input`", param="input")

    def messages(self, inherited: list[Json]) -> list[Json]:
        instructions = {"role": "system", "content": self.fields.instructions}
        return [instructions] * bool(self.fields.instructions) + inherited + self.input

    def request(self, messages: list[Json]) -> Json:
        fields, format = self.fields, self.fields.text.format
        if format and format.get("type") == "json_schema":
            format = {"type": "json_schema", "json_schema": format}
        ours = {
            "tools": self.tools.functions,
            "tool_choice": self.tools.choice(fields.tool_choice),
            "response_format": format,
            "verbosity": fields.text.verbosity,
            "max_tokens": fields.max_output_tokens,
            "logprobs": "message.output_text.logprobs" in fields.include
            or bool(self._rest.get("top_logprobs")),
        }
        if not fields.generate:  # an engine fills its cache by making a token, and some templates need a user
            ours["max_tokens"] = 1
            if all(message["role"] != "user" for message in messages):
                messages = [*messages, {"role": "user", "content": ""}]
        return self._rest | {name: value for name, value in ours.items() if value} | {"messages": messages}

    def echo(self) -> Json:
        """What a response repeats of its request."""
        fields, choice = self.fields, self.fields.tool_choice
        format = fields.text.format or {"type": "text"}
        if format.get("type") == "json_schema":  # clients' types need what we can do without
            format = {"name": "response"} | format
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            choice = {"mode": "auto"} | choice
        return {
            "instructions": fields.instructions or None,
            "previous_response_id": fields.previous_response_id,
            "max_output_tokens": fields.max_output_tokens,
            "metadata": fields.metadata,
            "text": {"format": format},
            "tool_choice": choice,
            "tools": self.tools.used,
            "skipped_tools": self.tools.skipped,
        }
