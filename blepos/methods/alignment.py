"""Estimates how a site was translated, rotated or scaled since a model was trained on it."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from blepos.core.ids import normalize_anchor_id
from blepos.core.site import Floor, Site

MOVED_THRESHOLD_M = 1.0  # a smaller displacement of an anchor changes its RSSI little

_INLIER_TOLERANCE_M = 0.15  # coordinates are often entered to a decimetre
# A transform's score is its number of inlier anchors. Any one anchor fits a translation and any two
# fit a rotation, so each kind of transform has a penalty.
_TRANSLATION_PENALTY, _ROTATION_PENALTY, _REFLECTION_PENALTY = 0.9, 1.4, 1.7
_ZONE_SCORE, _MAX_SCORED_ZONES = 0.75, 3  # zones are redrawn more often than anchors are moved
_PLAN_SCORE, _OTHER_FLOORS_SCORE = 0.5, 0.7
_MIN_SCORE = 1.0
_MAX_SAMPLED_LANDMARKS = 8

_IDENTITY = np.eye(3)


class SiteTransform(Struct, frozen=True):
    """An affine transform from model coordinates to site coordinates, for each model floor."""

    matrix: np.ndarray  # floors × 3 × 3, applied to the column vector (x, y, 1)
    floor: np.ndarray  # each model floor's index in the site

    @classmethod
    def create_identity(cls, floor_count: int) -> Self:
        return cls(np.tile(_IDENTITY, (floor_count, 1, 1)), np.arange(floor_count))

    @property
    def scale(self) -> np.ndarray:
        scale: np.ndarray = np.hypot(self.matrix[:, 0, 0], self.matrix[:, 1, 0])
        return scale

    def compose_with(self, other: Self) -> Self:
        """Return the transform that applies this one and then `other`."""
        return type(self)(other.matrix[self.floor] @ self.matrix, other.floor[self.floor])

    def transform_points(self, xy: np.ndarray, floors: np.ndarray) -> np.ndarray:
        """Convert `xy` on the model's `floors` to site coordinates."""
        return _apply_affine(self.matrix[floors], xy)

    def inverse_transform_points(self, xy: np.ndarray, floors: np.ndarray) -> np.ndarray:
        """Convert the site coordinates `xy` to those of the model's `floors`."""
        return _apply_affine(np.linalg.inv(self.matrix)[floors], xy)


class AnchorMove(NamedTuple):
    """An anchor displacement that the transform does not explain, in the new site's coordinates."""

    key: str
    before: tuple[float, float, int]  # x, y and floor index
    after: tuple[float, float, int]


class _Landmarks(NamedTuple):
    """Corresponding points, as arrays of points × (old, new) × (x, y)."""

    anchors: np.ndarray
    zones: list[np.ndarray]


def align_sites(
    old_site: Site, new_site: Site, anchor_keys: list[str]
) -> tuple[SiteTransform, list[AnchorMove]]:
    """Return the transform from `old_site` to `new_site`, and the anchors that have moved.

    Raises ValueError if too many of `anchor_keys` are outliers to determine the transform.
    """
    positions = [_get_anchor_positions(site, anchor_keys) for site in (old_site, new_site)]
    pairs = {
        key: (position, positions[1][key])
        for key, position in positions[0].items()
        if key in positions[1]
    }
    floor_map = _match_floors(old_site, new_site, anchor_keys)
    floor_landmarks = []
    for old_floor, new_floor in enumerate(floor_map):
        floor_pairs = [
            (a[:2], b[:2]) for a, b in pairs.values() if (a[2], b[2]) == (old_floor, new_floor)
        ]
        floor_landmarks.append(
            _Landmarks(
                np.reshape(floor_pairs, (-1, 2, 2)),
                _match_zone_vertices(old_site, new_site, old_floor),
            )
        )
    all_landmarks = _Landmarks(
        np.concatenate([f.anchors for f in floor_landmarks]),
        [z for f in floor_landmarks for z in f.zones],
    )
    score, common_matrix = _select_best_transform(all_landmarks, [])
    matrices, any_accepted = [], (all_agree := score >= _MIN_SCORE)
    for old_floor, landmarks in enumerate(floor_landmarks):
        prior_candidates = (
            [(_OTHER_FLOORS_SCORE, common_matrix)] if all_agree and len(floor_landmarks) > 1 else []
        )
        prior_candidates += [
            (_PLAN_SCORE, m)
            for m in _infer_plan_transform(old_site, new_site, old_floor, floor_map[old_floor])
        ]
        score, matrix = _select_best_transform(landmarks, prior_candidates)
        accepted = all_agree or score >= _MIN_SCORE or not len(landmarks.anchors)
        matrices.append(matrix if accepted else _IDENTITY)
        any_accepted |= score >= _MIN_SCORE
    transform = SiteTransform(np.array(matrices), np.array(floor_map))

    moves = []
    for key, (old_position, new_position) in pairs.items():
        x, y = _apply_affine(matrices[old_position[2]], np.array(old_position[:2])).tolist()
        if (
            np.hypot(x - new_position[0], y - new_position[1]) > MOVED_THRESHOLD_M
            or floor_map[old_position[2]] != new_position[2]
        ):
            moves.append(AnchorMove(key, (x, y, floor_map[old_position[2]]), new_position))
    if moves and (not any_accepted or len(moves) > max((len(pairs) - 1) // 2, 1)):
        raise ValueError(format_moved_anchors_error(new_site, moves))
    return transform, moves


def format_moved_anchors_error(site: Site, moves: list[AnchorMove]) -> str:
    names = ", ".join(site.find_anchor(move.key)[0] for move in moves[:5]) + ", …" * (
        len(moves) > 5
    )
    return (
        f"these anchors are not where they were when the model was trained: {names}; "
        "put them back, or train again"
    )


def _get_anchor_positions(site: Site, keys: list[str]) -> dict[str, tuple[float, float, int]]:
    """Map each of `keys` that has coordinates in `site` to its (x, y, floor index)."""
    floors, requested_keys = site.floor_names, set(keys)
    return {
        normalize_anchor_id(id): (a.x, a.y, floors.index(a.floor))
        for id, a in site.anchors.items()
        if a.x is not None
        and a.y is not None
        and normalize_anchor_id(id) in requested_keys
        and a.floor in floors
    }


def _match_floors(old: Site, new: Site, keys: list[str]) -> list[int]:
    """Return the index in `new` of each floor of `old`, by majority of its anchors, then by
    name.
    """
    old_names, new_names = old.floor_names, new.floor_names
    old_anchor_floors, new_anchor_floors = (
        {normalize_anchor_id(id): a.floor for id, a in s.anchors.items()} for s in (old, new)
    )
    matched = []
    for index, name in enumerate(old_names):
        votes = Counter(
            new_anchor_floors[k]
            for k in keys
            if k in new_anchor_floors and k in old_anchor_floors and old_anchor_floors[k] == name
        )
        if name in new_names:
            votes[name] += 1
        elif not votes and len(old_names) == len(new_names):
            votes[new_names[index]] = 1
        best = max(votes, key=lambda floor: (votes[floor], floor == name), default=...)
        if best not in new_names or new_names.index(best) in matched:
            raise ValueError("its floors differ from the model's; train again")
        matched.append(new_names.index(best))
    return matched


def _match_zone_vertices(old: Site, new: Site, floor: int) -> list[np.ndarray]:
    """Return the vertex pairs of the zones on `floor` that keep their name and vertex count."""
    return [
        np.stack([zone.polygon, new.zones[name].polygon], axis=1)
        for name, zone in old.zones.items()
        if zone.floor == old.floor_names[floor]
        and name in new.zones
        and len(zone.polygon) == len(new.zones[name].polygon)
    ]


def _infer_plan_transform(
    old: Site, new: Site, old_floor: int, new_floor: int
) -> Iterator[np.ndarray]:
    """Yield the transform that keeps each point on its pixel, if the plan image is the same."""
    old_plan, new_plan = (
        site.floors.get(site.floor_names[floor] or "", Floor(0)).plan or site.plan
        for site, floor in ((old, old_floor), (new, new_floor))
    )
    if old_plan and new_plan and old_plan.image == new_plan.image:
        scale = new_plan.metres_per_pixel / old_plan.metres_per_pixel
        right, down = (
            np.subtract(old_plan.origin_pixel, new_plan.origin_pixel) * new_plan.metres_per_pixel
        )
        yield np.array([[scale, 0, right], [0, scale, -down], [0, 0, 1]])


def _select_best_transform(
    landmarks: _Landmarks, prior_candidates: list[tuple[float, np.ndarray]]
) -> tuple[float, np.ndarray]:
    """Return the highest score on `landmarks` and its matrix.

    `prior_candidates` lists further matrices to consider, each after its prior score.
    """
    anchors, zones = landmarks
    candidates = [(0.0, _IDENTITY), *prior_candidates]
    sampled_anchors = anchors[:: -(-len(anchors) // _MAX_SAMPLED_LANDMARKS) or 1]
    groups = [
        *sampled_anchors[:, None],
        *map(np.array, combinations(sampled_anchors, 2)),
        *zones[:_MAX_SAMPLED_LANDMARKS],
    ]
    for penalty in (_TRANSLATION_PENALTY, _ROTATION_PENALTY, _REFLECTION_PENALTY):
        for group in groups:
            inliers = anchors[_find_inliers(_fit_similarity(group, penalty), anchors)]
            candidates.append(
                (-penalty, _fit_similarity(np.concatenate([group, inliers]), penalty))
            )

    def compute_score(prior_score: float, matrix: np.ndarray) -> float:
        inlier_zone_count = min(
            sum(_find_inliers(matrix, zone).all() for zone in zones), _MAX_SCORED_ZONES
        )
        return prior_score + float(
            _find_inliers(matrix, anchors).sum() + _ZONE_SCORE * inlier_zone_count
        )

    return max(((compute_score(*c), c[1]) for c in candidates), key=lambda scored: scored[0])


def _fit_similarity(pairs: np.ndarray, penalty: float) -> np.ndarray:
    """Fit to `pairs` the kind of transform that `penalty` identifies, by least squares.

    In complex numbers, w = a·z + b with a = Σ w z̄ / Σ |z|², taken about the means.
    """
    flip = -1 if penalty == _REFLECTION_PENALTY else 1
    z, w = pairs[:, 0] @ [1, 1j * flip], pairs[:, 1] @ [1, 1j]
    dz, dw, a = z - z.mean(), w - w.mean(), 1 + 0j
    if penalty != _TRANSLATION_PENALTY and abs(np.vdot(dz, dw)) > 1e-12:
        a = np.vdot(dz, dw) / np.vdot(dz, dz)
    b = w.mean() - a * z.mean()
    return np.array([[a.real, -a.imag * flip, b.real], [a.imag, a.real * flip, b.imag], [0, 0, 1]])


def _find_inliers(matrix: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return which `pairs` fit `matrix`. The tolerance grows with the scale, as rounding does."""
    tolerance_m = _INLIER_TOLERANCE_M * max(1, np.hypot(*matrix[:2, 0]) / 10)
    return np.asarray(
        np.hypot(*(_apply_affine(matrix, pairs[:, 0]) - pairs[:, 1]).T) <= tolerance_m
    )


def _apply_affine(matrix: np.ndarray, xy: np.ndarray) -> np.ndarray:
    return np.asarray(np.vecdot(matrix[..., :2, :2], xy[..., None, :]) + matrix[..., :2, 2])
