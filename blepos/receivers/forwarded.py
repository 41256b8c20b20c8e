"""Batches of reports that a gateway forwards to the worker that owns their tags' shard."""

import math
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta, Struct

from blepos.core.records import MAX_ANTENNAS, Report, Status
from blepos.receivers.clocks import ArrivalClockAligner
from blepos.receivers.inputs import Battery, DecodedInput, ReceiverTraits, Record
from blepos.receivers.payloads import Id, Percent, Rssi, Volts
from blepos.receivers.receiver import Decoder, DecoderContext, Receiver
from firmware_protocol.messages import CLOCK_PERIOD_MS

MAX_BATCH_REPORTS = 500
LEASE_RENEWAL_INTERVAL_S = 2.0  # a gateway renews its anchors' leases this often
_LEASE_S = 3 * LEASE_RENEWAL_INTERVAL_S + 0.5
_MAX_GATEWAYS = 10_000

Channels = Annotated[Sequence[Annotated[int, Meta(ge=0, le=2)]], Meta(max_length=MAX_ANTENNAS)]
RssiValues = Annotated[Sequence[Rssi], Meta(min_length=1)]
Seconds = Annotated[float, Meta(ge=0, le=86_400)]
_Milliseconds = Annotated[int, Meta(ge=0, lt=CLOCK_PERIOD_MS)]


class Batch(Struct):
    """One forwarded message. It has no wall-clock time, so the hosts' clocks need not agree."""

    gateway: Id
    clock_ms: _Milliseconds  # the monotonic clock at sending
    # The first item is the age.
    reports: list[tuple[_Milliseconds, Id, Id, Channels, RssiValues, Seconds]]
    # Each anchor's key, remaining lease (0 if it is dead) and `away_after_s`.
    anchors: list[tuple[Id, _Milliseconds, Seconds | None]] = []
    batteries: list[tuple[Id, Percent | None, Volts | None]] = []
    offsets_db: dict[Id, Rssi] = {}  # the RSSI offsets that anchors state, by anchor


_decode = msgspec.json.Decoder(Batch).decode


@lru_cache(maxsize=1 << 15)
def get_shard_index(tag: str, shard_count: int) -> int:
    """Return the shard, from 0 to `shard_count` − 1, to which `tag` belongs."""
    return zlib.crc32(tag.encode()) % shard_count


def encode_batch(
    gateway: str,
    reports: Sequence[Report],
    now: float,
    monotonic_s: float,
    statuses: Iterable[Status] = (),
    batteries: Iterable[Battery] = (),
) -> bytes:
    """Encode a batch. Statuses are sent as leases, so they expire if `gateway` fails."""
    rows = [
        (_to_milliseconds(now - r.time), r.tag, r.anchor, r.channels, r.rssi_dbm, r.mean_over_s)
        for r in reports
    ]
    anchors = [
        (
            s.anchor,
            0 if s.alive is False else _to_milliseconds(min(s.until - now, _LEASE_S)),
            s.away_after_s,
        )
        for s in statuses
    ]
    offsets_db = {report.anchor: report.offset_db for report in reports if report.offset_db}
    clock_ms = _to_milliseconds(monotonic_s) % CLOCK_PERIOD_MS
    return msgspec.json.encode(Batch(gateway, clock_ms, rows, anchors, list(batteries), offsets_db))


def _to_milliseconds(seconds: float) -> int:
    return max(round(seconds * 1000), 0)


class _Decoder(Decoder):
    def __init__(self, context: DecoderContext) -> None:
        super().__init__(context)
        self._clocks = ArrivalClockAligner()
        self._gateways: set[str] = set()

    def decode_record(self, record: Record) -> DecodedInput:
        batch, now = _decode(record.data.partition(b"\0")[2]), record.arrival
        if any(len(row[3]) != len(row[4]) for row in batch.reports):
            raise ValueError("a report has different numbers of channels and RSSI values")
        self._gateways.add(batch.gateway)
        if len(self._gateways) > _MAX_GATEWAYS:
            self._clocks, self._gateways = ArrivalClockAligner(), set()
        # A delayed batch keeps its true age, so it can become stale.
        send_time, resolve_anchor = (
            self._clocks.align_timestamp(batch.gateway, batch.clock_ms, now),
            self.context.resolve_anchor,
        )
        reports = [
            Report(
                now,
                send_time - age_ms / 1000,
                tag,
                resolve_anchor(anchor),
                channels,
                rssi_dbm,
                None,
                mean_over_s,
                offset_db=batch.offsets_db.get(anchor, 0.0),
            )
            for age_ms, tag, anchor, channels, rssi_dbm, mean_over_s in batch.reports
        ]
        statuses = [
            Status(
                now,
                resolve_anchor(anchor),
                lease_ms > 0,
                send_time + lease_ms / 1000 if lease_ms else math.inf,
                away_after_s,
            )
            for anchor, lease_ms, away_after_s in batch.anchors
        ]
        batteries = [Battery(*row) for row in batch.batteries]
        return DecodedInput(record, reports, batteries=batteries, statuses=statuses)


class ForwardedInput(Receiver):
    """The input of a worker, configured by the `[node]` table."""

    shard_index: int

    code: ClassVar[int] = 0xFFFC
    description: ClassVar[str] = "the site's gateways"
    traits: ClassVar[ReceiverTraits] = ReceiverTraits(
        listen_s=2 * LEASE_RENEWAL_INTERVAL_S, lease_s=_LEASE_S, is_forwarded=True
    )
    decoder_class: ClassVar[type[Decoder]] = _Decoder

    def get_reading_topics(self, service_prefix: str) -> list[str]:
        return [f"{service_prefix}/reports/{self.shard_index}"]
