"""Turns a plan into tensors and launches it.

A step of decodes alone is a fixed-shape function of static buffers, padded to a bucket: CUDA replays
it as a graph, and the CPU runs it as one compiled call. A step with prompt chunks has any shape and
runs eagerly.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from streamsvc.engine.decoder import Batch, Decoder
from streamsvc.engine.pages import SPARE_PAGE
from streamsvc.engine.scheduler import Plan, Sequence, Span
from streamsvc_kernels.ops import PAGE_SIZE, SETTINGS, SamplingState

Steps = dict[int, Callable[[], None]]  # by batch size


def batch_buckets(largest: int) -> list[int]:
    sizes = [1, 2, *range(4, 32, 4), *range(32, 64, 8), *range(64, largest, 16)]
    return [*(size for size in sizes if size < largest), largest]


def _slot(sequence: Sequence, position: int) -> int:
    return sequence.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


class Runner:
    def __init__(self, decoder: Decoder, cache: Tensor, seats: int) -> None:
        self.decoder, self.cache, self.seats = decoder, cache, seats
        self.buckets = batch_buckets(seats)
        self._on_cuda = cache.device.type == "cuda"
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
        self.decode_steps: Steps = {size: partial(self._decode_step, size) for size in self.buckets}

    def launch(self, plan: Plan) -> Callable[[], list[int]]:
        """Start a step. Calling the result waits for the tokens of `plan.sampled`."""
        for sequence in plan.admitted:
            self._take_seat(sequence)
        rows = [(sequence.seat, start, _slot(sequence, start)) for sequence, start, _ in plan.decodes]
        if plan.chunks:
            return self._download(self._mixed_step(rows, plan.chunks, len(plan.sampled)))
        size = self.buckets[bisect_left(self.buckets, len(rows))]
        self.rows[:size].copy_(self._stage(rows + [self._padding] * (size - len(rows))), non_blocking=True)
        self.decode_steps[size]()
        return self._download(self.tokens[: len(rows)])

    def _decode_step(self, size: int) -> None:
        seats, positions, slots = self.rows[:size].T.contiguous()
        self.block_tables[seats, positions // PAGE_SIZE] = slots // PAGE_SIZE
        tables = self.block_tables.index_select(0, seats)
        batch = Batch(self.last_tokens.index_select(0, seats), positions, slots, tables, positions + 1, size)
        logits = self.decoder.logits(batch, self.cache)
        self.logits[:size] = logits
        self.tokens[:size] = self._sample(logits, seats, positions)

    def _mixed_step(self, decodes: list[tuple[int, int, int]], chunks: list[Span], sampled: int) -> Tensor:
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
        logits = self.decoder.logits(batch, self.cache, last_rows[: max(sampled, 1)])
        return self._sample(logits, seats[:sampled], lengths[:sampled] - 1) if sampled else tokens[:0]

    def _sample(self, logits: Tensor, seats: Tensor, positions: Tensor) -> Tensor:
        tokens = self.decoder.ops.sample(logits, seats, positions, self.sampling)
        self.last_tokens[seats] = tokens
        return tokens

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

    def _stage(self, values: object, dtype: torch.dtype = torch.int32) -> Tensor:
        # A new pinned tensor each time: torch's allocator won't reuse one while a copy from it is pending.
        return torch.tensor(values, dtype=dtype, pin_memory=self._on_cuda)

    def _upload(self, values: object, dtype: torch.dtype = torch.int32) -> Tensor:
        return self._stage(values, dtype).to(self.cache.device, non_blocking=True)

    def _download(self, tokens: Tensor) -> Callable[[], list[int]]:
        """Copy now, in stream order: the next step overwrites the static buffer."""
        host = tokens.to("cpu", non_blocking=True, copy=True)
        if not self._on_cuda:
            return host.tolist
        copied = torch.cuda.Event()
        copied.record()

        def wait() -> list[int]:
            copied.synchronize()
            return host.tolist()

        return wait
