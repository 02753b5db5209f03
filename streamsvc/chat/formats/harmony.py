"""GPT-OSS: a turn is a series of messages, each `⟦<|start|>⟧HEADER⟦<|message|>⟧BODY⟦<|end|>⟧`.

A header holds a role, a channel, and for a call a recipient and a content type. Models vary their order
and spacing, so it is read as a bag of words.

There is no `write_calls`: a call is a message with its own header and stop token, so it can't be written
inside the message that a template has opened.
"""

import re

from streamsvc.chat.formats import json_text
from streamsvc.chat.formats.interface import Format
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.syntax import GrammarSyntax
from streamsvc.chat.markers import CUT, Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import SPACE, Reads, Scanner
from streamsvc.chat.parsing.syntax import Header

_START, _END = Marker("<|start|>", Role.HEADER), Marker("<|end|>", Role.HEADER)
_CHANNEL = Marker("<|channel|>", Role.HEADER)
_CONSTRAIN, _MESSAGE = Marker("<|constrain|>", Role.PART), Marker("<|message|>", Role.PART)

_WORD = re.compile(r"[^\s{]*")
_KNOWN = re.compile(
    r"(?P<channel>analysis|commentary|final)?[?:,.]?(json|code)?(to=(functions\.)?(?P<to>.+))?"
)


def _header(scanner: Scanner) -> Reads[Header | None]:
    """None if text follows an opener at once: it was only quoted."""
    opener, opening = scanner.previous(), scanner.tell()
    channel = recipient = None
    yield from scanner.accept("assistant")
    after_role = scanner.tell()
    while True:
        start = scanner.tell()
        item = yield from scanner.take(SPACE)
        if item in (_CHANNEL, _CONSTRAIN, _MESSAGE):
            scanner.skip()
            if item == _MESSAGE:
                break
            continue
        if isinstance(item, Marker):
            break
        word, following = yield from scanner.word(_WORD)
        if following is CUT and (opener == _CHANNEL or start > after_role or "to=".startswith(word[:3])):
            return Header(reasoning=False, recipient=None)
        if word and (known := _KNOWN.fullmatch(word)):
            channel, recipient = known["channel"] or channel, known["to"] or recipient
        elif (yield from scanner.upcoming()) not in (_CHANNEL, _CONSTRAIN, _MESSAGE):
            scanner.seek(start)  # the body has begun without its marker
            if start == opening and opener != _END:
                return None
            break
    if scanner.cut or recipient == "assistant":
        recipient = None
    return Header(channel == "analysis", recipient)


def _call(scanner: Scanner, call: CallBuilder) -> Reads[None]:
    """An empty body stands for no arguments, but a header that never ended doesn't."""
    if scanner.previous() == _MESSAGE or isinstance((yield from scanner.upcoming()), str):
        yield from json_text.body(scanner, call)


def _call_rule(rules: LarkBuilder, tool: Tool) -> Rule:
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
    grammar=GrammarSyntax(_call_rule, call_stands_alone=True, messages=_MESSAGES),
    header=_header,
    in_prompts={"<|return|>": "<|end|>"},  # the model writes the first, and was trained to read the second
)
