"""What the grammar compiler needs to know of a format. `chat/formats/` fills it in for each family."""

from collections.abc import Callable
from typing import NamedTuple

from streamsvc.chat.grammar.lark import LarkBuilder, Rule, Tool
from streamsvc.chat.markers import Marker

Phrase = tuple[Marker | str, ...]


class GrammarSyntax(NamedTuple):
    """How the model writes a turn, for a grammar that holds it to that."""

    call: Callable[[LarkBuilder, Tool], Rule] | None = None  # one call, with its markers
    around_calls: tuple[Phrase, Phrase] = ((), ())
    call_stands_alone: bool = False  # a turn with a call has no answer, and no second call
    # For a model that writes a series of messages: what opens its reasoning, closes it, and opens its answer.
    messages: tuple[Phrase, Phrase, Phrase] | None = None
