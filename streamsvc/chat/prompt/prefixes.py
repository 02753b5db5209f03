from bisect import bisect_left
from collections.abc import Sequence


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """That of the prefix which two texts, or two lists, have in common."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda last: a[: last + 1] != b[: last + 1])
