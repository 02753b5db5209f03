"""Launches a plan as one forward pass for each sequence, and samples for all of them together.

It reads tokens from the sequences, so each step must be read before the next is launched. Pages only
count memory here: a cache hangs on its sequence, and goes when the scheduler takes the pages back.
"""

from functools import partial

import torch
from torch import Tensor

from streamsvc.engine.fallback.model import SequenceCache, TransformersModel
from streamsvc.engine.fallback.probe import Traits
from streamsvc.engine.loading.cache_size import Capacity
from streamsvc.engine.running.cpu_sampling import SamplingStages
from streamsvc.engine.running.interface import LaunchSampling, PendingTokens
from streamsvc.engine.running.sampler import Sampler
from streamsvc.engine.running.transfer import upload
from streamsvc.engine.scheduling.scheduler import Plan, Span
from streamsvc_kernels import reference
from streamsvc_kernels.cpu.kernel_cache import CompileListener
from streamsvc_kernels.cpu.recorder import Recorder


class FallbackRunner:
    shares_pages = False

    def __init__(
        self, model: TransformersModel, traits: Traits, capacity: Capacity, listener: CompileListener
    ) -> None:
        self.model = model
        self.traits = traits
        self.capacity = capacity
        self.vocab_size = traits.vocab_size
        self._sampler = Sampler(capacity.max_running, traits.vocab_size, model.device)
        # The reference sorts the vocabulary, which is little beside an eager pass on CUDA, but not on a CPU.
        self._sample = self._sample_with_reference
        if model.device.type == "cpu":
            recorder = Recorder(torch.float32)
            self._stages = SamplingStages(recorder, self._sampler, traits.vocab_size)
            self._graph = recorder.build(listener)
            self._sample = self._sample_with_cpu_kernels

    def launch(self, plan: Plan) -> PendingTokens:
        return self.launch_forward(plan)({})

    def launch_forward(self, plan: Plan) -> LaunchSampling:
        for sequence in plan.admitted:
            self._sampler.admit(sequence)
            sequence.runner_state = SequenceCache()
        rows = []
        for sequence, _, end in plan.spans:
            if end == len(sequence.tokens):
                rows.append(self.model.advance(sequence.runner_state, sequence.tokens, end))
            elif self.traits.chunked:  # otherwise the whole prompt runs with its last chunk
                self.model.advance(sequence.runner_state, sequence.tokens, end)
        if not rows:
            return lambda _masks: PendingTokens(list)
        logits = torch.stack(rows)
        masked = any(sequence.job.constraint for sequence in plan.sampled)
        sample = partial(self._sample, logits, plan.sampled_spans, masked)
        return self._sampler.second_half(plan, logits, len(logits), sample)

    def _sample_with_reference(self, logits: Tensor, spans: list[Span], masked: bool) -> None:
        owners = [(span.sequence.request_index, span.end - 1) for span in spans]
        request_indices, positions = upload(owners, device=logits.device).T
        if masked:
            reference.mask_logits(logits, self._sampler.masks[: len(logits)])
        tokens = reference.sample(logits, request_indices, positions, self._sampler.state)
        self._sampler.tokens[: len(tokens)] = tokens

    def _sample_with_cpu_kernels(self, logits: Tensor, spans: list[Span], masked: bool) -> None:
        self._stages.logits[: len(logits)] = logits
        self._stages.describe_rows(spans)
        self._stages.masked_rows.set(len(logits) if masked else 0)
        self._stages.sampled_rows.set(len(logits))
        self._graph.run()
