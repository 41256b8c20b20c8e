"""Decodes the coordinator's UART output into messages."""

import re
import struct

from firmware_protocol.messages import (
    MAGIC,
    READY,
    VALID_REPORT_PATTERN,
    Message,
    Packet,
    Prompt,
    build_reports,
    unpack,
)

MAX_PAYLOAD_BYTES = 82
_MAX_LINE_BYTES = 256
_MAX_TRAILER_BYTES = len(b",-100,255\r\n")

# The CRLF that ends a frame is matched by lookahead and never consumed: if a frame has lost its
# own, that CRLF is the first two bytes of the next frame.
_START = re.compile(
    rb"""
    \r\n(?:
        (?P<header> [UBM]CAST:(?P<sender>[0-9A-F]{16}) | RX:[0-9A-F,]{1,60} )
        ,(?P<length>[0-9A-F]{2})[=:]
      | (?![UBM]CAST:|RX:)
        (?P<text> OK | [0-9A-F]{2,32} | \+?[A-Za-z]{1,16}[:=][ -=?-~]{0,200} ) (?=\r\n)
    ) | >
    """,
    re.VERBOSE,
)
_TRAILER = re.compile(rb"(?:,-?[0-9A-F]{1,3},[0-9A-F]{1,3})?(?=\r\n)")

# Fast path: nearly all of a stream is consecutive reports, and a run is unpacked in one call.
_REPORT_RUN = re.compile(
    rb"(?:\r\n\r\nUCAST:[0-9A-F]{16},19=%s(?=\r\n)){1,1000}+" % VALID_REPORT_PATTERN
)
_REPORT_FRAME = struct.Struct("<10x16s8xBQI4s4B")  # a frame of a run, as `build_reports` takes it


class Decoder:
    """An incremental decoder, whose output does not depend on how the stream is chunked."""

    def __init__(self) -> None:
        self.bad_frames = 0  # frames that were truncated or had an invalid payload
        self.skipped_bytes = 0  # bytes outside any message, excluding line endings
        self._pending = b""

    def feed(self, data: bytes) -> list[Message]:
        """Return the messages that `data` completes."""
        stream = self._pending + data
        messages: list[Message] = []
        consumed = _decode_report_run(stream, 0, messages)
        if stream[consumed : consumed + 3] == b"\r\n":  # the end of nearly every read
            self._pending = b"\r\n"
            return messages
        while start_match := _START.search(stream, consumed):
            begin, end = start_match.span()
            header, sender, length, text = start_match.groups()
            message: Message | None
            if not header:
                message = Prompt(text.decode()) if text else READY
            elif (size := int(length, 16)) > MAX_PAYLOAD_BYTES:
                message = None
            elif trailer := _TRAILER.match(stream, end + size):
                message = _decode_frame(header, sender, stream[end : end + size])
                if message:
                    end = trailer.end()
            elif len(stream) < end + size + _MAX_TRAILER_BYTES:
                return self._buffer_remainder(stream, consumed, begin, messages)
            else:
                message = None
            if message:
                messages.append(message)
            else:
                # The bytes after the header may be the next frame, so scan them again.
                self.bad_frames += 1
                begin = end
            self._count_skipped(stream[consumed:begin])
            consumed = _decode_report_run(stream, end, messages)
        line_start = stream.rfind(b"\r\n", max(consumed, len(stream) - _MAX_LINE_BYTES))
        pending_start = line_start if line_start >= 0 else max(consumed, len(stream) - 1)
        return self._buffer_remainder(stream, consumed, pending_start, messages)

    def _buffer_remainder(
        self, stream: bytes, consumed: int, pending_start: int, messages: list[Message]
    ) -> list[Message]:
        """Skip `stream` from `consumed` to `pending_start`, buffer the rest, and return
        `messages`.
        """
        self._count_skipped(stream[consumed:pending_start])
        self._pending = stream[pending_start:]
        return messages

    def _count_skipped(self, noise: bytes) -> None:
        self.skipped_bytes += len(noise.translate(None, b"\r\n"))


def _decode_report_run(stream: bytes, start: int, messages: list[Message]) -> int:
    """Append the consecutive reports at `start` to `messages`, and return their end offset."""
    while len(stream) - start > _REPORT_FRAME.size and (run := _REPORT_RUN.match(stream, start)):
        messages += build_reports(_REPORT_FRAME.iter_unpack(run[0]))
        start = run.end()
    return start


def _decode_frame(header: bytes, sender: bytes | None, payload: bytes) -> Message | None:
    """Return the message in a frame's `payload`, or None if the frame is corrupt."""
    if sender and payload.startswith(MAGIC):
        return unpack(sender.decode(), payload)
    # A foreign frame is validated only by its length; if it contains a report, that length is
    # wrong.
    return None if b"\r\nUCAST:" in payload else Packet(header.decode(), payload)
