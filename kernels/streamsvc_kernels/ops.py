"""The contract of the three implementations, and the tensors that they are handed.

Shapes use T tokens, B sequences, H query heads, G key-value heads, D head size and V vocabulary size.
One layer's keys (or values) are `[pages, G, PAGE_SIZE, D]`. A token's *slot* is
`page * PAGE_SIZE + offset`. Slots that were never written may hold anything, NaN included, and the
entries of a block table past a sequence's last page may name any page. Index tensors are int32.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

PAGE_SIZE = 16

# The columns of `SamplingState.settings`.
TEMPERATURE = 0  # 0 is greedy
TOP_K = 1  # 0 keeps all
TOP_P = 2
MIN_P = 3
PRESENCE_PENALTY = 4
FREQUENCY_PENALTY = 5
REPETITION_PENALTY = 6
ADJUSTED = 7  # 0 where a seat has no penalty and no bias: its `counts` and `bias` are then not read
SETTINGS = 8


class SamplingState(NamedTuple):
    """What sampling knows of each running request. A request keeps one row, its *seat*, while it runs."""

    settings: Tensor  # [seats, SETTINGS] float32
    seeds: Tensor  # [seats] int64
    counts: Tensor  # [seats, V] int32: twice the times generated, plus one if in the prompt
    bias: Tensor  # [seats, V] float32


class Linear(NamedTuple):
    weight: Tensor  # [..., out, in]
    bias: Tensor | None  # [..., out]


class Layers(NamedTuple):
    """The weights of all decoder layers, stacked along a first dimension."""

    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # [layers, 2, D]: the queries' weight, then the keys'
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Ops(Protocol):
    PACKED: bool  # weights, and each page of keys, are in the layout of `panels`

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the RMS norm of the sum."""

    def rope_and_store(
        self,
        qkv: Tensor,
        qk_norm: Tensor | None,
        eps: float,
        rotations: Tensor,
        positions: Tensor,
        slot_mapping: Tensor,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor:
        """Normalise and rotate queries and keys, store keys and values, and return the queries.

        `qkv` is `[T, (H + 2G) * D]` and the result `[T, H, D]`. `rotations` is `[max positions, D]`
        float32: D/2 cosines, then D/2 sines.
        """

    def decode_attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        block_tables: Tensor,
        lengths: Tensor,
        window: int,
        out: Tensor,
    ) -> None:
        """Attend with one query a sequence, `[B, H, D]`, to the last `window` of its `lengths` tokens."""

    def prefill_attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        block_tables: Tensor,
        lengths: Tensor,
        query_starts: Tensor,
        max_query_len: int,
        window: int,
        out: Tensor,
    ) -> None:
        """Attend causally. Rows `query_starts[b]:query_starts[b + 1]` of `q` are sequence b's last tokens.

        Each sees `window` tokens at most, itself included. Their own keys are already stored.
        """

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """`silu(gate) * up` of the two halves of `[T, 2 * inner]`."""

    def mask_logits(self, logits: Tensor, masks: Tensor) -> None:
        """Set to -inf each of `[B, V]` whose bit is clear in `[B, ceil(V / 32)]`, the lowest bit first."""

    def sample(self, logits: Tensor, seats: Tensor, positions: Tensor, state: SamplingState) -> Tensor:
        """Draw one int32 token for each row of `[B, V]`, and add it to `state.counts`.

        The order is penalties, bias, temperature, top-k, top-p, min-p. Equal logits are kept or cut
        together. The noise depends on seed, position and token alone. `logits` may be overwritten.
        """
