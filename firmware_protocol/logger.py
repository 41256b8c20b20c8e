"""The original PC logger: its UDP datagrams, and the rows of its log file."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Self

from firmware_protocol.commands import Command
from firmware_protocol.messages import Heartbeat, Report, pack, unpack

SUBSCRIBE = Command("BCN")
DEBUG = Command("BDG")

LOG_COLUMNS, LOG_ANCHORS, LOG_ANTENNAS = 38, 4, 4
RANDOM_ADDRESS = 1 << 48  # the address type of the tag in the rig's published logs
DAY_MS = 86_400_000
CLOCK = re.compile(r"(\d{1,6}):(\d\d):(\d\d):(\d{1,3})")

_EUI = slice(5, 13)  # a datagram is an anchor's payload with the EUI inserted after the mode


def encode_datagram(message: Report | Heartbeat) -> bytes:
    payload = pack(message)
    return payload[: _EUI.start] + bytes.fromhex(message.sender)[::-1] + payload[_EUI.start :]


def decode_datagram(datagram: bytes) -> Report | Heartbeat | Command | None:
    """Return the message in `datagram`, identified by its length, or None if it is corrupt."""
    if len(datagram) == len(SUBSCRIBE.encode()):
        return Command.decode(datagram)
    if len(datagram) < _EUI.stop:
        return None
    sender = datagram[_EUI][::-1].hex().upper()
    return unpack(sender, datagram[: _EUI.start] + datagram[_EUI.stop :])


def parse_clock(text: str) -> int:
    """Convert `text` of the form `HH:MM:SS:mmm` to milliseconds."""
    if not (match := CLOCK.fullmatch(text.strip())):
        raise ValueError(f"{text!r} is not a time like 00:01:10:013")
    hours, minutes, seconds, millis = map(int, match.groups())
    return ((hours * 60 + minutes) * 60 + seconds) * 1000 + millis


def format_clock(clock_ms: int) -> str:
    seconds, millis = divmod(clock_ms % DAY_MS, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}:{millis:03}"


class LogRow(NamedTuple):
    """One advertisement, as received by four anchors."""

    clock_ms: int
    address: int
    anchors: Sequence[str]
    channels: Sequence[Sequence[int]]  # for each anchor, for each antenna
    rssi_dbm: Sequence[Sequence[int]]

    @classmethod
    def parse(cls, fields: Sequence[str]) -> Self:
        """Parse the `fields` of a log row. Raises ValueError with the cause if they are invalid."""
        if len(fields) != LOG_COLUMNS:
            raise ValueError(f"{len(fields)} columns, where a rig log has {LOG_COLUMNS}")
        try:
            address = int(fields[1], 16)
            values = list(map(int, fields[6:]))
        except ValueError as error:
            raise ValueError(f"{str(error).rpartition(': ')[2]} is not a whole number") from None
        channels = values[0:4], values[8:12], values[16:20], values[24:28]
        if not {0, 1, 2}.issuperset(chain(*channels)) or min(values) < -128 or max(values) > 127:
            raise ValueError("a channel is not 0, 1 or 2, or a level is not in dBm")
        rssi_dbm = values[4:8], values[12:16], values[20:24], values[28:32]
        return cls(parse_clock(fields[0]), address, fields[2:6], channels, rssi_dbm)

    def format(self) -> str:
        """Return the row as the logger writes it, including the line ending."""
        fields = [format_clock(self.clock_ms), f"{self.address:X}"]
        fields += (anchor.lstrip("0") or "0" for anchor in self.anchors)
        for channels, rssi_dbm in zip(self.channels, self.rssi_dbm, strict=True):
            fields += map(str, (*channels, *rssi_dbm))
        return ",".join(fields) + "\r\n"
