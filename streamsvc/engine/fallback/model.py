"""Runs one sequence at a time through a transformers model, with a cache of that sequence's own.

Sequences never share a row: a recurrent or convolutional layer would carry one into the next.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from streamsvc.engine.running.transfer import upload

# A model returns its cache under the name that it takes it by, which varies with model and release.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class SequenceCache:
    """What a model remembers of a sequence's first `length` tokens."""

    length: int = 0
    cache: dict[str, Any] = field(default_factory=dict)  # as a keyword argument


def _rope(config: PreTrainedConfig) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or {}


def max_positions(config: PreTrainedConfig) -> int | None:
    """None for a model that states no limit, as recurrent ones don't."""
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not isinstance(stated, int) or stated <= 0:
        return None
    rope = _rope(config)
    if rope.get("rope_type") == "yarn":  # model cards add YaRN without raising max_position_embeddings
        original = rope.get("original_max_position_embeddings") or stated
        return max(stated, int((rope.get("factor") or 1) * original))
    return stated


class TransformersModel:
    def __init__(self, module: torch.nn.Module, config: PreTrainedConfig, device: torch.device) -> None:
        self.device, self._module = device, module
        self._takes = inspect.signature(module.forward).parameters
        # LongRoPE changes every position's frequencies at this length, which outdates the cached keys.
        rope = _rope(config)
        self._switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0

    @torch.inference_mode()
    def advance(self, state: SequenceCache, tokens: list[int], end: int) -> Tensor:
        """Bring `state` up to `tokens[:end]`, and return the `[V]` float32 logits that follow."""
        if state.length <= self._switch < end:
            state.length, state.cache = 0, {}
        ids = upload([tokens[state.length : end]], torch.int64, device=self.device)
        optional = {
            "position_ids": torch.arange(state.length, end, device=self.device)[None],
            "logits_to_keep": 1,
        }
        taken = {name: value for name, value in optional.items() if name in self._takes}
        output = self._module(input_ids=ids, use_cache=True, return_dict=True, **taken, **state.cache)
        state.cache = next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})
        state.length = end if state.cache else 0
        logits: Tensor = output["logits"][0, -1].to(torch.float32, copy=True)
        return logits
