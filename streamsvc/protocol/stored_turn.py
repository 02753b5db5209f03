"""A finished turn, from which a later request can go on."""

from msgspec import Struct

from streamsvc.protocol.request import Json


class StoredTurn(Struct, frozen=True):
    messages: list[Json]  # the reply is the last
    tools: list[Json] = []
    variables: Json = {}  # the template's
    ids: list[int] = []  # the prompt's and the reply's, to its stop id; none if it didn't end on one
    instructed: bool = False  # the first message is `instructions`, which each request gives anew
    pending: list[Json] = []  # what warm-ups have added since

    @property
    def inherited(self) -> list[Json]:
        return self.messages[self.instructed :] + self.pending
