"""Steerable tag trajectories, which simulate a person surveying a site."""

import math
from bisect import bisect_right
from collections.abc import Callable

from blepos.core.site import MAX_COORDINATE_M, Point
from blepos.errors import InputError
from blepos.sim.walkers import Walker, WalkerFactory

WALK_SPEED_M_S = 1.0
SWAY_AMPLITUDE_M = 0.015

_MAX_SEGMENT_COUNT = 10_000

Motion = Callable[[float], Point]  # maps elapsed seconds to a position


class Trajectory:
    """One tag's position as a function of time. Steering affects only later times."""

    def __init__(self, walker_factory: WalkerFactory, walker: Walker) -> None:
        self._walker_factory = walker_factory
        self._starts_s = [0.0]
        self._segments: list[tuple[Motion, int]] = [(walker.get_position, walker.floor)]

    def get_position(self, time_s: float) -> tuple[float, float, int]:
        """Return (x, y, floor index) at `time_s`."""
        index = bisect_right(self._starts_s, time_s, lo=1) - 1
        motion, floor = self._segments[index]
        return *motion(max(time_s - self._starts_s[index], 0.0)), floor

    def hold_position(self, now_s: float, x: float, y: float, floor: str | None) -> None:
        index = (
            self.get_position(now_s)[2]
            if floor is None
            else self._walker_factory.get_floor_index(floor)
        )
        self._append_segment(now_s, _create_linear_motion((x, y), (x, y)), index)

    def walk_to(self, now_s: float, x: float, y: float) -> float:
        from_x, from_y, floor = self.get_position(now_s)
        self._append_segment(now_s, _create_linear_motion((from_x, from_y), (x, y)), floor)
        return math.dist((from_x, from_y), (x, y)) / WALK_SPEED_M_S

    def start_random_walk(self, now_s: float, zone: str | None) -> None:
        x, y, floor = self.get_position(now_s)
        walker = self._walker_factory.create_walker((x, y), floor, zone)
        self._append_segment(now_s, walker.get_position, walker.floor)

    def _append_segment(self, now_s: float, motion: Motion, floor: int) -> None:
        del self._starts_s[:-_MAX_SEGMENT_COUNT], self._segments[:-_MAX_SEGMENT_COUNT]
        self._starts_s.append(now_s)
        self._segments.append((motion, floor))


def _create_linear_motion(start: Point, end: Point) -> Motion:
    """Return a motion from `start` to `end`, which then sways there like a hand-held tag."""
    if not all(abs(metres) <= MAX_COORDINATE_M for metres in end):
        raise InputError(f"{end[0]:g},{end[1]:g} is not a place; give metres, such as 3.5,2")
    duration_s = math.dist(start, end) / WALK_SPEED_M_S

    def motion(elapsed_s: float) -> Point:
        if (held_s := elapsed_s - duration_s) >= 0:
            sway_x, sway_y = math.sin(1.9 * held_s), math.sin(2.7 * held_s)
            return end[0] + SWAY_AMPLITUDE_M * sway_x, end[1] + SWAY_AMPLITUDE_M * sway_y
        fraction = elapsed_s / duration_s
        return start[0] + fraction * (end[0] - start[0]), start[1] + fraction * (end[1] - start[1])

    return motion
