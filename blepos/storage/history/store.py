"""The service's access to the history database: ordered writes, expiry and recovery."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from itertools import takewhile
from pathlib import Path

import structlog

from blepos.errors import InputError
from blepos.logs import FaultState
from blepos.storage.config import HistoryConfig
from blepos.storage.history import maintenance
from blepos.storage.history.journal import JournalEntry
from blepos.storage.history.schema import CorruptHistoryError
from blepos.storage.history.settings import get_purge_interval_s
from blepos.storage.history.timeline import ClockStep, Timeline
from blepos.storage.history.writer import HistoryWriter
from blepos.storage.retention import RetentionClock

type Operation = JournalEntry | ClockStep | Callable[[HistoryWriter], None]

_DAY_S = 86_400.0
_MAX_PENDING_ENTRIES = 2000  # half an hour of thirty tags, about 10 MB
_CONFIRMED_TIME_KEY = "confirmed time"
_LOGGED_LAG_S = _DAY_S

log = structlog.get_logger()


class HistoryStore:
    """Applies operations from a worker thread, and buffers them while writes fail.

    Unless `is_recording` is true, the database is open only during a call, and is never created.
    `directory` is the configuration directory.
    """

    def __init__(
        self, settings: HistoryConfig, directory: Path, is_recording: bool, dropped: Counter[str]
    ) -> None:
        self.settings, self.is_recording, self._dropped = settings, is_recording, dropped
        self._path, self._directory = Path(settings.file), directory
        self._writer: HistoryWriter | None = None
        self._timeline: Timeline | None = None
        self._quarantine_path: Path | None = None
        self._pending_operations: list[Operation] = []
        self._retention_clock, self._last_purge_s = RetentionClock(), -math.inf
        self._is_expiry_delayed = False
        self._lock = threading.RLock()
        self._write_fault = FaultState("not keeping the history")
        self._size_limit_fault = FaultState(
            "the history is full, so data newer than keep_days is deleted"
        )

    @property
    def failure_cause(self) -> str | None:
        return self._write_fault.cause

    @property
    def backlog(self) -> int:
        return len(self._pending_operations)

    def apply_operations(self, operations: list[Operation], now: float) -> bool:
        """Apply the backlog and `operations`, and return whether earlier points were lost."""
        with self._lock:
            self._pending_operations += operations
            if was_removed := not self._path.exists():
                was_removed = self._close_writer()
                if not self.is_recording:
                    self._pending_operations.clear()
                    return False
            try:
                self._write_pending(now)
            except (InputError, OSError) as error:
                return self._handle_write_error(error) or was_removed
            finally:
                if not self.is_recording:
                    self._close_writer()
            self._write_fault.clear()
            return was_removed

    def delete_tags(self, ids: Collection[str], now: float) -> None:
        """Delete the tags `ids`, after the backlog. On an error, it is also retried later."""
        with self._lock:
            self.apply_operations([lambda writer: writer.delete_tags(ids)], now)
            if self._pending_operations:  # a corrupt database may have just been quarantined
                self.apply_operations([], now)
            if self._pending_operations:
                raise InputError(self.failure_cause)

    def close(self, operations: list[Operation], now: float) -> None:
        """Apply the last `operations`, store the state of expiry, and close the database."""
        with self._lock:
            self._last_purge_s = -math.inf
            self.apply_operations(operations, now)
            self._close_writer()

    def _handle_write_error(self, error: Exception) -> bool:
        """Report `error`, and return whether entries were lost."""
        # Quarantine only once, or a failing SD card would fill with corrupt files.
        if isinstance(error, CorruptHistoryError) and not self._quarantine_path:
            self._close_writer()
            self._quarantine_path = maintenance.quarantine_database(self._path)
            self._write_fault.report_fault(f"{error.cause}; it is now {self._quarantine_path.name}")
            return True
        self._write_fault.report_fault(str(error))
        excess = self._pending_operations[:-_MAX_PENDING_ENTRIES]
        retained = [operation for operation in excess if not isinstance(operation, JournalEntry)]
        self._pending_operations[: len(excess)] = retained
        if lost_count := len(excess) - len(retained):
            self._dropped["unwritten_history"] += lost_count
        return bool(lost_count)

    def _write_pending(self, now: float) -> None:
        pending = self._pending_operations
        is_purge_due = time.monotonic() - self._last_purge_s >= get_purge_interval_s(self.settings)
        if not (self.is_recording or pending or is_purge_due):
            return
        writer = self._writer = self._writer or HistoryWriter(self._path)
        timeline = self._timeline = self._timeline or Timeline(writer)
        # Purge first, since the batch may need the space, but not before a step has moved visits.
        if is_purge_due and not any(isinstance(operation, ClockStep) for operation in pending):
            self._purge_expired(writer, timeline.to_history_time(now))
        while pending:
            entries = [*takewhile(lambda operation: isinstance(operation, JournalEntry), pending)]
            if isinstance(operation := pending[0], JournalEntry):
                timeline.write_entries([e for e in entries if isinstance(e, JournalEntry)])
            elif isinstance(operation, ClockStep):
                timeline.apply_clock_step(operation)
            else:
                operation(writer)
            del pending[: len(entries) or 1]
        if self.is_recording and writer.enforce_size_limit(self.settings.max_mb * 1e6):
            self._size_limit_fault.report_fault(
                f"it has reached {self.settings.max_mb:g} MB; raise max_mb"
            )

    def _purge_expired(self, writer: HistoryWriter, now: float) -> None:
        """Delete the expired visits, and the copies that were archived `keep_days` ago."""
        state, retention_s = writer.read_retention_state(), self.settings.keep_days * _DAY_S
        confirmed_time, cutoff, elapsed_s = self._retention_clock.compute_expiry(
            state.get(_CONFIRMED_TIME_KEY), now, retention_s, writer.get_time_range()
        )
        if now - confirmed_time > _LOGGED_LAG_S and not self._is_expiry_delayed:
            self._is_expiry_delayed = True
            lag_days = round((now - confirmed_time) / _DAY_S)
            log.info("the clock is ahead of the history, which expires gradually", days=lag_days)
        writer.delete_before(cutoff)
        new_state = {_CONFIRMED_TIME_KEY: confirmed_time}
        for copy_path in maintenance.list_archived_copies(self._path, self._directory):
            # The inode distinguishes this copy from an earlier one of the same name.
            key = f"age of {copy_path.parent.name}/{copy_path.name} {copy_path.stat().st_ino}"
            new_state[key] = state[key] + elapsed_s if key in state else 0.0
            if new_state[key] > retention_s:
                maintenance.delete_database(copy_path)
                del new_state[key]
        writer.write_retention_state(new_state)
        self._last_purge_s = time.monotonic()

    def _close_writer(self) -> bool:
        """Close the database, and return whether it was open."""
        writer, self._writer, self._timeline = self._writer, None, None
        if writer:
            writer.close()
        return bool(writer)
