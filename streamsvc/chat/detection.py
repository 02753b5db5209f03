"""What is learnt about a model at load, from its vocabulary and template and never from its name."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from streamsvc.chat.encoded_prompt import Prompt
from streamsvc.chat.formats import FORMATS
from streamsvc.chat.formats.interface import Format
from streamsvc.chat.markers import Role
from streamsvc.chat.parsing.marker_table import MarkerTable
from streamsvc.chat.parsing.parser import Parser
from streamsvc.chat.prompt import samples
from streamsvc.chat.prompt.normalise import with_reasoning
from streamsvc.chat.prompt.prefixes import shared_length
from streamsvc.chat.prompt.repairs import Repairs
from streamsvc.chat.prompt.samples import ANSWER, CALL, FOLLOW_UP, QUESTION, RESULT, SYSTEM
from streamsvc.chat.template.rendering import Template
from streamsvc.chat.vocabulary import Vocabulary
from streamsvc.protocol.errors import LoadError, RequestError
from streamsvc.protocol.request import Json, Request, thinking_switches
from streamsvc.protocol.text import as_object


def _trials() -> Iterator[tuple[list[Json], list[Json], Json, bool]]:
    thought = with_reasoning(ANSWER, samples.REASONING)
    for variables in ({}, thinking_switches(True), thinking_switches(False)):
        yield [QUESTION], [], variables, True
        yield [SYSTEM, QUESTION, thought, FOLLOW_UP], [], variables, True
        yield [QUESTION, thought], [], variables, False
        yield [SYSTEM, QUESTION], [samples.tool()], variables, True
        for call in (with_reasoning(CALL, samples.REASONING), samples.calling('{"place": "Siskin"}')):
            yield [QUESTION, call, RESULT], [samples.tool()], variables, True
            yield [QUESTION, call, RESULT, ANSWER, FOLLOW_UP], [samples.tool()], variables, True


def check_against_reference(template: Template, vocabulary: Vocabulary, tokenizer: Any) -> None:
    """Refuse a template whose marked form writes other ids: marking missed a token that it builds."""
    failures = []
    trials = list(_trials())
    for messages, tools, variables, open_turn in trials:
        for _attempt in range(2):  # the template may print the time, which may have moved on
            try:
                options = {"chat_template": template.source, "add_generation_prompt": open_turn, **variables}
                expected = tokenizer.apply_chat_template(
                    messages, tools or None, return_dict=False, **options
                )
            except Exception as error:
                failures.append(error)
                break
            try:
                ids = template.stand_ins.encode(
                    template.render(messages, tools, variables, open_turn=open_turn)
                )
            except RequestError as error:
                raise LoadError(f"the chat template can't be protected: {error}") from None
            if ids == expected:
                break
        else:
            at = shared_length(ids, expected)
            lost = [id for id in Counter(expected) - Counter(ids) if id in vocabulary.control_ids]
            token = vocabulary.spell(lost[:1] or expected[max(at - 1, 0) : at + 2])
            raise LoadError(
                f"the chat template can't be protected: it builds {token!r} in a way that can't be told"
                " from request text; give a --chat-template that writes it whole"
            )
    if len(failures) == len(trials):
        raise LoadError(f"the chat template renders no conversation: {failures[0]}")


def named_format(name: str, vocabulary: Vocabulary) -> Format:
    if name not in FORMATS:
        raise LoadError(f"there is no format {name!r}; the formats are {', '.join(FORMATS)}")
    if missing := _missing_markers(FORMATS[name], vocabulary):
        raise LoadError(f"the format {name} needs tokens that this model lacks: {' '.join(missing)}")
    return FORMATS[name]


def detect_format(template: Template, repairs: Repairs, vocabulary: Vocabulary) -> tuple[Format, bool]:
    """The format, and whether it is known to read this model's calls.

    It is if a call that the template writes comes back from the parser. A template that writes no calls
    can only teach a syntax, and is taken at its word.
    """
    candidates = [format for format in FORMATS.values() if not _missing_markers(format, vocabulary)]
    callers = [format for format in candidates if format.call]
    if repairs.calls:
        tools = [samples.tool()]
        prompt = _ids(template, [QUESTION], tools)
        whole = _ids(template, repairs.to_messages([QUESTION, CALL, RESULT]), tools)
        shared = shared_length(prompt, whole)
        for format in callers:
            parser = Parser(
                MarkerTable(vocabulary, format), Prompt(whole[:shared], Request([QUESTION], tools))
            )
            calls = parser.reply(parser.feed(whole[shared:]) + parser.finish("stop")).tool_calls
            if [(call.name, as_object(call.arguments)) for call in calls[:1]] == [
                (samples.TOOL_NAME, samples.ARGUMENTS)
            ]:
                return format, True
    else:
        written = [
            f for f in callers if all(m.spelling in template.source for m in f.markers if m.role is Role.CALL)
        ]
        written.sort(key=lambda format: not (format.bare_call and format.bare_call in template.source))
        if written:
            return written[0], True
    return next(
        format for format in candidates if not format.call or format.header or format.reasoning_label
    ), False


def end_of_turn(template: Template, format: Format) -> list[int]:
    """The token that the template ends an answer with. Generation configs have been known to lack it."""
    try:
        text = template.render([QUESTION, ANSWER, FOLLOW_UP], [], {})
    except RequestError:
        return []
    following, stand_ins = text.partition(ANSWER["content"])[2].lstrip(), template.stand_ins
    others = stand_ins.of.keys() - {marker.spelling for marker in format.markers + format.optional}
    return stand_ins.encode(
        next((stand_ins.of[t] for t in others if following.startswith(stand_ins.of[t])), "")
    )


def _missing_markers(format: Format, vocabulary: Vocabulary) -> list[str]:
    return [marker.spelling for marker in format.markers if marker.spelling not in vocabulary.control]


def _ids(template: Template, messages: list[Json], tools: list[Json]) -> list[int]:
    try:
        return template.stand_ins.encode(template.render(messages, tools, {}))
    except RequestError:
        return []
