"""The coordinator's serial line, with limited bandwidth and a bounded queue."""

from collections import deque
from functools import cache

REPORT_BYTES = 55
QUEUE_FRAMES = 84  # the capacity of four anchors' send ring buffers
FACTORY_BAUD_DIVISOR = 6  # the factory default is 19200 baud, not 115200

_RESERVED_RESPONSE_FRAMES = 256  # extra capacity, only for command responses


class Uart:
    def __init__(self, reports_per_s: float) -> None:
        """A `reports_per_s` of 0 means no limit."""
        self.lost_frames = 0
        self._byte_s = 1 / (reports_per_s * REPORT_BYTES) if reports_per_s else 0.0
        self._queue: deque[tuple[float, bytes]] = deque()  # with transmission end times
        self._transmitted: list[bytes] = []

    def send_frame(self, frame: bytes, now_s: float, *, is_response: bool = False) -> None:
        self._drain_queue(now_s)
        if len(self._queue) >= QUEUE_FRAMES + is_response * _RESERVED_RESPONSE_FRAMES:
            self.lost_frames += 1
        else:
            start_s = self._queue[-1][0] if self._queue else now_s
            self._queue.append((start_s + len(frame) * self._byte_s, frame))

    def read_output(self, now_s: float) -> bytes:
        """Return the bytes transmitted from the last call until `now_s`."""
        self._drain_queue(now_s)
        frames, self._transmitted = self._transmitted, []
        return b"".join(frames)

    def _drain_queue(self, now_s: float) -> None:
        while self._queue and self._queue[0][0] <= now_s:
            self._transmitted.append(self._queue.popleft()[1])


def simulate_baud_mismatch(data: bytes) -> bytes:
    """Return what a host at the rig's baud rate decodes from `data` sent at the factory rate."""
    return b"".join(map(_resample_byte, data))


@cache
def _resample_byte(byte: int) -> bytes:
    """Decode each falling edge of `byte` as a start bit, and the next eight samples as a byte."""
    bits = f"11{byte:08b}01"[::-1]  # idle, start, data (LSB first), stop, idle
    line, decoded_bytes, offset = "".join(bit * FACTORY_BAUD_DIVISOR for bit in bits), [], 0
    while (edge_index := line.find("10", offset)) >= 0:
        decoded_bytes.append(int(line[edge_index + 2 : edge_index + 10][::-1], 2))
        offset = edge_index + 10
    return bytes(decoded_bytes)
