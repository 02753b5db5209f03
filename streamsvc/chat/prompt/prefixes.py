"""Compares the starts of two prompts, as text or as ids."""

from bisect import bisect_left
from collections.abc import Sequence


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the longest common prefix of two strings, or of two lists."""

    def differ_up_to(index: int) -> bool:
        return a[: index + 1] != b[: index + 1]

    # Slices are compared in C, so a binary search over them is faster than a loop over the items.
    return bisect_left(range(min(len(a), len(b))), True, key=differ_up_to)
