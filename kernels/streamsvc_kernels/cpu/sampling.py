"""Sampling in Numba, with no sort. It works in *depths*: a token's distance below the best logit."""

import numpy as np

from streamsvc_kernels import ops
from streamsvc_kernels.cpu.numbers import Array, exp, from_bits, largest, serial, widen

_INFINITY_BITS = 0x7F800000


@serial
def _mix(x: int) -> int:
    x &= 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return x ^ (x >> 16)


@serial
def _adjust(scores: Array, settings: Array, counts: Array, bias: Array) -> None:
    repetition = settings[ops.REPETITION_PENALTY]
    for i in range(len(scores)):
        if counts[i] > 0:
            scores[i] = scores[i] / repetition if scores[i] > 0 else scores[i] * repetition
        if counts[i] > 1:
            scores[i] -= settings[ops.FREQUENCY_PENALTY] * (counts[i] // 2) + settings[ops.PRESENCE_PENALTY]
        scores[i] += bias[i]


@serial
def _weight_within(depths: Array, weights: Array, limit: np.float32) -> np.float32:
    total = np.float32(0)
    for i in range(len(depths)):
        weight = weights[i]
        total += weight if depths[i] <= limit else np.float32(0)
    return total


@serial
def _depth_holding(depths: Array, weights: Array, target: float) -> np.float32:
    """The least depth within which the weights add up to `target`."""
    reach = np.float32(4)
    while reach < np.inf and _weight_within(depths, weights, reach) < target:
        reach *= np.float32(2)
    # Real distributions leave a handful of tokens within reach, which makes the search below cheap.
    near_depths, near_weights, count = np.empty_like(depths), np.empty_like(weights), 0
    for i in range(len(depths)):
        if depths[i] <= reach:
            near_depths[count], near_weights[count] = depths[i], weights[i]
            count += 1
    low, high = 0, _INFINITY_BITS  # the bits of positive floats are ordered as the floats are
    while low < high:
        middle = (low + high) // 2
        if _weight_within(near_depths[:count], near_weights[:count], from_bits(middle)) >= target:
            high = middle
        else:
            low = middle + 1
    return np.float32(min(reach, from_bits(low)))


@serial
def _draw(scores: Array, best: int, settings: Array, key: int) -> int:
    depths, weights, top = np.empty_like(scores), np.empty_like(scores), scores[best]
    for i in range(len(scores)):
        depths[i] = (top - scores[i]) / settings[ops.TEMPERATURE]
        weights[i] = exp(-depths[i])

    limit = np.float32(np.inf)
    if 0 < settings[ops.TOP_K] < len(scores):
        limit = _depth_holding(depths, np.ones_like(depths), settings[ops.TOP_K])
    if settings[ops.TOP_P] < 1:
        target = settings[ops.TOP_P] * _weight_within(depths, weights, limit)
        limit = min(limit, _depth_holding(depths, weights, target))
    limit = min(limit, -np.log(settings[ops.MIN_P]))

    # The largest Gumbel noise less depth wins, which is the least exponential variate over weight.
    least = np.inf
    for i in range(len(scores)):
        if depths[i] <= limit:
            uniform = ((_mix(_mix(i + 0x9E3779B9) ^ key) >> 9) + 0.5) / 2**23
            if 1 - uniform < least * weights[i]:  # a bound on the logarithm that spares nearly all of them
                arrival = -np.log(uniform) / weights[i]
                if arrival < least:
                    least, best = arrival, i
    return best


@serial
def sample(
    logits: Array, seat: int, position: int, settings: Array, seeds: Array, counts: Array, bias: Array
) -> int:
    """One row's token."""
    scores = np.empty(len(logits), np.float32)
    for i in range(len(logits)):
        scores[i] = widen(logits[i])
    if settings[seat, ops.ADJUSTED]:
        _adjust(scores, settings[seat], counts[seat], bias[seat])
    top, token = largest(scores), len(scores) - 1
    for i in range(len(scores)):
        token = min(token, i if scores[i] == top else len(scores))
    if settings[seat, ops.TEMPERATURE] > 0:
        seed = seeds[seat]
        token = _draw(scores, token, settings[seat], _mix(_mix(_mix(seed) + (seed >> 32)) + position))
    counts[seat, token] += 2
    return token
