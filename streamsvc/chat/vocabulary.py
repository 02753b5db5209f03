"""What each id spells, and which ids are control tokens."""

import builtins
import re
from collections.abc import Iterable

from tokenizers import AddedToken, Tokenizer

_HTML = re.compile(
    r"</?(a|b|i|s|u|h[1-6]|t[dhr]|[ou]l|li|em|su[bp]|div|img|bbox|body|code|html|span|table|t(body|foot|head)"
    r"|footer|iframe|strong|caption|blockquote)>"
)
_BRACKETED_WORD = re.compile(r"[<\[◁].*\w|\w.*[>\]▷]", re.DOTALL)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def control_tokens(added: dict[int, AddedToken]) -> dict[str, int]:
    """The one rule for what a request must never produce.

    A special token is control. So is any other added token that looks like markup, whether or not the
    template writes it (`<think>`, `<|fim_prefix|>`). Added words, whitespace runs and HTML tags are
    just vocabulary, except `</s>` beside a special `<s>`.
    """
    special = {token.content for token in added.values() if token.special}

    def is_control(text: str) -> bool:
        if _HTML.fullmatch(text):
            return text in special or text.replace("/", "") in special
        return text in special or bool(_BRACKETED_WORD.search(text))

    return {token.content: id for id, token in added.items() if is_control(token.content)}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self.control = control_tokens(added)
        self.control_ids = frozenset(self.control.values())

        decoder = tokenizer.decoder.__getstate__().decode() if tokenizer.decoder else ""
        spell = _byte_level if "ByteLevel" in decoder else _sentencepiece
        tokens = tokenizer.get_vocab(with_added_tokens=False)
        self.bytes = [b""] * (max([*tokens.values(), *added]) + 1)
        for token, id in tokens.items():
            self.bytes[id] = spell(token)
        for id, entry in added.items():
            self.bytes[id] = entry.content.encode()

        # None marks the ids that need the parser's slow path: control tokens and pieces of a character.
        self.texts = [_whole_text(piece) for piece in self.bytes]
        for id in self.control_ids:
            self.texts[id] = None

        # SentencePiece starts every text with a space that is not part of it.
        word = next(
            (id for id, text in enumerate(self.texts) if text and text[0] == " " and text.strip()), None
        )
        self.pads_text = word is not None and tokenizer.decode([word])[:1] != " "

    def spell(self, ids: Iterable[int]) -> str:
        """The text of ids, control tokens included. A model's padding rows spell nothing."""
        return b"".join(map(self.bytes_of, ids)).decode(errors="replace")

    def bytes_of(self, id: int) -> builtins.bytes:
        return self.bytes[id] if 0 <= id < len(self.bytes) else b""

    def show(self, id: int) -> str:
        """One token's text, with `\\xNN` for the bytes of a character that it has only a part of."""
        return self.bytes_of(id).decode(errors="backslashreplace")


def _whole_text(piece: bytes) -> str | None:
    try:
        return piece.decode() or None
    except UnicodeDecodeError:
        return None


def _sentencepiece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()


# Byte-level BPE writes printable bytes as themselves, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + n: byte for n, byte in enumerate(_UNPRINTABLE)}


def _byte_level(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # an added token that is in the base vocabulary too, as plain text
        return token.encode()
