"""Turns a plan into tensors and launches it.

A step of decodes alone is a fixed-shape function of static buffers, padded to a bucket, which CUDA
replays as a graph. A step with prompt chunks has any shape.

Either can be run in two halves, for a batch with grammars or logprobs: the forward pass, then the draw.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from streamsvc.engine.models.llama import Batch, Decoder
from streamsvc.engine.running.sampler import Draw, Pending, Sampler
from streamsvc.engine.running.transfer import download, stage
from streamsvc.engine.scheduling.pages import SPARE_PAGE
from streamsvc.engine.scheduling.scheduler import Plan, Sequence, Span
from streamsvc_kernels.ops import PAGE_SIZE

Steps = dict[tuple[int, Literal["whole", "forward", "draw"]], Callable[[], object]]  # by batch size, and part


def batch_buckets(largest: int) -> list[int]:
    sizes = [1, 2, *range(4, 32, 4), *range(32, 64, 8), *range(64, largest, 16)]
    return [*(size for size in sizes if size < largest), largest]


def _slot(sequence: Sequence, position: int) -> int:
    return sequence.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


def _rows(decodes: list[Span]) -> list[tuple[int, int, int]]:
    return [(sequence.seat, start, _slot(sequence, start)) for sequence, start, _ in decodes]


class Runner(Sampler):
    shares_pages = True

    def __init__(self, decoder: Decoder, cache: Tensor, seats: int) -> None:
        super().__init__(seats, decoder.config.vocab_size, cache.device)
        self.decoder, self.cache = decoder, cache
        self.pages, self.max_len, self.buckets = cache.shape[2], decoder.max_len, batch_buckets(seats)

        # One row a seat, and a last one for padding.
        self.last_tokens = cache.new_zeros(seats + 1, dtype=torch.int32)
        self.block_tables = cache.new_zeros(seats + 1, -(-decoder.max_len // PAGE_SIZE), dtype=torch.int32)

        # The decode step reads a seat, position and slot for each row, and writes logits and tokens.
        self._padding = (seats, 0, SPARE_PAGE * PAGE_SIZE)
        self.rows = self._upload([self._padding] * seats)
        self.logits = cache.new_empty(seats, self.vocab_size)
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

    def launch_forward(self, plan: Plan) -> Draw:
        size = self._prepare(plan)
        if plan.chunks:
            logits, seats, positions = self._mixed_forward(plan)
            self.logits[: len(seats)] = logits
            self.rows[:size] = self._upload(self._padding)
            self.rows[: len(seats), 0], self.rows[: len(seats), 1] = seats, positions
        else:
            self.steps[size, "forward"]()
        return self._second_half(plan, self.logits, size, self.steps[size, "draw"])

    def _prepare(self, plan: Plan) -> int:
        """Seat the newcomers, fill in the rows of a decode step, and return the bucket."""
        for sequence in plan.admitted:
            self._take_seat(sequence)
            self.block_tables[sequence.seat, : len(sequence.pages)] = self._upload(sequence.pages)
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
