"""Grammar masks, and sampling with no sort. A task is one row of logits.

Sampling works in *depths*: how far a token's logit is below the best, divided by the temperature. Top-k,
top-p and min-p each come down to a greatest depth.
"""

import numpy as np

from streamsvc_kernels import constants
from streamsvc_kernels.cpu.calling import Task
from streamsvc_kernels.cpu.compiled.scalars import Array, exp, float_from_bits, inlined, jit, largest

_INFINITY_BITS = 0x7F800000


@jit
def mask_logits(task: Task, logits: Array, masks: Array, vocab_size: int) -> None:
    row = logits[task.number]
    mask = masks[task.number]
    for token in range(vocab_size):
        if not (mask[token >> 5] >> (token & 31)) & 1:
            row[token] = -np.inf


@jit
def sample(
    task: Task,
    tokens: Array,
    logits: Array,
    request_indices: Array,
    positions: Array,
    settings: Array,
    seeds: Array,
    counts: Array,
    bias: Array,
    scratch: Array,  # [threads, 4, V]
) -> None:
    request = request_indices[task.number]
    scores = logits[task.number, : counts.shape[1]]
    if settings[request, constants.ADJUSTED]:
        _apply_penalties_and_bias(scores, settings[request], counts[request], bias[request])
    token = _first_largest(scores)
    if settings[request, constants.TEMPERATURE] > 0:
        seed = seeds[request]
        noise_key = _mix(_mix(_mix(seed) + (seed >> 32)) + positions[task.number])
        token = _draw(scores, token, settings[request], noise_key, scratch[task.thread])
    counts[request, token] += 2
    tokens[task.number, 0] = token


@inlined
def _mix(x: int) -> int:
    """MurmurHash3's 32-bit finaliser, as in the reference."""
    x &= 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return x ^ (x >> 16)


@inlined
def _apply_penalties_and_bias(scores: Array, settings: Array, counts: Array, bias: Array) -> None:
    repetition = settings[constants.REPETITION_PENALTY]
    frequency = settings[constants.FREQUENCY_PENALTY]
    presence = settings[constants.PRESENCE_PENALTY]
    for i in range(len(scores)):
        if counts[i] > 0:
            scores[i] = scores[i] / repetition if scores[i] > 0 else scores[i] * repetition
        if counts[i] > 1:
            scores[i] -= frequency * (counts[i] // 2) + presence
        scores[i] += bias[i]


@inlined
def _first_largest(scores: Array) -> int:
    """`argmax`, as two loops that vectorise. It is a valid index even if the scores are NaN."""
    top = largest(scores)
    first = len(scores) - 1
    for i in range(len(scores)):
        first = min(first, i if scores[i] == top else len(scores))
    return first


@inlined
def _draw(scores: Array, best: int, settings: Array, noise_key: int, scratch: Array) -> int:
    depths = scratch[0]
    weights = scratch[1]
    top = scores[best]
    temperature = settings[constants.TEMPERATURE]
    for i in range(len(scores)):
        depths[i] = (top - scores[i]) / temperature

    limit = np.float32(np.inf)
    if 0 < settings[constants.TOP_K] < len(scores):
        weights[:] = 1
        limit = _depth_holding(depths, weights, settings[constants.TOP_K], scratch[2], scratch[3])
    for i in range(len(scores)):
        weights[i] = exp(-depths[i])
    if settings[constants.TOP_P] < 1:
        target = settings[constants.TOP_P] * _weight_within(depths, weights, limit)
        limit = min(limit, _depth_holding(depths, weights, target, scratch[2], scratch[3]))
    limit = min(limit, -np.log(settings[constants.MIN_P]))

    # The reference takes the largest Gumbel noise less depth. That is the least exponential variate over
    # weight, which needs one logarithm for each token instead of two.
    least = np.inf
    for i in range(len(scores)):
        if depths[i] <= limit:
            uniform = ((_mix(_mix(i + 0x9E3779B9) ^ noise_key) >> 9) + 0.5) / 2**23
            if 1 - uniform < least * weights[i]:  # a bound on the logarithm that spares nearly all of them
                variate = -np.log(uniform) / weights[i]
                if variate < least:
                    least = variate
                    best = i
    return best


@jit
def _weight_within(depths: Array, weights: Array, limit: np.float32) -> np.float32:
    total = np.float32(0)
    for i in range(len(depths)):
        weight = weights[i]
        total += weight if depths[i] <= limit else np.float32(0)
    return total


@jit
def _depth_holding(
    depths: Array, weights: Array, target: float, near_depths: Array, near_weights: Array
) -> np.float32:
    """The least depth within which the weights add up to `target`. The last two arrays are scratch."""
    reach = np.float32(4)
    while reach < np.inf and _weight_within(depths, weights, reach) < target:
        reach *= np.float32(2)
    # Real distributions leave a handful of tokens within reach, which makes the search below cheap.
    count = 0
    for i in range(len(depths)):
        if depths[i] <= reach:
            near_depths[count] = depths[i]
            near_weights[count] = weights[i]
            count += 1
    # Bisect on the bits, which for positive floats are ordered as the floats are.
    low = 0
    high = _INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        if _weight_within(near_depths[:count], near_weights[:count], float_from_bits(middle)) >= target:
            high = middle
        else:
            low = middle + 1
    return np.float32(min(reach, float_from_bits(low)))
