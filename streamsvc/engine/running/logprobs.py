"""Logprobs are the model's own: they are taken before masks, penalties and temperature."""

from collections.abc import Callable

import torch
from torch import Tensor

from streamsvc.backends.interface import Scored
from streamsvc.engine.running.transfer import download, upload

_LEAST = -9999.0  # JSON has no infinity


class Logprobs:
    """`wanted` has the number of likeliest tokens to report, by row of `logits`."""

    def __init__(self, logits: Tensor, wanted: dict[int, int]) -> None:
        self._wanted, self._rows = wanted, upload(list(wanted), device=logits.device)
        self._logprobs = logits[self._rows].float().log_softmax(-1).nan_to_num_(_LEAST, neginf=_LEAST)

    def of(self, tokens: Tensor) -> Callable[[], dict[int, Scored]]:
        """Given each row's token. Calling the result waits for the device."""
        likeliest = self._logprobs.topk(min(max(self._wanted.values()), self._logprobs.shape[1])).indices
        ids = torch.cat([tokens[self._rows, None], likeliest], dim=1)
        read_ids, read_values = download(ids), download(self._logprobs.gather(1, ids))
        return lambda: {
            row: list(zip(ids, values, strict=True))[: 1 + count]
            for (row, count), ids, values in zip(self._wanted.items(), read_ids(), read_values(), strict=True)
        }
