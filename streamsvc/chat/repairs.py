"""Reshapes a conversation where its template would raise on it, lose text from it or leave no turn open.

Nothing here knows a model. What a template can take is learnt at load, by rendering samples, and a
shape that it can take is left alone: such a conversation gets the reference's ids.
"""

import json
from collections import deque
from collections.abc import Callable, Iterator
from itertools import groupby, product
from typing import Any, Literal

from streamsvc.chat import samples
from streamsvc.chat.history import as_object, merged, paragraphs, reasoning_of, with_reasoning
from streamsvc.chat.samples import ANSWER, ARGUMENTS, CALL, FOLLOW_UP, QUESTION, RESULT, SYSTEM
from streamsvc.chat.template import Template
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json

# What follows a call and its results. Templates treat the text beside the call differently in each case.
_Stage = Literal["open", "answered", "past"]
_SEQUELS: dict[_Stage, list[Json]] = {"open": [], "answered": [ANSWER], "past": [ANSWER, FOLLOW_UP]}

_SCHEMA_KEYWORDS = ("type", "description", "properties", "required", "nullable", "items", "enum")


def _preface_kept(message: Json) -> list[Json]:
    return [message]


def _preface_as_reasoning(message: Json) -> list[Json]:
    return [with_reasoning(message, paragraphs(reasoning_of(message), message["content"])) | {"content": ""}]


def _preface_apart(message: Json) -> list[Json]:
    return [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]


class Repairs:
    def __init__(self, template: Template) -> None:
        self._template = template
        text = json.dumps(ARGUMENTS)
        from_object, from_text = (
            self._render([QUESTION, samples.calling(a), RESULT]) for a in (ARGUMENTS, text)
        )
        self._takes_objects = bool(from_object) and repr(ARGUMENTS) not in from_object
        self._takes_text = from_text == from_object or not self._takes_objects

        self.shows_tools = samples.TOOL_NAME in self._render([QUESTION])
        self.shows_calls = self._shows([QUESTION, CALL, RESULT], "Siskin")
        self._shows_results = self._shows([QUESTION, CALL if self.shows_calls else ANSWER, RESULT], "Teal")
        self._shows_stray_results = self._shows([QUESTION, ANSWER, RESULT], "Teal")
        self._shows_system = self._shows([SYSTEM, QUESTION], "Kestrel", tools=False)
        self._shows_late_system = self._shows(
            [QUESTION, ANSWER, SYSTEM, FOLLOW_UP], "Merlin", "Kestrel", tools=False
        )
        self._takes_runs = self._shows([QUESTION, FOLLOW_UP], "Lapwing", "Nuthatch", tools=False)
        twice = [samples.calling(ARGUMENTS, {"place": "Twite"}), RESULT, samples.result("Vireo", 1)]
        self._shows_parallel_calls = self._shows([QUESTION, *twice], "Twite", "Vireo")
        self._prefaces = {case: self._find_preface(*case) for case in product(_SEQUELS, (False, True))}
        lost = {
            name for name in ("place", *_SCHEMA_KEYWORDS) if "Redstart" not in self._render([QUESTION], name)
        }
        self._lost_parameters = set() if "place" in lost else lost

    def messages(self, messages: list[Json]) -> list[Json]:
        """Takes a normalised conversation."""
        messages = list(self._roles(messages))
        if not self._takes_runs:
            messages = list(_alternating(messages))
        messages = self._calls(messages)
        if not self._shows_parallel_calls:
            messages = list(_one_call_each(messages))
        return [self._arguments(message) for message in messages]

    def tools(self, value: Any) -> Any:
        """Tags the parameters that the template would take for schema keywords and leave out."""
        if not self._lost_parameters or not isinstance(value, dict | list):
            return value
        if isinstance(value, list):
            return [self.tools(item) for item in value]
        schema = {key: self.tools(item) for key, item in value.items()}
        if isinstance(properties := value.get("properties"), dict):
            tag = self._template.stand_ins.tag
            schema["properties"] = {
                name + tag * (name in self._lost_parameters): self.tools(item)
                for name, item in properties.items()
            }
        return schema

    def _roles(self, messages: list[Json]) -> Iterator[Json]:
        """What the template has no place for becomes text, where it stands."""
        after_call = False
        for index, message in enumerate(messages):
            match message["role"]:
                case "system":
                    shown = self._shows_late_system if index else self._shows_system
                case "tool":
                    shown = self._shows_results and (after_call or self._shows_stray_results)
                case _:
                    shown = True
            if "tool_calls" in message and not self.shows_calls:
                message = _calls_as_text(message)
            after_call = "tool_calls" in message or (after_call and message["role"] == "tool")
            yield message if shown else {"role": "user", "content": message["content"]}

    def _calls(self, messages: list[Json]) -> list[Json]:
        repaired: list[Json] = []
        stage: _Stage = "open"
        for message in reversed(messages):
            if "tool_calls" in message and message["content"]:
                repaired += reversed(self._prefaces[stage, bool(reasoning_of(message))](message))
                continue
            repaired.append(message)
            if message["role"] == "user":
                stage = "past"
            elif message["role"] == "assistant" and "tool_calls" not in message and stage == "open":
                stage = "answered"
        return repaired[::-1]

    def _arguments(self, message: Json) -> Json:
        def convert(function: Json) -> Json:
            given = function["arguments"]
            if isinstance(given, str):
                return function if self._takes_text else function | {"arguments": as_object(given)}
            return (
                function
                if self._takes_objects
                else function | {"arguments": json.dumps(given, ensure_ascii=False)}
            )

        if "tool_calls" not in message:
            return message
        return message | {
            "tool_calls": [call | {"function": convert(call["function"])} for call in message["tool_calls"]]
        }

    def _find_preface(self, stage: _Stage, reasoned: bool) -> Callable[[Json], list[Json]]:
        """The least change that keeps the text beside a call, and in the current turn keeps its place."""
        message = (with_reasoning(CALL, samples.REASONING) if reasoned else CALL) | {
            "content": samples.PREFACE
        }
        words = [samples.PREFACE] if stage == "past" else [samples.PREFACE, "Teal"]
        for repair in (_preface_kept, _preface_as_reasoning, _preface_apart):
            if self._shows([QUESTION, *repair(message), RESULT, *_SEQUELS[stage]], *words):
                return repair
        return _refuse_preface

    def _shows(self, messages: list[Json], *words: str, tools: bool = True) -> bool:
        """Whether the conversation renders, with these words in this order."""
        text = self._render([self._arguments(message) for message in messages], "place" if tools else None)
        places = [text.find(word) for word in words]
        return -1 not in places and places == sorted(places)

    def _render(self, messages: list[Json], parameter: str | None = "place") -> str:
        try:
            return self._template.render(messages, [samples.tool(parameter)] if parameter else [], {})
        except RequestError:
            return ""


def _refuse_preface(message: Json) -> list[Json]:
    problem = (
        "the chat template has no place for an assistant's text beside its tool calls; see --chat-template"
    )
    raise RequestError(problem, code="template_error", param="messages")


def _calls_as_text(message: Json) -> Json:
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [
        json.dumps({"name": f["name"], "arguments": as_object(f["arguments"])}, ensure_ascii=False)
        for f in functions
    ]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": paragraphs(message["content"], *calls)}


def _alternating(messages: list[Json]) -> Iterator[Json]:
    for role, run in groupby(messages, lambda message: None if "tool_calls" in message else message["role"]):
        alike = list(run)
        yield from [merged(alike)] if role in ("user", "assistant") else alike


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """Calls a and b with their results become: call a, result a, call b, result b."""
    rest = deque(messages)
    while rest:
        message = rest.popleft()
        if "tool_calls" not in message:
            yield message
            continue
        calls = deque(message["tool_calls"])
        while calls:
            call = calls.popleft()
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if rest and rest[0]["role"] == "tool":
                # Results are in call order. The next is this call's, unless it names a later one.
                named = rest[0].get("tool_call_id")
                if (
                    named == call.get("id")
                    or named is None
                    or all(named != later.get("id") for later in calls)
                ):
                    yield rest.popleft()
