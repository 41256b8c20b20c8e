"""The messages that the coordinator forwards, and the anchors' payload formats."""

import re
import struct
from collections.abc import Iterable
from enum import IntEnum
from itertools import product
from typing import Any, NamedTuple

BAUD = 115_200
REPORTS_PER_S = 209  # the UART's capacity, at 55 bytes per report
CLOCK_PERIOD_MS = 2**32
NOT_HEARD_DBM = -110
MAGIC = b"BLL\n"

# In self mode a tag sends the report, and the address field identifies an anchor by its number.
SELF_ADDRESSES = range(0x0A00, 0x0A06)
SELF_OPEN_S = 0.2  # the longest that a tag waits to receive all of an anchor's antennas

REPORT_FIELDS = "4sBQI4B4b"  # magic, mode, address, clock, channels, RSSI
# Frames have no checksum, so corruption is detected only by the ranges of the fields.
VALID_REPORT_PATTERN = MAGIC + rb"[\x00\x01][\x00-\xff]{12}[\x00-\x02]{4}[\x80-\xff]{4}"

_REPORT = struct.Struct("<" + REPORT_FIELDS)
_HEARTBEAT = struct.Struct("<4sB")
# Reports share these objects, which saves five allocations each and keeps a batch in the CPU cache.
_CHANNELS_BY_BYTES = {bytes(channels): channels for channels in product(range(3), repeat=4)}
_DBM_BY_BYTE = tuple(range(-256, 0))


class Mode(IntEnum):
    REMOTE = 0  # anchors listen to tags
    SELF = 1  # anchors advertise, and a tag with a ZigBee radio listens


class Report(NamedTuple):
    """One anchor's measurement of one advertisement."""

    sender: str  # an EUI, as 16 upper-case hex digits
    address: int  # the BLE address, with its type from bit 48 up
    clock_ms: int
    channels: tuple[int, ...]  # for each of four antennas
    rssi_dbm: tuple[int, ...]
    mode: int = Mode.REMOTE


class Heartbeat(NamedTuple):
    """Sent by an anchor that has had nothing to report for two seconds."""

    sender: str
    mode: int = Mode.REMOTE


class Packet(NamedTuple):
    """A binary frame that is not from an anchor: other ZigBee traffic, or a received command."""

    header: str  # all that precedes the length, such as `BCAST:000D6F000E286A5D`
    payload: bytes


class Prompt(NamedTuple):
    """A line from the coordinator itself, such as `OK` or `ERROR:A1`."""

    text: str


Message = Report | Heartbeat | Packet | Prompt

READY = Prompt(">")  # the coordinator awaits a broadcast's payload


def pack(message: Report | Heartbeat) -> bytes:
    """Return the payload that an anchor sends for `message`."""
    if isinstance(message, Heartbeat):
        return _HEARTBEAT.pack(MAGIC, message.mode)
    _, address, clock_ms, channels, rssi_dbm, mode = message
    return _REPORT.pack(MAGIC, mode, address, clock_ms, *channels, *rssi_dbm)


def unpack(sender: str, payload: bytes) -> Report | Heartbeat | None:
    """Return the message in `payload` from `sender`, or None if it is not a valid anchor
    payload.
    """
    if re.fullmatch(VALID_REPORT_PATTERN, payload):
        _, mode, address, clock_ms, *fields = _REPORT.unpack(payload)
        return Report(sender, address, clock_ms, tuple(fields[:4]), tuple(fields[4:]), mode)
    if payload[:-1] == MAGIC and payload[-1] in (Mode.REMOTE, Mode.SELF):
        return Heartbeat(sender, payload[-1])
    return None


def build_reports(rows: Iterable[tuple[Any, ...]]) -> list[Report]:
    """Return a report for each of `rows`, whose fields must be valid.

    A row has the sender as bytes, the mode, address and clock, the channels as bytes, and each
    antenna's RSSI as an unsigned byte.
    """
    new = tuple.__new__  # twice as fast as calling the class
    reports, dbm = [], _DBM_BY_BYTE
    for sender, mode, address, clock_ms, channel_bytes, first, second, third, fourth in rows:
        channels = _CHANNELS_BY_BYTES[channel_bytes]
        rssi_dbm = dbm[first], dbm[second], dbm[third], dbm[fourth]
        reports.append(new(Report, (sender.decode(), address, clock_ms, channels, rssi_dbm, mode)))
    return reports
