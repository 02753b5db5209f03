"""Qwen3.5 and later, and Qwen3-Coder. Only the outer pair are tokens; the tags inside are ordinary text.

⟦<tool_call>⟧ <function=NAME> <parameter=KEY>\\nVALUE\\n</parameter> … </function> ⟦</tool_call>⟧
"""

import re

from streamsvc.chat.call import Call
from streamsvc.chat.format import THINK, THINK_END, TOOL_CALL, TOOL_CALL_END, Format
from streamsvc.chat.formats import qwen3
from streamsvc.chat.formats.untyped import Arguments
from streamsvc.chat.tape import STOP, Reads, Tape

_IN_TAG = re.compile(r"[^>\n]*")
_IN_VALUE = re.compile(r"[^<]*+(?:<(?=[^/])[^<]*+)*+")  # stops at what may be `</`


def _call(tape: Tape, call: Call) -> Reads[None]:
    name = yield from _tag(tape, "<function=")
    if name is None or not call.begin(name):
        return
    arguments = Arguments(call, newline_ends_values=True)
    while (key := (yield from _tag(tape, "<parameter="))) is not None:
        arguments.key(key)
        if (yield from tape.peek()) == "\n":
            tape.skip()
        if not (yield from arguments.value(tape, _IN_VALUE, _value_closer)):
            return
    if (yield from tape.accept("</function>")) or (yield from tape.upcoming()) == TOOL_CALL_END:
        arguments.end()


def _tag(tape: Tape, opening: str) -> Reads[str | None]:
    start = tape.tell()
    if (yield from tape.accept(opening)):
        name, following = yield from tape.word(_IN_TAG)
        if following == ">":
            tape.skip()
            return name
    tape.seek(start)
    return None


def _value_closer(tape: Tape) -> Reads[bool]:
    """A value may hold `</parameter>`, so it counts only before the next parameter or the function's end."""
    tagged = yield from tape.accept("</parameter>")
    end = tape.tell()
    function_ended = yield from tape.accept("</function>")
    following = yield from tape.upcoming()
    if following == TOOL_CALL_END:  # the real closer makes up for one missing tag
        counts = tagged or function_ended
    elif function_ended:
        moves_on = following is STOP or following == TOOL_CALL
        counts = tagged and (moves_on or (yield from tape.accept("<function=")))
    else:
        counts = tagged and (yield from tape.accept("<parameter="))
    tape.seek(end)
    return counts


FORMAT = Format(
    "qwen3-xml",
    (TOOL_CALL, TOOL_CALL_END),
    optional=(THINK, THINK_END),
    stops=qwen3.STOPS,
    reasoning_padding=qwen3.PADDING,
    call=_call,
    bare_call="<function=",
)
