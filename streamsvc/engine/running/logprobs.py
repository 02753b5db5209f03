"""Logprobs are the model's own: they are taken before masks, penalties and temperature."""

from collections.abc import Callable

import torch
from torch import Tensor

from streamsvc.backends.interface import Scored
from streamsvc.engine.running.transfer import download, upload

_LEAST = -9999.0  # JSON has no infinity


class StepLogprobs:
    """`top_counts` has the number of likeliest tokens to report, by row of `logits`."""

    def __init__(self, logits: Tensor, top_counts: dict[int, int]) -> None:
        self._top_counts = top_counts
        self._rows = upload(list(top_counts), device=logits.device)
        self._logprobs = logits[self._rows].float().log_softmax(-1).nan_to_num_(_LEAST, neginf=_LEAST)

    def of(self, tokens: Tensor) -> Callable[[], dict[int, Scored]]:
        """Given each row's sampled token. Calling the result waits for the device."""
        most = min(max(self._top_counts.values()), self._logprobs.shape[1])
        ids = torch.cat([tokens[self._rows, None], self._logprobs.topk(most).indices], dim=1)
        read_ids = download(ids)
        read_values = download(self._logprobs.gather(1, ids))

        def read() -> dict[int, Scored]:
            rows = zip(self._top_counts.items(), read_ids(), read_values(), strict=True)
            return {
                row: list(zip(ids, values, strict=True))[: 1 + count] for (row, count), ids, values in rows
            }

        return read
