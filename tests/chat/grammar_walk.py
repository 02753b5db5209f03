"""Follows a request's grammar with no model: along a given output, or at random."""

from functools import cache

import numpy as np

from streamsvc.engine.running.grammar import GrammarMatcher, grammar_tokenizer
from streamsvc.protocol.request import parse_request


@cache
def _tokenizer(codec):
    return grammar_tokenizer(codec.token_table(), len(codec.vocabulary.bytes))


@cache
def _closers(codec):
    """The tokens that tend to end things. Without a bias to them, a random string goes on for ever."""
    vocabulary = codec.vocabulary
    short = [len(piece) == 1 and piece in b'"}],\n</parmet>' for piece in vocabulary.bytes]
    return np.array(short) | np.isin(np.arange(len(short)), [*vocabulary.control_ids, *codec.stop_ids])


class Guided:
    def __init__(self, family, messages=({"role": "user", "content": "Hi"},), **request):
        self._family, self._codec = family, family.inner_codec
        self.prompt = self._codec.encode(parse_request({"messages": list(messages), **request}))
        self.constraint = self._codec.constraint(self.prompt)

    def allows(self, marked):
        """Whether the grammar lets the model write this and stop."""
        guide = GrammarMatcher(_tokenizer(self._codec), self.constraint)
        for id in [*self._family.ids(marked), max(self._codec.stop_ids)]:
            if not guide.mask()[id // 8] >> id % 8 & 1:
                return False
            guide.advance(id)
        return True

    def wander(self, seed, start="", limit=3000, haste=0.5):
        """The reply of a model that writes `start` and then anything that it may."""
        rng, closers = np.random.default_rng(seed), _closers(self._codec)
        guide, ids, first = (
            GrammarMatcher(_tokenizer(self._codec), self.constraint),
            [],
            self._family.ids(start),
        )
        while len(ids) < limit and not self._codec.stop_ids.intersection(ids[-1:]):
            bits = np.unpackbits(np.frombuffer(guide.mask(), np.uint8), count=len(closers), bitorder="little")
            allowed = bits.view(bool)
            if len(ids) < len(first) and allowed[first[len(ids)]]:
                ids.append(first[len(ids)])
            else:
                hasty = rng.random() < haste
                preferred = allowed & (closers if hasty else ~closers)
                ids.append(int(rng.choice(np.flatnonzero(preferred if preferred.any() else allowed))))
            guide.advance(ids[-1])
        return self._family.codec.parse(self.prompt, ids)
