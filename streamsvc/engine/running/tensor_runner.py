"""The fast path's runner for operations that take tensors: Triton's on CUDA, and the reference anywhere.

A step of decodes alone is a fixed-shape function of static buffers, padded to a bucket, which CUDA
replays as a graph. A step with prompt chunks has any shape, and is launched an operation at a time.

Either can be run in two halves, for a batch with grammars or logprobs: the forward pass, then sampling.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from streamsvc.engine.loading.cache_size import Capacity
from streamsvc.engine.models.interface import Model
from streamsvc.engine.running.interface import LaunchSampling, PendingTokens
from streamsvc.engine.running.sampler import Sampler
from streamsvc.engine.running.transfer import download, staging_tensor, upload
from streamsvc.engine.scheduling.pages import SPARE_PAGE
from streamsvc.engine.scheduling.scheduler import Plan, Span
from streamsvc_kernels.constants import PAGE_SIZE
from streamsvc_kernels.ops import Batch, KVCache, Ops, SampledRows, Sequences

StepPart = Literal["whole", "forward", "sampling"]
FixedSteps = dict[tuple[int, StepPart], Callable[[], object]]  # by bucket, and part


class _DecodeRow(NamedTuple):
    """One row of the input of a fixed-shape step."""

    request_index: int
    position: int
    slot: int

    @classmethod
    def of(cls, span: Span) -> "_DecodeRow":
        """For the span's last token."""
        position = span.end - 1
        return cls(span.sequence.request_index, position, span.sequence.slot(position))


class _Logits(NamedTuple):
    """A forward pass's logits, with the request and position that each row belongs to."""

    values: Tensor
    request_indices: Tensor
    positions: Tensor


def batch_buckets(largest: int) -> list[int]:
    sizes = [1, 2, *range(4, 32, 4), *range(32, 64, 8), *range(64, largest, 16)]
    return [*(size for size in sizes if size < largest), largest]


class TensorRunner:
    shares_pages = True

    def __init__(self, model: Model, ops: Ops[Tensor], caches: list[KVCache], capacity: Capacity) -> None:
        self.model = model
        self.ops = ops
        self.caches = caches
        self.capacity = capacity
        self.vocab_size = model.vocab_size
        self.sampler = Sampler(capacity.max_running, model.vocab_size, model.device)
        self._upload = partial(upload, device=model.device)
        self._buckets = batch_buckets(capacity.max_running)

        # These stay on the device from step to step. They go by request index, with a last row for padding.
        requests = capacity.max_running + 1
        zeros = partial(torch.zeros, dtype=torch.int32, device=model.device)
        self.last_tokens = zeros(requests)
        self._block_tables = zeros(requests, -(-capacity.max_len // PAGE_SIZE))

        # A fixed-shape step reads `rows`, and writes `logits` and the sampler's tokens.
        self._padding = _DecodeRow(capacity.max_running, position=0, slot=SPARE_PAGE * PAGE_SIZE)
        self.rows = self._upload([self._padding] * capacity.max_running)
        self.logits = torch.empty(
            capacity.max_running, self.vocab_size, dtype=model.dtype, device=model.device
        )
        self._one_query_each = torch.arange(requests, dtype=torch.int32, device=model.device)
        self.steps: FixedSteps = {}
        for size in self._buckets:
            self.steps[size, "whole"] = partial(self.decode_step, size)
            self.steps[size, "forward"] = partial(self._decode_forward, size)
            self.steps[size, "sampling"] = partial(self._mask_and_sample, size)

    def launch(self, plan: Plan) -> PendingTokens:
        size = self._prepare(plan)
        if plan.chunks:
            self._sample(self._mixed_forward(plan))
        else:
            self.steps[size, "whole"]()
        return PendingTokens(download(self.sampler.tokens[: len(plan.sampled)]))

    def launch_forward(self, plan: Plan) -> LaunchSampling:
        size = self._prepare(plan)
        if plan.chunks:
            self.logits[: len(plan.sampled)] = self._mixed_forward(plan).values
        else:
            self.steps[size, "forward"]()
        return self.sampler.prepare_sampling(plan, self.logits, size, self.steps[size, "sampling"])

    def decode_step(self, size: int) -> None:
        """Run a whole decode step eagerly, even if `steps` now replays CUDA graphs."""
        self._sample(self._decode_forward(size))

    def _prepare(self, plan: Plan) -> int:
        """Set up the requests that start, describe the sampled rows, and return their bucket."""
        for sequence in plan.admitted:
            self.sampler.admit(sequence)
            self._block_tables[sequence.request_index, : len(sequence.pages)] = self._upload(sequence.pages)
        size = self._buckets[bisect_left(self._buckets, len(plan.sampled))]
        rows = [_DecodeRow.of(span) for span in plan.sampled_spans]
        rows += [self._padding] * (size - len(rows))
        self.rows[:size].copy_(staging_tensor(rows, self.rows.device), non_blocking=True)
        return size

    def _decode_forward(self, size: int) -> _Logits:
        request_indices, positions, slots = self.rows[:size].T.contiguous()
        self._update_block_tables(request_indices, positions, slots)
        sequences = Sequences(
            block_tables=self._block_tables.index_select(0, request_indices),
            lengths=positions + 1,
            query_starts=self._one_query_each[: size + 1],
            decodes=size,
        )
        batch = Batch(self.last_tokens.index_select(0, request_indices), positions, slots, sequences)
        logits = self.model.forward(self.ops, batch, self.caches)
        self.logits[:size] = logits
        return _Logits(logits, request_indices, positions)

    def _mixed_forward(self, plan: Plan) -> _Logits:
        """The logits of `plan.sampled`, for a step with prompt chunks."""
        decodes = len(plan.decodes)
        # A decode's token is on the device, and is filled in below.
        by_token = [(0, start, sequence.slot(start)) for sequence, start, _ in plan.decodes]
        for sequence, start, end in plan.chunks:
            by_token += [(sequence.tokens[at], at, sequence.slot(at)) for at in range(start, end)]
        tokens, positions, slots = self._upload(by_token).T.contiguous()
        by_sequence = [(span.sequence.request_index, span.end) for span in plan.spans]
        request_indices, lengths = self._upload(by_sequence).T.contiguous()
        query_counts = [span.end - span.start for span in plan.spans]
        query_starts = self._upload([0, *accumulate(query_counts)])

        tokens[:decodes] = self.last_tokens[request_indices[:decodes]]
        self._update_block_tables(request_indices[:decodes], positions[:decodes], slots[:decodes])
        block_tables = self._block_tables[request_indices]
        sequences = Sequences(block_tables, lengths, query_starts, decodes, max(query_counts))

        sampled = len(plan.sampled)
        computed = max(sampled, 1)  # a kernel can't be launched on no rows
        sampled_rows = SampledRows(
            indices=query_starts[1 : computed + 1] - 1,
            sequences=Sequences(
                block_tables[:computed],
                lengths[:computed],
                self._one_query_each[: computed + 1],
                decodes=computed,
            ),
        )
        batch = Batch(tokens, positions, slots, sequences, sampled_rows)
        logits = self.model.forward(self.ops, batch, self.caches)
        return _Logits(logits[:sampled], request_indices[:sampled], lengths[:sampled] - 1)

    def _update_block_tables(self, request_indices: Tensor, positions: Tensor, slots: Tensor) -> None:
        """A decode may have begun a new page. Its slot says which, so no table has to be uploaded."""
        self._block_tables[request_indices, positions // PAGE_SIZE] = slots // PAGE_SIZE

    def _mask_and_sample(self, size: int) -> None:
        request_indices, positions, _ = self.rows[:size].T.contiguous()
        self.ops.mask_logits(self.logits[:size], self.sampler.masks[:size])
        self._sample(_Logits(self.logits[:size], request_indices, positions))

    def _sample(self, logits: _Logits) -> None:
        if len(logits.values):
            tokens = self.ops.sample(*logits, self.sampler.state)
            self.sampler.tokens[: len(tokens)] = tokens
            self.last_tokens[logits.request_indices] = tokens
