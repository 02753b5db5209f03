"""Learns how a model treats its cache by running it, since no config says."""

import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from streamsvc.engine.fallback.model import SequenceCache, TransformersModel

# The logits' error as a share of their spread. A false alarm costs only the chunking of prompts.
_TOLERANCE = {torch.float32: 0.001, torch.float16: 0.02, torch.bfloat16: 0.1}
_SHORT, _LONG = 4, 6  # tokens. The last chunk is brief, so that what came before it matters.


class Traits(NamedTuple):
    vocab_size: int
    cached: bool  # if not, each token runs the whole sequence again
    isolated: bool  # it keeps nothing of a sequence outside of the cache
    chunked: bool  # several tokens may follow a cache


class Footprint(NamedTuple):
    """A cache takes at most `request_bytes`, and `token_bytes` for each token."""

    request_bytes: int
    token_bytes: int


def find_traits(model: TransformersModel, dtype: torch.dtype, vocab_size: int) -> Traits:
    choose = random.Random(0).choices
    tokens, others = choose(range(vocab_size), k=_LONG), choose(range(vocab_size), k=_SHORT)

    def after_cache(end: int, *, interrupted: bool = False) -> Tensor:
        model.advance(state := SequenceCache(), tokens, _SHORT)
        if interrupted:
            model.advance(SequenceCache(), others, _SHORT)
        return model.advance(state, tokens, end)

    def close(logits: Tensor, expected: Tensor) -> bool:
        return bool((logits - expected).square().mean().sqrt() <= _TOLERANCE[dtype] * expected.std())

    whole = model.advance(state := SequenceCache(), tokens, _LONG)
    if whole.isnan().any():
        raise ValueError(f"its logits are not numbers in {dtype}; try another --dtype")
    isolated = close(after_cache(_SHORT + 1, interrupted=True), after_cache(_SHORT + 1))
    try:
        chunked = bool(state.cache) and close(after_cache(_LONG), whole)
    except (RuntimeError, ValueError, AssertionError):  # its code takes one token after a cache for granted
        chunked = False
    return Traits(len(whole), bool(state.cache), isolated, chunked)


def find_footprint(model: TransformersModel, window: int) -> Footprint:
    """From each layer's size at two lengths. Recurrent states and sliding windows stop growing."""
    request_bytes = token_bytes = 0
    for (short, sliding), (long, _) in zip(_layers(model, _SHORT), _layers(model, _LONG), strict=True):
        growth = -(-(long - short) // (_LONG - _SHORT))
        request_bytes += max(short - growth * _SHORT, 0)
        if sliding and sliding < window:
            request_bytes += growth * sliding
        else:
            token_bytes += growth
    return Footprint(request_bytes, token_bytes)


def _layers(model: TransformersModel, length: int) -> Iterator[tuple[int, int | None]]:
    """The bytes and the sliding window of each part of a cache."""
    model.advance(state := SequenceCache(), [0] * length, length)
    seen: set[int] = set()
    for cache in state.cache.values():
        for part in [*getattr(cache, "layers", ()), cache]:
            yield _bytes(part, seen), getattr(part, "sliding_window", None)


def _bytes(value: object, seen: set[int]) -> int:
    if id(value) in seen or isinstance(value, type | torch.nn.Module):
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(_bytes(item, seen) for item in value)
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_bytes(item, seen) for item in fields.values())
