"""Maps the ids of one vocabulary to a format's markers.

The codec builds one table for a model. The parser, the grammar compiler and the prompt encoder share it.
"""

from collections.abc import Iterable, Sequence

from streamsvc.chat.markers import Marker, Role
from streamsvc.chat.parsing.syntax import OutputSyntax
from streamsvc.chat.vocabulary import Vocabulary


class MarkerTable:
    def __init__(self, vocabulary: Vocabulary, format: OutputSyntax, stop_ids: Iterable[int] = ()) -> None:
        self.vocabulary = vocabulary
        self.format = format

        control = vocabulary.control
        by_spelling = {marker.spelling: marker for marker in format.markers + format.optional}
        self.markers = {
            id: by_spelling.get(token) or Marker(token, Role.FOREIGN) for token, id in control.items()
        }

        format_stop_ids = [control[token] for token in format.stop_tokens if token in control]
        self.stop_ids = frozenset([*stop_ids, *format_stop_ids])

        self.texts = list(vocabulary.texts)  # None means that the parser must decode the id
        for id in self.stop_ids:
            if 0 <= id < len(self.texts):
                self.texts[id] = None

    def state_setting_ids(self, prompt: Sequence[int]) -> Sequence[int]:
        """The ids near a prompt's end that decide which state the output starts in.

        They begin with a think marker or a header's opener. They are empty if any other marker is
        nearer the end, so the markers of earlier turns are never among them.
        """
        header_end = None
        for index in reversed(range(len(prompt))):
            marker = self.markers.get(prompt[index])
            if marker is None:
                continue
            match marker.role:
                case Role.PART:  # the last of these ends a header, and the text after it is the body
                    if header_end is None:
                        header_end = index + 1
                case Role.THINK | Role.HEADER:
                    return prompt[index:header_end]
                case Role.THINK_END:
                    return [prompt[index]]
                case _:
                    break
        return []

    def ends_in_reasoning(self, prompt: Sequence[int]) -> bool:
        return self._state_setting_role(prompt) is Role.THINK

    def ends_after_reasoning(self, prompt: Sequence[int]) -> bool:
        """Whether the prompt has closed this turn's reasoning, as templates do to turn thinking off."""
        return self._state_setting_role(prompt) is Role.THINK_END

    def _state_setting_role(self, prompt: Sequence[int]) -> Role | None:
        ids = self.state_setting_ids(prompt)
        return self.markers[ids[0]].role if ids else None
