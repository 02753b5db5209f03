"""Ids in, frames out. Work per token is constant, and the result doesn't depend on how ids are chunked."""

import codecs
import operator
from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from streamsvc.chat.encoded_prompt import Prompt
from streamsvc.chat.markers import CUT, STOP, Marker
from streamsvc.chat.parsing.frame_writer import FrameWriter, StopString
from streamsvc.chat.parsing.marker_table import MarkerTable
from streamsvc.chat.parsing.scanner import Scanner
from streamsvc.chat.parsing.state_machine import TurnStateMachine
from streamsvc.protocol.frames import Candidate, Done, FinishReason, Frame, Start, Token, Usage
from streamsvc.protocol.reply import Reply, fold

_Utf8 = codecs.getincrementaldecoder("utf-8")


class Parser:
    """Reads one generation. Feed it ids until it is `finished` or they end, then call `finish`."""

    def __init__(self, marker_table: MarkerTable, prompt: Prompt, id: str = "", model: str = "") -> None:
        self._marker_table, self._prompt = marker_table, prompt
        self._scanner, self._out = Scanner(), FrameWriter(id)
        self._token_ids: list[int] = []
        self._reasoning_tokens = 0
        self._utf8 = _Utf8(errors="replace")
        self._padded = False  # the next id may start with a space that is not part of the text
        self._careful = False  # the next id needs the slow path
        self._ending: Literal["stop", "stop string", "closed"] | None = None

        request = prompt.request
        tools = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in request.tools}
        if request.tool_choice == "none":  # JSON that names a tool is then just an answer
            tools = {}
        self._turn = TurnStateMachine(
            marker_table.format, self._scanner, self._out, tools, request.stop_strings
        )
        self._machine = self._turn.run()
        next(self._machine)
        self._take_state_from(prompt)
        self._out.add(Start, model, len(prompt.ids))

    @property
    def finished(self) -> bool:
        """A stop token or a stop string has been. Later ids are ignored."""
        return self._ending is not None

    @property
    def thinking(self) -> bool:
        """The next text would be reasoning."""
        return self._turn.text_writer is self._turn.reasoning

    @property
    def malformed_calls(self) -> int:
        """Those that the model ended, and whose arguments don't parse."""
        return self._out.malformed_calls

    def feed(self, ids: Iterable[int]) -> list[Frame]:
        """The frames that these ids give, after any not yet returned. The first of all is `Start`."""
        self.read(map(operator.index, ids))  # an element of a tensor would not hash as its value
        return self._out.take()

    def take(self) -> list[Frame]:
        return self._out.take()

    def read(self, ids: Iterable[int]) -> None:
        """Like `feed`, but leave the frames for `take`, so that their deltas merge."""
        texts, turn = self._marker_table.texts, self._turn
        try:
            for id in ids:
                if self._ending:
                    break
                self._token_ids.append(id)
                thinking = turn.text_writer is turn.reasoning
                if self._careful or not 0 <= id < len(texts) or (text := texts[id]) is None:
                    self._feed_slowly(id)
                    thinking = thinking and turn.text_writer is turn.reasoning and not self._ending
                else:
                    self._scanner.pieces.append(text)
                    next(self._machine)
                if thinking:
                    self._reasoning_tokens += 1
        except StopString:
            self._ending = "stop string"

    def note_logprobs(self, scored: list[tuple[int, float]]) -> None:
        """Report a token that is about to be read, and then its likeliest rivals."""
        vocabulary = self._marker_table.vocabulary
        if not self._ending and scored[0][0] not in self._marker_table.stop_ids:
            own, *top = [(id, vocabulary.show(id), list(vocabulary.bytes_of(id)), p) for id, p in scored]
            self._out.tokens.append(Token(*own, [Candidate(*rival) for rival in top]))

    def finish(
        self,
        reason: Literal["stop", "length", "cancelled"] = "length",
        cached_tokens: int = 0,
        completion_tokens: int | None = None,
    ) -> list[Frame]:
        """Flush what was held, and close with `Done`. `reason` says why ids ended, if no stop was fed."""
        if self._ending == "closed":
            return []
        result: FinishReason = "stop" if self._ending else reason
        try:
            if self._ending != "stop string":
                self._push(self._utf8.decode(b"", final=True))
                self._push(STOP if result == "stop" else CUT)
        except StopString:
            result = "stop"
        self._ending = "closed"
        if result == "stop" and self._out.whole_calls:
            result = "tool_calls"
        self._out.add(Done, result, self.usage(cached_tokens, completion_tokens))
        return self._out.take()

    def usage(self, cached_tokens: int, completion_tokens: int | None) -> Usage:
        count = completion_tokens or len(self._token_ids)  # they differ if an engine lost ids
        return Usage(len(self._prompt.ids), count, min(self._reasoning_tokens, count), cached_tokens)

    def reply(self, frames: Iterable[Frame]) -> Reply:
        """All of this parser's frames, folded, with the ids that they came from."""
        ids = self._token_ids
        return replace(fold(frames), token_ids=ids, raw_text=self._marker_table.vocabulary.spell(ids))

    def whole_turn(self) -> list[int]:
        """The prompt's ids and the output's, if the model wrote a whole reply and ended it itself."""
        ids, request = self._token_ids, self._prompt.request
        altered = (
            request.ignore_eos or request.continue_final_message or request.add_generation_prompt is False
        )
        return (
            self._prompt.ids + ids if ids and ids[-1] in self._marker_table.stop_ids and not altered else []
        )

    def _feed_slowly(self, id: int) -> None:
        marker_table = self._marker_table
        if id in marker_table.stop_ids:
            if not self._prompt.request.ignore_eos:
                self._ending = "stop"
        elif marker := marker_table.markers.get(id):
            self._push(self._utf8.decode(b"", final=True))
            self._push(marker)
        elif 0 <= id < len(marker_table.texts):
            data = marker_table.vocabulary.bytes[id]
            self._push(self._utf8.decode(data.removeprefix(b" ") if self._padded else data))
        self._padded = False
        self._careful = bool(self._utf8.getstate()[0])

    def _push(self, piece: str | Marker) -> None:
        if piece:
            self._scanner.pieces.append(piece)
            next(self._machine, None)

    def _take_state_from(self, prompt: Prompt) -> None:
        """Run the machine over the opening of the part that the prompt ends in, and discard the frames."""
        vocabulary = self._marker_table.vocabulary
        for id in self._marker_table.opening(prompt.ids):
            self._push(self._marker_table.markers.get(id) or self._utf8.decode(vocabulary.bytes[id]))
        if prompt.prefilled:
            self._turn.text_writer.resume()
        self._out.take()
        self._out.seq = 0
        self._careful = self._padded = vocabulary.pads_text and not prompt.prefilled
