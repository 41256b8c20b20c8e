"""A simulated household: ESPresense nodes, residents who move between rooms, and motion sensors."""

import math
import random
from collections.abc import Collection, Iterator

import msgspec
import numpy as np

from blepos.core.site import Site, Zone
from blepos.sim.fleet import Fleet, Publication

MOTION_TOPIC = "blepos/motion"

_UPDATE_INTERVAL_S = 0.5
_WALK_DURATION_S, _STATIONARY_DURATION_S = (8.0, 16.0), (25.0, 45.0)
_MIN_DETECTED_SPEED_M_S = 0.2
_SENSOR_HOLD_TIME_S = 8.0


class HouseholdFleet(Fleet):
    """ESPresense nodes on the one floor of `site`, and a motion sensor in each of `sensor_zones`.

    Each tag alternates between walking and being stationary, except while it is steered.
    """

    def __init__(
        self, site: Site, tag_count: int, sensor_zones: Collection[str], every_s: float
    ) -> None:
        super().__init__(site, "espresense", tag_count, every_s=every_s)
        self._zones = {name: site.zones[name] for name in sensor_zones}
        self._routine_rng = random.Random(0)
        self._next_update_s = _UPDATE_INTERVAL_S
        self._steered_tags: set[str] = set()
        self._is_walking = dict.fromkeys(self.tags, True)
        self._phase_end_s = dict.fromkeys(self.tags, 0.0)
        self._hold_end_s: dict[str, float] = {}  # by the zone of each sensor that is on

    def hold(self, tag: str, x: float, y: float, floor: str | None = None) -> None:
        self._steered_tags.add(tag)
        super().hold(tag, x, y, floor)

    def walk(self, tag: str, x: float, y: float) -> float:
        self._steered_tags.add(tag)
        return super().walk(tag, x, y)

    def wander(self, tag: str, zone: str) -> None:
        self._steered_tags.add(tag)
        super().wander(tag, zone)

    def release(self, tag: str) -> None:
        self._steered_tags.discard(tag)
        super().release(tag)

    def advance(self, now_s: float) -> list[Publication]:
        publications = super().advance(now_s)
        if now_s >= self._next_update_s:
            self._next_update_s = now_s + _UPDATE_INTERVAL_S
            self._update_routines()
            publications += self._update_sensors()
        return publications

    def _update_routines(self) -> None:
        for tag in self.tags:
            if tag in self._steered_tags or self.now_s < self._phase_end_s[tag]:
                continue
            self._is_walking[tag] = is_walking = not self._is_walking[tag]
            if is_walking:
                super().release(tag)
            else:
                super().hold(tag, *self.truth(tag, self.now_s))
            durations_s = _WALK_DURATION_S if is_walking else _STATIONARY_DURATION_S
            self._phase_end_s[tag] = self.now_s + self._routine_rng.uniform(*durations_s)

    def _update_sensors(self) -> Iterator[Publication]:
        """Yield a message for each sensor whose state changes."""
        for name, zone in self._zones.items():
            was_on = name in self._hold_end_s
            if any(self._is_moving_in(tag, zone) for tag in self.tags):
                self._hold_end_s[name] = self.now_s + _SENSOR_HOLD_TIME_S
            elif was_on and self.now_s >= self._hold_end_s[name]:
                del self._hold_end_s[name]
            if (is_on := name in self._hold_end_s) != was_on:
                event = {
                    "sensor": f"{name} motion",
                    "zone": name,
                    "state": "on" if is_on else "off",
                }
                connection = next(iter(self.status_topics))  # any receiver's will do
                yield Publication(self.now_s, connection, MOTION_TOPIC, msgspec.json.encode(event))

    def _is_moving_in(self, tag: str, zone: Zone) -> bool:
        xy = self.truth(tag, self.now_s)[:2]
        distance_m = math.dist(xy, self.truth(tag, self.now_s - _UPDATE_INTERVAL_S)[:2])
        is_moving = distance_m > _MIN_DETECTED_SPEED_M_S * _UPDATE_INTERVAL_S
        return is_moving and bool(zone.compute_signed_distance_m(np.array([xy]))[0] > 0)
