"""GPT-OSS: a turn is a series of messages, each `⟦<|start|>⟧HEADER⟦<|message|>⟧BODY⟦<|end|>⟧`.

A header holds a role, a channel, and for a call a recipient and a content type. Models vary their order
and spacing, so it is read as a bag of words.

There is no `write_calls`: a call is a message with its own header and stop token, so it can't be written
inside the message that a template has opened.
"""

import re

from streamsvc.chat.formats import json_text
from streamsvc.chat.formats.interface import Format, Header, Phrasing
from streamsvc.chat.grammar.lark import Rule, Rules, Tool
from streamsvc.chat.parsing.call_builder import Call
from streamsvc.chat.parsing.scanner import CUT, SPACE, Marker, Reads, Role, Tape

_START, _END = Marker("<|start|>", Role.HEADER), Marker("<|end|>", Role.HEADER)
_CHANNEL = Marker("<|channel|>", Role.HEADER)
_CONSTRAIN, _MESSAGE = Marker("<|constrain|>", Role.PART), Marker("<|message|>", Role.PART)

_WORD = re.compile(r"[^\s{]*")
_KNOWN = re.compile(
    r"(?P<channel>analysis|commentary|final)?[?:,.]?(json|code)?(to=(functions\.)?(?P<to>.+))?"
)


def _header(tape: Tape) -> Reads[Header | None]:
    """None if text follows an opener at once: it was only quoted."""
    opener, opening = tape.previous(), tape.tell()
    channel = recipient = None
    yield from tape.accept("assistant")
    after_role = tape.tell()
    while True:
        start = tape.tell()
        item = yield from tape.take(SPACE)
        if item in (_CHANNEL, _CONSTRAIN, _MESSAGE):
            tape.skip()
            if item == _MESSAGE:
                break
            continue
        if isinstance(item, Marker):
            break
        word, following = yield from tape.word(_WORD)
        if following is CUT and (opener == _CHANNEL or start > after_role or "to=".startswith(word[:3])):
            return Header(reasoning=False, recipient=None)
        if word and (known := _KNOWN.fullmatch(word)):
            channel, recipient = known["channel"] or channel, known["to"] or recipient
        elif (yield from tape.upcoming()) not in (_CHANNEL, _CONSTRAIN, _MESSAGE):
            tape.seek(start)  # the body has begun without its marker
            if start == opening and opener != _END:
                return None
            break
    if tape.cut or recipient == "assistant":
        recipient = None
    return Header(channel == "analysis", recipient)


def _call(tape: Tape, call: Call) -> Reads[None]:
    """An empty body stands for no arguments, but a header that never ended doesn't."""
    if tape.previous() == _MESSAGE or isinstance((yield from tape.upcoming()), str):
        yield from json_text.body(tape, call)


def _call_rule(rules: Rules, tool: Tool) -> Rule:
    content_types = [" json", *([rules.all(" ", _CONSTRAIN, "json")] if rules.has(_CONSTRAIN) else [])]
    header = f"commentary to=functions.{tool.bare_name}", rules.maybe(rules.any(content_types))
    return rules.all(_CHANNEL, *header, _MESSAGE, json_text.body_rule(rules, tool))


_MESSAGES = (_CHANNEL, "analysis", _MESSAGE), (_END, _START, "assistant"), (_CHANNEL, "final", _MESSAGE)

FORMAT = Format(
    "harmony",
    (_START, _END, _CHANNEL, _MESSAGE),
    optional=(_CONSTRAIN,),
    stops=("<|return|>", "<|call|>", "<|endoftext|>"),
    call=_call,
    phrasing=Phrasing(_call_rule, call_stands_alone=True, messages=_MESSAGES),
    header=_header,
    in_prompts={"<|return|>": "<|end|>"},  # the model writes the first, and was trained to read the second
)
