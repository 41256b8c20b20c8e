"""Derives each person's zone from the events of the tags that they carry.

A person is where their active tag is: the one that moved last. The RSSI of a tag that lies on a
table also changes when someone passes it, and so can its estimated zone, so only relocations count.
Until either tag has relocated, the one that has been stationary less is the active one.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy

from msgspec import Struct
from msgspec.structs import replace

from blepos.core.records import AWAY, ELSEWHERE, Availability, Event, Position
from blepos.core.stationarity import MIN_STATIONARY_S

_WARM_UP_S = 10.0  # a new tag's first estimates are unreliable
_MIN_VISIT_S = 3.0
_DETECTION_DELAY_S = 40.0  # `still_since` can outlast a movement by this long
_SUSTAINED_S = 4 * MIN_STATIONARY_S  # longer than passers-by disturb a tag that lies still
_MAX_REST_ZONES = 3  # more than this cannot be confusion at one location
_MAX_LAG_S = 15.0  # between the estimates of tags that are carried together
_ACTIVITY_TIME_CONSTANT_S, _ACTIVITY_MARGIN_S = 1800.0, 10.0
_MAX_DELAY_S = 60.0  # an older position is not a repetition: the clock was set back
_MIN_PROBABILITY_CHANGE, _PROBABILITY_INTERVAL_S = 0.1, 30.0


class PersonState(Struct):
    """A person's zone, which is that of `tag`."""

    name: str
    zone: str  # a zone's name, ELSEWHERE or AWAY
    tag: str
    probability: float | None
    since: float  # when the person entered `zone`
    time: float
    available: bool = True  # False while the zone is held, as the tag's anchors cannot receive
    floor: str | None = None
    last_seen: float | None = None  # the time of the tag's latest position


class TagActivity(Struct):
    """A tag's latest state and movements. Times are 0 until the first occurrence.

    A relocation is a change of zone while the tag is not stationary, unless the estimate is known
    to alternate between those zones. It is revoked if that becomes known later. Sustained movement
    within a zone also counts.
    """

    zone: str | None = None
    floor: str | None = None
    probability: float | None = None
    available: bool = True
    last_seen: float | None = None
    zone_entry_time: float = 0.0
    moving_since: float | None = None  # since when `still_since` is None
    moving_s: float = 0.0  # how long it has been so, decaying
    rest_zones: list[str] = []  # the estimates at its present location; AWAY if it has left
    relocation_time: float = 0.0
    origin_zones: list[str] = []  # `rest_zones` before the last relocation
    previous_relocation_time: float = 0.0

    def apply_position(self, position: Position) -> None:
        time, zone = position.time, position.zone or ELSEWHERE
        elapsed_s = 0.0 if self.last_seen is None else time - self.last_seen
        if elapsed_s <= -_MAX_DELAY_S:
            self._shift_times(elapsed_s)
        elif elapsed_s < 0 or time == self.last_seen:
            return
        self.apply_zone(zone, time)
        self.floor, self.probability, self.last_seen = position.floor, position.probability, time
        elapsed_s = min(max(elapsed_s, 0), MIN_STATIONARY_S)
        self.moving_s *= math.exp(-elapsed_s / _ACTIVITY_TIME_CONSTANT_S)
        if position.still_since is not None:
            self.moving_since = None
            if not self.rest_zones or time - self.zone_entry_time >= _DETECTION_DELAY_S:
                self._add_rest_zone(zone)
            return
        self.moving_s += elapsed_s
        if self.moving_since is None:
            self.moving_since = time
        if not self.rest_zones and time - self.moving_since > _WARM_UP_S:
            self.rest_zones = [zone]
        if (
            self.rest_zones
            and zone not in self.rest_zones
            and time - self.zone_entry_time >= _MIN_VISIT_S
        ):
            self._record_relocation(zone, self.zone_entry_time)
        elif time - self.moving_since > _SUSTAINED_S:
            self.relocation_time = max(self.relocation_time, time - _SUSTAINED_S)

    def apply_zone(self, zone: str, time: float) -> None:
        """Set the zone. Going AWAY is a relocation unless the tag was stationary until the end."""
        if zone == self.zone:
            return
        is_back = self.moving_since is None and zone in self.rest_zones
        if is_back and self.zone and self.zone != AWAY:
            self._add_rest_zone(self.zone)
        self.zone, self.zone_entry_time = zone, time
        if zone == AWAY:
            if self.moving_since is not None and self.last_seen is not None:
                self._record_relocation(AWAY, self.last_seen)
            self.floor = self.probability = self.moving_since = None

    def should_replace(self, active: TagActivity) -> bool:
        """Return whether this tag should replace `active` as its owner's active tag."""
        if self.relocation_time or active.relocation_time:
            if self.zone == AWAY and active.moving_since is not None and active.relocation_time:
                # It may only have been switched off while the other is being carried.
                return self.relocation_time > (active.last_seen or 0)
            is_behind = self.zone in active.origin_zones and self.zone != AWAY
            return self.relocation_time > active.relocation_time + _MAX_LAG_S * is_behind
        return self.zone != AWAY and (
            active.zone == AWAY or self.moving_s > active.moving_s + _ACTIVITY_MARGIN_S
        )

    def _add_rest_zone(self, zone: str) -> None:
        if zone in self.rest_zones:
            return
        if zone in self.origin_zones:
            self._revoke_relocation()
        else:
            self.rest_zones = [*self.rest_zones, zone]
            if len(self.rest_zones) > _MAX_REST_ZONES:
                self._record_relocation(zone, self.zone_entry_time)

    def _record_relocation(self, zone: str, time: float) -> None:
        self.origin_zones, self.rest_zones = self.rest_zones, [zone]
        self.previous_relocation_time, self.relocation_time = self.relocation_time, time

    def _revoke_relocation(self) -> None:
        self.rest_zones, self.origin_zones = self.rest_zones + self.origin_zones, []
        self.relocation_time = self.previous_relocation_time

    def _shift_times(self, clock_step_s: float) -> None:
        self.relocation_time = self.relocation_time and self.relocation_time + clock_step_s
        self.zone_entry_time += clock_step_s
        self.moving_since, self.origin_zones = None, []


class PeopleTracker:
    """Maintains `states`, by person. A person has none until one of their tags has a zone."""

    def __init__(self, tags_by_person: Mapping[str, Sequence[str]]) -> None:
        self.states: dict[str, PersonState] = {}
        self.activities: dict[str, TagActivity] = {}  # by tag name
        self._announced_people: set[str] = set()
        self.reconfigure(tags_by_person)

    def reconfigure(self, tags_by_person: Mapping[str, Sequence[str]]) -> None:
        """Adopt `tags_by_person`, and discard the state of the people and tags that it lacks."""
        self._tags_by_person = tags_by_person
        self._owners = {tag: name for name, tags in tags_by_person.items() for tag in tags}
        self.activities = {tag: self.activities.get(tag) or TagActivity() for tag in self._owners}
        for name in [name for name in self.states if not tags_by_person.get(name)]:
            del self.states[name]

    def rename_tags(self, new_names: Mapping[str, str]) -> None:
        """Keep the movements of renamed tags. `reconfigure` must be called next."""
        self.activities = {new_names.get(tag, tag): a for tag, a in self.activities.items()}
        for name, state in self.states.items():
            if (tag := new_names.get(state.tag, state.tag)) != state.tag:
                self.states[name] = replace(state, tag=tag)
                self._announced_people.discard(name)

    def restore_state(
        self, activities: Mapping[str, TagActivity], states: Mapping[str, PersonState]
    ) -> None:
        """Adopt those of a previous run's `activities` and `states` that are still configured."""
        self.activities |= {tag: copy(a) for tag, a in activities.items() if tag in self._owners}
        self.states |= {n: s for n, s in states.items() if self._owners.get(s.tag) == n}

    def forget_tags(self, tags: Collection[str]) -> None:
        """Discard the movements of `tags`, and the state of the people who are located by them."""
        self.activities |= {tag: TagActivity() for tag in tags if tag in self._owners}
        for name in [name for name, state in self.states.items() if state.tag in tags]:
            del self.states[name]

    def handle_events(self, events: Iterable[Event]) -> list[PersonState]:
        """Apply the pipeline's `events`, and return the states that changed, in order."""
        changes = []
        for event in events if self._owners else ():
            if not (activity := self.activities.get(event.tag)):
                continue
            if isinstance(event, Position):
                activity.apply_position(event)
            elif isinstance(event, Availability):
                activity.available = event.available
            elif event.zone in (AWAY, event.left) or activity.zone not in (None, AWAY):
                activity.apply_zone(event.zone, event.time)
            else:
                continue  # its position follows, with the floor and the probability
            if state := self._update_person(self._owners[event.tag], event.time):
                changes.append(state)
        return changes

    def _update_person(self, name: str, time: float) -> PersonState | None:
        """Return the state of the person `name` at `time` if it has changed, else None."""
        previous = self.states.get(name)
        tags = [tag for tag in self._tags_by_person[name] if self.activities[tag].zone]
        if not tags:
            return None
        active_tag = previous.tag if previous and previous.tag in tags else tags[0]
        for tag in tags:
            if tag != active_tag and self.activities[tag].should_replace(
                self.activities[active_tag]
            ):
                active_tag = tag
        active = self.activities[active_tag]
        assert active.zone
        state = PersonState(
            name,
            active.zone,
            active_tag,
            active.probability,
            previous.since if previous and previous.zone == active.zone else time,
            time,
            active.available,
            active.floor,
            active.last_seen,
        )
        if previous and name in self._announced_people and not _has_changed(previous, state):
            return None
        self._announced_people.add(name)
        self.states[name] = state
        return state


def _has_changed(old: PersonState, new: PersonState) -> bool:
    """Return whether `new` differs from `old` by enough to be published."""
    if (old.zone, old.tag, old.floor, old.available) != (
        new.zone,
        new.tag,
        new.floor,
        new.available,
    ):
        return True
    return (
        abs(new.time - old.time) >= _PROBABILITY_INTERVAL_S
        and abs((new.probability or 0) - (old.probability or 0)) >= _MIN_PROBABILITY_CHANGE
    )
