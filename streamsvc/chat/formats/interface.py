"""What describes an output format to the state machine, and to grammars."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from streamsvc.chat.grammar.lark import Rule, Rules, Tool
from streamsvc.chat.parsing.call_builder import Call
from streamsvc.chat.parsing.scanner import Marker, Reads, Role, Tape
from streamsvc.protocol.request import Json

# Reads one call, from after its opener to before its closer. If `Call.begin` is refused, it just returns.
Syntax = Callable[[Tape, Call], Reads[None]]

THINK = Marker("<think>", Role.THINK)
THINK_END = Marker("</think>", Role.THINK_END)
TOOL_CALL = Marker("<tool_call>", Role.CALL)
TOOL_CALL_END = Marker("</tool_call>", Role.CALL_END)


class Header(NamedTuple):
    reasoning: bool
    recipient: str | None


Phrase = tuple[Marker | str, ...]


class PastCall(NamedTuple):
    name: str
    arguments: Json
    arguments_json: str  # the same, as text


# Writes a message's text and calls as the model would. Only the markers become control tokens.
WriteCalls = Callable[[str, list[PastCall]], Iterator[Marker | str]]


class Phrasing(NamedTuple):
    """How the model writes a turn, for a grammar that holds it to that."""

    call: Callable[[Rules, Tool], Rule] | None = None  # one call, with its markers
    around_calls: tuple[Phrase, Phrase] = ((), ())
    call_stands_alone: bool = False  # a turn with a call has no answer, and no second call
    # For a model that writes a series of messages: what opens its reasoning, closes it, and opens its answer.
    messages: tuple[Phrase, Phrase, Phrase] | None = None


@dataclass(frozen=True)
class Format:
    name: str
    markers: tuple[Marker, ...] = ()  # the vocabulary must have these
    optional: tuple[Marker, ...] = ()  # and may have these
    stops: tuple[str, ...] = ()  # tokens that end a turn, in case the generation config lacks them

    # How a template writes reasoning around its markers. A word in the first is a label, not reasoning.
    reasoning_padding: tuple[str, str, str] = ("", "", "")  # after the opener, before the closer, after it

    call: Syntax | None = None
    write_calls: WriteCalls | None = None  # for a template that shows no past calls
    phrasing: Phrasing = field(default_factory=Phrasing)
    # A call whose opener is missing is looked for at this text, or else at the start of the answer.
    bare_call: str | None = None
    bare_call_first: bool = False
    unmarked_calls: bool = False  # such a call needs no real closer either

    # For a model that writes a series of messages. `call` then reads the body of one with a recipient.
    header: Callable[[Tape], Reads[Header | None]] | None = None
    in_prompts: dict[str, str] = field(default_factory=dict)  # tokens that a prompt must have another for

    def marker(self, role: Role) -> Marker | None:
        return next((marker for marker in self.markers + self.optional if marker.role is role), None)

    @property
    def reasoning_label(self) -> str:
        return self.reasoning_padding[0].strip()
