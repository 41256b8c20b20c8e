"""A Unix-time clock that advances monotonically between reported clock steps."""

import time
from collections.abc import Callable

_MIN_STEP_S = 1.0
_MIN_PAUSE_S = 5.0  # the service reads the clock every second


class Clock:
    """Monotonic time plus an offset that is updated only when the wall clock steps.

    A Raspberry Pi's wall clock steps when it first synchronises over the network. A suspension of
    the process is also reported as a step, because no input could be received during it.
    """

    def __init__(self) -> None:
        self.on_step: list[Callable[[float], None]] = []  # called with the forward step in seconds
        self._last_read_s = time.monotonic()
        self._offset_s = time.time() - self._last_read_s

    def now(self) -> float:
        """Return the Unix time, after calling the `on_step` listeners if a step is detected."""
        monotonic_s = time.monotonic()
        wall_step_s = time.time() - monotonic_s - self._offset_s
        elapsed_s, self._last_read_s = monotonic_s - self._last_read_s, monotonic_s
        step_s = elapsed_s if elapsed_s > _MIN_PAUSE_S else 0.0
        # Read the monotonic clock again: a pause between the two reads would look like a step.
        if abs(wall_step_s) > _MIN_STEP_S and time.monotonic() - monotonic_s < _MIN_STEP_S / 10:
            self._offset_s += wall_step_s
            step_s += wall_step_s
        if step_s:
            for listener in self.on_step:
                listener(step_s)
        return monotonic_s + self._offset_s
