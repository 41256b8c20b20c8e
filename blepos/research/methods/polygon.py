"""Liu et al. (2007): the centroid of the smallest polygon with one candidate per anchor."""

from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from blepos.research.methods.base import Examples, Grid, OnLevels, Predict, sort_anchors_by_rssi


class Polygon(OnLevels, frozen=True):
    candidates: Annotated[int, Meta(ge=1, le=32)] = 12  # the cost is cubic in this

    grid: ClassVar[Grid] = {"candidates": (2, 4, 8, 12, 20)}

    def learn(self, examples: Examples) -> Predict:
        point_rssi_dbm = examples.create_imputer()(examples.point_rssi_dbm)
        return partial(_estimate_positions, examples.survey_points, point_rssi_dbm, self.candidates)


def _estimate_positions(
    survey_points: np.ndarray,
    point_rssi_dbm: np.ndarray,
    candidate_count: int,
    rssi_dbm: np.ndarray,
) -> np.ndarray:
    points = []
    for row_dbm, anchors in zip(rssi_dbm, sort_anchors_by_rssi(rssi_dbm), strict=True):
        detected = anchors[np.isfinite(row_dbm[anchors])]
        nearest = abs(point_rssi_dbm[:, detected] - row_dbm[detected]).argsort(
            axis=0, kind="stable"
        )[:candidate_count]
        points.append(find_smallest_polygon(survey_points[nearest.T]).mean(axis=0))
    return np.array(points)


def find_smallest_polygon(candidates: np.ndarray) -> np.ndarray:
    """Return the vertices with the shortest perimeter.

    `candidates` has the shape vertices × candidates × coordinates.
    """
    next_candidates: np.ndarray = np.roll(candidates, -1, axis=0)
    offset_m: np.ndarray = candidates[:, :, None] - next_candidates[:, None]
    sides_m: np.ndarray = np.linalg.norm(offset_m, axis=-1)
    # Shortest path from each candidate of the first vertex to each candidate of the current one.
    length_m, predecessors = sides_m[0], []
    for side_m in sides_m[1:]:
        path_lengths_m = length_m[:, :, None] + side_m
        predecessors.append(path_lengths_m.argmin(axis=1))
        length_m = path_lengths_m.min(axis=1)
    chosen = [length_m.diagonal().argmin()]
    for previous in reversed(predecessors):
        chosen.append(previous[chosen[0], chosen[-1]])
    vertices: np.ndarray = candidates[np.arange(len(candidates)), [chosen[0], *chosen[:0:-1]]]
    return vertices
