"""Plain JSON readings, from any receiver."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import groupby
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from blepos.core.assembly import MAX_REPORT_AGE_S
from blepos.core.identity import validate_identity
from blepos.core.ids import MAX_ID_CHARACTERS, is_probably_rotating
from blepos.core.records import MAX_ANTENNAS, Report
from blepos.core.site import MAX_ANCHORS
from blepos.receivers.inputs import DecodedInput, ReceiverTraits, Record
from blepos.receivers.payloads import LenientJsonDecoder, MessageDecoder, Rssi, parse_lenient_json
from blepos.receivers.receiver import Decoder, DecoderContext, Receiver
from firmware_protocol import NOT_HEARD_DBM

_Name = Annotated[str, Meta(pattern=r"\S", max_length=MAX_ID_CHARACTERS)]
_MAX_UNIX_TIME_S = 1e11  # the year 5138; a larger number is in milliseconds


class Reading(Struct):
    """One RSSI measurement of one antenna."""

    tag: _Name
    anchor: _Name
    rssi: Rssi
    channel: Literal[0, 1, 2, 37, 38, 39] = 0
    antenna: Annotated[int, Meta(ge=0, lt=MAX_ANTENNAS)] = 0
    # The averaging window, if `rssi` is a running mean.
    mean_over_s: Annotated[float, Meta(ge=0, le=600)] = 0.0


class TimedReading(Reading):
    """One RSSI measurement in the plain JSON format."""

    # When it was measured: Unix seconds or milliseconds, or ISO 8601 (UTC by default).
    time: Annotated[float, Meta(ge=0, le=1000 * _MAX_UNIX_TIME_S)] | datetime | None = None


_decode = msgspec.json.Decoder(TimedReading | list[TimedReading]).decode
_convert = LenientJsonDecoder(TimedReading).convert_fields


def group_readings(
    readings: Iterable[Reading], now: float, context: DecoderContext
) -> list[Report]:
    """Group `readings` into one report per tag and anchor. Raises ValueError for a blank id."""
    links: dict[tuple[str, str], tuple[list[int], list[float]]] = {}
    reports = []
    for reading in readings:
        id, anchor = validate_identity(reading.tag), context.resolve_anchor(reading.anchor)
        tag = context.identities.resolve_id(id, id, now)
        if (link := (tag, anchor)) not in links:
            links[link] = [], []
            mean_s, rotates = reading.mean_over_s, is_probably_rotating(tag)
            reports.append(Report(now, now, *link, *links[link], None, mean_s, rotates))
        channels, rssi_dbm = links[link]
        while len(channels) <= reading.antenna:
            channels.append(0)
            rssi_dbm.append(NOT_HEARD_DBM)
        channels[reading.antenna], rssi_dbm[reading.antenna] = reading.channel % 37, reading.rssi
    return reports


def _to_unix_seconds(time: float | datetime) -> float:
    if isinstance(time, datetime):
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return time / 1000 if time > _MAX_UNIX_TIME_S else time


class _SenderClock:
    """Distinguishes an anchor's wrong clock from its backlog of old readings.

    The delay, arrival − time, is constant under a wrong clock, and falls while a backlog is sent.
    """

    def __init__(self) -> None:
        self._offset_s = 0.0
        self._candidate_offset_s = self._candidate_since = 0.0

    def get_age_s(self, time: float, now: float) -> float | None:
        """Return the age of a reading stamped `time` that arrives at `now`, or None if stale."""
        delay_s = now - time
        if abs(delay_s - self._offset_s) <= MAX_REPORT_AGE_S:
            self._candidate_offset_s = self._offset_s
        elif abs(delay_s - self._candidate_offset_s) > MAX_REPORT_AGE_S:
            self._candidate_offset_s, self._candidate_since = delay_s, now
        elif now - self._candidate_since > 2 * MAX_REPORT_AGE_S:
            self._offset_s = self._candidate_offset_s
        age_s = delay_s - self._offset_s
        return max(age_s, 0.0) if abs(age_s) <= MAX_REPORT_AGE_S else None


class _Decoder(MessageDecoder):
    def __init__(self, context: DecoderContext) -> None:
        super().__init__(context)
        self._get_clock = lru_cache(MAX_ANCHORS)(lambda anchor: _SenderClock())

    def decode_message(self, record: Record, segments: list[str], payload: bytes) -> DecodedInput:
        """Decode a message from `blepos/reading`."""
        try:
            message = _decode(payload)
        except ValueError:
            message = self._decode_valid_items(payload)
        readings = message if isinstance(message, list) else [message]
        reports = []
        for time, group in groupby(readings, lambda reading: reading.time):
            for report in group_readings(group, record.arrival, self.context):
                if time is not None:
                    clock = self._get_clock(report.anchor)
                    if (age_s := clock.get_age_s(_to_unix_seconds(time), record.arrival)) is None:
                        self.context.dropped["stale"] += 1
                        continue
                    report.time -= age_s
                reports.append(report)
        return DecodedInput(record, reports)

    def _decode_valid_items(self, payload: bytes) -> list[TimedReading]:
        """Return the valid readings in `payload`, and count the message if any is invalid."""
        message, readings = parse_lenient_json(payload), []
        items = message if isinstance(message, list) else [message]
        for item in items:
            with suppress(ValueError):
                # A reading whose `time` is invalid has no known age.
                if (reading := _convert(item)).time is not None or item.get("time") is None:
                    readings.append(reading)
        if len(readings) < len(items):
            self.context.dropped["malformed_message"] += 1
        return readings


class PlainReadings(Receiver):
    """The `[readings]` table."""

    code: ClassVar[int] = 0xFFFD
    description: ClassVar[str] = "receivers of plain JSON readings"
    traits: ClassVar[ReceiverTraits] = ReceiverTraits(listen_s=15, has_status=False)
    decoder_class: ClassVar[type[Decoder]] = _Decoder

    def get_reading_topics(self, service_prefix: str) -> list[str]:
        return [f"{service_prefix}/reading"]

    def get_state_topics(self, service_prefix: str) -> list[str]:
        return [f"{service_prefix}/reading/+/status"]
