"""Finds a model's files, on disk or on the hub, and loads all of it but the weights."""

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

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHTS = ["model*.safetensors"]
_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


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
        name = os.fspath(name)
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(name, path)
        if path.exists() or name.startswith((".", "/", "~")):
            raise LoadError(f"the model {name} is not a folder")
        return cls(name, _download(name, _SMALL_FILES + ["*.py"] * with_code))

    def fetch_weights(self) -> None:
        if self.folder != Path(self.name).expanduser():
            log.info("Downloading the weights of %s", self.name)
            _download(self.name, _WEIGHTS, revision=self.folder.name, show_progress=True)

    def load_codec(self, options: CodecOptions) -> Codec:
        from transformers import AutoTokenizer  # takes seconds, which the engine's start overlaps

        source = None if options.chat_template is None else _read_template(Path(options.chat_template))
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=options.trust_remote_code
            )
        except Exception as error:  # transformers has no one type for a broken or absent file
            own_code = "trust_remote_code" in str(error)
            cause = "it has code of its own; see --trust-remote-code" if own_code else _first_line(error)
            raise LoadError(f"can't load the tokenizer of {self.name}: {cause}") from None
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise LoadError(f"the tokenizer of {self.name} is not supported: it has no tokenizer.json")
        # A multimodal checkpoint may keep its template in its processor's file.
        found = source or tokenizer.chat_template or self._read("chat_template.json").get("chat_template")
        sources: Json = found if isinstance(found, dict) else {"default": found}
        if not sources.get("default"):
            raise LoadError(
                f"{self.name} has no chat template (a base model?); give one with --chat-template"
            )

        config = self._read("config.json")
        stop_ids = [tokenizer.eos_token_id]
        for settings in (config, config.get("text_config") or {}, self._read("generation_config.json")):
            given = settings.get("eos_token_id")
            stop_ids += given if isinstance(given, list) else [given]
        stops = [id for id in stop_ids if isinstance(id, int)]
        return Codec(
            tokenizer,
            sources,
            stops,
            format=options.format,
            reasoning_in_content=options.reasoning_in_content,
        )

    def sampling_defaults(self) -> Json:
        """As transformers reads a generation config, except that a temperature alone asks for sampling."""
        config = self._read("generation_config.json")
        defaults = {name: config[name] for name in _SAMPLING_DEFAULTS if config.get(name) is not None}
        sampled = config.get("do_sample", "temperature" in defaults)
        defaults["temperature"] = defaults.get("temperature", 1.0) if sampled else 0.0
        try:
            parse_request({"messages": [{"role": "user", "content": ""}], **defaults})
        except RequestError as error:
            raise LoadError(f"can't use generation_config.json of {self.name}: {error}") from None
        return defaults

    def vocab_size(self) -> int | None:
        """The rows of its embedding. A tokenizer may have more ids, or fewer."""
        config = self._read("config.json")
        size = (config.get("text_config") or config).get("vocab_size")
        return size if isinstance(size, int) else None

    def has_weights(self) -> bool:
        files = self._read("model.safetensors.index.json").get("weight_map", {"": "model.safetensors"})
        return all((self.folder / file).exists() for file in set(files.values()))

    def _read(self, name: str) -> Json:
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

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            hidden = {} if show_progress else {"disable": True}
            super().__init__(*args, **kwargs | hidden)  # type: ignore[no-untyped-call]
            bars.callback(self.close)  # the hub leaves its bars open, and they would garble later lines

    try:
        with ExitStack() as bars:
            download = huggingface_hub.snapshot_download
            return Path(download(name, revision=revision, allow_patterns=patterns, tqdm_class=Bar))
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
    line = str(error).strip().partition("\n")[0].partition(" (Request ID")[0]
    return textwrap.shorten(line, 200, placeholder="…") or type(error).__name__
