"""Logging to standard error: console format on a terminal, JSON Lines otherwise."""

import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Callable

import structlog
from structlog.typing import EventDict

from blepos.errors import InputError

FAULT_COUNTS = Counter[str]()  # number of occurrences of each fault, by log event

_MAX_IDENTICAL_LINES = 3
_MAX_LINES_PER_EVENT = 100
_RATE_LIMIT_PERIOD_S = 3600.0


def configure_logging(level: int = logging.INFO) -> None:
    """Configure structlog to write rate-limited events of at least `level` to standard error."""
    structlog.configure(
        processors=[
            _RateLimiter(),
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.dev.ConsoleRenderer()
            if sys.stderr.isatty()
            else structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _StderrLogger(),
    )


def call_isolated(function: Callable[..., object], *arguments: object) -> None:
    """Call `function(*arguments)` and log any exception, so that positioning continues."""
    try:
        function(*arguments)
    except Exception as error:
        report_failure(getattr(function, "__qualname__", "a handler"), error)


def report_failure(name: str, error: Exception) -> None:
    """Log and count `error` of the component `name`, with a traceback if it is unexpected."""
    FAULT_COUNTS[event := "a part of the service failed; positions go on"] += 1
    is_bug = not isinstance(error, InputError | OSError)
    structlog.get_logger().error(event, part=name, cause=str(error), exc_info=is_bug)


class FaultState:
    """Logs and counts a persistent fault once per cause instead of at every retry."""

    def __init__(self, event: str) -> None:
        self._event = event
        self._cause: str | None = None

    def report_fault(self, cause: str) -> None:
        """Log and count the fault, unless `cause` is already the active cause."""
        if cause != self._cause:
            self._cause = cause
            FAULT_COUNTS[self._event] += 1
            structlog.get_logger().warning(self._event, cause=cause)

    @property
    def cause(self) -> str | None:
        """The cause last reported, or None if the fault is cleared."""
        return self._cause

    def clear(self) -> None:
        self._cause = None


class _StderrLogger:
    """An unbuffered logger that counts write errors, such as a full disk, without raising."""

    def msg(self, line: str) -> None:
        try:
            os.write(2, f"{line}\n".encode(errors="backslashreplace"))
        except OSError:
            FAULT_COUNTS["a line of the log was lost"] += 1

    debug = info = warning = error = critical = msg


class _RateLimiter:
    """A structlog processor that limits log volume, so that it cannot wear out an SD card.

    Each event name has a separate quota, so a flood of one event cannot suppress another.
    """

    def __init__(self) -> None:
        self._counts, self._period_end_s = Counter[object](), 0.0

    def __call__(self, _logger: object, level: str, event_dict: EventDict) -> EventDict:
        if time.monotonic() > self._period_end_s:
            self._counts, self._period_end_s = Counter(), time.monotonic() + _RATE_LIMIT_PERIOD_S
        limits = {
            repr(event_dict): _MAX_IDENTICAL_LINES,
            (level, event_dict["event"]): _MAX_LINES_PER_EVENT,
        }
        if any(self._counts[key] == limit for key, limit in limits.items()):
            raise structlog.DropEvent
        self._counts.update(limits.keys())
        if any(self._counts[key] == limit for key, limit in limits.items()):
            event_dict["note"] = "more of these are left out for up to an hour"
        return event_dict
