"""Goes on from the very ids of an earlier turn, wherever the template would have kept that turn.

The template alone knows what stands between a reply and the next. So the whole conversation is rendered,
and cut at the stop token that ends the reply: `past.ids` take the place of all before the cut.
"""

import re
from collections.abc import Callable

from streamsvc.chat.formats.interface import Format
from streamsvc.chat.parsing.marker_table import MarkerTable
from streamsvc.chat.prompt.normalise import reasoning_of
from streamsvc.chat.prompt.prefixes import shared_length
from streamsvc.chat.template.stand_ins import StandIns
from streamsvc.protocol.request import Json, Request
from streamsvc.protocol.stored_turn import StoredTurn

Render = Callable[[list[Json], Json, bool], str]  # of messages and variables, with an open turn or without


class Splicer:
    def __init__(
        self, stand_ins: StandIns, marker_table: MarkerTable, format: Format, *, parallel_calls: bool
    ) -> None:
        self._stand_ins, self._parallel_calls = stand_ins, parallel_calls
        vocabulary = marker_table.vocabulary
        self._control_ids = vocabulary.control_ids
        self._stops = {
            stand_ins.of[token]: id
            for token, id in vocabulary.control.items()
            if id in marker_table.stop_ids and token not in format.in_prompts
        }
        self._stop = re.compile("|".join(self._stops) or "(?!)")

    def sequel(self, past: StoredTurn, request: Request, render: Render) -> str | None:
        """The marked text from the last of `past.ids` on, or None if those can't stand."""
        count = len(past.messages)
        added = request.messages[count:]
        if not (past.ids and added) or (request.messages[:count], request.tools) != (
            past.messages,
            past.tools,
        ):
            return None
        *history, reply = past.messages
        if len(reply.get("tool_calls", ())) > 1 and not self._parallel_calls:
            return None
        in_loop = "tool_calls" in reply and all(message["role"] == "tool" for message in added)
        if in_loop:  # the ids have the text beside the calls, for which a template may have no place
            reply = reply | {"content": ""}

        text = render([*history, reply, *added], request.variables, True)
        start = render(history, past.variables, True)
        if not text.startswith(start):  # an open turn may begin otherwise than a finished one
            start = start[: shared_length(start, render(history, past.variables, False))]
        stop = self._stop.search(text, len(start)) if text.startswith(start) else None
        if stop is None or self._stops[stop[0]] != past.ids[-1]:
            return None

        kept = text[: stop.end()]
        blanks = [message | {"content": self._stand_ins.end} for message in added]
        if not render([*history, reply, *blanks], request.variables, True).startswith(kept):
            return None  # something new stands before the cut
        if not (in_loop or self._is_whole(past, kept, len(start))):
            return None
        return text[stop.start() :]

    def _is_whole(self, past: StoredTurn, kept: str, reply_start: int) -> bool:
        """Many templates drop reasoning, or its empty markers, once the user has spoken again."""
        controls = list(filter(self._control_ids.__contains__, past.ids))
        reasoning = reasoning_of(past.messages[-1]).strip()
        return controls == self._stand_ins.ids_in(kept) and reasoning in kept[reply_start:]
