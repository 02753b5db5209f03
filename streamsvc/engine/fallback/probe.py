"""Runs a few tokens through a model at start-up, to learn how it treats its cache and how large that grows.

No config says these things. `startup.py` uses them to refuse a model or warn of it, and to size the cache.
"""

import random
from typing import NamedTuple

import torch
from torch import Tensor

from streamsvc.engine.fallback.model import SequenceState, TransformersModel

# The largest RMS difference at which logits count as equal, as a share of their standard deviation. It can
# be strict, since a false alarm costs only the chunking of prompts.
_TOLERANCE = {torch.float32: 0.001, torch.float16: 0.02, torch.bfloat16: 0.1}

# The two lengths at which a model is probed. They are close, so that the logits after the longer one still
# depend on the tokens that were cached at the shorter one.
_SHORT_LENGTH = 4
_LONG_LENGTH = 6


class ModelTraits(NamedTuple):
    vocab_size: int
    returns_cache: bool  # if not, each new token runs the whole sequence again
    isolates_sequences: bool  # the model keeps nothing of a sequence outside of its cache
    supports_chunks: bool  # several tokens at once may follow a cache


class CacheFootprint(NamedTuple):
    """A sequence's cache takes at most `request_bytes`, plus `token_bytes` for each of its tokens."""

    request_bytes: int
    token_bytes: int


class _CachePart(NamedTuple):
    """One layer of a cache, or what the cache stores beside its layers."""

    bytes: int
    sliding_window: int | None


def probe_traits(model: TransformersModel, dtype: torch.dtype, vocab_size: int) -> ModelTraits:
    rng = random.Random(0)
    tokens = rng.choices(range(vocab_size), k=_LONG_LENGTH)
    other_tokens = rng.choices(range(vocab_size), k=_SHORT_LENGTH)

    def logits_in_two_passes(end: int, *, other_sequence_between: bool = False) -> Tensor:
        state = SequenceState()
        model.advance(state, tokens, _SHORT_LENGTH)
        if other_sequence_between:
            model.advance(SequenceState(), other_tokens, _SHORT_LENGTH)
        return model.advance(state, tokens, end)

    one_pass_state = SequenceState()
    one_pass_logits = model.advance(one_pass_state, tokens, _LONG_LENGTH)
    if one_pass_logits.isnan().any():
        raise ValueError(f"its logits are not numbers in {dtype}; try another --dtype")
    returns_cache = bool(one_pass_state.cache_kwargs)

    interrupted = logits_in_two_passes(_SHORT_LENGTH + 1, other_sequence_between=True)
    uninterrupted = logits_in_two_passes(_SHORT_LENGTH + 1)
    isolates_sequences = _are_close(interrupted, uninterrupted, dtype)

    try:
        supports_chunks = returns_cache and _are_close(
            logits_in_two_passes(_LONG_LENGTH), one_pass_logits, dtype
        )
    except (RuntimeError, ValueError, AssertionError):  # its code assumes that one token follows a cache
        supports_chunks = False

    return ModelTraits(
        vocab_size=len(one_pass_logits),
        returns_cache=returns_cache,
        isolates_sequences=isolates_sequences,
        supports_chunks=supports_chunks,
    )


def _are_close(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    rms_error = (logits - expected).square().mean().sqrt()
    return bool(rms_error <= _TOLERANCE[dtype] * expected.std())


def measure_footprint(model: TransformersModel, max_len: int) -> CacheFootprint:
    """Extrapolate from each layer's size at two lengths.

    A recurrent state doesn't grow, and a sliding window stops growing, so both count for the request.
    """
    request_bytes = 0
    token_bytes = 0
    short_parts = _measure_parts(model, _SHORT_LENGTH)
    long_parts = _measure_parts(model, _LONG_LENGTH)
    for short, long in zip(short_parts, long_parts, strict=True):
        bytes_per_token = -(-(long.bytes - short.bytes) // (_LONG_LENGTH - _SHORT_LENGTH))
        request_bytes += max(short.bytes - bytes_per_token * _SHORT_LENGTH, 0)
        if short.sliding_window and short.sliding_window < max_len:
            request_bytes += bytes_per_token * short.sliding_window
        else:
            token_bytes += bytes_per_token
    return CacheFootprint(request_bytes=request_bytes, token_bytes=token_bytes)


def _measure_parts(model: TransformersModel, length: int) -> list[_CachePart]:
    """The parts of the cache of a sequence of this length."""
    state = SequenceState()
    model.advance(state, [0] * length, length)
    counted_ids: set[int] = set()
    parts = []
    for cache in state.cache_kwargs.values():
        for part in [*getattr(cache, "layers", ()), cache]:
            size = _tensor_bytes(part, counted_ids)
            parts.append(_CachePart(bytes=size, sliding_window=getattr(part, "sliding_window", None)))
    return parts


def _tensor_bytes(value: object, counted_ids: set[int]) -> int:
    """The size of all tensors that can be reached from `value`, except weights and those already counted."""
    if id(value) in counted_ids or isinstance(value, type | torch.nn.Module):
        return 0
    counted_ids.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(_tensor_bytes(item, counted_ids) for item in value)
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_tensor_bytes(item, counted_ids) for item in fields.values())
