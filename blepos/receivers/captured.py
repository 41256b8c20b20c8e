"""The record format of the service's captures: the pipeline's input, without unlisted devices.

Filtering the raw input would not be equivalent, because clock alignment uses all reports.
"""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Annotated, ClassVar, NamedTuple

import msgspec
from msgspec import Meta, Struct

from blepos.core.ids import MAX_ID_CHARACTERS
from blepos.core.method import Calibration
from blepos.core.records import Report, Status
from blepos.core.snapshot import TagSnapshot
from blepos.receivers.forwarded import Channels, RssiValues, Seconds
from blepos.receivers.inputs import DecodedInput, ReceiverTraits, Record
from blepos.receivers.payloads import Id, Rssi
from blepos.receivers.receiver import Decoder, Receiver

_Time = Annotated[float, Meta(ge=-1e12, le=1e12)]


class InitialState(NamedTuple):
    """The service's state when it began a capture. Format 2 has no `tags`."""

    calibration: Calibration | None = None
    tags: dict[str, TagSnapshot] | None = None


class _StoredReport(Struct, array_like=True, omit_defaults=True, gc=False):
    time: _Time
    tag: Id
    anchor: Id
    channels: Channels
    rssi_dbm: RssiValues
    mean_over_s: Seconds = 0.0
    offset_db: Rssi = 0.0

    def __post_init__(self) -> None:
        if len(self.channels) != len(self.rssi_dbm):
            raise ValueError("a report has different numbers of channels and RSSI values")


class _StoredStatus(Struct, array_like=True, gc=False):
    anchor: Annotated[str, Meta(max_length=MAX_ID_CHARACTERS)]
    alive: bool | None
    until: _Time | None
    away_after_s: Seconds | None


class _StoredInput(Struct, array_like=True, omit_defaults=True, gc=False):
    """Encoded as a MessagePack array. Captures store it, so fields may only be appended."""

    reports: list[_StoredReport]
    statuses: list[_StoredStatus] = []
    anchor_levels: list[_StoredReport] = []
    calibration: Calibration | None = None
    tags: dict[str, TagSnapshot] | None = None


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(_StoredInput).decode


def encode_pipeline_input(
    arrival: float,
    statuses: Sequence[Status],
    reports: Sequence[Report] = (),
    anchor_reports: Sequence[Report] = (),
    state: InitialState = InitialState(),  # noqa: B008
) -> Record:
    """Return a capture record of the inputs that the pipeline received at `arrival`."""
    stored_statuses = [
        _StoredStatus(s.anchor, s.alive, s.until if s.until < math.inf else None, s.away_after_s)
        for s in statuses
    ]
    stored = _StoredInput(
        _to_stored_reports(reports),
        stored_statuses,
        _to_stored_reports(anchor_reports),
        *state,
    )
    return Record(arrival, CapturedInput.code, _encode(stored))


def decode_initial_state(record: Record) -> InitialState:
    """Return the service's state at the start of a capture, if `record` holds one."""
    with suppress(ValueError):
        if record.kind == CapturedInput.code:
            return InitialState((stored := _decode(record.data)).calibration, stored.tags)
    return InitialState()


def remove_tags_from_record(record: Record, ids: Collection[str]) -> Record | None:
    """Return `record` without the reports and state of the tags `ids`, or None if that is all."""
    if record.kind != CapturedInput.code or not any(id.encode() in record.data for id in ids):
        return record
    stored = _decode(record.data)
    stored.reports = [report for report in stored.reports if report.tag not in ids]
    for id in ids:
        if stored.calibration:
            stored.calibration.tag_gains.pop(id, None)
        if stored.tags:
            stored.tags.pop(id, None)
    return (
        None if stored == _StoredInput([]) else Record(record.arrival, record.kind, _encode(stored))
    )


def _to_stored_reports(reports: Sequence[Report]) -> list[_StoredReport]:
    return [
        _StoredReport(r.time, r.tag, r.anchor, r.channels, r.rssi_dbm, r.mean_over_s, r.offset_db)
        for r in reports
    ]


class _Decoder(Decoder):
    def decode_record(self, record: Record) -> DecodedInput:
        stored, now = _decode(record.data), record.arrival
        statuses = [
            Status(
                now,
                s.anchor and self.context.resolve_anchor(s.anchor),
                s.alive,
                math.inf if s.until is None else s.until,
                s.away_after_s,
            )
            for s in stored.statuses
        ]
        reports = list(
            self.context.identities.resolve_reports(self._restore_reports(stored.reports, now))
        )
        anchor_reports = self._restore_reports(stored.anchor_levels, now)
        return DecodedInput(record, reports, anchor_reports=anchor_reports, statuses=statuses)

    def _restore_reports(self, rows: list[_StoredReport], now: float) -> list[Report]:
        resolve_anchor = self.context.resolve_anchor
        return [
            Report(
                now,
                r.time,
                r.tag,
                resolve_anchor(r.anchor),
                r.channels,
                r.rssi_dbm,
                None,
                r.mean_over_s,
                offset_db=r.offset_db,
            )
            for r in rows
        ]


class CapturedInput(Receiver):
    """The receiver type of the records in the service's captures."""

    code: ClassVar[int] = 0xFF01
    description: ClassVar[str] = "the service's captures"
    traits: ClassVar[ReceiverTraits] = ReceiverTraits(listen_s=0, is_forwarded=True)
    decoder_class: ClassVar[type[Decoder]] = _Decoder
