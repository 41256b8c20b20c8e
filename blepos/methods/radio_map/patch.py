"""Patches: the neighbourhoods of grid cells over which the filter keeps a belief."""

from dataclasses import dataclass, field
from functools import lru_cache
from weakref import WeakValueDictionary

import numpy as np

from blepos.methods.radio_map.grid import get_floor_indices
from blepos.methods.radio_map.likelihood import PatchMap, RadioMapLikelihood
from blepos.methods.radio_map.model import RadioMapModel
from blepos.methods.radio_map.motion import Barriers, MotionModel, MotionParameters
from blepos.methods.zone_geometry import ZoneGeometry

_CACHE_SIZE = 24  # in addition to the patches in use


@dataclass(slots=True, weakref_slot=True)
class Patch:
    """The cells of one patch, with the observation and motion models on them."""

    index: int
    points: np.ndarray
    centre: list[float]  # the first of `points`
    prior: np.ndarray
    motion: MotionModel
    map: PatchMap
    zones: list[str | None]
    terms: np.ndarray  # 4 × cells: x, y, 1 and x² + y², relative to `centre`
    # Rows × cells: x, y, whether the cell is surveyed, and x² + y²; `terms` for only the unsurveyed
    # cells within the site; whether the cell is on each floor; and its fraction in each of `zones`.
    moment_matrix: np.ndarray
    _nearest: dict[int, np.ndarray] = field(default_factory=dict)

    def find_nearest_cells(self, other: Patch) -> np.ndarray:
        """Return, for each cell, the index of the nearest cell of `other`."""
        if other.index not in self._nearest:
            old, new = other.points - self.points[0], self.points - self.points[0]
            distances = new @ (-2 * old.T)
            distances += np.vecdot(old, old)
            self._nearest[other.index] = distances.argmin(axis=1).astype(np.int16)
        return self._nearest[other.index]


class PatchCache:
    """Builds patches on demand with the current walls and zones, so edits need no retraining."""

    def __init__(
        self, model: RadioMapModel, likelihood: RadioMapLikelihood, parameters: MotionParameters
    ) -> None:
        self._model, self._likelihood = model, likelihood
        self._geometry = ZoneGeometry(model.locate_anchors())
        self._barriers = Barriers(model.site, parameters)
        self._active_patches = WeakValueDictionary[int, Patch]()
        self._build_cached_patch = lru_cache(_CACHE_SIZE)(self._build_patch)

    def get_patch(self, index: int) -> Patch:
        """Return the patch `index`, building it unless it is in use or was built recently."""
        if not (patch := self._active_patches.get(index)):
            patch = self._active_patches[index] = self._build_cached_patch(index)
        return patch

    def _build_patch(self, index: int) -> Patch:
        model, transform, cells = (
            self._model,
            self._model.transform,
            self._model.patches.cells[index],
        )
        points = model.grid.cells[cells].astype(np.float32)
        prior = model.patches.prior[index].astype(np.float32)
        model_floors = get_floor_indices(points)
        xy = transform.transform_points(points[:, :2] + np.array(model.grid.origin), model_floors)
        floors = transform.floor[model_floors]
        step_m = model.grid.step_m * float(transform.scale[model_floors[0]])
        zones, coverage = self._geometry.compute_coverage(xy, floors, step_m)
        # Use the largest zone that contains each cell: a nested zone has its parent's neighbours.
        in_zone = coverage[:, [zone is not None for zone in zones]] >= 0.5
        zone = np.max(in_zone * np.arange(1, in_zone.shape[1] + 1), axis=1, initial=0) - 1
        x, y = (points - points[0]).T[:2]
        terms = np.array([x, y, np.ones_like(x), x * x + y * y])
        on_floors = model_floors == np.arange(len(transform.floor))[:, None]
        is_surveyed = cells < model.grid.surveyed_count
        is_tail = ~is_surveyed
        undrawn = is_tail & ~in_zone.any(axis=1)
        is_tail[undrawn] = self._geometry.is_near_anchor(xy[undrawn], floors[undrawn])
        return Patch(
            index,
            points,
            points[0].tolist(),
            prior,
            self._barriers.build_motion_model(xy, floors, prior, zone, step_m),
            self._likelihood.build_patch_map(cells, model.patches.anchors[index]),
            zones,
            terms,
            np.vstack([x, y, is_surveyed, terms[3], terms * is_tail, on_floors, coverage.T]),
        )
