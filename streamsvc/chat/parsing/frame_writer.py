"""Queues a generation's frames, and numbers them. It is the parser's last stage.

Consecutive deltas of one kind are merged into one frame, so a client that reads late gets fewer frames.
"""

import secrets

from streamsvc.protocol.frames import Content, Frame, Logprobs, Reasoning, Token, ToolArgs, ToolCall, ToolEnd


class FrameWriter:
    def __init__(self, id: str) -> None:
        self.started_calls = 0
        self.complete_calls = 0
        self.malformed_calls = 0
        self.logprobs: list[Token] = []  # for the next `Logprobs` frame
        self._id = id
        self._seq = 0
        self._frames: list[Frame] = []
        self._delta_type: type[Reasoning | Content | ToolArgs] = Content
        self._deltas: list[str] = []  # to be merged into the next frame of `_delta_type`

    def take(self) -> list[Frame]:
        self._flush()
        frames = self._frames
        self._frames = []
        return frames

    def discard(self) -> None:
        """Drop the queued frames, and number the next one 0."""
        self.take()
        self._seq = 0

    def add(self, frame_type: type[Frame], *fields: object) -> None:
        """Queue a frame that is not a delta. `fields` are those after its `id` and `seq`."""
        self._flush()
        self._frames.append(frame_type(self._id, self._seq, *fields))  # type: ignore[arg-type]
        self._seq += 1

    # One of the next three runs for every token, so they repeat four lines to save a call.

    def write_reasoning(self, text: str) -> None:
        if self._delta_type is not Reasoning:
            self._flush()
            self._delta_type = Reasoning
        self._deltas.append(text)

    def write_content(self, text: str) -> None:
        if self._delta_type is not Content:
            self._flush()
            self._delta_type = Content
        self._deltas.append(text)

    def write_arguments(self, text: str) -> None:
        if self._delta_type is not ToolArgs:
            self._flush()
            self._delta_type = ToolArgs
        self._deltas.append(text)

    def begin_call(self, name: str) -> None:
        self.add(ToolCall, self.started_calls, f"call_{secrets.token_hex(12)}", name)
        self.started_calls += 1

    def end_call(self) -> None:
        self.add(ToolEnd, self.started_calls - 1)
        self.complete_calls += 1

    def _flush(self) -> None:
        if self.logprobs:
            self._frames.append(Logprobs(self._id, self._seq, self.logprobs))
            self._seq += 1
            self.logprobs = []
        if text := "".join(self._deltas):
            self._deltas.clear()
            if self._delta_type is ToolArgs:
                self._frames.append(ToolArgs(self._id, self._seq, self.started_calls - 1, text))
            else:
                self._frames.append(self._delta_type(self._id, self._seq, text))  # type: ignore[call-arg]
            self._seq += 1
