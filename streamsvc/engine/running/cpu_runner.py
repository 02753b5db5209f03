"""The fast path's runner on a CPU. It records the model once, and then any step is one run of that graph.

A step's batch is written straight into the graph's input arrays, with no torch call on the way.
"""

import torch

from streamsvc.engine.loading.cache_size import Capacity
from streamsvc.engine.models.interface import Model
from streamsvc.engine.running.cpu_sampling import SamplingStages
from streamsvc.engine.running.interface import LaunchSampling, PendingTokens
from streamsvc.engine.running.sampler import Sampler
from streamsvc.engine.scheduling.scheduler import Plan
from streamsvc_kernels.constants import PAGE_SIZE
from streamsvc_kernels.cpu.graph import Buffer, RowCount
from streamsvc_kernels.cpu.kernel_cache import CompileListener
from streamsvc_kernels.cpu.recorder import Recorder
from streamsvc_kernels.ops import Batch, SampledRows, Sequences


class _StepInputs:
    """The arrays that describe a step, and the `Batch` through which the recorded model reads them."""

    def __init__(self, capacity: Capacity, max_tokens: int) -> None:
        max_running = capacity.max_running
        self.token_count = RowCount(max_tokens)
        self.sampled_count = RowCount(max_running)
        tokens, positions, slots = torch.zeros(3, max_tokens, dtype=torch.int32)
        lengths, query_starts, last_rows = torch.zeros(3, max_running + 1, dtype=torch.int32)
        block_tables = torch.empty(max_running, -(-capacity.max_len // PAGE_SIZE), dtype=torch.int32)

        sequence_count = RowCount(max_running)  # no stage goes by sequences, so this is never set
        sequences = Sequences(
            block_tables=Buffer.over(block_tables, sequence_count),
            lengths=Buffer.over(lengths, sequence_count),
            query_starts=Buffer.over(query_starts, sequence_count),
        )
        one_query_each = Buffer.over(torch.arange(max_running + 1, dtype=torch.int32), sequence_count)
        self.batch = Batch(
            tokens=Buffer.over(tokens, self.token_count),
            positions=Buffer.over(positions, self.token_count),
            slot_mapping=Buffer.over(slots, self.token_count),
            sequences=sequences,
            sampled=SampledRows(
                indices=Buffer.over(last_rows, self.sampled_count),
                sequences=sequences._replace(query_starts=one_query_each),
            ),
        )
        self._tokens = tokens.numpy()
        self._positions = positions.numpy()
        self._slots = slots.numpy()
        self._lengths = lengths.numpy()
        self._query_starts = query_starts.numpy()
        self._last_rows = last_rows.numpy()
        self._block_tables = block_tables.numpy()

    def fill(self, plan: Plan, last_tokens: list[int]) -> None:
        """`last_tokens` has the token that each request sampled last, by request index."""
        self.token_count.set(plan.token_count)
        self.sampled_count.set(len(plan.sampled))
        row = 0
        for index, (sequence, start, end) in enumerate(plan.spans):
            is_decode = index < len(plan.decodes)
            for position in range(start, end):
                token = last_tokens[sequence.request_index] if is_decode else sequence.tokens[position]
                self._tokens[row] = token
                self._positions[row] = position
                self._slots[row] = sequence.slot(position)
                row += 1
            self._block_tables[index, : len(sequence.pages)] = sequence.pages
            self._lengths[index] = end
            self._query_starts[index + 1] = row
            self._last_rows[index] = row - 1


class CpuRunner:
    shares_pages = True

    def __init__(self, model: Model, capacity: Capacity, max_tokens: int, listener: CompileListener) -> None:
        """`max_tokens` is the largest number of tokens that a step may have."""
        self.capacity = capacity
        self.vocab_size = model.vocab_size
        self._sampler = Sampler(capacity.max_running, model.vocab_size, model.device)
        self._inputs = _StepInputs(capacity, max_tokens)
        # The engine may plan a step before it has read the last one's tokens, so they are kept here too.
        self._last_tokens = [0] * capacity.max_running

        recorder = Recorder(model.dtype)
        caches = model.allocate_caches(capacity.pages + 1)  # attention reads a little past the last page
        logits = model.forward(recorder, self._inputs.batch, caches)
        self._sampling = SamplingStages(recorder, self._sampler, model.vocab_size)
        self.logits = logits.memory = self._sampling.logits
        self._graph = recorder.build(listener)
        self._sampled_tokens = self._sampler.tokens.numpy()

    def launch(self, plan: Plan) -> PendingTokens:
        self._prepare(plan)
        return PendingTokens(self._run_and_sample(plan, masked=False).copy)

    def launch_forward(self, plan: Plan) -> LaunchSampling:
        self._prepare(plan)
        self._sampling.masked_rows.set(0)
        self._sampling.sampled_rows.set(0)
        self._graph.run()

        def mask_and_sample() -> None:
            self._inputs.token_count.set(0)  # a stage with no rows is skipped
            self._inputs.sampled_count.set(0)
            self._run_and_sample(plan, masked=True)

        return self._sampler.prepare_sampling(plan, self.logits, len(plan.sampled), mask_and_sample)

    def _prepare(self, plan: Plan) -> None:
        for sequence in plan.admitted:
            self._sampler.admit(sequence)
        self._inputs.fill(plan, self._last_tokens)
        self._sampling.describe_rows(plan.sampled_spans)

    def _run_and_sample(self, plan: Plan, *, masked: bool) -> list[int]:
        rows = len(plan.sampled)
        self._sampling.masked_rows.set(rows if masked else 0)
        self._sampling.sampled_rows.set(rows)
        self._graph.run()
        tokens: list[int] = self._sampled_tokens[:rows].tolist()
        for sequence, token in zip(plan.sampled, tokens, strict=True):
            self._last_tokens[sequence.request_index] = token
        return tokens
