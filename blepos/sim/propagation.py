"""The RSSI at each anchor from a tag at any position. It depends only on the site."""

import zlib

import numpy as np
from numpy.typing import NDArray

from blepos.core.ids import normalize_anchor_id
from blepos.core.site import TAG_HEIGHT_M, Site
from blepos.errors import InputError

ANTENNAS, CHANNELS = 4, 3

# Fitted to the recordings of Polak et al. (2021) by tools/papers/fit_propagation.py.
RSSI_AT_1_M_DBM = -43.7
PATH_LOSS_EXPONENT = 1.71
SHADOWING_DB, SHADOWING_SCALE_M = 2.1, 1.0
FADING_DB = 5.9  # includes antenna directivity, which those recordings cannot separate

FLOOR_LOSS_DB = 15.0  # assumed, because those recordings cover one floor
WAVELENGTH_M = 0.123
# Assumed: each antenna's gain is this much higher at its front and lower at its back. The first is
# omnidirectional, because it also represents the single antenna of a plain receiver.
FRONT_DB = 2.8

_MULTIPATH_STD_DB = (FADING_DB**2 - FRONT_DB**2 / 2 * (ANTENNAS - 1) / ANTENNAS) ** 0.5
_MIN_DISTANCE_M = 0.3  # the path-loss model diverges at zero
_WAVE_COUNT = 12
_RAYLEIGH_MEAN_DB, _RAYLEIGH_STD_DB = -2.4, 5.45  # of the summed power of those waves
_PAIRS_PER_BATCH = 4096  # (position, anchor) pairs; bounds the memory used by their waves

type Array = NDArray[np.float64]
type Indices = NDArray[np.intp]


class Propagation:
    """A deterministic model of path loss, walls, floors, shadowing and multipath fading.

    Positions are given as `xy`, of shape (positions, 2), and `floor`, indices into
    `site.floor_names`.
    """

    def __init__(self, site: Site) -> None:
        positioned_anchors = {
            id: anchor for id, anchor in site.anchors.items() if anchor.x is not None
        }
        if not positioned_anchors:
            raise InputError(f"the site {site.name!r} has no anchor with x and y; give some")
        self.anchors = list(positioned_anchors)
        names = site.floor_names
        self._floor_z = np.array([site.get_floor_z(name) for name in names])
        self._floor_rank = np.unique(self._floor_z, return_inverse=True)[1]
        self._anchor_floor = np.array([names.index(a.floor) for a in positioned_anchors.values()])
        self._anchor_xyz = np.array(
            [(a.x, a.y, site.get_floor_z(a.floor) + a.z) for a in positioned_anchors.values()],
            dtype=float,
        )
        self._walls = [[wall for wall in site.walls if wall.floor == name] for name in names]
        # Seed each anchor by its id, so that adding one does not affect the others.
        seeds = [zlib.crc32(normalize_anchor_id(id).encode()) for id in positioned_anchors]
        self._shadowing_waves = np.array(
            [_generate_shadowing_waves(seed) for seed in seeds], dtype=np.float32
        )
        self._multipath_waves = np.array(
            [_generate_multipath_waves(seed) for seed in seeds], dtype=np.float32
        )
        turns = np.array(seeds)[:, None] % 360 / 360 + np.arange(ANTENNAS) / (ANTENNAS - 1)
        self._boresights = np.exp(2j * np.pi * turns) * (np.arange(ANTENNAS) > 0)

    def levels_dbm(self, xy: Array, floor: Indices | int = 0) -> Array:
        """Return the noise-free RSSI, of shape (positions, anchors, antennas, channels)."""
        floor = np.broadcast_to(floor, len(xy))
        rssi_dbm = np.empty((len(xy), len(self.anchors), ANTENNAS, CHANNELS))
        batch_size = max(1, _PAIRS_PER_BATCH // len(self.anchors))
        for start in range(0, len(xy), batch_size):
            batch = slice(start, start + batch_size)
            offset_m = self._compute_tag_xyz(xy[batch], floor[batch])[:, None] - self._anchor_xyz
            fading_db = _compute_multipath_db(
                _compute_phases(self._multipath_waves, offset_m[:, :, None, None])
            )
            fading_db += _compute_antenna_gain_db(self._boresights, offset_m)[..., None]
            rssi_dbm[batch] = (
                self.compute_mean_rssi(xy[batch], floor[batch])[..., None, None] + fading_db
            )
        return rssi_dbm

    def compute_mean_rssi(self, xy: Array, floor: Indices | int = 0) -> Array:
        """Return the RSSI with fading averaged out, of shape (positions, anchors)."""
        floor = np.broadcast_to(floor, len(xy))
        offset_m = self._compute_tag_xyz(xy, floor)[:, None] - self._anchor_xyz
        distance_m = np.maximum(np.linalg.norm(offset_m, axis=-1), _MIN_DISTANCE_M)
        rssi_dbm: Array = RSSI_AT_1_M_DBM - 10 * PATH_LOSS_EXPONENT * np.log10(distance_m)
        rssi_dbm -= FLOOR_LOSS_DB * abs(
            self._floor_rank[floor, None] - self._floor_rank[self._anchor_floor]
        )
        for index in np.unique(floor):
            on_floor = floor == index
            rssi_dbm[on_floor] -= self._compute_wall_loss_db(xy[on_floor], int(index))
        shadowing = np.cos(_compute_phases(self._shadowing_waves, offset_m)).sum(axis=-1)
        rssi_dbm += SHADOWING_DB * np.sqrt(2 / _WAVE_COUNT) * shadowing
        return rssi_dbm

    def compute_fading_db(
        self, xy: Array, floor: Indices, anchor: Indices, channels: Indices
    ) -> Array:
        """Return fading plus antenna gain, for one `anchor` per position and a channel per
        antenna.
        """
        offset_m = self._compute_tag_xyz(xy, floor) - self._anchor_xyz[anchor]
        multipath_waves = self._multipath_waves[anchor[:, None], np.arange(ANTENNAS), channels]
        antenna_gain_db = _compute_antenna_gain_db(self._boresights[anchor], offset_m)
        return (
            _compute_multipath_db(_compute_phases(multipath_waves, offset_m[:, None]))
            + antenna_gain_db
        )

    def _compute_tag_xyz(self, xy: Array, floor: Indices) -> Array:
        return np.column_stack([xy, self._floor_z[floor] + TAG_HEIGHT_M])

    def _compute_wall_loss_db(self, xy: Array, floor: int) -> Array:
        loss_db = np.zeros((len(xy), len(self.anchors)))
        for wall in self._walls[floor]:
            loss_db += wall.loss_db * wall.intersects_segments(xy[:, None], self._anchor_xyz[:, :2])
        return loss_db


def _generate_shadowing_waves(seed: int) -> Array:
    """Return long waves as four rows: radians per metre along x, y and z, and the phase.

    The phase is that at the anchor.
    """
    rng = np.random.default_rng([seed, 0])
    vectors = rng.normal(0, 1 / SHADOWING_SCALE_M, (3, _WAVE_COUNT))
    return np.vstack([vectors, rng.uniform(0, 2 * np.pi, _WAVE_COUNT)])


def _generate_multipath_waves(seed: int) -> Array:
    """Return isotropic radio waves for each antenna and channel, in the same four rows."""
    rng = np.random.default_rng([seed, 1])
    vectors = rng.normal(size=(ANTENNAS, CHANNELS, 3, _WAVE_COUNT))
    vectors *= 2 * np.pi / WAVELENGTH_M / np.linalg.norm(vectors, axis=-2, keepdims=True)
    phases = rng.uniform(0, 2 * np.pi, (ANTENNAS, CHANNELS, 1, _WAVE_COUNT))
    return np.concatenate([vectors, phases], axis=-2)


def _compute_phases(waves: NDArray[np.float32], offset_m: Array) -> NDArray[np.float32]:
    # Single precision makes the sines several times faster, and suffices for offsets from an
    # anchor.
    x, y, z = np.moveaxis(offset_m.astype(np.float32)[..., None], -2, 0)
    along_x, along_y, along_z, phase = np.moveaxis(waves, -2, 0)
    return np.asarray(x * along_x + y * along_y + z * along_z + phase)


def _compute_antenna_gain_db(boresights: NDArray[np.complex128], offset_m: Array) -> Array:
    """Return FRONT_DB × the cosine of the angle between each boresight and the tag's direction."""
    direction = (offset_m[..., 0] + 1j * offset_m[..., 1]) / (
        np.linalg.norm(offset_m, axis=-1) + 1e-9
    )
    return np.asarray(FRONT_DB * (boresights.conj() * direction[..., None]).real)


def _compute_multipath_db(phases: NDArray[np.float32]) -> Array:
    power = (np.cos(phases).sum(axis=-1) ** 2 + np.sin(phases).sum(axis=-1) ** 2) / _WAVE_COUNT
    rayleigh_db = 10 * np.log10(np.maximum(power, 1e-6), dtype=float)
    return np.asarray((rayleigh_db - _RAYLEIGH_MEAN_DB) * _MULTIPATH_STD_DB / _RAYLEIGH_STD_DB)
