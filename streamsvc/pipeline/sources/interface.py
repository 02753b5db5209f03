"""What the front end needs from a model's files, whatever their format."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

from streamsvc.protocol.request import Json


class ChatSetup(NamedTuple):
    tokenizer: Any  # transformers'
    templates: dict[str, str]  # the source of each, by name. It may be empty.
    stop_ids: list[int]


class ModelSource(Protocol):
    @property
    def path(self) -> Path:
        """What the engine's process is given. `fetch_weights` may change it."""

    @property
    def sampling_origin(self) -> str:
        """Where `generation_config` comes from, for error messages."""

    def has_weights(self) -> bool: ...

    def fetch_weights(self) -> None:
        """It does nothing for a model that is not from the hub."""

    def load_chat_setup(self, *, trust_remote_code: bool) -> ChatSetup: ...

    def generation_config(self) -> Json:
        """Sampling defaults, under transformers' names."""

    def vocab_size(self) -> int | None:
        """The number of rows in the model's embedding. Its tokenizer may have more ids, or fewer."""
