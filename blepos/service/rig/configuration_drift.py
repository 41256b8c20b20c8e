"""Detects anchors that have rebooted or missed a command, from the messages that they send."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import firmware_protocol as wire
from blepos.core.site import MAX_ANCHORS
from firmware_protocol.messages import SELF_ADDRESSES

_SAMPLE_SIZE = 8  # messages per read; drift persists, so a sample is enough
_CLOCK_TOLERANCE_S = 5.0  # reports arrive up to 3.1 s late
_MIN_TIMESTAMP_OUTLIERS = 3  # a single timestamp can be corrupt
_MAX_ATTEMPTS = 3  # then only the periodic sync, so one anchor cannot cause a broadcast flood
_DRIFT_EXPIRY_S = 8.0


@dataclass(slots=True)
class _DriftState:
    last_detected_s: float = -math.inf
    attempt_count: int = 0
    timestamp_outlier_count: int = 0


class ConfigurationDriftDetector:
    """Tracks each anchor's configuration drift, and limits the attempts to correct it."""

    def __init__(self) -> None:
        self._states: dict[str, _DriftState] = {}

    def detect_drift(
        self,
        messages: Sequence[wire.Message],
        now_s: float,
        mode: wire.Mode | None,
        filter_address: int | None,
        clock_s: float | None,
    ) -> set[str]:
        """Return the senders of `messages` that contradict `mode`, `filter_address` or `clock_s`.

        A criterion that is None is not checked.
        """
        drifted_senders = set()
        for message in messages[-_SAMPLE_SIZE:]:
            if type(message) is wire.Heartbeat:
                if mode not in (None, message.mode):
                    drifted_senders.add(message.sender)
            elif (
                type(message) is wire.Report
                and message.address not in SELF_ADDRESSES
                and (
                    mode == wire.Mode.SELF
                    or filter_address not in (None, message.address)
                    or (clock_s is not None and self._has_clock_stepped(message, clock_s))
                )
            ):
                drifted_senders.add(message.sender)
        for state in map(self._get_state, drifted_senders):
            if now_s - state.last_detected_s > _DRIFT_EXPIRY_S:
                state.attempt_count = 0
            state.last_detected_s = now_s
        return drifted_senders

    def register_attempt(self, senders: set[str]) -> bool:
        """Count a correction attempt for `senders`, and return whether any is within the limit."""
        states = [self._get_state(sender) for sender in senders]
        for state in states:
            state.attempt_count += 1
        return any(state.attempt_count <= _MAX_ATTEMPTS for state in states)

    def get_noncompliant_anchors(self, now_s: float) -> list[str]:
        """Return the anchors that still drift after `_MAX_ATTEMPTS` corrections."""
        states = self._states.items()
        return [
            id
            for id, state in states
            if state.attempt_count > _MAX_ATTEMPTS
            and now_s - state.last_detected_s < _DRIFT_EXPIRY_S
        ]

    def _has_clock_stepped(self, report: wire.Report, clock_s: float) -> bool:
        if abs(report.clock_ms / 1000 - clock_s) < _CLOCK_TOLERANCE_S:
            if state := self._states.get(report.sender):
                state.timestamp_outlier_count = 0
            return False
        state = self._get_state(report.sender)
        state.timestamp_outlier_count += 1
        return state.timestamp_outlier_count >= _MIN_TIMESTAMP_OUTLIERS

    def _get_state(self, sender: str) -> _DriftState:
        if sender not in self._states and len(self._states) >= 2 * MAX_ANCHORS:
            self._states.clear()  # line noise creates spurious sender ids
        return self._states.setdefault(sender, _DriftState())
