"""Tells the front end how start-up is going. The front end logs it."""

import time
from collections.abc import Callable
from pathlib import Path

import torch

from streamsvc.backends.local.messages import Progress

Report = Callable[[Progress], None]

_BAR_WIDTH = 20
_SECONDS_BETWEEN_UPDATES = 0.5  # in a log file, each update is a line


def loading_label(device: torch.device, dtype: torch.dtype, quantize: str | None = None) -> str:
    weights = f"quantised to {quantize}" if quantize else str(dtype).removeprefix("torch.")
    return f"Loading weights ({device}, {weights})"


def _bar(share: float) -> str:
    return f"[{'#' * int(share * _BAR_WIDTH):{_BAR_WIDTH}}]"


class LoadingBar:
    def __init__(self, report: Report, label: str, total_bytes: int) -> None:
        self._report = report
        self._label = label
        self._total_bytes = total_bytes
        self._next_update = 0.0
        self._shown = ""

    def update(self, done_bytes: int) -> None:
        done_bytes = min(done_bytes, self._total_bytes)  # the total may be an estimate
        bar = _bar(done_bytes / self._total_bytes)
        if bar != self._shown and time.monotonic() >= self._next_update:
            self._shown = bar
            self._next_update = time.monotonic() + _SECONDS_BETWEEN_UPDATES
            self._show(done_bytes, unfinished=True)

    def finish(self) -> None:
        self._show(self._total_bytes, unfinished=False)

    def _show(self, done_bytes: int, *, unfinished: bool) -> None:
        amount = f"{done_bytes / 1e9:.2f} of {self._total_bytes / 1e9:.2f} GB"
        text = f"{self._label} {_bar(done_bytes / self._total_bytes)} {amount}"
        self._report(Progress(text, unfinished=unfinished))


class CompileProgress:
    """The `CompileListener` of the CPU's kernel cache."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def compiled(self, done: int, total: int) -> None:
        text = f"Compiling kernels for this processor {_bar(done / total)} {done} of {total}"
        self._report(Progress(text, unfinished=done < total))

    def damaged(self, files: list[Path]) -> None:
        text = f"The kernel cache in {files[0].parent} is damaged, so its bad files are compiled again."
        self._report(Progress(text, warning=True))

    def not_cached(self, error: OSError) -> None:
        text = f"The kernels can't be cached, so every start will compile them: {error}"
        self._report(Progress(text, warning=True))
