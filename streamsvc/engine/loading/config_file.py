"""Reads config.json, and refuses the kinds of model that no path can serve."""

import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from streamsvc.protocol.errors import LoadError
from streamsvc.protocol.text import load_json

USE_UPSTREAM = "Serve it with an engine that can, and point --upstream at that."

_GENERATING_CLASS = re.compile("CausalLM|LMHead|ConditionalGeneration|ImageTextToText|MultimodalLM")


class _Kind(Struct):
    """What any model's config says of its code."""

    model_type: str
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None
    is_encoder_decoder: bool | None = None
    quantization: Any = None  # MLX's, which transformers would ignore


def read_config_file(folder: Path, *, trust_remote_code: bool) -> dict[str, Any]:
    try:
        raw = msgspec.convert(load_json((folder / "config.json").read_bytes()), dict[str, Any])
        kind = msgspec.convert(raw, _Kind)
    except (OSError, ValueError) as error:
        raise LoadError(f"can't use the model's config.json: {error}") from None
    if kind.quantization:
        raise LoadError(f"can't run a checkpoint that is quantised for MLX. {USE_UPSTREAM}")
    if kind.is_encoder_decoder:
        raise LoadError(f"model_type {kind.model_type!r} is an encoder-decoder, not a causal model")
    if has_own_code(raw) and trust_remote_code:
        return raw  # its class may have any name
    if kind.architectures and not any(map(_GENERATING_CLASS.search, kind.architectures)):
        problem = f"architectures names {kind.architectures[0]}, which doesn't generate text"
        if has_own_code(raw):
            problem += ". To run the checkpoint's own code, pass --trust-remote-code."
        raise LoadError(problem)
    return raw


def has_own_code(raw: dict[str, Any]) -> bool:
    return any(name.startswith("AutoModel") for name in raw.get("auto_map") or ())
