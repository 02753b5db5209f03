"""Sampling without a sort.

A token's *depth* is `(top logit - its logit) / temperature`. The draw is the kept token with the
greatest *lead*, its Gumbel noise less its depth, and each filter keeps the tokens down to some depth.
Depths are never negative, so their bits order as integers do, which bounds a bisection at 31 steps.

`survey_kernel` spreads a row over many programs and sums up each tile of TILE tokens. `choose_kernel`
then runs one program a row:

- With no filter, it takes the best of the tiles' winners.
- Top-k: k tiles reach as high as the k-th best peak, so no tile with a lower peak holds a kept token.
  Only those k tiles or so are read again, to bisect for the k-th depth and to draw.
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
SURVEY_TILES = tl.constexpr(16)  # the tiles of one surveying program
PASS_TILES = tl.constexpr(32)  # the tiles that the choosing program reads at a time
# A redraw leaves a uniformly random share of the candidates' mass. Even the narrowest nucleus of a flat
# row takes about ln V of them, and takes this many with a probability under 1e-20.
MAX_REDRAWS = tl.constexpr(64)

INF = tl.constexpr(float("inf"))
INF_BITS = tl.constexpr(0x7F800000)
HUGE = tl.constexpr(1e30)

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
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _noise_key(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    return _mix(_mix(_mix(seed) + (seed >> 32).to(tl.uint32)) + position.to(tl.uint32))


@triton.jit
def _noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """`reference.gumbel_noise`."""
    bits = _mix(_mix(tokens.to(tl.uint32) + 0x9E3779B9) ^ key) >> 9
    return -tl.log(-tl.log((bits.to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _settings(setting: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Whether a request samples, its inverse temperature, and its filters, which are off if it is greedy."""
    temperature = tl.load(setting + TEMPERATURE)
    top_k, top_p, min_p = tl.load(setting + TOP_K), tl.load(setting + TOP_P), tl.load(setting + MIN_P)
    random = temperature > 0
    # Finite and above zero, so that no depth is 0 * inf.
    coldness = tl.where(random, 1 / tl.minimum(tl.maximum(temperature, 1 / HUGE), HUGE), 1.0)
    top_k = tl.where(random & (top_k >= 1) & (top_k < V), top_k, 0.0).to(tl.int32)
    return random, coldness, top_k, tl.where(random, top_p, 1.0), tl.where(random, min_p, 0.0)


@triton.jit
def _depth(logits: tl.tensor, top: tl.tensor, coldness: tl.tensor) -> tl.tensor:
    """In [+0, inf] and never NaN, even where `top` is -inf."""
    return tl.abs(tl.maximum(top, -HUGE) - logits) * coldness


@triton.jit
def _bits(depth: tl.tensor) -> tl.tensor:
    return depth.to(tl.int32, bitcast=True)


@triton.jit
def _from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _penalise(logits: tl.tensor, counts: tl.tensor, setting: tl.tensor) -> tl.tensor:
    repetition = tl.load(setting + REPETITION_PENALTY)
    damped = tl.where(logits > 0, logits / repetition, logits * repetition)
    penalty = tl.load(setting + FREQUENCY_PENALTY) * (counts >> 1).to(tl.float32)
    penalty += tl.where(counts > 1, tl.load(setting + PRESENCE_PENALTY), 0.0)
    return tl.where(counts > 0, damped, logits) - penalty


@triton.jit(do_not_specialize_on_alignment=["request_indices", "positions"])
def survey_kernel(
    logits: tl.tensor,
    request_indices: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    seeds: tl.tensor,
    counts: tl.tensor,
    bias: tl.tensor,
    adjusted: tl.tensor,  # [B, TILES, TILE]: logits after penalties and bias, for rows with a filter
    peaks: tl.tensor,  # [B, TILES]: each tile's top logit. Its mass and lead take depths from there.
    masses: tl.tensor,
    leads: tl.tensor,
    winners: tl.tensor,
    V: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    tiles = tl.program_id(0) * SURVEY_TILES + tl.arange(0, SURVEY_TILES)
    tokens = tiles[:, None] * TILE + tl.arange(0, TILE)[None, :]
    x = tl.load(logits + row * V + tokens, tokens < V, -INF).to(tl.float32)
    request = tl.load(request_indices + row).to(tl.int64)
    setting = settings + request * SETTINGS
    random, coldness, top_k, top_p, min_p = _settings(setting, V)

    if tl.load(setting + ADJUSTED) != 0:
        x = _penalise(x, tl.load(counts + request * V + tokens, tokens < V, 0), setting)
        x += tl.load(bias + request * V + tokens, tokens < V, 0.0)
    # NaN counts as -inf from here on. So does the padding past V, which loses every tie to token 0.
    x = tl.where((x > -HUGE) & (tokens < V), tl.minimum(x, HUGE), -INF)
    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        tl.store(adjusted + row * TILES * TILE + tokens, x)

    summaries = row * TILES + tiles
    peak = tl.max(x, 1)
    depths = _depth(x, peak[:, None], coldness)
    lead = -depths
    # Noise is most of this kernel's work, and a top-k row draws later, from a few tiles.
    if random & (top_k == 0):
        lead += _noise(_noise_key(tl.load(seeds + request), tl.load(positions + row)), tokens)
        tl.store(masses + summaries, tl.sum(tl.exp(-depths), 1))
    best, winner = tl.max(lead, 1, return_indices=True)
    tl.store(peaks + summaries, peak)
    tl.store(leads + summaries, best)
    tl.store(winners + summaries, tiles * TILE + winner)


@triton.jit
def _bound_kth(depths: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The k-th least of `depths`, rounded up by under 1%, or inf if there are fewer."""
    bits = tl.zeros_like(k)
    for step in range(15):
        trial = bits | (0x40000000 >> step)
        bits = tl.where(tl.sum((_bits(depths) < trial).to(tl.int32)) < k, trial, bits)
    return _from_bits(tl.minimum(bits | 0xFFFF, INF_BITS))


@triton.jit
def _list_tiles(tile_list: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Write the indices at which `wanted` is true to `tile_list`, and return how many there are."""
    ones = wanted.to(tl.int32)
    tl.store(tile_list + tl.cumsum(ones, 0) - 1, tl.arange(0, wanted.shape[0]), wanted)
    tl.debug_barrier()  # threads go on to read entries that other threads wrote
    return tl.sum(ones)


class Shortlist(NamedTuple):
    """The tiles of a row that may hold a kept token: all that the passes below read."""

    logits: tl.tensor  # points to the whole row, adjusted
    tiles: tl.tensor  # points to `length` tile indices
    length: tl.tensor
    top: tl.tensor
    coldness: tl.tensor


@triton.jit
def _read(shortlist: Shortlist, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The `[PASS_TILES, TILE]` tokens of the listed tiles from `first` on, and their depths."""
    entries = first + tl.arange(0, PASS_TILES)[:, None]
    listed = entries < shortlist.length
    tokens = tl.load(shortlist.tiles + entries, listed, 0) * TILE + tl.arange(0, TILE)[None, :]
    return tokens, _depth(tl.load(shortlist.logits + tokens, listed, -INF), shortlist.top, shortlist.coldness)


@triton.jit
def _kth_depth(shortlist: Shortlist, k: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """Bisect `[0, bound]`. Each end snaps to a depth that occurs, so k = 20 takes about six steps."""
    low, high = tl.zeros_like(k), _bits(bound)
    while low < high:
        middle = low + (high - low) // 2
        count, last_within, first_beyond = tl.zeros_like(k), low, high
        for first in range(0, shortlist.length, PASS_TILES):
            bits = _bits(_read(shortlist, first)[1])
            within = bits <= middle
            count += tl.sum(within.to(tl.int32))
            last_within = tl.maximum(last_within, tl.max(tl.where(within, bits, 0)))
            first_beyond = tl.minimum(first_beyond, tl.min(tl.where(within, INF_BITS, bits)))
        high = tl.where(count >= k, last_within, high)
        low = tl.where(count > k, low, tl.where(count == k, high, first_beyond))
    return _from_bits(high)


@triton.jit
def _mass(shortlist: Shortlist, limit: tl.tensor) -> tl.tensor:
    """The unnormalised probability of the tokens no deeper than `limit`."""
    mass = tl.zeros_like(limit)
    for first in range(0, shortlist.length, PASS_TILES):
        depths = _read(shortlist, first)[1]
        mass += tl.sum(tl.where(depths <= limit, tl.exp(-depths), 0.0))
    return mass


@triton.jit
def _draw(shortlist: Shortlist, limit: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The token with the greatest lead of those no deeper than `limit`, or 0 if there is none."""
    best, winner = tl.full([], -INF, tl.float32), tl.full([], 0, tl.int32)
    for first in range(0, shortlist.length, PASS_TILES):
        tokens, depths = _read(shortlist, first)
        leads = tl.where(depths <= limit, _noise(key, tokens) - depths, -INF)
        lead = tl.max(leads)
        winner = tl.where(lead > best, tl.max(tl.where(leads == lead, tokens, 0)), winner)
        best = tl.maximum(best, lead)
    return winner


@triton.jit
def _redraw_into_nucleus(
    shortlist: Shortlist, token: tl.tensor, nucleus_mass: tl.tensor, key: tl.tensor
) -> tl.tensor:
    redraws_left = tl.full([], MAX_REDRAWS, tl.int32)
    while redraws_left > 0:
        redraws_left -= 1
        depth = _depth(tl.load(shortlist.logits + token), shortlist.top, shortlist.coldness)
        above = _from_bits(tl.maximum(_bits(depth) - 1, 0))
        if (depth > 0) & (_mass(shortlist, above) >= nucleus_mass):
            token = _draw(shortlist, above, key)
        else:
            redraws_left = tl.zeros_like(redraws_left)
    return token


@triton.jit(do_not_specialize_on_alignment=["request_indices", "positions"])
def choose_kernel(
    request_indices: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    seeds: tl.tensor,
    counts: tl.tensor,
    adjusted: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    leads: tl.tensor,
    winners: tl.tensor,
    tile_lists: tl.tensor,  # [B, TILES] scratch
    out: tl.tensor,
    V: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    request = tl.load(request_indices + row).to(tl.int64)
    _, coldness, top_k, top_p, min_p = _settings(settings + request * SETTINGS, V)

    tiles = tl.arange(0, BLOCK_TILES)
    peak = tl.load(peaks + row * TILES + tiles, tiles < TILES, -INF)
    lead = tl.load(leads + row * TILES + tiles, tiles < TILES, -INF)
    top = tl.max(peak)
    peak_depths = _depth(peak, top, coldness)
    token = tl.load(winners + row * TILES + tl.argmax(lead - peak_depths, 0))

    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        adjusted += row * TILES * TILE
        key = _noise_key(tl.load(seeds + request), tl.load(positions + row))
        limit = tl.where(min_p > 0, -tl.log(min_p), INF)
        depth = _depth(tl.load(adjusted + token), top, coldness)
        # No pass looks deeper than `bound`: without top-k, redraws only ever climb from the first draw.
        bound = tl.minimum(depth, limit)
        if top_k > 0:
            bound = _bound_kth(peak_depths, top_k)
        tile_list = tile_lists + row * TILES
        listed = _list_tiles(tile_list, (peak_depths <= bound) & (peak_depths < INF))
        shortlist = Shortlist(adjusted, tile_list, listed, top, coldness)

        if top_k > 0:
            kth = _kth_depth(shortlist, top_k, bound)
            total = _mass(shortlist, kth)
            limit = tl.minimum(limit, kth)
        else:
            total = tl.sum(tl.load(masses + row * TILES + tiles, tiles < TILES, 0.0) * tl.exp(-peak_depths))
        if (top_k > 0) | (depth > limit):
            token = _draw(shortlist, limit, key)
        if top_p < 1:
            token = _redraw_into_nucleus(shortlist, token, top_p * total, key)

    tl.store(out + row, token)
    tl.atomic_add(counts + request * V + token, 2, sem="relaxed")  # padded rows share a request index


def sample(logits: Tensor, request_indices: Tensor, positions: Tensor, state: ops.SamplingState) -> Tensor:
    batch, vocab_size = logits.shape
    programs = triton.cdiv(vocab_size, SURVEY_TILES.value * TILE.value)
    tiles = programs * SURVEY_TILES.value
    adjusted = logits.new_empty(batch, tiles, TILE.value, dtype=torch.float32)
    peaks, masses, leads = logits.new_empty(3, batch, tiles, dtype=torch.float32)
    winners, tile_lists = logits.new_empty(2, batch, tiles, dtype=torch.int32)
    out = logits.new_empty(batch, dtype=torch.int32)

    requests = (request_indices, positions, state.settings, state.seeds, state.counts)
    survey = (adjusted, peaks, masses, leads, winners)
    survey_kernel[programs, batch](
        logits.contiguous(), *requests, state.bias, *survey, V=vocab_size, TILES=tiles
    )
    choose_kernel[(batch,)](
        *requests,
        *survey,
        tile_lists,
        out,
        V=vocab_size,
        TILES=tiles,
        BLOCK_TILES=triton.next_power_of_2(tiles),
        num_warps=8,
    )
    return out
