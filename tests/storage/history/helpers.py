"""Helpers that build a history from events, as the service does."""

from collections import Counter
from contextlib import closing

from blepos.core.records import Position
from blepos.storage.config import HistoryConfig
from blepos.storage.history.journal import Journal
from blepos.storage.history.store import HistoryStore
from blepos.storage.history.timeline import ClockStep
from blepos.storage.history.writer import HistoryWriter

TAG_NAMES = {"k1": "keys", "d1": "dog"}


def make_position(time, zone="hall", x=1.0, y=2.0, id="k1", floor=None, still_since=None):
    accuracy = None if x is None else 1.5
    return Position(id, time, x, y, accuracy, floor, zone, 4, None, still_since, id)


def write_history(path, *batches, names=TAG_NAMES, people=None):
    """Write `batches` of events to the history at `path`, each at the time of its last event."""
    journal = Journal(names, people)
    with closing(HistoryWriter(path)) as writer:
        for batch in batches:
            journal.handle_events(batch)
            writer.write(journal.drain_entries(now := batch[-1].time))
        journal.interrupt_visits(now)
        writer.write(journal.drain_entries(now))
    return writer


class RecorderHarness:
    """Drives the history recorder's disk operations, using event times instead of a clock."""

    def __init__(self, path, is_recording=True, **settings):
        self.dropped, self.journal = Counter(), Journal(TAG_NAMES)
        settings = HistoryConfig(str(path), **settings)
        self.store = HistoryStore(settings, path.parent, is_recording, self.dropped)

    def save_positions(self, positions):
        self.journal.handle_events(positions)
        now = positions[-1].time
        if self.store.apply_operations(self.journal.drain_entries(now), now):
            self.journal.reset_last_points()

    def step_clock(self, old_time, new_time):
        self.journal.interrupt_visits(old_time, resume=new_time)
        operations = [*self.journal.drain_entries(), ClockStep(new_time, new_time - old_time)]
        self.store.apply_operations(operations, new_time)

    def stop_service(self, now):
        self.journal.interrupt_visits(now)
        self.store.close(self.journal.drain_entries(), now)
