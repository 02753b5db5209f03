"""Finds the logprobs that belong to a delta of a response's text."""

from bisect import bisect_left, bisect_right
from itertools import accumulate

from streamsvc.protocol.frames import Token
from streamsvc.protocol.request import Json
from streamsvc.server.apis.openai_shapes import token_logprobs


class PendingLogprobs:
    """Frames bring the logprobs of all tokens: reasoning, markers and calls too. Only the text's are sent."""

    def __init__(self) -> None:
        self._tokens: list[Token] = []

    def add(self, tokens: list[Token]) -> None:
        self._tokens += tokens

    def take(self, text: str, *, starts_item: bool) -> list[Json]:
        """The tokens that spell `text`. Those before them are dropped, and those after them stay."""
        if not self._tokens:
            return []
        spelled = b"".join(bytes(token.bytes) for token in self._tokens)
        wanted = text.encode()
        # An item's first delta follows other tokens, such as reasoning, which may spell the same text.
        found_at = spelled.rfind(wanted) if starts_item else spelled.find(wanted)
        if found_at < 0:
            start, end = 0, len(spelled)
        else:
            start = found_at if starts_item else 0
            end = found_at + len(wanted)
        token_ends = list(accumulate(len(token.bytes) for token in self._tokens))
        first = bisect_right(token_ends, start)
        after_last = bisect_left(token_ends, end) + 1
        taken = self._tokens[first:after_last]
        self._tokens = self._tokens[after_last:]
        return token_logprobs(taken)
