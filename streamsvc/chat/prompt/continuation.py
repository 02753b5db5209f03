"""Continues from the exact ids of a stored turn, wherever the template would have kept that turn.

Tokenizing a reply again can give other ids than the model wrote, and those would miss the prefix cache.
Only the template knows what stands between one reply and the next. So the encoder has the whole conversation
rendered here, and cut at the stop token that ends the stored reply. The stored ids replace all that comes
before the cut, and only the rest is tokenized.
"""

import re
from typing import Protocol

from streamsvc.chat.formats.interface import Format
from streamsvc.chat.parsing.marker_table import MarkerTable
from streamsvc.chat.prompt.normalise import reasoning_of
from streamsvc.chat.prompt.prefixes import shared_length
from streamsvc.chat.template.stand_ins import NEVER_MATCHES, StandIns
from streamsvc.protocol.request import Json, Request
from streamsvc.protocol.stored_turn import StoredTurn


class RenderMessages(Protocol):
    """Renders a conversation with the request's tools, as marked text."""

    def __call__(self, messages: list[Json], variables: Json, *, open_turn: bool) -> str: ...


class Splicer:
    def __init__(
        self, stand_ins: StandIns, marker_table: MarkerTable, format: Format, *, shows_parallel_calls: bool
    ) -> None:
        self._stand_ins = stand_ins
        self._shows_parallel_calls = shows_parallel_calls
        self._control_ids = marker_table.vocabulary.control_ids
        self._stop_id_by_stand_in = {
            stand_ins.by_token[token]: id
            for token, id in marker_table.vocabulary.control.items()
            if id in marker_table.stop_ids and token not in format.in_prompts
        }
        self._stop_pattern = re.compile("|".join(self._stop_id_by_stand_in) or NEVER_MATCHES)

    def sequel(self, previous: StoredTurn, request: Request, render: RenderMessages) -> str | None:
        """The request's marked text from the last of `previous.ids` on, or None if those can't be reused."""
        if not previous.ids or not _only_adds_messages(request, previous):
            return None
        *history, reply = previous.messages
        new_messages = request.messages[len(previous.messages) :]
        if len(reply.get("tool_calls", ())) > 1 and not self._shows_parallel_calls:
            return None
        in_tool_loop = "tool_calls" in reply and all(message["role"] == "tool" for message in new_messages)
        if in_tool_loop:
            # The stored ids already have the text beside the calls, and a template may have no place for it.
            reply = reply | {"content": ""}

        text = render([*history, reply, *new_messages], request.variables, open_turn=True)
        reply_start = _find_reply_start(text, history, previous.variables, render)
        if reply_start is None:
            return None
        stop = self._stop_pattern.search(text, reply_start)
        if stop is None or self._stop_id_by_stand_in[stop[0]] != previous.ids[-1]:
            return None
        replaced_text = text[: stop.end()]

        # If a new message's content shows before the cut, the stored ids would leave it out.
        altered = [message | {"content": self._stand_ins.sentinel} for message in new_messages]
        altered_text = render([*history, reply, *altered], request.variables, open_turn=True)
        if not altered_text.startswith(replaced_text):
            return None
        if not in_tool_loop and not self._keeps_whole_turn(previous, replaced_text, reply_start):
            return None
        return text[stop.start() :]

    def _keeps_whole_turn(self, previous: StoredTurn, text: str, reply_start: int) -> bool:
        """Many templates drop reasoning, or its empty markers, once the user has spoken again."""
        stored_controls = [id for id in previous.ids if id in self._control_ids]
        reasoning = reasoning_of(previous.messages[-1]).strip()
        return stored_controls == self._stand_ins.control_ids_in(text) and reasoning in text[reply_start:]


def _only_adds_messages(request: Request, previous: StoredTurn) -> bool:
    stored_count = len(previous.messages)
    return (
        len(request.messages) > stored_count
        and request.messages[:stored_count] == previous.messages
        and request.tools == previous.tools
    )


def _find_reply_start(text: str, history: list[Json], variables: Json, render: RenderMessages) -> int | None:
    """Where the reply to `history` starts in `text`. None if `text` has that history in another form."""
    prefix = render(history, variables, open_turn=True)
    if not text.startswith(prefix):
        # A template may begin an open turn differently from a finished one, so leave that opening out.
        without_open_turn = render(history, variables, open_turn=False)
        prefix = prefix[: shared_length(prefix, without_open_turn)]
    return len(prefix) if text.startswith(prefix) else None
