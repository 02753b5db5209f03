"""A format's markers, as the ids of one vocabulary."""

from collections.abc import Iterable, Sequence

from streamsvc.chat.markers import Marker, Role
from streamsvc.chat.parsing.syntax import OutputSyntax
from streamsvc.chat.vocabulary import Vocabulary


class MarkerTable:
    def __init__(self, vocabulary: Vocabulary, format: OutputSyntax, stop_ids: Iterable[int] = ()) -> None:
        self.vocabulary, self.format = vocabulary, format
        control = vocabulary.control
        own = {marker.spelling: marker for marker in format.markers + format.optional}
        self.markers = {id: own.get(token) or Marker(token, Role.FOREIGN) for token, id in control.items()}
        self.stop_ids = frozenset(
            [*stop_ids, *(control[token] for token in format.stops if token in control)]
        )
        self.texts = list(vocabulary.texts)  # None sends an id down the parser's slow path
        for id in self.stop_ids:
            if 0 <= id < len(self.texts):
                self.texts[id] = None

    def opening(self, prompt: Sequence[int]) -> Sequence[int]:
        """The ids that set the state a prompt ends in. Markers of earlier turns are not among them."""
        end = None
        for index in reversed(range(len(prompt))):
            if (marker := self.markers.get(prompt[index])) is None:
                continue
            match marker.role:
                case Role.PART:  # the end of a header: the text after it is the body
                    end = end or index + 1
                case Role.THINK | Role.HEADER:
                    return prompt[index:end]
                case Role.THINK_END:
                    return [prompt[index]]
                case _:
                    break
        return []

    def ends_in_reasoning(self, prompt: Sequence[int]) -> bool:
        return any(self.markers[id].role is Role.THINK for id in self.opening(prompt)[:1])
