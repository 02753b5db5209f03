"""Reshapes a conversation where its template would raise on it, lose text from it or leave no turn open.

A shape that the template can take is left alone, so such a conversation gets the reference's ids.
"""

import json
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from streamsvc.chat.prompt.normalise import merged, paragraphs, reasoning_of, with_reasoning
from streamsvc.chat.prompt.past_calls import with_calls_as_json
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json
from streamsvc.protocol.text import as_object

Edit = Callable[[Json], Json]
Preface = Callable[[Json], list[Json]]


class Setting(NamedTuple):
    """What a template's handling of a preface, the text beside a call, may depend on."""

    reasoned: bool  # the message has reasoning too
    answered: bool  # an answer comes later
    past: bool  # a user message comes later


def preface_kept(message: Json) -> list[Json]:
    return [message]


def preface_as_reasoning(message: Json) -> list[Json]:
    return [with_reasoning(message, paragraphs(reasoning_of(message), message["content"])) | {"content": ""}]


def preface_apart(message: Json) -> list[Json]:
    return [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]


def preface_refused(message: Json) -> list[Json]:
    problem = "the chat template has no place for text beside a tool call; see --chat-template"
    raise RequestError(problem, code="template_error", param="messages")


@dataclass(frozen=True)
class Repairs:
    """What one template can take. The defaults describe one that needs no repair."""

    object_arguments: bool = True
    text_arguments: bool = True
    tools: bool = True
    calls: bool = True
    parallel_calls: bool = True
    results: bool = True
    stray_results: bool = True  # that follow no call
    system: bool = True
    late_system: bool = True
    repeated_roles: bool = True
    prefaces: dict[Setting, Preface] = field(default_factory=dict)
    parameter_names: dict[str, str] = field(default_factory=dict)  # disguises for those it would leave out

    def to_messages(self, messages: list[Json], calls_into_content: Edit = with_calls_as_json) -> list[Json]:
        """Takes a normalised conversation."""
        messages = list(self._roles(messages, calls_into_content))
        if not self.repeated_roles:
            messages = list(_alternating(messages))
        if not self.parallel_calls:
            messages = list(_one_call_each(messages))
        return [
            message | {"tool_calls": list(map(self._call, message["tool_calls"]))}
            if "tool_calls" in message
            else message
            for message in self._prefaces(messages)
        ]

    def to_tools(self, value: Any) -> Any:
        if not self.parameter_names or not isinstance(value, dict | list):
            return value
        if isinstance(value, list):
            return [self.to_tools(item) for item in value]
        return {
            keyword: {self.parameter_names.get(name, name): self.to_tools(p) for name, p in item.items()}
            if keyword == "properties" and isinstance(item, dict)
            else self.to_tools(item)
            for keyword, item in value.items()
        }

    def _roles(self, messages: list[Json], calls_into_content: Edit) -> Iterator[Json]:
        """What the template has no place for becomes text, where it stands."""
        after_call = False
        for index, message in enumerate(messages):
            match message["role"]:
                case "system":
                    shown = self.late_system if index else self.system
                case "tool":
                    shown = self.results and (after_call or self.stray_results)
                case _:
                    shown = True
            if "tool_calls" in message and not self.calls:
                message = calls_into_content(message)
            after_call = "tool_calls" in message or (after_call and message["role"] == "tool")
            yield message if shown else {"role": "user", "content": message["content"]}

    def _prefaces(self, messages: list[Json]) -> list[Json]:
        backwards: list[Json] = []
        answered = past = False
        for message in reversed(messages):
            repair: Preface = preface_kept
            if "tool_calls" not in message:
                answered |= message["role"] == "assistant"
                past |= message["role"] == "user"
            elif message["content"]:
                repair = self.prefaces.get(Setting(bool(reasoning_of(message)), answered, past), repair)
            backwards += reversed(repair(message))
        return backwards[::-1]

    def _call(self, call: Json) -> Json:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str) and not self.text_arguments:
            arguments = as_object(arguments)
        elif isinstance(arguments, dict) and not self.object_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}


def _alternating(messages: list[Json]) -> Iterator[Json]:
    for role, run in groupby(messages, lambda message: None if "tool_calls" in message else message["role"]):
        alike = list(run)
        yield from [merged(alike)] if role in ("user", "assistant") else alike


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """Calls a and b with their results become: call a, result a, call b, result b."""
    unanswered: deque[Json] = deque()  # messages of one call each
    for message in messages:
        if "tool_calls" in message:
            first, *others = message["tool_calls"]
            unanswered.append(message | {"tool_calls": [first]})
            unanswered += ({"role": "assistant", "content": "", "tool_calls": [call]} for call in others)
            continue
        due = len(unanswered)
        if message["role"] == "tool":  # results are in call order, but a call may have none
            named = message.get("tool_call_id")
            due = next((n for n, m in enumerate(unanswered, 1) if m["tool_calls"][0].get("id") == named), 1)
        for _ in range(min(due, len(unanswered))):
            yield unanswered.popleft()
        yield message
    yield from unanswered
