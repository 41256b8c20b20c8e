"""Writes the events of a replayed recording to a history."""

import math
from collections.abc import Generator, Iterable, Iterator

from msgspec.structs import replace

from blepos.storage.history.journal import MAX_FLUSH_INTERVAL_S, Journal
from blepos.storage.history.writer import HistoryWriter
from blepos.storage.replay import ReplayBatch


def record_history(
    writer: HistoryWriter, journal: Journal, batches: Iterable[ReplayBatch]
) -> Generator[ReplayBatch]:
    """Yield `batches` unchanged while writing their events through `journal` to `writer`.

    If the generator is closed early, the history holds everything yielded so far.
    """
    now = last_write_time = -math.inf
    try:
        for batch in batches:
            if batch.is_gap:
                journal.interrupt_visits(now)
            else:
                journal.handle_events(batch.events)
            if batch.is_gap or batch.now - last_write_time >= MAX_FLUSH_INTERVAL_S:
                writer.write(journal.drain_entries(last_write_time := batch.now))
            now = batch.now
            yield batch
    finally:
        journal.interrupt_visits(now)
        writer.write(journal.drain_entries(now))


def make_monotonic(batches: Iterable[ReplayBatch]) -> Iterator[ReplayBatch]:
    """Yield `batches` with times offset to cancel each backward step of the recording's clock."""
    offset_s, previous_time = 0.0, -math.inf
    for events, now, is_gap in batches:
        offset_s += max(previous_time - now, 0)
        if offset_s:
            events = [replace(event, time=event.time + offset_s) for event in events]
        yield ReplayBatch(events, now + offset_s, is_gap)
        previous_time = now
