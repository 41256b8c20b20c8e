"""Protection of stored data against a wrong wall clock."""

import time
from collections.abc import Collection
from typing import NamedTuple

CATCH_UP_RATE = 2.0  # the limit of the confirmed time's rate, relative to the monotonic clock

_MIN_STEP_S = 1.0
_BOOT_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # includes system suspension


class Expiry(NamedTuple):
    """The result of `RetentionClock.compute_expiry`."""

    confirmed_time: float  # to store with the data, and to pass to the next call
    cutoff: float  # records before this time have expired
    elapsed_s: float  # monotonic time since the previous call


class RetentionClock:
    """Decides when records expire, without relying on any single reading of the wall clock.

    A clock that is a year ahead cannot be distinguished from a year of downtime. Age is therefore
    measured against a confirmed time, which follows the wall clock at a limited rate:

        confirmed ← max(confirmed, min(now, confirmed + CATCH_UP_RATE · elapsed_s))
    """

    def __init__(self) -> None:
        self._last_call_s: float | None = None

    def compute_expiry(
        self,
        confirmed_time: float | None,
        now: float,
        retention_s: float,
        record_times: Collection[float],
    ) -> Expiry:
        """Return the new confirmed time, and the cutoff for records kept for `retention_s`.

        `confirmed_time` is the stored result of an earlier call, or None. `record_times` includes
        the first and last times of the stored records.
        """
        monotonic_s = time.monotonic()
        elapsed_s = 0.0 if self._last_call_s is None else monotonic_s - self._last_call_s
        self._last_call_s = monotonic_s
        oldest, newest = min(record_times, default=now), max(record_times, default=now)
        if confirmed_time is None:
            confirmed_time = min(newest, now)
        # Nothing expires at the time of the oldest record, so it is safe to skip to it.
        reachable_time = max(confirmed_time + CATCH_UP_RATE * elapsed_s, oldest)
        # A clock that is behind does not lower the confirmed time below the newest record.
        confirmed_time = max(min(confirmed_time, newest), min(reachable_time, now))
        return Expiry(confirmed_time, min(confirmed_time, now) - retention_s, elapsed_s)


class WallClockWatch:
    """Distinguishes a setting of the wall clock from a suspension of the process or the system."""

    def __init__(self) -> None:
        self._boot_time = time.time() - time.clock_gettime(_BOOT_CLOCK)

    def measure_step_s(self, now: float) -> float:
        """Return how far the wall clock, which reads `now`, was set since the previous call."""
        step_s = now - time.clock_gettime(_BOOT_CLOCK) - self._boot_time
        if abs(step_s) < _MIN_STEP_S:
            return 0.0
        self._boot_time += step_s
        return step_s
