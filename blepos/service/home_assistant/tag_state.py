"""A tag's or person's state in Home Assistant. Updates are throttled: each adds a database row."""

import math
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from blepos.core.people import PersonState
from blepos.core.records import AWAY, ELSEWHERE, Availability, Event, Position
from blepos.service.home_assistant.signal_strength import HYSTERESIS_DB, AnchorSignals

MIN_MOVE_M, MOVE_INTERVAL_S = 0.5, 10.0  # within a zone, coordinate updates need both
LAST_SEEN_INTERVAL_S = 900.0  # while detected; the time is exact once the tag is inactive
STILL_AFTER_S = 300.0  # shorter pauses are frequent
BATTERY_INTERVAL_S = 3600.0  # a coin cell's reading fluctuates between packets
MIN_PROBABILITY_CHANGE, SIGNAL_INTERVAL_S = 0.05, 10.0  # within a zone

_POSITION_FIELDS = "floor", "x", "y", "still_since", "probability", "nearest_anchor", "rssi"
_PAST_FIELDS = "still_since", "last_room", "last_seen", "previous_room", "since"


class TagState(Struct):
    """A listed tag's or person's state. Null means unknown; times are Unix times."""

    presence: Literal["home", "not_home"] | None = None
    room: str | None = None
    floor: str | None = None
    x: float | None = None
    y: float | None = None
    still_since: float | None = None
    last_room: str | None = None
    last_seen: float | None = None
    battery: float | None = None  # percent
    volts: float | None = None
    probability: float | None = None  # of `room`
    nearest_anchor: str | None = None
    rssi: int | None = None  # at `nearest_anchor`, in dBm
    presumed_room: str | None = None  # `room`, but it becomes AWAY only with `not_home`
    previous_room: str | None = None  # the previous value of `presumed_room`
    since: float | None = None  # when `presumed_room` changed, if that was observed
    tag: str | None = None  # of a person: the tag that gives the room
    available: bool = False


@dataclass(slots=True)
class TagStateTracker:
    """Maintains one tag's or person's `state`. Each public method returns whether it changed."""

    id: str
    state: TagState = field(default_factory=TagState)
    not_home_after_s: float = 0.0
    signals: AnchorSignals = field(default_factory=AnchorSignals)
    last_position_time: float | None = None
    recovery_time: float = -math.inf  # when its anchors last became able to detect it
    remaining_home_s: float = 0.0  # while it is away: the time until it is `not_home`
    is_forgotten: bool = False  # if so, a previous run's state must not be restored
    signal_updated_time: float = -math.inf
    coordinates_updated_time: float = -math.inf
    measurement_times: dict[str, float] = field(default_factory=dict)  # of `battery` and `volts`

    def apply_event(self, event: Event) -> bool:
        """Apply a tag's `event`."""
        if isinstance(event, Position):
            return self._set_state(self._build_position_state(event))
        if isinstance(event, Availability):
            return self._set_available(event.available, event.time)
        # Do not throttle the next position.
        self.coordinates_updated_time = self.signal_updated_time = -math.inf
        if event.left and (event.left == event.zone or not self.state.presumed_room):
            # A restatement is no change of room, whatever a previous run retained.
            self._adopt_presumed_room(event.left)
        return self._set_state(self._build_zone_state(event.zone, event.time))

    def apply_person_state(self, person: PersonState) -> bool:
        """Apply the state of a `person`."""
        previous_state, self.last_position_time = self.state, person.last_seen
        self._set_available(person.available, person.time)
        state = self._build_zone_state(person.zone, person.time)
        self.state = replace(
            state, floor=person.floor, probability=person.probability, tag=person.tag
        )
        return self.state != previous_state

    def advance_timeout(self, elapsed_s: float, now: float) -> bool:
        """Count `elapsed_s` towards `not_home`, unless the anchors are unable to detect the tag."""
        if not (self.state.room == AWAY and self.state.available):
            return False
        self.remaining_home_s -= elapsed_s
        return self.remaining_home_s <= 0 and self._set_state(_enter_room(self.state, AWAY, now))

    def update_measurement(
        self, key: Literal["battery", "volts"], value: float | None, now: float
    ) -> bool:
        if (
            value is None
            or abs(now - self.measurement_times.get(key, -math.inf)) < BATTERY_INTERVAL_S
        ):
            return False
        self.measurement_times[key] = now
        return self._set_state(replace(self.state, **{key: round(value, 2)}))

    def forget_past(self) -> bool:
        """Discard the fields that describe earlier rooms and times."""
        self.is_forgotten, self.last_position_time = True, None
        state = replace(self.state, **dict.fromkeys(_PAST_FIELDS))
        state.presumed_room = state.room
        if state.room == AWAY:
            self.remaining_home_s, state.presence = 0.0, "not_home"
        return self._set_state(state)

    def restore_state(self, retained_state: TagState) -> bool:
        """Merge the persistent fields of `retained_state`, unless the current values are newer."""
        if self.is_forgotten:
            return False
        state = self.state
        is_newer = (retained_state.last_seen or 0) > (
            self.last_position_time or state.last_seen or 0
        )
        newer, older = (retained_state, state) if is_newer else (state, retained_state)
        merged_state = replace(
            state,
            last_room=newer.last_room or older.last_room,
            last_seen=newer.last_seen or older.last_seen,
            battery=retained_state.battery if state.battery is None else state.battery,
            volts=state.volts or retained_state.volts,
        )
        if state.presumed_room in (None, retained_state.presumed_room) and not state.since:
            merged_state.presumed_room = retained_state.presumed_room
            merged_state.previous_room = retained_state.previous_room
            merged_state.since = retained_state.since
        return self._set_state(merged_state)

    def _set_state(self, state: TagState) -> bool:
        previous_state, self.state = self.state, state
        return state != previous_state

    def _set_available(self, available: bool, time: float) -> bool:
        state = replace(self.state, available=available)
        if not available:
            state.last_seen = self.last_position_time or state.last_seen
        elif not self.state.available:
            self.recovery_time = time
        return self._set_state(state)

    def _adopt_presumed_room(self, zone: str) -> None:
        if zone != AWAY or not self.state.presumed_room:
            self.state = replace(self.state, presumed_room=zone)

    def _build_zone_state(self, zone: str, time: float) -> TagState:
        """Return the state after a change to `zone` at `time`. For AWAY, start the timeout."""
        state = self.state
        if zone != AWAY:
            last_room = state.last_room if zone == ELSEWHERE else zone
            return _enter_room(replace(state, room=zone, last_room=last_room), zone, time)
        last_seen = self.last_position_time or state.last_seen
        if state.room != AWAY:
            inactive_s = time - max(last_seen or -math.inf, self.recovery_time)
            was_home = state.presumed_room not in (None, AWAY)
            self.remaining_home_s = self.not_home_after_s - inactive_s if was_home else 0.0
            self.signals = AnchorSignals()
        cleared_fields = dict.fromkeys(_POSITION_FIELDS)
        state = replace(state, presence="home", room=AWAY, last_seen=last_seen, **cleared_fields)
        return state if self.remaining_home_s > 0 else _enter_room(state, AWAY, time)

    def _build_position_state(self, position: Position) -> TagState:
        previous_state = self.state
        state = self._build_zone_state(position.zone or ELSEWHERE, position.time)
        self.last_position_time, still_since = position.time, position.still_since
        if (state.room, position.floor) != (
            previous_state.room,
            previous_state.floor,
        ) or self._has_moved(position):
            state.floor, state.x, state.y = position.floor, position.x, position.y
            self.coordinates_updated_time = position.time
        if state.last_seen is None or abs(position.time - state.last_seen) >= LAST_SEEN_INTERVAL_S:
            state.last_seen = position.time
        is_still = still_since is not None and position.time - still_since >= STILL_AFTER_S
        state.still_since = still_since if is_still else None
        if abs(position.time - self.signal_updated_time) >= SIGNAL_INTERVAL_S:
            self.signal_updated_time = position.time
            self._update_signal_fields(state, position.probability)
        return state

    def _update_signal_fields(self, state: TagState, probability: float | None) -> None:
        """Set the probability, nearest anchor and RSSI of `state`, if they changed enough."""
        if (
            probability is None
            or state.probability is None
            or abs(probability - state.probability) >= MIN_PROBABILITY_CHANGE
        ):
            state.probability = probability
        if strongest := self.signals.find_strongest(state.nearest_anchor):
            anchor, rssi_dbm = strongest
            if anchor != state.nearest_anchor or abs(rssi_dbm - (state.rssi or 0)) >= HYSTERESIS_DB:
                state.nearest_anchor, state.rssi = anchor, rssi_dbm

    def _has_moved(self, position: Position) -> bool:
        x, y = self.state.x, self.state.y
        if x is None or y is None or position.x is None or position.y is None:
            return True
        has_interval_elapsed = abs(position.time - self.coordinates_updated_time) >= MOVE_INTERVAL_S
        return has_interval_elapsed and math.hypot(position.x - x, position.y - y) >= MIN_MOVE_M


def _enter_room(state: TagState, room: str, time: float) -> TagState:
    """Return a copy of `state` whose presence and presumed room are those of `room` from `time`."""
    state = replace(state, presence="not_home" if room == AWAY else "home")
    if state.presumed_room not in (None, room):
        state.previous_room, state.since = state.presumed_room, time
    state.presumed_room = room
    return state
