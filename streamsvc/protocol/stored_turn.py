"""A finished turn, which a later request can continue from by naming it in `previous_response_id`.

The server's `TurnStore` keeps these, and the encoder reuses their ids (see `chat/prompt/continuation.py`).
"""

from msgspec import Struct

from streamsvc.protocol.request import Json


class StoredTurn(Struct, frozen=True):
    messages: list[Json]  # the whole conversation, which ends with the reply
    tools: list[Json] = []
    variables: Json = {}  # those that the template was rendered with
    # The prompt's ids and the reply's, including its stop id. Empty if the reply didn't end on a stop id.
    ids: list[int] = []
    # The first message came from the Responses API's `instructions`, which apply to one request only.
    instructed: bool = False
    # Messages that were added after the reply by warm-up requests, which generate nothing.
    pending: list[Json] = []

    @property
    def inherited(self) -> list[Json]:
        """The messages that a request which continues from this turn begins with."""
        messages = self.messages[1:] if self.instructed else self.messages
        return messages + self.pending
