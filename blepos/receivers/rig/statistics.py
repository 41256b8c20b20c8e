"""Per-anchor traffic statistics of one coordinator, for `anchors list` and `doctor`."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import firmware_protocol as wire
from blepos.core.ids import normalize_anchor_id
from blepos.core.records import Report
from blepos.core.site import MAX_ANCHORS
from blepos.receivers.clocks import ArrivalClockAligner
from blepos.receivers.diagnostic_session import DiagnosticSession
from blepos.receivers.inputs import DecodedInput
from firmware_protocol.messages import SELF_ADDRESSES

MAX_MESSAGE_GAP_S = 2.5  # a working anchor sends a message every 2 s

_STRONG_RSSI_DBM = -80  # if one antenna receives this, every working antenna beside it receives too


@dataclass(slots=True)
class AnchorStatistics:
    """Counters of one anchor. Times are on the `RigStatistics.active_s` clock."""

    last_seen_s: float = 0.0
    report_count: int = 0
    mode: wire.Mode | None = None
    strong_report_count: int = 0
    # Reports in which each antenna had a reading.
    antenna_counts: Counter[int] = field(default_factory=Counter)


class RigStatistics(DiagnosticSession):
    """A diagnostic session that counts the bytes, reports and heartbeats of one coordinator."""

    def __init__(self, start_time: float, description: str = "") -> None:
        super().__init__(start_time, description)
        self.byte_count = 0
        self.active_s = 0.0  # excludes pauses of the whole rig
        self._last_message_time = start_time
        self._anchor_statistics: dict[str, AnchorStatistics] = defaultdict(AnchorStatistics)
        self._clocks = ArrivalClockAligner()

    @property
    def anchors(self) -> dict[str, AnchorStatistics]:
        """The statistics by anchor key, without spurious senders caused by line noise."""
        return {key: self._anchor_statistics[key] for key in sorted(self.health_monitor.anchors)}

    def get_clock_offsets_ms(self) -> dict[str, float]:
        """Return each confirmed anchor's clock offset from the median clock."""
        anchors = self.anchors
        return {
            key: offset_ms
            for key, offset_ms in self._clocks.get_offsets_ms().items()
            if key in anchors
        }

    def handle_input(self, decoded: DecodedInput) -> None:
        super().handle_input(decoded)
        self.byte_count += len(decoded.record.data)
        for report in decoded.reports:
            self._count_report(report)
        for message in decoded.messages:
            if type(message) is wire.Heartbeat:
                statistics = self._mark_seen(
                    normalize_anchor_id(message.sender), decoded.record.arrival
                )
                statistics.mode = wire.Mode(message.mode)
            elif (
                type(message) is wire.Report
                and message.address not in SELF_ADDRESSES
                and (key := normalize_anchor_id(message.sender)) in self._anchor_statistics
            ):
                self._anchor_statistics[key].mode = wire.Mode.REMOTE
                self._clocks.align_timestamp(key, message.clock_ms, decoded.record.arrival)

    def end_session(self, now: float) -> None:
        super().end_session(now)
        self._advance_clock(now)
        self.health_monitor.measure_rates(max(self.active_s, 1e-3), now)

    def _advance_clock(self, now: float) -> None:
        if 0 < (gap_s := now - self._last_message_time) < MAX_MESSAGE_GAP_S:
            self.active_s += gap_s
        self._last_message_time = now

    def _count_report(self, report: Report) -> None:
        statistics = self._mark_seen(report.anchor, report.arrival)
        statistics.report_count += 1
        statistics.strong_report_count += max(report.rssi_dbm) >= _STRONG_RSSI_DBM
        for antenna, dbm in enumerate(report.rssi_dbm):
            statistics.antenna_counts[antenna] += dbm > wire.NOT_HEARD_DBM

    def _mark_seen(self, key: str, now: float) -> AnchorStatistics:
        """Mark anchor `key` as seen and return its statistics, which are not stored over the
        limit.
        """
        self._advance_clock(now)
        has_capacity = (
            key in self._anchor_statistics or len(self._anchor_statistics) < 2 * MAX_ANCHORS
        )
        statistics = self._anchor_statistics[key] if has_capacity else AnchorStatistics()
        statistics.last_seen_s = self.active_s
        return statistics
