"""A checkpoint's config.json, reduced to what the decoder needs. What it lacks is left to transformers."""

import re
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from streamsvc.backends.local.messages import EngineOptions
from streamsvc.protocol.errors import LoadError

Count = Annotated[int, Meta(gt=0)]

# The values that transformers assumes where a config is silent.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}

# Options that change what a model computes, each with the values that the decoder implements.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "quantization_config": (),
    "dual_chunk_attention_config": (),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "llama_4_scaling": (),
    "per_layer_config": ({},),
}

_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": (),
}


_GENERATES = re.compile("CausalLM|LMHead|ConditionalGeneration|ImageTextToText|MultimodalLM")

USE_UPSTREAM = "Serve it with an engine that can, and point --upstream at that."


class Uncovered(LoadError):
    """The decoder lacks something that a config asks for. transformers may have it."""


class _Kind(Struct):
    """What any model's config says of its code."""

    model_type: str
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None
    is_encoder_decoder: bool | None = None
    quantization: Any = None  # MLX's, which transformers would ignore


class Rope(Struct, frozen=True, forbid_unknown_fields=True):
    rope_type: str
    rope_theta: float
    factor: float
    original_max_position_embeddings: Count
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


class _File(Struct):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    inner_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int, ...]  # for each layer, how many tokens a query sees
    max_positions: int
    eps: float
    rope: Rope
    tied_embeddings: bool
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    dtype: str

    @property
    def layers(self) -> int:
        return len(self.windows)


def check_runnable(folder: Path, options: EngineOptions) -> None:
    """Refuse, by the config alone, what neither path can run. Loading may refuse more."""
    with suppress(Uncovered):
        read_config(folder, trust_remote_code=options.trust_remote_code)


def read_config(folder: Path, *, trust_remote_code: bool = False) -> ModelConfig:
    try:
        raw = msgspec.json.decode((folder / "config.json").read_bytes(), type=dict[str, Any])
        _check_kind(msgspec.convert(raw, _Kind), trust_remote_code)
        return parse_config(raw)
    except (OSError, msgspec.DecodeError) as error:
        raise LoadError(f"can't use the model's config.json: {error}") from None


def _check_kind(kind: _Kind, trust_remote_code: bool) -> None:
    if kind.quantization:
        raise LoadError(f"can't run a checkpoint that is quantised for MLX. {USE_UPSTREAM}")
    if kind.is_encoder_decoder:
        raise LoadError(f"model_type {kind.model_type!r} is an encoder-decoder, not a causal model")
    has_code = any(name.startswith("AutoModel") for name in kind.auto_map or ())
    if has_code and trust_remote_code:
        raise Uncovered("the checkpoint brings its own code")
    if kind.model_type not in _ARCHITECTURES and not _known_to_transformers(kind.model_type):
        unknown = f"transformers doesn't know model_type {kind.model_type!r}"
        if has_code:
            raise LoadError(f"{unknown}. To run the checkpoint's own code, pass --trust-remote-code.")
        raise LoadError(f"{unknown}, so it can't run here. {USE_UPSTREAM}")
    if kind.architectures and not any(map(_GENERATES.search, kind.architectures)):
        raise LoadError(f"architectures names {kind.architectures[0]}, which doesn't generate text")


def _known_to_transformers(model_type: str) -> bool:
    """Its tables are read as text, since importing them takes seconds. In doubt, loading decides."""
    spec = find_spec("transformers")
    tables = list(Path(spec.origin).parent.glob("models/auto/*.py")) if spec and spec.origin else []
    return not tables or any(f'"{model_type}"'.encode() in table.read_bytes() for table in tables)


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    kind = str(raw.get("model_type"))
    if kind not in _ARCHITECTURES:
        raise Uncovered(f"the decoder lacks model_type {kind!r}")
    file = msgspec.convert(_ARCHITECTURES[kind] | raw, _File)
    _check_covered(raw)
    kv_heads = file.num_key_value_heads or file.num_attention_heads
    if file.num_attention_heads % kv_heads:
        raise LoadError("num_attention_heads is not a multiple of num_key_value_heads")

    rope = _rope(file)
    max_positions = file.max_position_embeddings
    if rope.rope_type == "yarn":  # model cards add YaRN without raising max_position_embeddings
        max_positions = max(max_positions, int(rope.factor * rope.original_max_position_embeddings))
    attention_bias = file.attention_bias and kind in ("llama", "qwen3")
    return ModelConfig(
        vocab_size=file.vocab_size,
        hidden_size=file.hidden_size,
        inner_size=file.intermediate_size,
        heads=file.num_attention_heads,
        kv_heads=kv_heads,
        head_size=file.head_dim or file.hidden_size // file.num_attention_heads,
        windows=tuple((slides and file.sliding_window) or max_positions for slides in _sliding(kind, file)),
        max_positions=max_positions,
        eps=file.rms_norm_eps,
        rope=rope,
        tied_embeddings=file.tie_word_embeddings,
        qk_norm=kind == "qwen3",
        qkv_bias=attention_bias or kind == "qwen2",
        output_bias=attention_bias,
        mlp_bias=file.mlp_bias and kind == "llama",
        dtype=file.dtype or file.torch_dtype or "float32",
    )


def _check_covered(options: dict[str, Any]) -> None:
    for name, values in _IMPLEMENTED.items():
        if (value := options.get(name)) is not None and value not in values:
            raise Uncovered(f"the decoder lacks the config option {name} = {str(value)[:80]}")


def _sliding(kind: str, file: _File) -> list[bool]:
    """Which layers have a sliding window."""
    layers = range(file.num_hidden_layers)
    by_rule = [
        kind == "mistral" or (kind != "llama" and file.use_sliding_window and n >= file.max_window_layers)
        for n in layers
    ]
    if file.layer_types is None:
        return by_rule
    named = [name == "sliding_attention" for name in file.layer_types]
    known = set(file.layer_types) <= {"full_attention", "sliding_attention"} and len(named) == len(layers)
    if not known or (named != by_rule and not (kind.startswith("qwen") and file.use_sliding_window)):
        raise Uncovered(f"the decoder lacks the config option layer_types = {sorted(set(file.layer_types))}")
    return named


def _rope(file: _File) -> Rope:
    name = "rope_scaling" if file.rope_scaling else "rope_parameters"
    given = {key: value for key, value in (getattr(file, name) or {}).items() if value is not None}
    kind = given.setdefault("rope_type", given.pop("type", "default"))
    if kind not in _ROPE_NEEDS:
        raise Uncovered(f"the decoder lacks {name} of the type {kind!r}")
    if missing := [key for key in _ROPE_NEEDS[kind] if key not in given]:
        raise LoadError(f"the config option {name} lacks {', '.join(missing)}")
    _check_covered(given)
    given.pop("partial_rotary_factor", None)
    original = given.setdefault("original_max_position_embeddings", file.max_position_embeddings)
    defaults = {"rope_theta": file.rope_theta, "factor": file.max_position_embeddings / original}
    try:
        return msgspec.convert(defaults | given, Rope)
    except msgspec.ValidationError as error:
        raise Uncovered(f"the decoder lacks this form of {name}: {error}") from None
