"""A tokenizer that knows control tokens only by secret names.

The template is rewritten to say these stand-ins where it said the tokens. The request can't say
them, so whatever the template does to its text, that text stays text.

A stand-in is a secret and the token's id, in digits: they survive `tojson`, `upper` and escaping.
All have one width, so no neighbouring digit can turn one into another.
"""

import json
import re
import secrets

from tokenizers import Tokenizer

from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json

_ID_DIGITS = 7
_SLICE = 2**15  # characters
_SEAM = 64  # more tokens than a cut can add, even through a stand-in


def new_secret() -> str:
    return str(10**30 + secrets.randbelow(9 * 10**30))


class StandIns:
    def __init__(self, tokenizer: Tokenizer, control: dict[str, int]) -> None:
        secret = new_secret()
        self.tag = new_secret()  # sets request text apart for the template, and is removed before encoding
        self.end = new_secret()  # marks where a prompt is to be cut
        self.of = {token: f"{secret}{id:0{_ID_DIGITS}}" for token, id in control.items()}
        self._tokens = {id: token for token, id in control.items()}
        self._literal = re.compile("|".join(map(re.escape, sorted(control, key=len, reverse=True))) or "(?!)")
        self._stand_in = re.compile(f"{secret}([0-9]{{{_ID_DIGITS}}})")

        spec = json.loads(tokenizer.to_str())
        # Text that the vocabulary can't spell becomes the unknown token, as in the reference.
        unknown = spec["model"].get("unk_id", control.get(spec["model"].get("unk_token")))
        self._guarded = self._tokens.keys() - {unknown}
        self._tokenizer = Tokenizer.from_str(json.dumps(_renamed(spec, self.of)))

    def mark(self, trusted: str) -> str:
        return self._literal.sub(lambda match: self.of[match[0]], trusted)

    def unmark(self, text: str) -> str:
        """Any rendered text that may leave the process goes through here."""
        text = text.replace(self.tag, "").replace(self.end, "")
        return self._stand_in.sub(lambda match: self._tokens.get(int(match[1]), ""), text)

    def ids_in(self, marked: str) -> list[int]:
        return list(map(int, self._stand_in.findall(marked)))

    def plainly_over(self, marked: str, most: int) -> int | None:
        """A number of tokens above `most` that a long text has at least, found without encoding it all."""
        count = 0
        for start in range(0, len(marked) if len(marked) > max(8 * most, 4 * _SLICE) else 0, _SLICE):
            count += len(self._ids(marked[start : start + _SLICE])) - _SEAM
            if count > most:
                return count
        return None

    def encode(self, marked: str) -> list[int]:
        ids = self._ids(marked)  # in one call, so merges and stripped spaces are the reference's
        guarded = self._guarded.__contains__
        if list(filter(guarded, ids)) != list(filter(guarded, self.ids_in(marked))):
            problem = "the tokenizer did not encode exactly the control tokens that the template wrote"
            raise RequestError(problem, code="template_error")
        return ids

    def _ids(self, marked: str) -> list[int]:
        (encoding,) = self._tokenizer.encode_batch_fast([marked], add_special_tokens=False)  # frees the GIL
        ids: list[int] = encoding.ids
        return ids


def _renamed(spec: Json, names: dict[str, str]) -> Json:
    """A tokenizer.json with new names for some tokens, under the same ids."""
    model = spec["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(token, token): id for token, id in model["vocab"].items()}
    else:
        model["vocab"] = [(names.get(token, token), score) for token, score in model["vocab"]]
    if "merges" in model:
        model["merges"] = [
            (a, b) for a, b in model["merges"] if not (a in names or b in names or a + b in names)
        ]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    added = [
        # With `single_word`, a stand-in that touches a letter would reach the model as digits.
        token | {"content": names[token["content"]], "single_word": False}
        if token["content"] in names
        else token
        for token in spec["added_tokens"]
    ]
    return {**spec, "added_tokens": added, "post_processor": None, "truncation": None, "padding": None}
