"""GPT-OSS: a turn is a series of messages, each `⟦<|start|>⟧HEADER⟦<|message|>⟧BODY⟦<|end|>⟧`.

A header has a role, a channel, and for a call a recipient and a content type. Models vary their order
and spacing, so its words are accepted in any order.

There is no `write_calls`: a call is a message with its own header and stop token, so it can't be written
inside the message that a template has opened.
"""

import re

from streamsvc.chat.formats.interface import Format
from streamsvc.chat.formats.syntaxes import json_calls
from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.grammar.syntax import GrammarSyntax, MessageDelimiters
from streamsvc.chat.markers import END_OF_TURN, TRUNCATED, Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import Reader, Scanner
from streamsvc.chat.parsing.syntax import Header

_START = Marker("<|start|>", Role.HEADER)
_END = Marker("<|end|>", Role.HEADER)
_CHANNEL = Marker("<|channel|>", Role.HEADER)
_CONSTRAIN = Marker("<|constrain|>", Role.PART)
_MESSAGE = Marker("<|message|>", Role.PART)
_MARKERS_IN_HEADER = (_CHANNEL, _CONSTRAIN, _MESSAGE)

_WORD = re.compile(r"[^\s{]*")
_KNOWN_WORD = re.compile(r"(?P<channel>analysis|commentary|final)?[?:,.]?(json|code)?(to=.+)?")
_RECIPIENT = re.compile(r"""(to=|^(?=functions\.))["']?(functions\.)?(?P<name>.+?)["',:;]?$""")
_MAX_UNKNOWN_WORDS = 8  # this bounds how long a body that lacks its marker is held back


def _read_header(scanner: Scanner) -> Reader[Header | None]:
    """None if ordinary text follows the opener at once: the model was only quoting the marker."""
    opener = scanner.previous_piece()
    after_opener = scanner.tell()
    yield from scanner.accept("assistant")
    after_role = scanner.tell()
    first = yield from scanner.peek()
    may_be_quoted = after_role == after_opener and isinstance(first, str) and first.isspace()

    channel = None
    recipient = None
    while True:
        before_word = scanner.tell()
        item = yield from scanner.skip_space()
        if item in (_CHANNEL, _CONSTRAIN):
            scanner.advance()
            continue
        if item == _MESSAGE:
            scanner.advance()
            break
        if isinstance(item, Marker):
            break

        word = yield from _read_word(scanner)
        if (yield from scanner.peek()) is TRUNCATED:
            # Half a header is dropped. But a word straight after the role may be the start of an answer.
            is_in_header = opener == _CHANNEL or before_word > after_role or "to=".startswith(word[:3])
            if is_in_header:
                return Header(is_reasoning=False, recipient=None)
        known = _KNOWN_WORD.fullmatch(word) if word else None
        addressed = _RECIPIENT.search(word)
        is_call = bool(recipient or addressed)
        if known or (word and (yield from _header_goes_on(scanner, is_call, may_be_quoted))):
            channel = (known and known["channel"]) or channel
            recipient = addressed["name"] if addressed else recipient
        else:
            scanner.seek(before_word)  # the body has begun without its marker
            if before_word == after_opener and opener != _END:
                return None
            break

    if scanner.truncated or recipient == "assistant":
        recipient = None
    return Header(is_reasoning=channel == "analysis", recipient=recipient)


def _read_word(scanner: Scanner) -> Reader[str]:
    """A word of a header. A recipient counts as one word, even with spaces in it as in `to = name`."""
    word, _ = yield from scanner.read_word(_WORD)
    if word == "to" and (yield from scanner.accept("=")):
        word = "to="
    for unfinished in ("to=", "to=functions."):
        if word.endswith(unfinished):
            yield from scanner.skip_space()
            rest, _ = yield from scanner.read_word(_WORD)
            word += rest
    return word


def _header_goes_on(scanner: Scanner, is_call: bool, may_be_quoted: bool) -> Reader[bool]:
    """Whether the unknown word just read is in the header, as the name of an unknown channel is."""
    if (yield from scanner.peek_past_space()) in _MARKERS_IN_HEADER:
        return True
    start = scanner.tell()
    for _ in range(_MAX_UNKNOWN_WORDS):
        yield from scanner.skip_space()
        word = yield from _read_word(scanner)
        if not word:
            break
        is_call = is_call or word.startswith("to=")
    following = yield from scanner.peek_past_space()
    scanner.seek(start)
    if is_call:
        return following in (*_MARKERS_IN_HEADER, "{", TRUNCATED)
    return following in (_CONSTRAIN, _MESSAGE) and not may_be_quoted


def _read_call(scanner: Scanner, call: CallBuilder) -> Reader[None]:
    """An empty body means no arguments only between `<|message|>` and the message's end."""
    header_ended = scanner.previous_piece() == _MESSAGE
    yield from scanner.accept_any(_MESSAGE)  # the marker may be doubled
    following = yield from scanner.peek_past_space()
    if isinstance(following, str) or (header_ended and following in (_END, END_OF_TURN)):
        yield from json_calls.read_arguments(scanner, call)


def _call_rule(lark: LarkBuilder, tool: Tool) -> Rule:
    content_types = [" json"]
    if lark.has_token(_CONSTRAIN):
        content_types.append(lark.sequence(" ", _CONSTRAIN, "json"))
    return lark.sequence(
        _CHANNEL,
        f"commentary to=functions.{tool.unquoted_name}",
        lark.optional(lark.choice(content_types)),
        _MESSAGE,
        json_calls.arguments_rule(lark, tool),
    )


FORMAT = Format(
    "harmony",
    markers=(_START, _END, _CHANNEL, _MESSAGE),
    optional=(_CONSTRAIN,),
    stop_tokens=("<|return|>", "<|call|>", "<|endoftext|>"),
    call=_read_call,
    header=_read_header,
    grammar=GrammarSyntax(
        call=_call_rule,
        call_stands_alone=True,
        messages=MessageDelimiters(
            reasoning_opening=(_CHANNEL, "analysis", _MESSAGE),
            reasoning_closing=(_END, _START, "assistant"),
            answer_opening=(_CHANNEL, "final", _MESSAGE),
        ),
    ),
    in_prompts={"<|return|>": "<|end|>"},  # the model writes the first, and was trained to read the second
)
