"""Finds out what engine is at an address, and that its ids mean what ours do."""

from typing import Annotated

from msgspec import Meta, Struct

from streamsvc.backends.upstream import UpstreamKind
from streamsvc.backends.upstream.dialect import Card, Dialect
from streamsvc.backends.upstream.link import Link, UpstreamError, failure
from streamsvc.backends.upstream.llamacpp import LlamaCpp
from streamsvc.backends.upstream.sglang import Sglang
from streamsvc.backends.upstream.vllm import Vllm
from streamsvc.protocol.constraint import TokenTable

_DIALECTS: dict[str, type[Dialect]] = {"vllm": Vllm, "sglang": Sglang, "llamacpp": LlamaCpp}
_SAMPLE = 2000  # ordinary ids, evenly spread


class _Models(Struct):
    data: Annotated[list[Card], Meta(min_length=1)]


async def handshake(link: Link, kind: UpstreamKind, table: TokenTable) -> tuple[Dialect, int | None]:
    """The engine's dialect, and its window if it tells."""
    card = (await link.fetch("/v1/models", _Models)).data[0]
    if (found := _DIALECTS.get(card.owned_by if kind == "auto" else kind)) is None:
        raise failure(f"is of no known kind ({card.owned_by[:40]!r}); name one with --upstream-kind")
    dialect = found(link, card, table)
    window = await dialect.learn()
    await _check_vocabulary(dialect, table)
    return dialect, window


async def _check_vocabulary(dialect: Dialect, table: TokenTable) -> None:
    """Only ids travel, so what matters is what each spells, and not how the engine would split a text."""

    def ours(ids: list[int]) -> str:
        return b"".join(table.pieces[id] for id in ids).decode(errors="replace")

    async def theirs(ids: list[int]) -> str:
        try:
            return await dialect.spell(ids)
        except UpstreamError as error:
            if error.transient or ids == everything[:1]:
                raise
            return ""  # an id beyond its vocabulary

    async def agree(ids: list[int]) -> bool:
        return _squeezed(await theirs(ids)) == _squeezed(ours(ids))

    count = len(table.pieces)
    spread = range(count - 1, -1, -(count // _SAMPLE or 1))
    plain = (id for id in spread if ours([id]).isprintable() and "\ufffd" not in ours([id]))
    ids = everything = sorted({*plain, *(id for id in table.control_ids if id < count)})
    if await agree(ids):
        return
    while len(ids) > 1:
        first, second = ids[: len(ids) // 2], ids[len(ids) // 2 :]
        ids = second if await agree(first) else first
    raise failure(
        f"has another vocabulary: id {ids[0]} is {(await theirs(ids))[:60]!r} there, and {ours(ids)!r} here"
    )


def _squeezed(text: str) -> str:
    """Engines add and drop spaces around tokens."""
    return "".join(text.replace("▁", " ").split())
