"""A model in transformers' layout: a folder of configs, a tokenizer and safetensors."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from streamsvc.pipeline.sources.hub import download, first_line
from streamsvc.pipeline.sources.interface import ChatSetup
from streamsvc.protocol.errors import LoadError
from streamsvc.protocol.request import Json
from streamsvc.protocol.text import load_json

log = logging.getLogger(__name__)

_CONFIG_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_CODE_FILES = ["*.py"]
_WEIGHT_FILES = ["model*.safetensors"]


@dataclass(frozen=True)
class FolderSource:
    name: str  # a hub name or a folder, as the user gave it
    path: Path

    sampling_origin = "generation_config.json"

    @classmethod
    def from_hub(cls, name: str, *, with_code: bool) -> Self:
        patterns = _CONFIG_FILES + _CODE_FILES if with_code else _CONFIG_FILES
        return cls(name, download(name, patterns))

    def has_weights(self) -> bool:
        index = self._read_json("model.safetensors.index.json")
        files = set(index["weight_map"].values()) if "weight_map" in index else {"model.safetensors"}
        return all((self.path / file).exists() for file in files)

    def fetch_weights(self) -> None:
        is_from_hub = self.path != Path(self.name).expanduser()
        if is_from_hub:
            log.info("Downloading the weights of %s", self.name)
            revision = self.path.name  # the hub's cache names a snapshot after its commit
            download(self.name, _WEIGHT_FILES, revision=revision, show_progress=True)

    def load_chat_setup(self, *, trust_remote_code: bool) -> ChatSetup:
        tokenizer = self._load_tokenizer(trust_remote_code)
        return ChatSetup(tokenizer, self._templates(tokenizer), self._stop_ids(tokenizer))

    def generation_config(self) -> Json:
        return self._read_json("generation_config.json")

    def vocab_size(self) -> int | None:
        config = self._read_json("config.json")
        size = (config.get("text_config") or config).get("vocab_size")
        return size if isinstance(size, int) else None

    def _load_tokenizer(self, trust_remote_code: bool) -> Any:
        # This import takes seconds. Done here, it overlaps with the start of the engine's process.
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(self.path, trust_remote_code=trust_remote_code)
        except Exception as error:  # transformers has no single type of error for a broken or absent file
            needs_code = "trust_remote_code" in str(error)
            cause = "it has code of its own; see --trust-remote-code" if needs_code else first_line(error)
            raise LoadError(f"can't load the tokenizer of {self.name}: {cause}") from None
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise LoadError(f"the tokenizer of {self.name} is not supported: it has no tokenizer.json")
        return tokenizer

    def _templates(self, tokenizer: Any) -> dict[str, str]:
        # A multimodal checkpoint may keep its template in its processor's file.
        found = tokenizer.chat_template or self._read_json("chat_template.json").get("chat_template")
        return found if isinstance(found, dict) else {"default": found or ""}

    def _stop_ids(self, tokenizer: Any) -> list[int]:
        """Every end-of-sequence id that the tokenizer or a config names."""
        config = self._read_json("config.json")
        ids = [tokenizer.eos_token_id]
        for settings in (config, config.get("text_config") or {}, self.generation_config()):
            given = settings.get("eos_token_id")
            ids += given if isinstance(given, list) else [given]
        return [id for id in ids if isinstance(id, int)]

    def _read_json(self, name: str) -> Json:
        """Empty if the model has no such file."""
        path = self.path / name
        try:
            return msgspec.convert(load_json(path.read_bytes()), Json) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise LoadError(f"can't read {name} of {self.name}: {error}") from None
