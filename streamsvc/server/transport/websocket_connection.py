"""The websockets library's connection, with its input buffers counted against the server's request memory."""

import asyncio

from websockets.asyncio.server import ServerConnection
from websockets.frames import CloseCode
from websockets.protocol import State

from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError
from streamsvc.server.transport.request_memory import Reservation


class MeteredConnection(ServerConnection):
    """A partial message can't be answered with an error. If it outgrows the memory, the connection closes."""

    buffered: Reservation  # must be set before data arrives
    _deadline: asyncio.TimerHandle | None = None  # runs while a large message is unfinished

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._count_buffers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.buffered.release()
        self._stop_deadline()

    def message_taken(self) -> None:
        self._stop_deadline()
        self._count_buffers()

    def _count_buffers(self) -> None:
        if self.transport.is_closing():
            return
        partial_frame = len(self.protocol.reader.buffer)
        earlier_fragments = self.protocol.current_size or 0
        unread_frames = sum(len(frame.data) for frame in self.recv_messages.frames.queue)
        try:
            self.buffered.resize(partial_frame + earlier_fragments + unread_frames)
        except RequestError as error:
            self._fail(CloseCode.TRY_AGAIN_LATER, error.message)
        if not self.buffered.size or self.recv_messages.paused:  # a paused client can't send
            self._stop_deadline()
        elif self._deadline is None:
            self._deadline = self.loop.call_later(limits.SENDING_SECONDS, self._fail_if_unfinished)

    def _fail_if_unfinished(self) -> None:
        self._deadline = None
        if self.protocol.reader.buffer or self.protocol.current_size:
            reason = f"a message was not sent within {limits.SENDING_SECONDS:g} s"
            self._fail(CloseCode.POLICY_VIOLATION, reason)

    def _fail(self, code: CloseCode, reason: str) -> None:
        """Send the close code, and discard whatever else arrives until the connection ends."""
        if self.protocol.state is State.OPEN:
            self.protocol.fail(code, reason)
            self.send_data()
            self.loop.call_later(self.close_timeout or 0, self.transport.abort)

    def _stop_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
