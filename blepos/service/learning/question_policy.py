"""Decides when a question may be asked, and which intervals are easy to answer. It does no I/O."""

from collections import deque
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from msgspec import Struct

from blepos.core.records import AWAY, Event, Position, ZoneChange
from blepos.storage.dataset import LabelInterval

LONG_VISIT_S = 3600.0  # a stationary period of this length can be recalled
_RECALL_S = 12 * 3600.0  # for this long after it ends
_VISIT_MARGIN_S = 60.0  # movement is detected up to this late
_MAX_LONG_VISITS = 50
_MIN_CURRENT_S, _MAX_CURRENT_S = 20.0, 120.0  # the readings that an answer about "now" labels
_MAX_POSITION_AGE_S = 60.0
_MAX_BACKOFF_EXPONENT = 4


class QuestionHistory(Struct):
    """When the last question was asked. It is stored, so that a restart does not ask again."""

    last_time: float | None = None
    unanswered_count: int = 0  # consecutive

    def compute_delay_s(self, now: float, interval_s: float) -> float:
        """Return the time until the next question. Each ignored question doubles `interval_s`.

        A `last_time` after `now` counts as `now`, so a wrong clock delays by one interval at most.
        """
        if self.last_time is None:
            return 0.0
        exponent = min(max(self.unanswered_count - 1, 0), _MAX_BACKOFF_EXPONENT)
        return max(interval_s * 2.0**exponent - max(now - self.last_time, 0), 0)


def is_quiet_time(now: float, quiet_hours: Sequence[float]) -> bool:
    """Return whether the local time at `now` is from the first of `quiet_hours` to the second."""
    if not quiet_hours:
        return False
    (start, end), local_time = quiet_hours, datetime.fromtimestamp(now)
    return (local_time.hour + local_time.minute / 60 - start) % 24 < (end - start) % 24


def format_question(name: str, interval: LabelInterval, is_ongoing: bool) -> str:
    """Return the sentence that asks where the tag `name` is, or was during `interval`."""
    if is_ongoing:
        return f"Which room is {name} in now?"
    start, end = datetime.fromtimestamp(interval.start), datetime.fromtimestamp(interval.end)
    start_format = "%H:%M" if (end - start).days < 1 else "%A %H:%M"
    return f"Where was {name} from {start:{start_format}} to {end:%H:%M}?"


@dataclass(slots=True)
class _Visit:
    """A present tag's time in its current zone, or at its current position if that is longer."""

    zone_entry_time: float
    last_time: float
    still_since: float | None = None

    @property
    def start(self) -> float:
        return min(self.zone_entry_time, self.still_since or self.zone_entry_time)


class VisitTracker:
    """Tracks each tag's current visit, and the recent long ones, from the pipeline's events."""

    def __init__(self) -> None:
        self._visits: dict[str, _Visit] = {}  # by tag id
        self._long_visits = deque[LabelInterval](maxlen=_MAX_LONG_VISITS)

    def handle_events(self, events: Iterable[Event], tag_ids: Container[str]) -> None:
        """Update the visits of `tag_ids` with `events`."""
        for event in events:
            if event.id not in tag_ids:
                continue
            visit = self._visits.get(event.id)
            if isinstance(event, Position):
                if not visit:
                    visit = self._visits[event.id] = _Visit(event.time, event.time)
                if event.still_since != visit.still_since:
                    self._record_long_visit(event.id, visit)
                visit.last_time, visit.still_since = event.time, event.still_since
            elif isinstance(event, ZoneChange) and visit and event.zone != event.left:
                visit.zone_entry_time = event.time
                if event.zone == AWAY:
                    self._record_long_visit(event.id, self._visits.pop(event.id))

    def discard_visits(self, tag_ids: Collection[str] | None = None) -> None:
        """Discard the visits of `tag_ids`, or of all tags if it is None."""
        for id in (
            {*self._visits, *(s.tag for s in self._long_visits)} if tag_ids is None else tag_ids
        ):
            self._visits.pop(id, None)
            for visit in [visit for visit in self._long_visits if visit.tag == id]:
                self._long_visits.remove(visit)

    def discard_long_visit(self, interval: LabelInterval) -> None:
        """Discard `interval` if it is a long visit, so that it is asked about only once."""
        if interval in self._long_visits:
            self._long_visits.remove(interval)

    def list_current_visits(self, now: float, min_duration_s: float) -> list[LabelInterval]:
        """Return the end of each visit that continues at `now` and lasted `min_duration_s`."""
        return [
            self.get_current_interval(id, now)
            for id, visit in self._visits.items()
            if now - visit.last_time < _MAX_POSITION_AGE_S and now - visit.start >= min_duration_s
        ]

    def list_long_visits(self, now: float) -> list[LabelInterval]:
        """Return the finished long visits that a person could still recall at `now`."""
        return [visit for visit in self._long_visits if now - visit.end < _RECALL_S]

    def get_current_interval(self, id: str, now: float) -> LabelInterval:
        """Return the interval up to `now` that the tag `id` has spent where it is."""
        duration_s = now - visit.start if (visit := self._visits.get(id)) else 0
        duration_s = min(max(duration_s, _MIN_CURRENT_S), _MAX_CURRENT_S)
        return LabelInterval(id, now - duration_s, now, None)

    def has_left(self, interval: LabelInterval, now: float) -> bool:
        """Return whether the tag of `interval` is away, or has settled elsewhere since its end.

        A phone that is picked up to answer has moved, but has not settled elsewhere.
        """
        visit = self._visits.get(interval.tag)
        return not visit or interval.end < visit.start < now - _VISIT_MARGIN_S

    def _record_long_visit(self, id: str, visit: _Visit) -> None:
        end = visit.last_time - _VISIT_MARGIN_S
        if visit.still_since is not None and end - visit.still_since >= LONG_VISIT_S:
            self._long_visits.append(LabelInterval(id, visit.still_since, end, None))
