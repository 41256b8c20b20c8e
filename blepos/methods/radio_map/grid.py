"""The state space: a grid of cells on each floor, surrounded by sparser cells."""

import numpy as np
from msgspec import Struct

FLOOR_SEPARATION_M = 6.0  # the nominal distance between floors when comparing positions


def get_floor_indices(points: np.ndarray) -> np.ndarray:
    """Return the floor index of each of `points`."""
    return np.asarray(np.rint(points[..., 2] / FLOOR_SEPARATION_M), np.intp)


class Grid(Struct, frozen=True):
    """The grid cells. A point is x and y from `origin`, and floor × FLOOR_SEPARATION_M.

    Coordinates relative to `origin` fit single precision in any site coordinate system.
    """

    origin: tuple[float, float]
    step_m: float
    cells: np.ndarray  # the centre of each cell, as a point
    prior: np.ndarray  # the relative prior probability of each cell; 1 by default
    nearest: np.ndarray  # floors × rows × columns of the full grid: the nearest cell's index
    surveyed_count: int  # the number of leading cells that cover the survey, or else the site

    def __post_init__(self) -> None:
        count = len(self.cells)
        if not (
            self.step_m > 0 and self.nearest.max() < count and 0 < self.surveyed_count <= count
        ):
            raise ValueError("its grid has an invalid step, cell index or surveyed cell count")

    @property
    def surveyed_mask(self) -> np.ndarray:
        return np.arange(len(self.cells)) < self.surveyed_count

    @property
    def points(self) -> np.ndarray:
        """The cell centres, in the coordinates of the training site."""
        return np.asarray(self.cells + np.array([*self.origin, 0]))

    def find_cells(self, points: np.ndarray) -> np.ndarray:
        """Return the index of the cell nearest to each of `points`."""
        return np.array([self.find_cell(*point) for point in points.tolist()], np.intp)

    def find_cell(self, x: float, y: float, z: float) -> int:
        """Return the index of the cell nearest to the point (`x`, `y`, `z`)."""
        floors, rows, columns = self.nearest.shape
        floor, row, column = (
            round(z / FLOOR_SEPARATION_M),
            round(y / self.step_m),
            round(x / self.step_m),
        )
        if not (0 <= floor < floors and 0 <= row < rows and 0 <= column < columns):
            floor, row = min(max(floor, 0), floors - 1), min(max(row, 0), rows - 1)
            column = min(max(column, 0), columns - 1)
        return int(self.nearest.item(floor, row, column))

    def compute_centroid_offset_m(self, point: np.ndarray, radius_m: float) -> float:
        """Return the distance from `point` to the centroid of the surveyed cells within `radius_m`.

        It is small except at an edge of the surveyed area.
        """
        offsets = self.cells[: self.surveyed_count] - point
        nearby_offsets = offsets[np.vecdot(offsets, offsets) < radius_m**2]
        return (
            float(np.linalg.norm(nearby_offsets.mean(axis=0))) if len(nearby_offsets) else radius_m
        )

    def clamp_position(self, x: float, y: float, floor: int) -> tuple[float, float]:
        """Return the walkable position nearest to (`x`, `y`); unchanged outside the surveyed
        cells.
        """
        if (cell := self.find_cell(x, y, floor * FLOOR_SEPARATION_M)) >= self.surveyed_count:
            return x, y
        (centre_x, centre_y, _), half_m = self.cells[cell].tolist(), self.step_m / 2
        return min(max(x, centre_x - half_m), centre_x + half_m), min(
            max(y, centre_y - half_m), centre_y + half_m
        )


class Patches(Struct, frozen=True):
    """Neighbourhoods with equal cell counts. The forest selects one, and the filter searches it."""

    cells: np.ndarray  # patches × cell indices, starting with the centre cell
    prior: np.ndarray  # of each of those cells, including the cells that it represents
    anchors: np.ndarray  # patches × strongest anchors
    patch_of_cell: np.ndarray  # for each cell, the patch with the nearest centre


def find_strongest_anchors(rssi_dbm: np.ndarray, patch_cells: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` strongest anchors for each row of `patch_cells`."""
    strength = np.array([np.exp(rssi_dbm[patch] / 10).mean(axis=0) for patch in patch_cells])
    return np.argsort(-strength, kind="stable")[:, :count].astype(np.int32)
