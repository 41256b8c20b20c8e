"""The path loss model: an anchor's RSSI from distance, walls and floors."""

from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import structs

from blepos.core.site import TAG_HEIGHT_M, Anchor, Site, Wall
from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M, get_floor_indices
from blepos.methods.zone_geometry import ZoneOutlines

# Prior means and standard deviations of the coefficients indoors: RSSI at 1 m, path loss exponent,
# loss per floor, and a factor on the configured wall loss.
_PRIOR_MEAN = np.array([-55.0, 1.8, 12.0, 1.0])
_PRIOR_STD = np.array([20.0, 1.0, 6.0, 0.4])
_RESIDUAL_STD_DB = 4.0
_SEARCH_EXPONENT_STD_FACTOR = 0.25  # stops the anchor search from fitting a negative exponent
_MIN_DISTANCE_M = 0.5  # keeps the RSSI finite; about the uncertainty of a tag's height
# Half an inner wall, since the zones on both sides have an outline there.
_ZONE_OUTLINE_LOSS_DB = 2.5
_MAX_EFFECTIVE_POINTS = 15  # shadowing is correlated between nearby survey points
_MAX_CANDIDATES = 400


@dataclass(frozen=True)
class PathLoss:
    """The log-distance path loss model of one anchor."""

    site: Site
    anchor_position: np.ndarray
    height_m: float
    coefficients: np.ndarray = field(default_factory=_PRIOR_MEAN.copy)

    @classmethod
    def from_anchor(cls, site: Site, anchor: Anchor | None) -> PathLoss | None:
        """Return the model at the configured position of `anchor`, or None if it has none."""
        if anchor is None or anchor.x is None:
            return None
        floor_coordinate = site.floor_names.index(anchor.floor) * FLOOR_SEPARATION_M
        return cls(site, np.array([anchor.x, anchor.y, floor_coordinate]), anchor.z)

    @classmethod
    def from_measurements(cls, site: Site, points: np.ndarray, rssi_dbm: np.ndarray) -> PathLoss:
        """Return the model with the anchor at the one of `points` that best fits `rssi_dbm`."""
        strongest_points = points[np.argsort(-rssi_dbm, kind="stable")[: 4 * _MAX_CANDIDATES]]
        candidates = strongest_points[:: -(-len(strongest_points) // _MAX_CANDIDATES)]
        wall_free_model = cls(Site(site.name, floors=site.floors), candidates[0], Anchor().z)
        rows = slice(None, None, -(-len(points) // _MAX_CANDIDATES))
        errors_db = _compute_ridge_error(
            wall_free_model._build_design_matrix(points[rows], candidates[:, None]), rssi_dbm[rows]
        )
        return cls(site, candidates[errors_db.argmin()], wall_free_model.height_m)

    def predict_rssi(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the RSSI at `points`, and the design matrix scaled by the coefficients' prior.

        RSSI = RSSI at 1 m − 10 n log₁₀ distance − floor count × loss − wall count × loss
        """
        design = self._build_design_matrix(points, self.anchor_position)
        return design @ self.coefficients, design * _PRIOR_STD

    def compute_fit_error(self, points: np.ndarray, rssi_dbm: np.ndarray) -> float:
        """Return the RMS error in dB after fitting the coefficients to `rssi_dbm` at `points`."""
        return float(
            _compute_ridge_error(self._build_design_matrix(points, self.anchor_position), rssi_dbm)
        )

    def _build_design_matrix(self, points: np.ndarray, source: np.ndarray) -> np.ndarray:
        """Return points × coefficients. Without walls, `source` may be sources × 1 × 3."""
        floor_names, floors, source_floor = (
            self.site.floor_names,
            get_floor_indices(points),
            get_floor_indices(source),
        )
        z = np.array([self.site.get_floor_z(name) for name in floor_names])
        height_difference_m = z[floors] + TAG_HEIGHT_M - z[source_floor] - self.height_m
        squared_m2 = (points[:, 0] - source[..., 0]) ** 2 + (points[:, 1] - source[..., 1]) ** 2
        design = np.zeros((*squared_m2.shape, len(_PRIOR_MEAN)))
        design[..., 0], design[..., 2] = 1, -abs(floors - source_floor)
        design[..., 1] = -5 * np.log10(squared_m2 + height_difference_m**2 + _MIN_DISTANCE_M**2)
        for floor in np.unique(floors).tolist() if self.site.walls else ():
            (rows,) = (floors == floor).nonzero()
            xy = points[rows, :2]
            walls = [wall for wall in self.site.walls if wall.floor == floor_names[floor]]
            design[rows, 3] = -sum(
                wall.loss_db * wall.intersects_segments(xy, source[:2]) for wall in walls
            )
        return design


def fit_shared_coefficients(
    path_losses: list[PathLoss], points: np.ndarray, rssi_dbm: np.ndarray
) -> list[PathLoss]:
    """Return `path_losses` with coefficients fitted to the whole site, for extrapolation.

    `rssi_dbm` is points × anchors, with 0 for no detection. Each anchor has its own intercept.
    """
    normal_matrix, projected = (
        _RESIDUAL_STD_DB**2 * np.eye(len(_PRIOR_MEAN)),
        np.zeros(len(_PRIOR_MEAN)),
    )
    for path_loss, column_dbm in zip(path_losses, rssi_dbm.T, strict=True):
        if (detected := column_dbm < 0).any():
            predicted_dbm, design = path_loss.predict_rssi(points[detected])
            design -= design.mean(axis=0)
            weight = min(_MAX_EFFECTIVE_POINTS / len(design), 1)
            normal_matrix += weight * design.T @ design
            projected += weight * design.T @ (column_dbm[detected] - predicted_dbm)
    coefficients = _PRIOR_MEAN + _PRIOR_STD * np.linalg.solve(normal_matrix, projected)
    return [replace(path_loss, coefficients=coefficients) for path_loss in path_losses]


def add_default_walls(site: Site) -> Site:
    """Return `site` with a wall around each non-nested zone on the floors that have no walls."""
    zones, walled_floors, walls = (
        ZoneOutlines(site),
        {wall.floor for wall in site.walls},
        [*site.walls],
    )
    for name, zone in site.zones.items():
        corners, floor = np.array(zone.polygon, float), site.floor_names.index(zone.floor)
        depth_m = zones.find_zones(corners.mean(axis=0)[None], np.array([floor]))[1][0]
        if (
            zone.floor not in walled_floors
            and (depth_m[zones.names.index(name) + 1 : -1] < 0).all()
        ):
            walls.append(Wall([*zone.polygon, zone.polygon[0]], _ZONE_OUTLINE_LOSS_DB, zone.floor))
    return structs.replace(site, walls=walls)


def _compute_ridge_error(design: np.ndarray, rssi_dbm: np.ndarray) -> np.ndarray:
    """Return the RMS error in dB of a ridge regression of `rssi_dbm` on `design`."""
    prior_residual_db = rssi_dbm - design @ _PRIOR_MEAN
    design = design * _PRIOR_STD * (1, _SEARCH_EXPONENT_STD_FACTOR, 1, 1)
    ridge = design.mT @ design + _RESIDUAL_STD_DB**2 * np.eye(len(_PRIOR_MEAN))
    residual_db = (
        prior_residual_db
        - (design @ np.linalg.solve(ridge, design.mT @ prior_residual_db[..., None]))[..., 0]
    )
    return np.asarray(np.sqrt(np.mean(residual_db * prior_residual_db, axis=-1)))
