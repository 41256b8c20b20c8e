"""The model of the radio-map method."""

from typing import Self

import numpy as np
from msgspec.structs import replace

from blepos.core.ids import normalize_anchor_id
from blepos.core.method import Model
from blepos.core.records import ZoneInfo
from blepos.core.site import Site
from blepos.methods.alignment import AnchorMove, SiteTransform, align_sites
from blepos.methods.forest import Forest
from blepos.methods.radio_map.grid import (
    FLOOR_SEPARATION_M,
    Grid,
    Patches,
    find_strongest_anchors,
    get_floor_indices,
)
from blepos.methods.radio_map.likelihood import RadioMap
from blepos.methods.radio_map.moved_anchor import is_coordinate_correction, relocate_anchor
from blepos.methods.radio_map.reference_points import ReferencePoints
from blepos.methods.zone_geometry import list_anchor_zones

DEFAULT_TIME_CONSTANT_S = 1.5


class RadioMapModel(Model, frozen=True):
    """A radio map over a grid, with a forest for coarse positions and the reference points."""

    centres: np.ndarray  # for each anchor, the point at which its RSSI is strongest
    grid: Grid
    patches: Patches
    radio: RadioMap
    forest: Forest
    reference_points: ReferencePoints
    radius_scale: float  # from an estimate's standard deviation to the 95% error radius
    time_constant_s: float  # the filter's time constant
    surveyed: bool
    transform: SiteTransform  # from the training site to `site`

    def transform_to_site(self, site: Site) -> Self:
        """Return a copy for a `site` that was translated, rotated or scaled, or has a few moved
        anchors.
        """
        transform, moves = align_sites(self.site, site, self.anchors)
        model = replace(self, site=site, transform=self.transform.compose_with(transform))
        for move in moves:
            model = model._apply_anchor_move(move)
        return model

    def _apply_anchor_move(self, move: AnchorMove) -> Self:
        """Return the model adapted to `move`, or unchanged if `move` only corrects coordinates."""
        anchor, floors = self.anchors.index(move.key), get_floor_indices(self.grid.cells)
        xy = self.transform.transform_points(self.grid.cells[:, :2] + self.grid.origin, floors)
        points = np.column_stack([xy, self.transform.floor[floors] * FLOOR_SEPARATION_M])
        before_m, after_m = (
            np.linalg.norm(points - (x, y, floor * FLOOR_SEPARATION_M), axis=1)
            for x, y, floor in (move.before, move.after)
        )
        if is_coordinate_correction(self.radio.rssi_dbm[:, anchor], before_m, after_m):
            return self
        cell_dbm = self.reference_points.cell_dbm.copy()
        cell_dbm[:, anchor] = 0
        radio = relocate_anchor(self.radio, anchor, before_m, after_m)
        strongest_anchors = find_strongest_anchors(
            radio.rssi_dbm, self.patches.cells, len(self.patches.anchors.T)
        )
        patches = replace(self.patches, anchors=strongest_anchors)
        reference_points = replace(self.reference_points, cell_dbm=cell_dbm)
        return replace(self, radio=radio, patches=patches, reference_points=reference_points)

    def list_zones(self) -> list[ZoneInfo]:
        return super().list_zones() + list_anchor_zones(self.locate_anchors())

    def locate_anchors(self) -> Site:
        """Return the site, with each anchor that has no coordinates where its RSSI is strongest."""
        floors, anchors = get_floor_indices(self.centres), dict(self.site.anchors)
        xy = self.transform.transform_points(self.centres[:, :2] + self.grid.origin, floors)
        positions = dict(
            zip(self.anchors, zip(xy.tolist(), floors.tolist(), strict=True), strict=True)
        )
        for id, anchor in anchors.items():
            if anchor.x is None and (position := positions.get(normalize_anchor_id(id))):
                (x, y), floor = position
                floor_name = self.site.floor_names[self.transform.floor[floor]]
                anchors[id] = replace(anchor, x=x, y=y, floor=floor_name)
        return replace(self.site, anchors=anchors)

    @property
    def has_survey(self) -> bool:
        return self.surveyed

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of a fingerprint: anchors, antennas, channels."""
        _, anchors, antennas, channels = self.reference_points.cell_dbm.shape
        return anchors, antennas, channels
