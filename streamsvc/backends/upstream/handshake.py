"""Finds out which kind of engine is at an address, and checks that its vocabulary is the same as ours.

`backend.py` calls this at start-up, and again whenever the engine comes back after a fault.
"""

from typing import Annotated

from msgspec import Meta, Struct

from streamsvc.backends.upstream import UpstreamKind
from streamsvc.backends.upstream.dialect import Dialect, ModelCard
from streamsvc.backends.upstream.errors import UpstreamError, upstream_failed
from streamsvc.backends.upstream.http_client import UpstreamClient
from streamsvc.backends.upstream.llamacpp import LlamaCppDialect
from streamsvc.backends.upstream.sglang import SglangDialect
from streamsvc.backends.upstream.vllm import VllmDialect
from streamsvc.protocol.constraint import TokenTable

_DIALECTS: dict[str, type[Dialect]] = {  # by `--upstream-kind`, which is also each engine's `owned_by`
    "vllm": VllmDialect,
    "sglang": SglangDialect,
    "llamacpp": LlamaCppDialect,
}
_SAMPLED_IDS = 2000  # about this many ordinary ids are compared, besides all control ids


class _ModelList(Struct):
    data: Annotated[list[ModelCard], Meta(min_length=1)]


async def handshake(
    client: UpstreamClient, kind: UpstreamKind, table: TokenTable
) -> tuple[Dialect, int | None]:
    """Return the engine's dialect, and the longest sequence that it takes, if it says."""
    models = await client.fetch("/v1/models", _ModelList)
    card = models.data[0]
    dialect_type = _DIALECTS.get(card.owned_by if kind == "auto" else kind)
    if dialect_type is None:
        raise upstream_failed(f"is of no known kind ({card.owned_by[:40]!r}); name one with --upstream-kind")
    dialect = dialect_type(client, card, table)
    max_len = await dialect.load_settings()
    await _check_vocabulary(dialect, table)
    await dialect.probe()
    return dialect, max_len


async def _check_vocabulary(dialect: Dialect, table: TokenTable) -> None:
    """Compare the text of a sample of ids. The engine is only sent ids, so how it tokenizes is irrelevant."""
    sample = _sample_ids(table)

    async def upstream_text(ids: list[int]) -> str:
        try:
            return await dialect.detokenize(ids)
        except UpstreamError as error:
            # An engine may refuse an id beyond its vocabulary. If it refuses even the lowest id, the
            # vocabulary is not the cause.
            if error.is_transient or ids == sample[:1]:
                raise
            return ""

    async def texts_match(ids: list[int]) -> bool:
        return _without_spaces(await upstream_text(ids)) == _without_spaces(_our_text(table, ids))

    if await texts_match(sample):
        return
    suspects = sample
    while len(suspects) > 1:  # bisect, to name one id that differs
        middle = len(suspects) // 2
        first_half_matches = await texts_match(suspects[:middle])
        suspects = suspects[middle:] if first_half_matches else suspects[:middle]
    theirs = await upstream_text(suspects)
    ours = _our_text(table, suspects)
    raise upstream_failed(
        f"has another vocabulary: id {suspects[0]} is {theirs[:60]!r} there, and {ours!r} here"
    )


def _sample_ids(table: TokenTable) -> list[int]:
    """Every control id, and evenly spread ids whose text is whole, printable characters. In order."""
    vocab_size = len(table.pieces)
    stride = max(vocab_size // _SAMPLED_IDS, 1)
    ids = {id for id in table.control_ids if id < vocab_size}
    for id in range(vocab_size - 1, -1, -stride):
        text = _our_text(table, [id])
        if text.isprintable() and "\ufffd" not in text:
            ids.add(id)
    return sorted(ids)


def _our_text(table: TokenTable, ids: list[int]) -> str:
    return b"".join(table.pieces[id] for id in ids).decode(errors="replace")


def _without_spaces(text: str) -> str:
    """Engines add and drop spaces around tokens, so spaces are not compared."""
    return "".join(text.replace("▁", " ").split())
