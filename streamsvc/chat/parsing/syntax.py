"""What the state machine needs to know of a format. `chat/formats/` fills it in for each family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from streamsvc.chat.markers import Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import Reads, Scanner

# Reads one call, from after its opener to before its closer. If its name is refused, it just returns.
CallReader = Callable[[Scanner, CallBuilder], Reads[None]]


class Header(NamedTuple):
    reasoning: bool
    recipient: str | None


@dataclass(frozen=True)
class OutputSyntax:
    name: str
    markers: tuple[Marker, ...] = ()  # the vocabulary must have these
    optional: tuple[Marker, ...] = ()  # and may have these
    stops: tuple[str, ...] = ()  # tokens that end a turn, in case the generation config lacks them

    # How a template writes reasoning around its markers. A word in the first is a label, not reasoning.
    reasoning_padding: tuple[str, str, str] = ("", "", "")  # after the opener, before the closer, after it

    call: CallReader | None = None
    # A call whose opener is missing is looked for at this text, or else at the start of the answer.
    bare_call: str | None = None
    bare_call_first: bool = False
    unmarked_calls: bool = False  # such a call needs no real closer either

    # For a model that writes a series of messages. `call` then reads the body of one with a recipient.
    header: Callable[[Scanner], Reads[Header | None]] | None = None

    def marker(self, role: Role) -> Marker | None:
        return next((marker for marker in self.markers + self.optional if marker.role is role), None)

    @property
    def reasoning_label(self) -> str:
        return self.reasoning_padding[0].strip()
