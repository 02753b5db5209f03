"""The half of a runner that turns logits into tokens: each seat's settings, the masks, and the draw."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from streamsvc.backends.interface import Scored
from streamsvc.engine.running.logprobs import Logprobs
from streamsvc.engine.running.transfer import download, upload
from streamsvc.engine.scheduling.scheduler import Plan, Sequence
from streamsvc_kernels.ops import SETTINGS, SamplingState


class Pending(NamedTuple):
    """Calling either waits for the device. Both go by row, which is the place in `plan.sampled`."""

    tokens: Callable[[], list[int]]
    logprobs: Callable[[], dict[int, Scored]] = dict


Draw = Callable[[dict[int, bytes]], Pending]  # starts the second half of a step, given some rows' masks


class Sampler:
    def __init__(self, seats: int, vocab_size: int, device: torch.device) -> None:
        self.seats, self.vocab_size = seats, vocab_size
        self._upload = partial(upload, device=device)
        zeros, empty = partial(torch.zeros, device=device), partial(torch.empty, device=device)
        self.sampling = SamplingState(  # one row a seat, and a last one for padding
            settings=zeros(seats + 1, SETTINGS),
            seeds=zeros(seats + 1, dtype=torch.int64),
            counts=empty(seats + 1, vocab_size, dtype=torch.int32),
            bias=empty(seats + 1, vocab_size, dtype=torch.float32),
        )
        self.tokens = zeros(seats, dtype=torch.int32)
        self.masks = zeros(seats, -(-vocab_size // 32), dtype=torch.int32)  # only a draw by itself reads them

    def _second_half(self, plan: Plan, logits: Tensor, size: int, masked_draw: Callable[[], object]) -> Draw:
        """`masked_draw` takes `size` rows of `logits` and `self.masks` to `self.tokens`."""
        wanted = {row: n for row, s in enumerate(plan.sampled) if (n := s.job.top_logprobs) is not None}
        logprobs = Logprobs(logits, wanted) if wanted else None

        def draw(masks: dict[int, bytes]) -> Pending:
            self.masks[:size] = -1
            if masks:
                words = np.stack(
                    [np.frombuffer(bits, np.int32, self.masks.shape[1]) for bits in masks.values()]
                )
                self.masks[self._upload(list(masks))] = self._upload(words)
            masked_draw()
            tokens = self.tokens[: len(plan.sampled)]
            return Pending(download(tokens), logprobs.of(tokens) if logprobs else dict)

        return draw

    def _take_seat(self, sequence: Sequence) -> None:
        seat, state, wish = sequence.seat, self.sampling, sequence.job.sampling
        penalties = wish.presence_penalty, wish.frequency_penalty, wish.repetition_penalty
        adjusted = penalties != (0, 0, 1) or bool(wish.logit_bias)
        settings = [wish.temperature, wish.top_k, wish.top_p, wish.min_p, *penalties, adjusted]
        state.settings[seat] = self._upload(settings, torch.float32)
        state.seeds[seat].fill_(wish.seed)
        if adjusted:
            tokens, prompt = self._upload(sequence.tokens, torch.int64), len(sequence.job.prompt)
            counts = state.counts[seat].zero_().index_fill_(0, tokens[:prompt], 1)
            counts.index_add_(0, tokens[prompt:], torch.full_like(tokens[prompt:], 2, dtype=torch.int32))
            biased = self._upload(list(wish.logit_bias), torch.int64)
            state.bias[seat].zero_()[biased] = self._upload(list(wish.logit_bias.values()), torch.float32)
