"""Sizes prompt chunks by the clock, on a device so slow that a whole budget would stall running streams."""

_STEP_SECONDS = 0.12  # a step that runs twice as slowly as the last still pauses for under a quarter second
FEWEST_TOKENS = 16  # of prompts. Below this, a step's time is that of reading the weights.
_TILE = 8  # the CPU's kernels take tokens in eights


class Pacer:
    def __init__(self) -> None:
        self.tokens = FEWEST_TOKENS  # the budget of a step that decodes

    def observe(self, tokens: int, seconds: float) -> None:
        """Given a step's tokens, its decodes included. A short step says little about a longer one."""
        fitting = max(round(tokens * _STEP_SECONDS / seconds / _TILE) * _TILE, FEWEST_TOKENS)
        self.tokens = fitting if seconds > _STEP_SECONDS else max(self.tokens, fitting)
