"""Maps anchor timestamps to one clock. Anchor clocks have offsets, drift, wrap and reset."""

from dataclasses import dataclass, field

from blepos.core.records import CLOCK_RESET_S
from firmware_protocol.messages import CLOCK_PERIOD_MS

_PERIOD_S = CLOCK_PERIOD_MS / 1000
_HALF_PERIOD_S = _PERIOD_S / 2
_LAG_TOLERANCE_S = 0.04
_MAX_DELAY_S = 30.0  # a greater lag is a clock step, not a delivery delay
_RECENT_RESET_S = 1.0  # a smaller timestamp also implies a step: two resets can be close together
_MAX_DRIFT_RATE = 1e-3  # well above any crystal's drift
_STEP_CONFIRMATION_S = 3.0  # a positive lag must be constant for this long to count as a clock step
_MIN_STEP_REPORTS = 3  # a single outlier timestamp must never step a clock
_MAX_BEHIND_S, _OFFSET_INCREMENT_S = 0.5, 0.001
_MAX_OFFSET_AGE_S = 10.0  # a clock without reports for longer may have been reset


def _wrap_difference(difference_s: float) -> float:
    """Wrap `difference_s` to within half a clock period of zero."""
    return (difference_s + _HALF_PERIOD_S) % _PERIOD_S - _HALF_PERIOD_S


@dataclass(slots=True)
class _Clock:
    offset_s: float
    reference_time: float = 0.0
    rank: int = 0
    outlier_count: int = 0
    outlier_lag_s: float = 0.0
    gaps_s: list[float] = field(default_factory=list)


class ArrivalClockAligner:
    """Aligns the clocks of a live stream by arrival time.

    Delivery delay is never negative, so the reports with the smallest lag give an anchor's offset.
    """

    def __init__(self, max_hold_s: float = 0.0) -> None:
        """`max_hold_s` is how long a sender may hold a report before it sends it."""
        self._clocks: dict[str, _Clock] = {}
        self._lag_tolerance_s = _LAG_TOLERANCE_S + max_hold_s

    def get_offsets_ms(self) -> dict[str, float]:
        """Return how far each active anchor's clock is ahead of the median clock."""
        newest_time = max((clock.reference_time for clock in self._clocks.values()), default=0.0)
        offsets_s = {
            a: c.offset_s
            for a, c in self._clocks.items()
            if newest_time - c.reference_time < _MAX_OFFSET_AGE_S
        }
        if not offsets_s:
            return {}
        # Any clock may have wrapped, so only differences between offsets can be sorted.
        first_s = next(iter(offsets_s.values()))
        ahead_s = {
            anchor: _wrap_difference(first_s - offset_s) for anchor, offset_s in offsets_s.items()
        }
        median_s = sorted(ahead_s.values())[(len(ahead_s) - 1) // 2]
        return {anchor: 1000 * (seconds - median_s) for anchor, seconds in ahead_s.items()}

    def align_timestamp(self, anchor: str, clock_ms: int, arrival: float) -> float:
        """Convert the timestamp `clock_ms` of `anchor` to the clock of `arrival`."""
        timestamp_s = clock_ms / 1000
        if not (clock := self._clocks.get(anchor)):
            clock = self._clocks[anchor] = _Clock(arrival - timestamp_s, arrival)
        # This runs for every report, so the common path avoids function calls.
        lag_s = (
            arrival - timestamp_s - clock.offset_s + _HALF_PERIOD_S
        ) % _PERIOD_S - _HALF_PERIOD_S
        if -self._lag_tolerance_s < lag_s < self._lag_tolerance_s:
            elapsed_s = arrival - clock.reference_time
            max_correction_s = _MAX_DRIFT_RATE * (elapsed_s if elapsed_s > 0 else -elapsed_s)
            correction = lag_s if lag_s < max_correction_s else max_correction_s
            clock.offset_s += correction
            clock.reference_time, clock.outlier_count = arrival, 0
            return arrival - lag_s + correction

        if abs(lag_s) < _MAX_DRIFT_RATE * (arrival - clock.reference_time):
            # The clock drifted during a long silence.
            self._clocks[anchor] = _Clock(arrival - timestamp_s, arrival)
            return arrival
        if not clock.outlier_count or abs(lag_s - clock.outlier_lag_s) > self._lag_tolerance_s:
            clock.reference_time, clock.outlier_count, clock.outlier_lag_s = arrival, 0, lag_s
        clock.outlier_count += 1
        may_be_late = 0 < lag_s < _MAX_DELAY_S and timestamp_s > _RECENT_RESET_S
        if may_be_late and arrival - clock.reference_time < _STEP_CONFIRMATION_S:
            return arrival - lag_s
        if clock.outlier_count >= _MIN_STEP_REPORTS:
            clock.offset_s, clock.reference_time, clock.outlier_count = (
                arrival - timestamp_s,
                arrival,
                0,
            )
        return arrival


class OrderClockAligner:
    """Aligns the clocks of a dump, which has no arrival times, by the order of its reports.

    The first anchor's clock is the reference. Consecutive reports of a tag mostly belong to one
    advertisement, which gives the other anchors' offsets.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._clocks: dict[str, _Clock] = {}
        self._latest: dict[str, tuple[int, float]] = {}
        self._pending_step: tuple[_Clock, float] | None = None

    def align_timestamp(self, anchor: str, clock_ms: int, tag: str) -> float:
        """Convert the timestamp `clock_ms` of `anchor`'s report of `tag` to the reference clock."""
        # This runs for every report, so the common path avoids function calls.
        timestamp_s, latest = clock_ms / 1000, self._latest.get(tag)
        if (clock := self._clocks.get(anchor)) is None:
            clock = self._add_clock(anchor, timestamp_s, latest)
        ahead_s = (
            timestamp_s + clock.offset_s - self.now + _HALF_PERIOD_S
        ) % _PERIOD_S - _HALF_PERIOD_S
        if not (-CLOCK_RESET_S <= ahead_s <= CLOCK_RESET_S or self._is_pause(clock, ahead_s)):
            return self.now
        time = self.now + ahead_s
        clock.outlier_count, self._pending_step = 0, None
        # A clock is aligned only to clocks seen before it, which prevents feedback loops.
        if latest is None:
            if len(self._latest) > 50_000:
                self._latest.clear()
        elif latest[0] < clock.rank:
            clock.gaps_s.append(latest[1] - time)
            if len(clock.gaps_s) == 15:
                # A gap is one advertising interval too low when this anchor reported first, and too
                # high only when it was late, which is rarer. An upper quantile is therefore used.
                clock.offset_s += sorted(clock.gaps_s)[10]
                clock.gaps_s.clear()
        self._latest[tag] = clock.rank, time
        if ahead_s > 0.0:
            self.now = time
        return time

    def align_unshared_timestamp(self, sender: str, clock_ms: int) -> float:
        """Align a `sender` that shares no advertisements, correcting only its backward drift."""
        time = self.align_timestamp(sender, clock_ms, sender)
        if self.now - time > _MAX_BEHIND_S:
            self._clocks[sender].offset_s += _OFFSET_INCREMENT_S
        return time

    def _add_clock(
        self, anchor: str, timestamp_s: float, latest: tuple[int, float] | None
    ) -> _Clock:
        """Return a new clock for `anchor`, reading `timestamp_s` at the tag's `latest` time."""
        if not self._clocks:
            self.now = timestamp_s
        start = latest[1] if latest and self.now - latest[1] < CLOCK_RESET_S else self.now
        clock = self._clocks[anchor] = _Clock(start - timestamp_s, rank=len(self._clocks))
        return clock

    def _is_pause(self, clock: _Clock, ahead_s: float) -> bool:
        """Return whether a jump of `ahead_s` is elapsed time, which two clocks must confirm.

        A jump of a single clock is a clock step, and is removed from its offset once confirmed.
        """
        if (
            ahead_s > 0
            and self._pending_step
            and abs(ahead_s - self._pending_step[1]) < CLOCK_RESET_S
        ):
            first_clock = self._pending_step[0]
            if first_clock is not clock or len(self._clocks) == 1:
                return True
        self._pending_step = clock, ahead_s
        clock.outlier_count += 1
        if clock.outlier_count >= _MIN_STEP_REPORTS:
            clock.offset_s -= ahead_s
            clock.outlier_count = 0
            clock.gaps_s.clear()
        return False
