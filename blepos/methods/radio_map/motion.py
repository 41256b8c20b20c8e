"""The motion model: a random walk between the cells of a patch, constrained by walls."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from blepos.core.site import Site

_BALANCING_ITERATIONS = 8
_BLOCKED_DISTANCE_M2 = np.float32(1e6)
_ROUNDING_M2 = 0.01  # so that a distance of exactly the limit is within it
_UNITS_PER_RADIAN = 20_000


class MotionParameters(Struct, frozen=True):
    """The constants of the random walk and of its barriers."""

    step_std_m: float = 1.0  # per axis and frame; large enough for fast walking
    jump_probability: float = 1e-3  # per frame, to any cell, so that a lost tag is recovered
    nearby_m: float = 1.5  # the typical position error: a door within this distance is reachable
    adjacency_steps: float = 2.1  # zones with cells within this many grid steps are adjacent


class MotionModel(NamedTuple):
    """The transition matrix of a patch, and the barriers between its cells."""

    transition: np.ndarray  # cells × cells: from row to column, in one frame
    barriers: np.ndarray  # packed bits: whether a wall, floor or zone separates two cells


class Barriers:
    """The site's walls as line segments, with the doors removed."""

    def __init__(self, site: Site, parameters: MotionParameters) -> None:
        self._parameters, floors = parameters, site.floor_names
        segments = [
            (start, end, floors.index(wall.floor))
            for wall in site.walls
            for corners in pairwise(complex(*corner) for corner in wall.line)
            for start, end in _split_wall_at_doors(site, wall.floor, *corners)
        ]
        self._start, self._end, self._floor = np.array(segments, complex).reshape(-1, 3).T

    def build_motion_model(
        self, xy: np.ndarray, floors: np.ndarray, prior: np.ndarray, zone: np.ndarray, step_m: float
    ) -> MotionModel:
        """Return a random walk over the cells at `xy` whose stationary distribution is `prior`.

            T[i, j] = u[i] K[i, j] u[j] / prior[i],  K = exp(−d² / 2σ²), or 0 through a wall

        u makes each row sum to one. Normalising only the rows would push the belief away from
        edges, whereas people stay near walls. `zone` is each cell's zone index, or −1.
        """
        parameters, (x, y) = self._parameters, (xy - xy[0]).T
        ones, norms_m2 = np.ones_like(x), x * x + y * y
        # |p − q|² = (p, |p|², 1) · (−2q, 1, |q|²)
        rows = np.array([x, y, norms_m2, ones], np.float32)
        squared_m2 = rows.T @ np.array([-2 * x, -2 * y, ones, norms_m2], np.float32)
        blocked = self._find_blocked_pairs(xy @ [1, 1j], floors.astype(np.int8))
        if has_blocked := blocked.any():
            squared_m2 += blocked * _BLOCKED_DISTANCE_M2
        is_adjacent = squared_m2 <= (parameters.adjacency_steps * step_m) ** 2
        barriers = _find_nonadjacent_pairs(is_adjacent, zone)
        if has_blocked:
            is_nearby = squared_m2 <= max(parameters.nearby_m, step_m) ** 2 + _ROUNDING_M2
            np.fill_diagonal(is_nearby, True)
            barriers |= _find_blocked_from_all_nearby(is_nearby, blocked)

        kernel = squared_m2  # reused, since each new array of this size costs page faults
        kernel *= np.float32(-0.5 / max(parameters.step_std_m, step_m / 2) ** 2)
        np.exp(kernel.clip(-30, 0, out=kernel), out=kernel)
        scale = prior
        for _ in range(_BALANCING_ITERATIONS):
            scale = np.sqrt(scale * prior / kernel.dot(scale))
        kernel *= ((1 - parameters.jump_probability) / kernel.dot(scale))[:, None]
        kernel *= scale
        kernel += parameters.jump_probability * prior / prior.sum()
        return MotionModel(kernel, barriers)

    def _find_blocked_pairs(self, points: np.ndarray, floors: np.ndarray) -> np.ndarray:
        """Return points × points: whether a wall or a change of floor is between them.

        In a segment's own coordinates, it spans 0 to 1 on the real axis. Let θ₀ and θ₁ be a point's
        angles from the normal, as seen from the two ends. The line between points a and b on
        opposite sides crosses the segment if θ₀(a) + θ₀(b) ≥ 0 ≥ θ₁(a) + θ₁(b).
        """
        is_relevant = (floors.min() <= self._floor.real) & (self._floor.real <= floors.max())
        start, end = self._start[is_relevant, None], self._end[is_relevant, None]
        local_points = (points - start) * (1 / (end - start))
        x, y = local_points.real.astype(np.float32), local_points.imag.astype(np.float32)
        same_floor = self._floor.real[is_relevant, None] == floors
        left, right = same_floor & (y >= 0), same_floor & (y < 0)
        crosses = (x.max(axis=1) >= 0) & (x.min(axis=1) <= 1) & left.any(axis=1) & right.any(axis=1)
        x, y, left, right = x[crosses], np.abs(y[crosses]), left[crosses], right[crosses]
        # Short integers are compared several times faster. Rounding up leaves no gap at a corner.
        angles = np.ceil(np.arctan2([x, 1 - x], y) * _UNITS_PER_RADIAN).astype(np.int16)
        limits = np.where(right, -angles, np.iinfo(np.int16).max)
        blocked: np.ndarray = floors[:, None] != floors
        for segment, is_left in enumerate(left):
            (rows,) = is_left.nonzero()
            is_within = angles[:, segment].take(rows, 1)[..., None] >= limits[:, segment, None]
            blocked[rows] |= is_within[0] & is_within[1]
        return blocked | blocked.T


def _split_wall_at_doors(
    site: Site, floor: str | None, start: complex, end: complex
) -> list[tuple[complex, complex]]:
    """Return the segments of the wall from `start` to `end` that remain between its doors."""
    if start == end:
        return []
    length_m, direction = abs(end - start), (end - start) / abs(end - start)
    gaps = sorted(
        (door_position.real - door.width_m / 2, door_position.real + door.width_m / 2)
        for door in site.doors
        if door.floor == floor
        and abs((door_position := (complex(*door.at) - start) / direction).imag) < door.width_m / 2
    )
    segments, from_m = [], 0.0
    for gap_start_m, gap_end_m in [*gaps, (length_m, length_m)]:
        if (to_m := min(gap_start_m, length_m)) > from_m:
            segments.append((start + direction * from_m, start + direction * to_m))
        from_m = max(from_m, gap_end_m)
    return segments


def _find_blocked_from_all_nearby(nearby: np.ndarray, blocked: np.ndarray) -> np.ndarray:
    """Return cells × cells, packed: the columns `blocked` from every cell `nearby` the row."""
    cell, nearby_cell = np.divmod(np.flatnonzero(nearby), len(nearby))
    first_indices = np.searchsorted(cell, np.arange(len(nearby)))
    all_blocked: np.ndarray = np.bitwise_and.reduceat(
        np.packbits(blocked, axis=1).take(nearby_cell, axis=0), first_indices
    )
    return all_blocked


def _find_nonadjacent_pairs(adjacent: np.ndarray, zone: np.ndarray) -> np.ndarray:
    """Return cells × cells, packed: whether their zones are not adjacent."""
    zones, index = np.arange(-1, zone.max() + 1), zone + 1
    neighbours = np.zeros((len(zones), len(zones)), bool)
    first, second = np.divmod(np.flatnonzero(adjacent), len(zone))
    neighbours[index[first], index[second]] = True
    neighbours[zones < 0] = neighbours[:, zones < 0] = True
    nonadjacent: np.ndarray = np.packbits(~neighbours[:, index], axis=1)[index]
    return nonadjacent
