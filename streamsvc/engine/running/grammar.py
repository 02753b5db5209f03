"""Follows one job's constraint, and says which tokens may come next."""

from types import SimpleNamespace

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from streamsvc.protocol.constraint import Constraint, TokenTable


class GrammarError(Exception):
    """A grammar is beyond the matcher's limits, or has led to a dead end."""


class _Untokenizer(SimpleNamespace):
    def __call__(self, text: object) -> list[int]:
        return []  # llguidance tokenizes only the text that it forces, and our grammars force none


def grammar_tokenizer(table: TokenTable, vocab_size: int) -> LLTokenizer:
    pieces = table.pieces + [b""] * (vocab_size - len(table.pieces))
    stops = [id for id in table.stop_ids if 0 <= id < len(pieces)] or [0]
    described = _Untokenizer(
        tokens=pieces,
        special_token_ids=[*table.control_ids, *stops],
        eos_token_id=stops[0],
        bos_token_id=None,
    )
    return LLTokenizer(TokenizerWrapper(described), eos_token=stops)


class GrammarMatcher:
    """Compiling, which is the constructor, releases the GIL."""

    def __init__(self, tokenizer: LLTokenizer, constraint: Constraint) -> None:
        self._matcher = LLMatcher(tokenizer, constraint.grammar, log_level=0)
        self._mask_bytes = -(-tokenizer.vocab_size // 32) * 4
        self._cutoff = constraint.cutoff  # None once it can no longer apply
        self._count = 0

    def advance(self, token: int) -> None:
        if cutoff := self._cutoff:
            if self._count < len(cutoff.prefix):
                over = token != cutoff.prefix[self._count]
            elif self._count < cutoff.length:
                over = token == cutoff.unless
            else:
                over = self._count + 1 == cutoff.length + len(cutoff.forced)
            self._cutoff = None if over else cutoff
        self._count += 1
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)

    def mask(self) -> bytes:
        """One bit a token. Once the grammar has ended, only the stop tokens are left."""
        if self._cutoff and self._count >= self._cutoff.length:
            bits = (1 << self._cutoff.forced[self._count - self._cutoff.length]).to_bytes(
                self._mask_bytes, "little"
            )
        else:
            bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:200]
            raise GrammarError("it allows no way to go on" if "NoExtension" in reason else reason)
        return bits
