"""Checks at load that a marked template gives the same ids as transformers, which is the reference.

If they differ, the template builds a control token in a way that `template/marking.py` doesn't recognise.
That token would reach the model as ordinary text, so `Codec` refuses the template.
"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamsvc.chat.prompt import samples
from streamsvc.chat.prompt.normalise import with_reasoning
from streamsvc.chat.prompt.prefixes import shared_length
from streamsvc.chat.prompt.samples import ANSWER, CALL, FOLLOW_UP, QUESTION, RESULT, SYSTEM
from streamsvc.chat.template.rendering import Template
from streamsvc.chat.vocabulary import Vocabulary
from streamsvc.protocol.errors import LoadError, RequestError
from streamsvc.protocol.request import Json, thinking_switches

_ATTEMPTS = 2  # A template may print the time, which can change between the two renderings.


class _ReferenceCase(NamedTuple):
    messages: list[Json]
    tools: list[Json]
    variables: Json
    open_turn: bool = True


def check_against_reference(template: Template, vocabulary: Vocabulary, tokenizer: Any) -> None:
    """Raises `LoadError` if the ids differ for any sample, or if the reference can render none."""
    cases = list(_cases())
    reference_errors = []
    for case in cases:
        for _ in range(_ATTEMPTS):
            try:
                expected = _reference_ids(template, tokenizer, case)
            except Exception as error:  # a template need not accept every sample
                reference_errors.append(error)
                break
            actual = _marked_ids(template, case)
            if actual == expected:
                break
        else:
            raise _mismatch_error(actual, expected, vocabulary)
    if len(reference_errors) == len(cases):
        raise LoadError(f"the chat template renders no conversation: {reference_errors[0]}")


def _cases() -> Iterator[_ReferenceCase]:
    tools = [samples.tool()]
    reasoned_answer = with_reasoning(ANSWER, samples.REASONING)
    reasoned_call = with_reasoning(CALL, samples.REASONING)
    call_with_text_arguments = samples.call_message(json.dumps(samples.ARGUMENTS))
    for variables in ({}, thinking_switches(True), thinking_switches(False)):
        yield _ReferenceCase([QUESTION], tools=[], variables=variables)
        yield _ReferenceCase([SYSTEM, QUESTION, reasoned_answer, FOLLOW_UP], tools=[], variables=variables)
        yield _ReferenceCase([QUESTION, reasoned_answer], tools=[], variables=variables, open_turn=False)
        yield _ReferenceCase([SYSTEM, QUESTION], tools, variables)
        for call in (reasoned_call, call_with_text_arguments):
            yield _ReferenceCase([QUESTION, call, RESULT], tools, variables)
            yield _ReferenceCase([QUESTION, call, RESULT, ANSWER, FOLLOW_UP], tools, variables)


def _reference_ids(template: Template, tokenizer: Any, case: _ReferenceCase) -> list[int]:
    ids: list[int] = tokenizer.apply_chat_template(
        case.messages,
        case.tools or None,
        chat_template=template.source,
        add_generation_prompt=case.open_turn,
        return_dict=False,
        **case.variables,
    )
    return ids


def _marked_ids(template: Template, case: _ReferenceCase) -> list[int]:
    try:
        text = template.render(case.messages, case.tools, case.variables, open_turn=case.open_turn)
        return template.stand_ins.encode(text)
    except RequestError as error:
        raise LoadError(f"the chat template can't be protected: {error}") from None


def _mismatch_error(actual: list[int], expected: list[int], vocabulary: Vocabulary) -> LoadError:
    """Quotes the first control token that is missing, or else the tokens around the first difference."""
    missing_controls = [id for id in Counter(expected) - Counter(actual) if id in vocabulary.control_ids]
    if missing_controls:
        quoted_ids = [missing_controls[0]]
    else:
        position = shared_length(actual, expected)
        quoted_ids = expected[max(position - 1, 0) : position + 2]
    token = vocabulary.spell(quoted_ids)
    return LoadError(
        f"the chat template can't be protected: it builds {token!r} in a way that can't be told"
        " from request text; give a --chat-template that writes it whole"
    )
