"""Derives anchor statuses from liveness signals.

It depends only on the records, so a replay gives the same statuses as the live run.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from blepos.core.records import OTHER_ANCHORS, Status
from blepos.core.site import MAX_ANCHORS
from blepos.receivers.hang_detector import HangDetector
from blepos.receivers.inputs import DecodedInput, ReceiverTraits, Record

_MIN_RENEWAL_INTERVAL_S = 1.0
_MAX_TRACKED_ANCHORS = 10 * MAX_ANCHORS

_InputId = tuple[int, int]  # receiver code and port index


@dataclass(slots=True)
class _AnchorState:
    input_id: _InputId
    traits: ReceiverTraits
    alive: bool | None = False
    has_status_topic: bool = False
    status_time: float = -math.inf
    renewal_time: float = -math.inf  # reports between `status_time` and this emit no status

    def update_status(self, key: str, alive: bool | None, now: float) -> Status:
        """Set the state to `alive` at `now`, and return the status to emit for anchor `key`."""
        self.alive, self.status_time, lease_s = alive, now, self.traits.lease_s
        self.renewal_time = (
            now if alive is False else now + _MIN_RENEWAL_INTERVAL_S if lease_s else math.inf
        )
        until = now + lease_s if alive and lease_s else math.inf
        return Status(now, key, alive, until, self.traits.away_after_s)


class LivenessTracker:
    """Tracks each anchor by its status topic, by a lease that any signal renews, or by neither."""

    def __init__(self) -> None:
        self._anchors: dict[str, _AnchorState] = {}
        self._unconfirmed: dict[str, tuple[int, float]] = {}  # signal count, last signal time
        self._disconnected_inputs: set[_InputId] = set()
        self._traits: dict[_InputId, ReceiverTraits] = {}
        self._hang_detector = HangDetector()

    def derive_statuses(self, decoded: DecodedInput) -> Sequence[Status]:
        """Update the state with `decoded`, and return the new statuses."""
        statuses = self._derive_reported_statuses(decoded)
        if decoded.traits.lease_s or decoded.traits.is_forwarded:
            return statuses
        now, reports = decoded.record.arrival, decoded.reports or decoded.anchor_reports
        if reports and (hung_keys := self._hang_detector.add_reports(reports, now)):
            hung_anchors = ((key, self._anchors.get(key)) for key in hung_keys)
            return [
                *statuses,
                *(a.update_status(k, False, now) for k, a in hung_anchors if a and a.alive),
            ]
        return statuses

    def _derive_reported_statuses(self, decoded: DecodedInput) -> Sequence[Status]:
        record, anchors = decoded.record, self._anchors
        if record.connected is not None:
            return self._handle_connection_change(record, decoded.traits)
        if not (decoded.liveness_signals or decoded.statuses or self._disconnected_inputs):
            now = record.arrival
            for report in decoded.reports or decoded.anchor_reports:
                anchor = anchors.get(report.anchor)
                if not (anchor and anchor.status_time <= now < anchor.renewal_time):
                    break
            else:
                return ()  # the fast path, for nearly every record
        return [*self._generate_statuses(decoded)]

    def _generate_statuses(self, decoded: DecodedInput) -> Iterator[Status]:
        now = decoded.record.arrival
        if decoded.reports or decoded.liveness_signals or decoded.statuses:
            yield from self._set_input_state(decoded.record, decoded.traits, is_connected=True)
        for status in decoded.statuses:  # forwarded by another process
            if anchor := self._get_or_register(status.anchor, decoded):
                anchor.status_time, anchor.renewal_time = (
                    now,
                    now if status.alive is False else status.until,
                )
            yield status
        if decoded.traits.is_forwarded and not decoded.traits.lease_s:
            return
        for key, online in decoded.liveness_signals:
            if anchor := self._get_or_register(key, decoded):
                anchor.has_status_topic = online is not None
                if online and not (anchor.alive or decoded.traits.lease_s):
                    self._hang_detector.watch_anchor(key, decoded.traits.away_after_s)
                if not (
                    online and anchor.alive and anchor.status_time <= now < anchor.renewal_time
                ):
                    yield anchor.update_status(key, bool(online), now)
                if online is None:
                    del self._anchors[key]
        for report in decoded.reports or decoded.anchor_reports:
            existing = self._anchors.get(key := report.anchor)
            if existing and existing.status_time <= now < existing.renewal_time:
                continue
            if anchor := self._get_or_register(key, decoded):
                is_verifiable = anchor.has_status_topic or anchor.traits.lease_s
                yield anchor.update_status(key, True if is_verifiable else None, now)

    def _get_or_register(self, key: str, decoded: DecodedInput) -> _AnchorState | None:
        """Return the state of anchor `key`, or None if it is unconfirmed or over the limit."""
        input_id = decoded.record.kind, decoded.record.port
        if anchor := self._anchors.get(key):
            anchor.input_id, anchor.traits = input_id, decoded.traits
        elif len(self._anchors) < _MAX_TRACKED_ANCHORS and self._confirm_anchor(key, decoded):
            anchor = self._anchors[key] = _AnchorState(input_id, decoded.traits)
        return anchor

    def _confirm_anchor(self, key: str, decoded: DecodedInput) -> bool:
        """Count a signal from anchor `key`, and return whether `min_signal_count` is reached."""
        signal_count, last_signal_time = self._unconfirmed.pop(key, (0, -math.inf))
        now = decoded.record.arrival
        signal_count = (
            signal_count + 1
            if abs(now - last_signal_time) < (decoded.traits.lease_s or math.inf)
            else 1
        )
        if signal_count < decoded.traits.min_signal_count:
            if len(self._unconfirmed) >= _MAX_TRACKED_ANCHORS:
                self._unconfirmed.clear()
            self._unconfirmed[key] = signal_count, now
        return signal_count >= decoded.traits.min_signal_count

    def _handle_connection_change(self, record: Record, traits: ReceiverTraits) -> list[Status]:
        input_id, now = (record.kind, record.port), record.arrival
        input_anchors = {
            key: anchor for key, anchor in self._anchors.items() if anchor.input_id == input_id
        }
        if not record.connected:
            dead_statuses = [
                anchor.update_status(key, False, now) for key, anchor in input_anchors.items()
            ]
            return dead_statuses + self._set_input_state(record, traits, is_connected=False)
        if traits.lease_s:  # an open port does not show that any anchor is alive
            return []
        # Anchors with a status topic announce their own return.
        unknown_statuses = [
            anchor.update_status(key, None, now)
            for key, anchor in input_anchors.items()
            if not anchor.has_status_topic
        ]
        return (
            unknown_statuses
            if traits.has_status
            else unknown_statuses + self._set_input_state(record, traits, is_connected=True)
        )

    def _set_input_state(
        self, record: Record, traits: ReceiverTraits, is_connected: bool
    ) -> list[Status]:
        """Mark the input of `record` as connected or not, and return the `OTHER_ANCHORS` status.

        Anchors that have not been detected yet can be alive only while some input is connected.
        """
        input_id = record.kind, record.port
        if is_connected and input_id not in self._disconnected_inputs:
            return []
        self._traits[input_id] = traits
        (self._disconnected_inputs.discard if is_connected else self._disconnected_inputs.add)(
            input_id
        )
        alive = None if self._traits.keys() - self._disconnected_inputs else False
        away_after_s = max(traits.away_after_s for traits in self._traits.values())
        return [Status(record.arrival, OTHER_ANCHORS, alive, math.inf, away_after_s)]
