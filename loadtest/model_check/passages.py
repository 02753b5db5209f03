"""Divides generated ids into reasoning, answer and calls, by their real markers.

It shares no code with the server's parser, since its result is the evidence against that parser.
"""

from dataclasses import dataclass, field
from typing import Literal

from streamsvc.chat.codec import Codec
from streamsvc.chat.markers import Role

Kind = Literal["reasoning", "answer", "call", "header"]

_HEADER_END = "<|message|>"


@dataclass
class Passage:
    kind: Kind
    in_reasoning: bool = False  # a call may stand inside reasoning
    ids: list[int] = field(default_factory=list)


class Markers:
    """A model's control tokens, and the role that its format gives each."""

    def __init__(self, codec: Codec) -> None:
        self.format = codec.format
        self.vocabulary = codec.vocabulary
        self.stop_ids = codec.stop_ids
        self.roles = {
            self.vocabulary.control[marker.spelling]: marker.role
            for marker in self.format.markers + self.format.optional
            if marker.spelling in self.vocabulary.control
        }

    @property
    def has_reasoning(self) -> bool:
        return bool(self.ids_with(Role.THINK_END, Role.HEADER))

    def ids_with(self, *roles: Role) -> list[int]:
        return [id for id, role in self.roles.items() if role in roles]

    def spell(self, ids: list[int]) -> str:
        return self.vocabulary.spell(ids)

    def control_ids_in(self, ids: list[int]) -> list[int]:
        return [id for id in ids if id in self.vocabulary.control_ids]

    def opens_reasoning(self, prompt: list[int]) -> bool:
        control_ids = self.control_ids_in(prompt)
        return bool(control_ids) and self.roles.get(control_ids[-1]) is Role.THINK

    def passages(self, prompt: list[int], generated: list[int]) -> list[Passage]:
        """A marker that is out of place stays in its passage, since the server must send its spelling."""
        passages = [Passage("reasoning" if self.opens_reasoning(prompt) else "answer")]
        for id in generated:
            if following := self._passage_opened_by(id, passages):
                passages.append(following)
            else:
                passages[-1].ids.append(id)
        return passages

    def _passage_opened_by(self, id: int, passages: list[Passage]) -> Passage | None:
        current = passages[-1]
        thinking = current.kind == "reasoning" or current.in_reasoning
        match self.roles.get(id):
            case Role.THINK if not self._answer_has_begun(passages):
                return Passage("reasoning")
            case Role.THINK_END if thinking or not self._answer_has_begun(passages):
                return Passage("answer")
            case Role.CALL:
                return Passage("call", in_reasoning=thinking)
            case Role.CALL_END | Role.CALLS_END:
                return Passage("reasoning" if thinking else "answer")
            case Role.HEADER if current.kind != "header":
                return Passage("header")
            case Role.PART if current.kind == "header" and self.spell([id]) == _HEADER_END:
                return self._message_body(current)
        return None

    def _answer_has_begun(self, passages: list[Passage]) -> bool:
        answer = "".join(self.spell(passage.ids) for passage in passages if passage.kind == "answer")
        return answer.strip() not in ("", self.format.reasoning_label)

    def _message_body(self, header: Passage) -> Passage:
        """In GPT-OSS's format, a header says what its message is. A call's name is in the header."""
        words = self.spell(header.ids)
        if "to=" in words:
            return Passage("call", ids=list(header.ids))
        return Passage("reasoning" if "analysis" in words else "answer")
