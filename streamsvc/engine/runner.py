"""Turns a plan into tensors and launches it.

A step of decodes alone is a fixed-shape function of static buffers, padded to a bucket, which CUDA
replays as a graph. A step with prompt chunks has any shape.

Either can be run in two halves, for a batch with grammars or logprobs: the forward pass, then the draw.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from streamsvc.engine.backend import Scored
from streamsvc.engine.decoder import Batch, Decoder
from streamsvc.engine.logprobs import Logprobs
from streamsvc.engine.pages import SPARE_PAGE
from streamsvc.engine.scheduler import Plan, Sequence, Span
from streamsvc.engine.transfer import download, stage, upload
from streamsvc_kernels.ops import PAGE_SIZE, SETTINGS, SamplingState

Steps = dict[tuple[int, Literal["whole", "forward", "draw"]], Callable[[], object]]  # by batch size, and part


class Pending(NamedTuple):
    """Calling either waits for the device. Both go by row, which is the place in `plan.sampled`."""

    tokens: Callable[[], list[int]]
    logprobs: Callable[[], dict[int, Scored]] = dict


def batch_buckets(largest: int) -> list[int]:
    sizes = [1, 2, *range(4, 32, 4), *range(32, 64, 8), *range(64, largest, 16)]
    return [*(size for size in sizes if size < largest), largest]


def _slot(sequence: Sequence, position: int) -> int:
    return sequence.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


def _rows(decodes: list[Span]) -> list[tuple[int, int, int]]:
    return [(sequence.seat, start, _slot(sequence, start)) for sequence, start, _ in decodes]


class Runner:
    def __init__(self, decoder: Decoder, cache: Tensor, seats: int) -> None:
        self.decoder, self.cache, self.seats = decoder, cache, seats
        self.buckets = batch_buckets(seats)
        self._upload = partial(upload, device=cache.device)
        zeros, vocab_size = partial(torch.zeros, device=cache.device), decoder.config.vocab_size

        # One row a seat, and a last one for padding.
        self.last_tokens = zeros(seats + 1, dtype=torch.int32)
        self.block_tables = zeros(seats + 1, -(-decoder.max_len // PAGE_SIZE), dtype=torch.int32)
        self.sampling = SamplingState(
            settings=zeros(seats + 1, SETTINGS),
            seeds=zeros(seats + 1, dtype=torch.int64),
            counts=cache.new_empty(seats + 1, vocab_size, dtype=torch.int32),
            bias=cache.new_empty(seats + 1, vocab_size, dtype=torch.float32),
        )

        # The decode step reads a seat, position and slot for each row, and writes logits and tokens.
        self._padding = (seats, 0, SPARE_PAGE * PAGE_SIZE)
        self.rows = self._upload([self._padding] * seats)
        self.logits = cache.new_empty(seats, vocab_size)
        self.tokens = zeros(seats, dtype=torch.int32)
        self.masks = zeros(seats, -(-vocab_size // 32), dtype=torch.int32)  # only a draw by itself reads them
        self.steps: Steps = {}
        for size in self.buckets:
            self.steps[size, "whole"] = partial(self.decode_step, size)
            self.steps[size, "forward"] = partial(self._decode_forward, size)
            self.steps[size, "draw"] = partial(self._masked_draw, size)

    def launch(self, plan: Plan) -> Pending:
        size = self._prepare(plan)
        if plan.chunks:
            self._draw(*self._mixed_forward(plan))
        else:
            self.steps[size, "whole"]()
        return Pending(download(self.tokens[: len(plan.sampled)]))

    def launch_forward(self, plan: Plan) -> Callable[[dict[int, bytes]], Pending]:
        """Start the first half of a step that draws. The result starts the second, given some rows' masks."""
        size = self._prepare(plan)
        if plan.chunks:
            logits, seats, positions = self._mixed_forward(plan)
            self.logits[: len(seats)] = logits
            self.rows[:size] = self._upload(self._padding)
            self.rows[: len(seats), 0], self.rows[: len(seats), 1] = seats, positions
        else:
            self.steps[size, "forward"]()
        wanted = {row: n for row, s in enumerate(plan.sampled) if (n := s.job.top_logprobs) is not None}
        logprobs = Logprobs(self.logits, wanted) if wanted else None

        def draw(masks: dict[int, bytes]) -> Pending:
            self.masks[:size] = -1
            if masks:
                words = np.stack(
                    [np.frombuffer(bits, np.int32, self.masks.shape[1]) for bits in masks.values()]
                )
                self.masks[self._upload(list(masks))] = self._upload(words)
            self.steps[size, "draw"]()
            tokens = self.tokens[: len(plan.sampled)]
            return Pending(download(tokens), logprobs.of(tokens) if logprobs else dict)

        return draw

    def _prepare(self, plan: Plan) -> int:
        """Seat the newcomers, fill in the rows of a decode step, and return the bucket."""
        for sequence in plan.admitted:
            self._take_seat(sequence)
        size = self.buckets[bisect_left(self.buckets, len(plan.sampled))]
        if not plan.chunks:
            rows = _rows(plan.decodes) + [self._padding] * (size - len(plan.decodes))
            self.rows[:size].copy_(stage(rows, self.rows.device), non_blocking=True)
        return size

    def decode_step(self, size: int) -> None:
        """Eagerly, whatever `steps` has been replaced with."""
        self._draw(*self._decode_forward(size))

    def _decode_forward(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        seats, positions, slots = self.rows[:size].T.contiguous()
        self.block_tables[seats, positions // PAGE_SIZE] = slots // PAGE_SIZE
        tables = self.block_tables.index_select(0, seats)
        batch = Batch(self.last_tokens.index_select(0, seats), positions, slots, tables, positions + 1, size)
        self.logits[:size] = logits = self.decoder.logits(batch, self.cache)
        return logits, seats, positions

    def _masked_draw(self, size: int) -> None:
        seats, positions, _ = self.rows[:size].T.contiguous()
        self.decoder.ops.mask_logits(self.logits[:size], self.masks[:size])
        self._draw(self.logits[:size], seats, positions)

    def _mixed_forward(self, plan: Plan) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, seats and positions of `plan.sampled`."""
        decodes, chunks, sampled = _rows(plan.decodes), plan.chunks, len(plan.sampled)
        n, counts = len(decodes), [end - start for _, start, end in chunks]
        starts = [0, *accumulate(counts)]
        by_token = [(0, position, slot) for _, position, slot in decodes]
        by_sequence = [(seat, position + 1, row) for row, (seat, position, _) in enumerate(decodes)]
        for (sequence, start, end), stop in zip(chunks, starts[1:], strict=True):
            by_token += [(sequence.tokens[at], at, _slot(sequence, at)) for at in range(start, end)]
            by_sequence.append((sequence.seat, end, n + stop - 1))
        tokens, positions, slots = self._upload(by_token).T.contiguous()
        seats, lengths, last_rows = self._upload(by_sequence).T.contiguous()

        tokens[:n] = self.last_tokens[seats[:n]]
        self.block_tables[seats[:n], positions[:n] // PAGE_SIZE] = slots[:n] // PAGE_SIZE
        tables = self.block_tables[seats]
        batch = Batch(tokens, positions, slots, tables, lengths, n, self._upload(starts), max(counts))
        # Only the last chunk can stop short of its prompt's end, so the sampled sequences come first.
        return self._mixed_logits(batch, last_rows[:sampled]), seats[:sampled], lengths[:sampled] - 1

    def _mixed_logits(self, batch: Batch, rows: Tensor) -> Tensor:
        # A kernel can't be launched on no rows.
        return self.decoder.logits(batch, self.cache, rows if len(rows) else rows.new_zeros(1))[: len(rows)]

    def _draw(self, logits: Tensor, seats: Tensor, positions: Tensor) -> None:
        if len(logits):
            tokens = self.decoder.ops.sample(logits, seats, positions, self.sampling)
            self.tokens[: len(tokens)] = self.last_tokens[seats] = tokens

    def _take_seat(self, sequence: Sequence) -> None:
        seat, state, wish = sequence.seat, self.sampling, sequence.job.sampling
        penalties = wish.presence_penalty, wish.frequency_penalty, wish.repetition_penalty
        adjusted = penalties != (0, 0, 1) or bool(wish.logit_bias)
        settings = [wish.temperature, wish.top_k, wish.top_p, wish.min_p, *penalties, adjusted]
        self.block_tables[seat, : len(sequence.pages)] = self._upload(sequence.pages)
        state.settings[seat] = self._upload(settings, torch.float32)
        state.seeds[seat].fill_(wish.seed)
        if adjusted:
            tokens, prompt = self._upload(sequence.tokens, torch.int64), len(sequence.job.prompt)
            counts = state.counts[seat].zero_().index_fill_(0, tokens[:prompt], 1)
            counts.index_add_(0, tokens[prompt:], torch.full_like(tokens[prompt:], 2, dtype=torch.int32))
            biased = self._upload(list(wish.logit_bias), torch.int64)
            state.bias[seat].zero_()[biased] = self._upload(list(wish.logit_bias.values()), torch.float32)
