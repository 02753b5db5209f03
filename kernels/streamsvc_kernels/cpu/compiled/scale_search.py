"""Quantises rows of floats, for `quantiser.py`.

The scale that just covers a group's range is seldom its best. So several near it are tried. Each gives the
weights their codes, and least squares then gives those codes their best scale and offset. Large weights
count for more in the error, since they matter more to a model's output.
"""

from typing import Any

import numpy as np

from streamsvc_kernels.cpu.calling import Task
from streamsvc_kernels.cpu.compiled.scalars import Array, inlined, jit, maximum, narrow, widen
from streamsvc_kernels.encoding import RUN, Encoding

# A trial maps a group's range onto this many steps more than the codes have. Extreme weights are clipped.
_EXTRA_STEPS = tuple(np.float32(tenths / 10) for tenths in range(-12, 13, 2))
_LARGEST_MULTIPLIER = np.float32(127)
_ZERO = np.float32(0)


def quantise(encoding: Encoding) -> Any:
    """The encoding must have integer levels, float16 scales, and either groups of 32 or blocks of 32."""
    assert (encoding.group or encoding.block) == RUN
    groups = encoding.block // RUN
    has_groups = encoding.group is not None
    has_offsets = encoding.offset_type is not None
    lowest = np.float32(-encoding.zero)
    highest = np.float32(2**encoding.bits - 1 - encoding.zero)

    @jit
    def kernel(
        task: Task,
        codes: Array,
        scales: Array,
        offsets: Array,
        group_scales: Array,
        group_offsets: Array,
        weights: Array,
        scratch: Array,
    ) -> None:
        """A task is one row. All four kinds of scale are written, whichever the encoding has."""
        row = task.number
        values = scratch[task.thread, 0]
        importance = scratch[task.thread, 1]
        best_scales = scratch[task.thread, 2, :groups]
        best_offsets = scratch[task.thread, 3, :groups]
        for block in range(scales.shape[1]):
            source = weights[row, block * groups * RUN :]
            for i in range(groups * RUN):
                values[i] = widen(source[i])
            for group in range(groups):
                fit = _search(values[group * RUN :], importance, lowest, highest, has_offsets)
                best_scales[group], best_offsets[group] = fit

            first = block * groups
            _round_scales(best_scales, scales[row, block:], group_scales[row, first:], has_groups)
            _round_scales(best_offsets, offsets[row, block:], group_offsets[row, first:], has_groups)
            for group in range(groups):
                inverse = _inverse(best_scales[group])
                offset = best_offsets[group]
                group_values = values[group * RUN :]
                group_codes = codes[row, (first + group) * RUN :]
                for i in range(RUN):
                    level = _nearest_level((group_values[i] - offset) * inverse, lowest, highest)
                    group_codes[i] = np.int32(level - lowest)

    return kernel


@inlined
def _search(
    values: Array, importance: Array, lowest: np.float32, highest: np.float32, has_offsets: bool
) -> tuple[np.float32, np.float32]:
    """The best scale and offset for the first 32 values. Below, a sum is weighted by importance."""
    top = np.float32(-np.inf)
    negated_bottom = np.float32(-np.inf)
    squares = _ZERO
    for i in range(RUN):
        top = maximum(top, values[i])
        negated_bottom = maximum(negated_bottom, -values[i])
        squares += values[i] * values[i]
    rms = np.sqrt(squares / np.float32(RUN))
    total = sum_of_values = _ZERO
    for i in range(RUN):
        importance[i] = rms + abs(values[i])
        total += importance[i]
        sum_of_values += importance[i] * values[i]

    if has_offsets:
        origin, span, steps = -negated_bottom, top + negated_bottom, highest
    else:  # there is one more negative level than positive ones, so the largest magnitude goes there
        origin, span, steps = _ZERO, -top if top > negated_bottom else negated_bottom, -lowest
    best_scale, best_offset, best_gain = span / steps, origin, _ZERO
    if span == 0:
        return best_scale, best_offset

    mean = sum_of_values / total if has_offsets else _ZERO
    for extra_steps in _EXTRA_STEPS:
        inverse = (steps + extra_steps) / span
        sum_of_levels = sum_of_squares = sum_of_products = _ZERO
        for i in range(RUN):
            level = _nearest_level((values[i] - origin) * inverse, lowest, highest)
            weighted = importance[i] * level
            sum_of_levels += weighted
            sum_of_squares += weighted * level
            sum_of_products += weighted * (values[i] - mean)
        mean_level = sum_of_levels / total if has_offsets else _ZERO
        scale = sum_of_products / (sum_of_squares - mean_level * sum_of_levels)
        gain = scale * sum_of_products  # the squared error is a constant less this
        if gain > best_gain:
            best_scale, best_offset, best_gain = scale, mean - scale * mean_level, gain
    return best_scale, best_offset


@inlined
def _round_scales(of_groups: Array, of_block: Array, multipliers: Array, has_groups: bool) -> None:
    """Write `of_block[0]` and the multipliers. `of_groups` becomes the values that those stand for."""
    if not has_groups:
        of_block[0] = narrow(of_groups[0], of_block)
        of_groups[0] = widen(of_block[0])
        return
    largest = _ZERO
    for value in of_groups:
        largest = max(largest, abs(value))
    of_block[0] = narrow(largest / _LARGEST_MULTIPLIER, of_block)
    unit = widen(of_block[0])
    for group in range(len(of_groups)):
        multiplier = _nearest_level(
            of_groups[group] * _inverse(unit), -_LARGEST_MULTIPLIER, _LARGEST_MULTIPLIER
        )
        multipliers[group] = np.int8(multiplier)
        of_groups[group] = unit * multiplier


@inlined
def _nearest_level(value: np.float32, lowest: np.float32, highest: np.float32) -> Any:
    return -maximum(-maximum(np.rint(value), lowest), -highest)


@inlined
def _inverse(value: np.float32) -> np.float32:
    return np.float32(1) / value if value else _ZERO
