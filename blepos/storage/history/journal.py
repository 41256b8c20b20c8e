"""Converts pipeline events to history entries. It does no I/O and reads no clock."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from blepos.core.people import PeopleTracker, PersonState
from blepos.core.records import AWAY, ELSEWHERE, Event, Position, ZoneChange

PERSON_PREFIX = "person/"  # starts a person's name and ids; a tag's name cannot contain a slash
MAX_FLUSH_INTERVAL_S = 30.0  # the service writes pending entries at least this often

# Path thinning. Between two stored points, the tag is assumed to be at the earlier one.
MIN_POINT_DISTANCE_M = 0.7  # well below the positioning error
MIN_POINT_INTERVAL_S = 0.9  # limits a moving tag to about one point per second
STATIONARY_AFTER_S = 20.0  # after this, apparent movement is treated as estimation noise
STATIONARY_POINT_DISTANCE_M, STATIONARY_POINT_INTERVAL_S = 4.0, 120.0  # either one suffices
MAX_POINT_INTERVAL_S = 600.0  # so that expiry cannot leave a tag without a point for long

_MIN_VISIT_S = 0.1  # the resolution of stored times; a single detection is still a visit
_MAX_AWAY_TAGS = 1000  # applies if no tags are listed, as transient devices never return


class SpanEnd(Enum):
    """How a span ends."""

    ONGOING = auto()
    LEFT = auto()
    INTERRUPTED = auto()  # the service stopped or lost reception


class VisitSpan(NamedTuple):
    """A visit to a zone, or its continuation.

    If `end` is before `start`, the span shortens the previous one.
    """

    zone: str
    start: float
    end: float
    ending: SpanEnd


class JournalEntry(NamedTuple):
    """One tag's spans and path points that have not been written yet."""

    id: str
    name: str
    spans: list[VisitSpan]
    points: list[Position]


@dataclass(slots=True)
class _TagState:
    """The unwritten history of a tag, or that of a person as derived from one tag."""

    name: str
    zone: str | None = None
    available: bool = True
    span_start: float | None = None  # the start of the next span; None during a gap
    transition_time: float = -math.inf  # the start of the current visit or gap
    last_seen_time: float = -math.inf
    last_point: Position | None = None
    spans: list[VisitSpan] = field(default_factory=list)
    points: list[Position] = field(default_factory=list)


@dataclass(slots=True)
class _PersonTrack:
    state: PersonState
    history: _TagState | None = None  # holds the current visit


def format_person_id(person: str, tag_id: str = "") -> str:
    """Return the id of the visits of `person` that derive from the tag `tag_id`."""
    return f"{PERSON_PREFIX}{person}/{tag_id}"


class Journal:
    """Accumulates visits and path points from events.

    `names` maps the id of each tag to record to its name; None records all tags. If `thinned` is
    false, every position is stored. People's states come from `people_tracker` if it is given,
    and otherwise from calls of `handle_people`.
    """

    def __init__(
        self,
        names: Mapping[str, str] | None,
        people_tracker: PeopleTracker | None = None,
        *,
        thinned: bool = True,
    ) -> None:
        self._names, self._people_tracker, self._thinned = names, people_tracker, thinned
        self._tags: dict[str, _TagState] = {}
        self._person_histories: dict[str, _TagState] = {}  # by the result of `format_person_id`
        self._people: dict[str, _PersonTrack] = {}  # by name

    @property
    def pending_tag_count(self) -> int:
        return sum(bool(tag.spans or tag.points) for tag in self._tags.values())

    def handle_events(self, events: Iterable[Event]) -> None:
        names = self._names
        for event in events:
            if names is not None and event.id not in names:
                continue
            if not (tag := self._tags.get(event.id)):
                tag = self._tags[event.id] = _TagState(names[event.id] if names else event.tag)
            if self._people_tracker:
                self.handle_people(self._people_tracker.handle_events([event]))
            if isinstance(event, Position):
                self._add_position(tag, event)
                for person in self._people.values():
                    if person.state.tag == tag.name and person.state.zone != AWAY:
                        self._extend_person_visit(person, event.time)
            elif isinstance(event, ZoneChange):
                # After a gap, only a position confirms that the tag is still in its zone.
                if tag.span_start is not None or (event.zone == AWAY and tag.available):
                    _start_visit(tag, event.zone, event.time)
                tag.zone = event.zone
            else:
                tag.available = event.available
                if not event.available:
                    _interrupt_visit(tag, event.time)
                elif tag.zone == AWAY:
                    _start_visit(tag, AWAY, event.time)

    def handle_people(self, states: Iterable[PersonState]) -> None:
        """Record the visits that `states` describe. A visit belongs to the tag that starts it."""
        for state in states:
            person = self._people.setdefault(state.name, _PersonTrack(state))
            person.state = state
            if not state.available:
                if person.history:
                    _interrupt_visit(person.history, state.time)
            elif person.history and person.history.span_start is not None:
                if state.zone != person.history.zone:
                    self._start_person_visit(person, state.time)
            elif state.zone == AWAY or state.last_seen == state.time:
                self._start_person_visit(person, state.time)

    def set_tag_names(self, names: Mapping[str, str], people: Collection[str], now: float) -> None:
        """Record only the tags in `names` and `people`, ending all other visits at `now`."""
        self._names = names
        for id, tag in self._tags.items():
            if id in names:
                tag.name = names[id]
            else:
                _interrupt_visit(tag, now)
        for name in [name for name in self._people if name not in people]:
            if history := self._people.pop(name).history:
                _interrupt_visit(history, now)

    def rename_zone(self, old: str, new: str) -> None:
        """Continue the visits to the zone `old` as visits to `new`."""
        for tag in [*self._tags.values(), *self._person_histories.values()]:
            tag.zone = new if tag.zone == old else tag.zone
        for person in self._people.values():
            if person.state.zone == old:
                person.state = replace(person.state, zone=new)

    def forget_tags(self, ids: Collection[str]) -> None:
        """Discard the unwritten data of the tags `ids`, and of people as derived from them."""
        for id in ids:
            self._tags.pop(id, None)
            for name, person in self._people.items():
                if self._person_histories.pop(format_person_id(name, id), None) is person.history:
                    person.history = None

    def interrupt_visits(self, time: float, resume: float | None = None) -> None:
        """End every visit at `time`, which starts a gap.

        After a clock step, `resume` is the same instant on the new clock.
        """
        for tag in [*self._tags.values(), *self._person_histories.values()]:
            was_away = tag.zone == AWAY and tag.span_start is not None
            _interrupt_visit(tag, time)
            tag.transition_time = -math.inf
            if resume is None:
                tag.zone = None
            elif was_away:
                _start_visit(tag, AWAY, resume)

    def reset_last_points(self) -> None:
        """Store each tag's next position unconditionally. Use this if stored points were lost."""
        for tag in self._tags.values():
            tag.last_point = None

    def drain_entries(self, now: float | None = None) -> list[JournalEntry]:
        """Return the entries since the last call, with ongoing visits extended to any `now`."""
        entries = []
        for id, tag in [*self._tags.items(), *self._person_histories.items()]:
            if now is not None and id in self._tags and self._is_evictable(id, tag):
                _interrupt_visit(self._tags.pop(id), now)
            elif now is not None and tag.span_start is not None and tag.zone:
                tag.spans.append(
                    VisitSpan(tag.zone, tag.span_start, max(now, tag.span_start), SpanEnd.ONGOING)
                )
                tag.span_start = tag.spans[-1].end
            if tag.spans:
                entries.append(JournalEntry(id, tag.name, tag.spans, tag.points))
                tag.spans, tag.points = [], []
        return entries

    def _is_evictable(self, id: str, tag: _TagState) -> bool:
        if self._names is None:
            return tag.zone == AWAY and len(self._tags) > _MAX_AWAY_TAGS
        return id not in self._names

    def _add_position(self, tag: _TagState, position: Position) -> None:
        if position.time < tag.transition_time:  # over MQTT, zone changes can overtake positions
            return
        if (zone := position.zone or ELSEWHERE) != tag.zone or tag.span_start is None:
            _start_visit(tag, zone, position.time)
        tag.last_seen_time, tag.available = position.time, True
        if not (self._thinned and tag.last_point) or _should_store_point(position, tag.last_point):
            tag.points.append(position)
            tag.last_point = position

    def _extend_person_visit(self, person: _PersonTrack, time: float) -> None:
        if person.history and person.history.span_start is not None:
            person.history.last_seen_time = max(time, person.history.last_seen_time)
        elif person.state.available:
            self._start_person_visit(person, time)

    def _start_person_visit(self, person: _PersonTrack, time: float) -> None:
        state = person.state
        tag_id = next((id for id, tag in self._tags.items() if tag.name == state.tag), None)
        if tag_id is None:
            return
        if person.history:
            time = _end_visit(person.history, state.zone, time)
        person.history = self._person_histories.setdefault(
            format_person_id(state.name, tag_id), _TagState(PERSON_PREFIX + state.name)
        )
        _start_visit(person.history, state.zone, time)


def _start_visit(tag: _TagState, zone: str, time: float) -> None:
    if tag.span_start is None or zone != tag.zone:
        time = _end_visit(tag, zone, time)
        tag.zone, tag.last_point = zone, None
        tag.span_start = tag.transition_time = tag.last_seen_time = time


def _end_visit(tag: _TagState, next_zone: str, time: float) -> float:
    """End any visit of `tag`, and return the time at which that to `next_zone` starts.

    A departure is detected only after the away timeout, so it is dated to the last position.
    """
    time = max(time, tag.transition_time)
    if tag.span_start is not None and tag.zone:
        if next_zone == AWAY:
            time = min(time, max(tag.last_seen_time, tag.transition_time + _MIN_VISIT_S))
        tag.spans.append(VisitSpan(tag.zone, tag.span_start, time, SpanEnd.LEFT))
        tag.span_start = None
    return time


def _interrupt_visit(tag: _TagState, time: float) -> None:
    """End the visit of `tag` as interrupted.

    Loss of reception is detected late, so a visit to a zone ends at the tag's last position instead
    of at `time`.
    """
    if tag.span_start is not None and tag.zone:
        end = time if tag.zone == AWAY else min(tag.last_seen_time, time)
        tag.spans.append(VisitSpan(tag.zone, tag.span_start, end, SpanEnd.INTERRUPTED))
        tag.span_start, tag.transition_time = None, time


def _should_store_point(position: Position, last_point: Position) -> bool:
    """Return whether `position` differs enough from `last_point`, in space or time, to store."""
    elapsed_s = position.time - last_point.time
    if elapsed_s >= MAX_POINT_INTERVAL_S or position.floor != last_point.floor:
        return True
    if position.x is None or position.y is None or last_point.x is None or last_point.y is None:
        return (position.x is None) != (last_point.x is None)
    if (
        elapsed_s < MIN_POINT_INTERVAL_S
        or (distance_m := math.hypot(position.x - last_point.x, position.y - last_point.y))
        < MIN_POINT_DISTANCE_M
    ):
        return False
    is_stationary = (
        position.still_since is not None
        and position.time - position.still_since >= STATIONARY_AFTER_S
    )
    return (
        not is_stationary
        or distance_m >= STATIONARY_POINT_DISTANCE_M
        or elapsed_s >= STATIONARY_POINT_INTERVAL_S
    )
