"""Launches a plan as one forward pass for each sequence, and one draw for them all.

It reads tokens from the sequences, so each step must be read before the next is launched. Pages only
count memory here: a cache hangs on its sequence, and goes when the scheduler takes the pages back.
"""

import torch

from streamsvc.engine.fallback.model import Model, Past
from streamsvc.engine.fallback.probe import Traits
from streamsvc.engine.running.sampler import Draw, Pending, Sampler
from streamsvc.engine.scheduling.scheduler import Plan
from streamsvc_kernels.ops import Ops


class GeneralRunner(Sampler):
    shares_pages = False

    def __init__(self, model: Model, traits: Traits, ops: Ops, pages: int, max_len: int, seats: int) -> None:
        super().__init__(seats, traits.vocab_size, model.device)
        self.model, self.traits, self.pages, self.max_len = model, traits, pages, max_len
        self._ops = ops

    def warm_up(self) -> None:
        """Compile the sampling kernels now, rather than under the first request."""
        logits, first = torch.zeros(1, self.vocab_size, device=self.model.device), self._upload([0])
        self._ops.sample(logits, first, first, self.sampling)
        self._ops.mask_logits(logits, self.masks[:1])

    def launch(self, plan: Plan) -> Pending:
        return self.launch_forward(plan)({})

    def launch_forward(self, plan: Plan) -> Draw:
        for sequence in plan.admitted:
            self._take_seat(sequence)
            sequence.past = Past()
        rows, places = [], []
        for sequence, _, end in plan.decodes + plan.chunks:
            if end == len(sequence.tokens):
                rows.append(self.model.advance(sequence.past, sequence.tokens, end))
                places.append((sequence.seat, end - 1))
            elif self.traits.chunked:  # otherwise the whole prompt runs with its last chunk
                self.model.advance(sequence.past, sequence.tokens, end)
        if not rows:
            return lambda _: Pending(list)
        logits, size = torch.stack(rows), len(rows)
        seats, positions = self._upload(places).T.contiguous()
        constrained = any(sequence.job.constraint for sequence in plan.sampled)

        def masked_draw() -> None:
            if constrained:
                self._ops.mask_logits(logits, self.masks[:size])
            self.tokens[:size] = self._ops.sample(logits, seats, positions, self.sampling)

        return self._second_half(plan, logits, size, masked_draw)
