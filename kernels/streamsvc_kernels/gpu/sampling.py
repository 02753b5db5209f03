"""Sampling without a sort, by the Gumbel-max trick.

A token's *depth* is `(max logit - its logit) / temperature`, and its *score* is its Gumbel noise minus its
depth. Each filter (top-k, top-p, min-p) keeps the tokens down to some depth, and the sample is the kept token
with the best score. Depths are never negative, so their bits are ordered as integers are, and a bisection
over them takes at most 31 steps.

The logits are `[B, V]`, and each row is cut into tiles of TILE tokens. `reduce_tiles_kernel` has the grid
(block of tiles, row), and writes a few `[B, TILES]` statistics. `select_token_kernel` then has one program
for each row:

- With no filter, it takes the best of the tiles' best tokens.
- Top-k: at least k tokens are as high as the k-th highest tile maximum, so a tile with a lower maximum has no
  kept token. Only the k or so other tiles are read again, to bisect for the k-th depth and to draw.
- Top-p needs no threshold. A draw is kept if the mass above it is under p. If not, it is drawn again,
  with the same noise, from the tokens above it, which still include all the kept ones.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from streamsvc_kernels import constants, ops

TILE = tl.constexpr(128)
TILES_PER_PROGRAM = tl.constexpr(16)  # in `reduce_tiles_kernel`
TILES_PER_READ = tl.constexpr(32)  # in `select_token_kernel`

# Each redraw for top-p leaves a uniformly random share of the candidates' mass. Even the narrowest nucleus of
# a flat row takes about ln V redraws, and the probability that it takes this many is under 1e-20.
MAX_REDRAWS = tl.constexpr(64)

INF = tl.constexpr(float("inf"))
INF_BITS = tl.constexpr(0x7F800000)
MAX_FINITE = tl.constexpr(1e30)  # logits and temperatures are clamped to this

TEMPERATURE = tl.constexpr(constants.TEMPERATURE)
TOP_K = tl.constexpr(constants.TOP_K)
TOP_P = tl.constexpr(constants.TOP_P)
MIN_P = tl.constexpr(constants.MIN_P)
PRESENCE_PENALTY = tl.constexpr(constants.PRESENCE_PENALTY)
FREQUENCY_PENALTY = tl.constexpr(constants.FREQUENCY_PENALTY)
REPETITION_PENALTY = tl.constexpr(constants.REPETITION_PENALTY)
ADJUSTED = tl.constexpr(constants.ADJUSTED)
SETTINGS = tl.constexpr(constants.SETTINGS)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser, as in the reference."""
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _noise_key(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    return _mix(_mix(_mix(seed) + (seed >> 32).to(tl.uint32)) + position.to(tl.uint32))


@triton.jit
def _noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The same noise as `reference.gumbel_noise`."""
    bits = _mix(_mix(tokens.to(tl.uint32) + 0x9E3779B9) ^ key) >> 9
    return -tl.log(-tl.log((bits.to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _load_settings(request_settings: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Whether a request samples, its inverse temperature, and its filters, which are off if it is greedy."""
    temperature = tl.load(request_settings + TEMPERATURE)
    top_k = tl.load(request_settings + TOP_K)
    top_p = tl.load(request_settings + TOP_P)
    min_p = tl.load(request_settings + MIN_P)
    is_random = temperature > 0
    # The inverse must be finite and above zero, so that no depth is 0 * inf.
    clamped_temperature = tl.minimum(tl.maximum(temperature, 1 / MAX_FINITE), MAX_FINITE)
    inverse_temperature = tl.where(is_random, 1 / clamped_temperature, 1.0)
    top_k = tl.where(is_random & (top_k >= 1) & (top_k < V), top_k, 0.0).to(tl.int32)
    top_p = tl.where(is_random, top_p, 1.0)
    min_p = tl.where(is_random, min_p, 0.0)
    return is_random, inverse_temperature, top_k, top_p, min_p


@triton.jit
def _depth(logits: tl.tensor, max_logit: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """The result is in [+0, inf] and never NaN, even where `max_logit` is -inf."""
    return tl.abs(tl.maximum(max_logit, -MAX_FINITE) - logits) * inverse_temperature


@triton.jit
def _bits(depth: tl.tensor) -> tl.tensor:
    return depth.to(tl.int32, bitcast=True)


@triton.jit
def _from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _penalise(logits: tl.tensor, counts: tl.tensor, request_settings: tl.tensor) -> tl.tensor:
    """`ops.SamplingState` says how `counts` is encoded."""
    repetition = tl.load(request_settings + REPETITION_PENALTY)
    damped = tl.where(logits > 0, logits / repetition, logits * repetition)
    penalty = tl.load(request_settings + FREQUENCY_PENALTY) * (counts >> 1).to(tl.float32)
    penalty += tl.where(counts > 1, tl.load(request_settings + PRESENCE_PENALTY), 0.0)
    return tl.where(counts > 0, damped, logits) - penalty


@triton.jit(do_not_specialize_on_alignment=["request_indices", "positions"])
def reduce_tiles_kernel(
    logits: tl.tensor,
    request_indices: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    seeds: tl.tensor,
    counts: tl.tensor,
    bias: tl.tensor,
    adjusted: tl.tensor,  # [B, TILES, TILE]: logits after penalties and bias, for rows with a filter
    tile_maxes: tl.tensor,  # [B, TILES]: each tile's max logit. The next two measure depth from it.
    tile_masses: tl.tensor,  # [B, TILES]: the sum of its tokens' unnormalised probabilities
    tile_scores: tl.tensor,  # [B, TILES]: its best score
    tile_tokens: tl.tensor,  # [B, TILES]: the token that has that score
    V: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    tiles = tl.program_id(0) * TILES_PER_PROGRAM + tl.arange(0, TILES_PER_PROGRAM)
    tokens = tiles[:, None] * TILE + tl.arange(0, TILE)[None, :]
    x = tl.load(logits + row * V + tokens, tokens < V, -INF).to(tl.float32)
    request = tl.load(request_indices + row).to(tl.int64)
    request_settings = settings + request * SETTINGS
    is_random, inverse_temperature, top_k, top_p, min_p = _load_settings(request_settings, V)

    if tl.load(request_settings + ADJUSTED) != 0:
        x = _penalise(x, tl.load(counts + request * V + tokens, tokens < V, 0), request_settings)
        x += tl.load(bias + request * V + tokens, tokens < V, 0.0)
    # NaN counts as -inf from here on. So does the padding past V, which loses every tie to token 0.
    x = tl.where((x > -MAX_FINITE) & (tokens < V), tl.minimum(x, MAX_FINITE), -INF)
    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        tl.store(adjusted + row * TILES * TILE + tokens, x)

    tile_offsets = row * TILES + tiles
    tile_max = tl.max(x, 1)
    depths = _depth(x, tile_max[:, None], inverse_temperature)
    scores = -depths
    # Noise is most of this kernel's work. A top-k row skips it, since it draws later, from a few tiles.
    if is_random & (top_k == 0):
        scores += _noise(_noise_key(tl.load(seeds + request), tl.load(positions + row)), tokens)
        tl.store(tile_masses + tile_offsets, tl.sum(tl.exp(-depths), 1))
    best_score, best_index = tl.max(scores, 1, return_indices=True)
    tl.store(tile_maxes + tile_offsets, tile_max)
    tl.store(tile_scores + tile_offsets, best_score)
    tl.store(tile_tokens + tile_offsets, tiles * TILE + best_index)


@triton.jit
def _kth_smallest_bound(depths: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The k-th smallest depth, rounded up by under 1%, or inf if there are fewer than k."""
    bits = tl.zeros_like(k)
    for step in range(15):  # decide the 8 bits of the exponent, and the first 7 of the mantissa
        trial = bits | (0x40000000 >> step)
        count_below = tl.sum((_bits(depths) < trial).to(tl.int32))
        bits = tl.where(count_below < k, trial, bits)
    return _from_bits(tl.minimum(bits | 0xFFFF, INF_BITS))


@triton.jit
def _list_tiles(tile_list: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Write the indices at which `wanted` is true to `tile_list`, and return how many there are."""
    ones = wanted.to(tl.int32)
    tl.store(tile_list + tl.cumsum(ones, 0) - 1, tl.arange(0, wanted.shape[0]), wanted)
    tl.debug_barrier()  # threads go on to read entries that other threads wrote
    return tl.sum(ones)


class CandidateTiles(NamedTuple):
    """The tiles of a row that may have a kept token. The functions below read no others."""

    logits: tl.tensor  # points to the whole row, after penalties and bias
    tiles: tl.tensor  # points to `length` tile indices
    length: tl.tensor
    max_logit: tl.tensor
    inverse_temperature: tl.tensor


@triton.jit
def _read_tiles(candidates: CandidateTiles, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The `[TILES_PER_READ, TILE]` tokens of the listed tiles from `first` on, and their depths."""
    entries = first + tl.arange(0, TILES_PER_READ)[:, None]
    listed = entries < candidates.length
    tokens = tl.load(candidates.tiles + entries, listed, 0) * TILE + tl.arange(0, TILE)[None, :]
    logits = tl.load(candidates.logits + tokens, listed, -INF)
    return tokens, _depth(logits, candidates.max_logit, candidates.inverse_temperature)


@triton.jit
def _kth_depth(candidates: CandidateTiles, k: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """Find the k-th smallest depth, by bisecting `[0, bound]`.

    Each end of the interval moves to a depth that occurs, so k = 20 takes only about six steps.
    """
    low = tl.zeros_like(k)
    high = _bits(bound)
    while low < high:
        middle = low + (high - low) // 2
        count = tl.zeros_like(k)  # of the depths up to `middle`
        last_within = low  # the largest of those
        first_beyond = high  # the smallest of the others
        for first in range(0, candidates.length, TILES_PER_READ):
            _tokens, depths = _read_tiles(candidates, first)
            bits = _bits(depths)
            within = bits <= middle
            count += tl.sum(within.to(tl.int32))
            last_within = tl.maximum(last_within, tl.max(tl.where(within, bits, 0)))
            first_beyond = tl.minimum(first_beyond, tl.min(tl.where(within, INF_BITS, bits)))
        high = tl.where(count >= k, last_within, high)
        low = tl.where(count > k, low, tl.where(count == k, high, first_beyond))
    return _from_bits(high)


@triton.jit
def _mass(candidates: CandidateTiles, limit: tl.tensor) -> tl.tensor:
    """The unnormalised probability of the tokens no deeper than `limit`."""
    mass = tl.zeros_like(limit)
    for first in range(0, candidates.length, TILES_PER_READ):
        _tokens, depths = _read_tiles(candidates, first)
        mass += tl.sum(tl.where(depths <= limit, tl.exp(-depths), 0.0))
    return mass


@triton.jit
def _draw(candidates: CandidateTiles, limit: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The token with the best score of those no deeper than `limit`, or 0 if there is none."""
    best_score = tl.full([], -INF, tl.float32)
    best_token = tl.full([], 0, tl.int32)
    for first in range(0, candidates.length, TILES_PER_READ):
        tokens, depths = _read_tiles(candidates, first)
        scores = tl.where(depths <= limit, _noise(key, tokens) - depths, -INF)
        score = tl.max(scores)
        token = tl.max(tl.where(scores == score, tokens, 0))
        best_token = tl.where(score > best_score, token, best_token)
        best_score = tl.maximum(best_score, score)
    return best_token


@triton.jit
def _redraw_into_nucleus(
    candidates: CandidateTiles, token: tl.tensor, nucleus_mass: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Apply top-p: draw again from the tokens above `token`, until less than `nucleus_mass` is above it."""
    redraws_left = tl.full([], MAX_REDRAWS, tl.int32)
    while redraws_left > 0:
        redraws_left -= 1
        logit = tl.load(candidates.logits + token)
        depth = _depth(logit, candidates.max_logit, candidates.inverse_temperature)
        above = _from_bits(tl.maximum(_bits(depth) - 1, 0))  # the next smaller float
        if (depth > 0) & (_mass(candidates, above) >= nucleus_mass):
            token = _draw(candidates, above, key)
        else:
            redraws_left = tl.zeros_like(redraws_left)
    return token


@triton.jit(do_not_specialize_on_alignment=["request_indices", "positions"])
def select_token_kernel(
    request_indices: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    seeds: tl.tensor,
    counts: tl.tensor,
    adjusted: tl.tensor,
    tile_maxes: tl.tensor,
    tile_masses: tl.tensor,
    tile_scores: tl.tensor,
    tile_tokens: tl.tensor,
    tile_lists: tl.tensor,  # [B, TILES] scratch
    out: tl.tensor,
    V: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    request = tl.load(request_indices + row).to(tl.int64)
    _, inverse_temperature, top_k, top_p, min_p = _load_settings(settings + request * SETTINGS, V)

    tiles = tl.arange(0, BLOCK_TILES)
    tile_max = tl.load(tile_maxes + row * TILES + tiles, tiles < TILES, -INF)
    tile_score = tl.load(tile_scores + row * TILES + tiles, tiles < TILES, -INF)
    max_logit = tl.max(tile_max)
    tile_depths = _depth(tile_max, max_logit, inverse_temperature)
    best_tile = tl.argmax(tile_score - tile_depths, 0)
    token = tl.load(tile_tokens + row * TILES + best_tile)  # the sample, if there is no filter

    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        adjusted += row * TILES * TILE
        key = _noise_key(tl.load(seeds + request), tl.load(positions + row))
        limit = tl.where(min_p > 0, -tl.log(min_p), INF)  # the greatest depth that is kept
        depth = _depth(tl.load(adjusted + token), max_logit, inverse_temperature)
        # Nothing deeper than `bound` is needed. Without top-k, a redraw only goes above the first draw.
        bound = tl.minimum(depth, limit)
        if top_k > 0:
            bound = _kth_smallest_bound(tile_depths, top_k)
        tile_list = tile_lists + row * TILES
        tile_count = _list_tiles(tile_list, (tile_depths <= bound) & (tile_depths < INF))
        candidates = CandidateTiles(adjusted, tile_list, tile_count, max_logit, inverse_temperature)

        if top_k > 0:
            kth = _kth_depth(candidates, top_k, bound)
            total_mass = _mass(candidates, kth)
            limit = tl.minimum(limit, kth)
        else:
            tile_mass = tl.load(tile_masses + row * TILES + tiles, tiles < TILES, 0.0)
            total_mass = tl.sum(tile_mass * tl.exp(-tile_depths))
        if (top_k > 0) | (depth > limit):
            token = _draw(candidates, limit, key)
        if top_p < 1:
            token = _redraw_into_nucleus(candidates, token, top_p * total_mass, key)

    tl.store(out + row, token)
    # The addition is atomic because a batch's padding rows share one request index.
    tl.atomic_add(counts + request * V + token, 2, sem="relaxed")


def sample(logits: Tensor, request_indices: Tensor, positions: Tensor, state: ops.SamplingState) -> Tensor:
    batch, vocab_size = logits.shape
    programs = triton.cdiv(vocab_size, TILES_PER_PROGRAM.value * TILE.value)
    tiles = programs * TILES_PER_PROGRAM.value
    adjusted = logits.new_empty(batch, tiles, TILE.value, dtype=torch.float32)
    tile_maxes, tile_masses, tile_scores = logits.new_empty(3, batch, tiles, dtype=torch.float32)
    tile_tokens, tile_lists = logits.new_empty(2, batch, tiles, dtype=torch.int32)
    out = logits.new_empty(batch, dtype=torch.int32)

    request_arguments = (request_indices, positions, state.settings, state.seeds, state.counts)
    tile_arguments = (adjusted, tile_maxes, tile_masses, tile_scores, tile_tokens)
    reduce_tiles_kernel[programs, batch](
        logits.contiguous(), *request_arguments, state.bias, *tile_arguments, V=vocab_size, TILES=tiles
    )
    select_token_kernel[(batch,)](
        *request_arguments,
        *tile_arguments,
        tile_lists,
        out,
        V=vocab_size,
        TILES=tiles,
        BLOCK_TILES=triton.next_power_of_2(tiles),
        num_warps=8,
    )
    return out
