"""Finds a model's files, on disk or on the hub, and loads its tokenizer, template and settings.

The weights are only downloaded here. The engine's process loads them.
"""

import logging
import os
import textwrap
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from streamsvc.chat.codec import Codec
from streamsvc.protocol.errors import LoadError, RequestError
from streamsvc.protocol.request import Json, parse_request
from streamsvc.protocol.text import load_json

log = logging.getLogger(__name__)

_CONFIG_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_CODE_FILES = ["*.py"]
_WEIGHT_FILES = ["model*.safetensors"]
_SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class CodecOptions:
    format: str | None = None
    chat_template: str | os.PathLike[str] | None = None  # a file
    reasoning_in_content: bool = False
    trust_remote_code: bool = False


@dataclass(frozen=True)
class ModelFiles:
    name: str  # a hub name or a folder, as the user gave it
    folder: Path

    @classmethod
    def find(cls, name: str | os.PathLike[str], *, with_code: bool = False) -> "ModelFiles":
        """For a model on the hub, this downloads all but its weights."""
        name = os.fspath(name)
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(name, path)
        if path.exists() or name.startswith((".", "/", "~")):
            raise LoadError(f"the model {name} is not a folder")
        patterns = _CONFIG_FILES + _CODE_FILES if with_code else _CONFIG_FILES
        return cls(name, _download(name, patterns))

    def fetch_weights(self) -> None:
        is_from_hub = self.folder != Path(self.name).expanduser()
        if is_from_hub:
            log.info("Downloading the weights of %s", self.name)
            revision = self.folder.name  # the hub's cache names a snapshot after its commit
            _download(self.name, _WEIGHT_FILES, revision=revision, show_progress=True)

    def load_codec(self, options: CodecOptions) -> Codec:
        template_override = None
        if options.chat_template is not None:
            template_override = _read_template(Path(options.chat_template))
        tokenizer = self._load_tokenizer(options.trust_remote_code)
        return Codec(
            tokenizer,
            self._template_sources(tokenizer, template_override),
            self._stop_ids(tokenizer),
            format=options.format,
            reasoning_in_content=options.reasoning_in_content,
        )

    def sampling_defaults(self) -> Json:
        """Reads the generation config as transformers does, but a temperature alone turns sampling on."""
        config = self._read_json("generation_config.json")
        defaults = {name: config[name] for name in _SAMPLING_FIELDS if config.get(name) is not None}
        does_sample = config.get("do_sample", "temperature" in defaults)
        defaults["temperature"] = defaults.get("temperature", 1.0) if does_sample else 0.0
        try:
            parse_request({"messages": [{"role": "user", "content": ""}], **defaults})
        except RequestError as error:
            raise LoadError(f"can't use generation_config.json of {self.name}: {error}") from None
        return defaults

    def vocab_size(self) -> int | None:
        """The number of rows in the model's embedding. Its tokenizer may have more ids, or fewer."""
        config = self._read_json("config.json")
        size = (config.get("text_config") or config).get("vocab_size")
        return size if isinstance(size, int) else None

    def has_weights(self) -> bool:
        index = self._read_json("model.safetensors.index.json")
        files = set(index["weight_map"].values()) if "weight_map" in index else {"model.safetensors"}
        return all((self.folder / file).exists() for file in files)

    def _load_tokenizer(self, trust_remote_code: bool) -> Any:
        # This import takes seconds. Done here, it overlaps with the start of the engine's process.
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # transformers has no single type of error for a broken or absent file
            needs_code = "trust_remote_code" in str(error)
            cause = "it has code of its own; see --trust-remote-code" if needs_code else _first_line(error)
            raise LoadError(f"can't load the tokenizer of {self.name}: {cause}") from None
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise LoadError(f"the tokenizer of {self.name} is not supported: it has no tokenizer.json")
        return tokenizer

    def _template_sources(self, tokenizer: Any, override: str | None) -> dict[str, str]:
        """The source of each chat template, by name."""
        # A multimodal checkpoint may keep its template in its processor's file.
        found = (
            override or tokenizer.chat_template or self._read_json("chat_template.json").get("chat_template")
        )
        sources: Json = found if isinstance(found, dict) else {"default": found}
        if not sources.get("default"):
            problem = f"{self.name} has no chat template (a base model?); give one with --chat-template"
            raise LoadError(problem)
        return sources

    def _stop_ids(self, tokenizer: Any) -> list[int]:
        """Every end-of-sequence id that the tokenizer or a config names."""
        config = self._read_json("config.json")
        generation_config = self._read_json("generation_config.json")
        ids = [tokenizer.eos_token_id]
        for settings in (config, config.get("text_config") or {}, generation_config):
            given = settings.get("eos_token_id")
            ids += given if isinstance(given, list) else [given]
        return [id for id in ids if isinstance(id, int)]

    def _read_json(self, name: str) -> Json:
        """Empty if the model has no such file."""
        path = self.folder / name
        try:
            return msgspec.convert(load_json(path.read_bytes()), Json) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise LoadError(f"can't read {name} of {self.name}: {error}") from None


def _download(
    name: str, patterns: list[str], *, revision: str | None = None, show_progress: bool = False
) -> Path:
    import huggingface_hub
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class DownloadBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            if not show_progress:
                kwargs["disable"] = True
            super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
            open_bars.callback(self.close)  # the hub leaves them open, and they would garble later lines

    try:
        with ExitStack() as open_bars:
            folder = huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, tqdm_class=DownloadBar
            )
            return Path(folder)
    except Exception as error:  # the hub's client raises its own errors, httpx's and the system's
        cause = _first_line(error.__cause__ or error)
        raise LoadError(f"the model {name} is no folder, and the hub did not supply it: {cause}") from None


def _read_template(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise LoadError(f"can't read the chat template {path}: {error}") from None
    if not source.strip():
        raise LoadError(f"the chat template {path} is empty")
    return source


def _first_line(error: BaseException) -> str:
    line, _, _ = str(error).strip().partition("\n")
    line, _, _ = line.partition(" (Request ID")  # the hub adds this to its errors
    return textwrap.shorten(line, 200, placeholder="…") or type(error).__name__
