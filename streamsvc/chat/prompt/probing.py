"""Learns which repairs a template needs, by rendering samples. Nothing here knows a model."""

import json
from dataclasses import replace
from itertools import product

from streamsvc.chat.prompt import repairs, samples
from streamsvc.chat.prompt.normalise import with_reasoning
from streamsvc.chat.prompt.repairs import Preface, Repairs, Setting
from streamsvc.chat.prompt.samples import ANSWER, ARGUMENTS, CALL, FOLLOW_UP, QUESTION, RESULT, SYSTEM
from streamsvc.chat.template.rendering import Template
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json

_SETTINGS = [Setting(*flags) for flags in product((False, True), repeat=3)]
_SCHEMA_KEYWORDS = ("type", "description", "properties", "required", "nullable", "items", "enum")


def probe(template: Template, *, with_tools: bool) -> Repairs:
    """Many templates take another path when tools are offered, so each case is probed by itself."""

    def render(messages: list[Json], parameter: str = "place") -> str:
        try:
            return template.render(messages, [samples.tool(parameter)] * with_tools, {})
        except RequestError:
            return ""

    from_object = render([QUESTION, CALL, RESULT])
    from_text = render([QUESTION, samples.calling(json.dumps(ARGUMENTS)), RESULT])
    objects = bool(from_object) and repr(ARGUMENTS) not in from_object
    basic = Repairs(object_arguments=objects, text_arguments=from_text == from_object or not objects)

    def shows(messages: list[Json], *words: str) -> bool:
        """Whether the conversation renders, with these words in this order."""
        places = list(map(render(basic.to_messages(messages)).find, words))
        return -1 not in places and places == sorted(places)

    def preface(setting: Setting) -> Preface:
        """The least change that keeps the text, and in the current turn keeps it before the results."""
        message = with_reasoning(CALL, samples.REASONING) if setting.reasoned else CALL
        sequel = [RESULT, *[ANSWER] * setting.answered, *[FOLLOW_UP] * setting.past]
        words = ["Petrel"] if setting.past else ["Petrel", "Teal"]
        for repair in (repairs.preface_kept, repairs.preface_as_reasoning, repairs.preface_apart):
            if shows([QUESTION, *repair(message | {"content": "Petrel"}), *sequel], *words):
                return repair
        return repairs.preface_refused

    calls = shows([QUESTION, CALL, RESULT], "Siskin")
    twice = [samples.calling(ARGUMENTS, {"place": "Twite"}), RESULT, samples.result("Vireo", 1)]
    lost = [name for name in ("place", *_SCHEMA_KEYWORDS) if "Redstart" not in render([QUESTION], name)]
    return replace(
        basic,
        tools=samples.TOOL_WORD in render([QUESTION]).casefold(),  # a template may respell a name
        calls=calls,
        # Calls that are written into the content stay in one message, however many they are.
        parallel_calls=not calls or shows([QUESTION, *twice], "Twite", "Vireo"),
        results=shows([QUESTION, CALL if calls else ANSWER, RESULT], "Teal"),
        stray_results=shows([QUESTION, ANSWER, RESULT], "Teal"),
        system=shows([SYSTEM, QUESTION], "Kestrel"),
        late_system=shows([QUESTION, ANSWER, SYSTEM, FOLLOW_UP], "Merlin", "Kestrel"),
        repeated_roles=shows([QUESTION, FOLLOW_UP], "Lapwing", "Nuthatch"),
        prefaces={setting: preface(setting) for setting in _SETTINGS},
        parameter_names={} if "place" in lost else {name: name + template.stand_ins.tag for name in lost},
    )
