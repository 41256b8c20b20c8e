"""The site: the floors, anchors, zones and walls that `site.toml` defines and a model stores."""

from collections import Counter
from itertools import pairwise
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, field
from numpy.typing import NDArray

from blepos.core.ids import normalize_anchor_id, slugify_node_name
from firmware_protocol.messages import SELF_ADDRESSES

MAX_ANCHORS = 1000
MAX_FLOORS = 100
MAX_ZONES = 100  # in a survey or a zones-only model
MAX_SITE_CORNERS = 20_000  # every position is tested against each zone edge
MAX_COORDINATE_M = 1e7  # large enough for national grid coordinates
TAG_HEIGHT_M = 1.0

Metres = Annotated[float, Meta(ge=-MAX_COORDINATE_M, le=MAX_COORDINATE_M)]
Point = tuple[Metres, Metres]


class Plan(Struct, frozen=True):
    """A floor plan image, with its scale and the pixel of the coordinate origin."""

    image: str
    metres_per_pixel: Annotated[float, Meta(gt=0)]
    origin_pixel: tuple[float, float] = (0, 0)


class Floor(Struct, frozen=True):
    """A floor at height `z`, with an optional plan."""

    z: Metres
    plan: Plan | None = None


class Anchor(Struct, frozen=True):
    """A fixed receiver's entry in the site file."""

    name: str | None = None
    x: Metres | None = None
    y: Metres | None = None
    z: Metres = 2.0  # height above its floor
    floor: str | None = None
    number: Annotated[int, Meta(ge=0, lt=len(SELF_ADDRESSES))] | None = None  # index in self mode
    zone: str | None = None  # the zone that contains it
    replaces: str | None = None  # the anchor whose position, survey data and model it inherits


class Zone(Struct, frozen=True):
    """A named area, bounded by `polygon`."""

    polygon: Annotated[list[Point], Meta(min_length=3)]
    floor: str | None = None

    @property
    def area_m2(self) -> float:
        vertices = [*self.polygon, self.polygon[0]]
        return abs(sum(p[0] * q[1] - q[0] * p[1] for p, q in pairwise(vertices))) / 2

    def compute_signed_distance_m(self, xy: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the distance from each point of `xy` to the boundary, positive inside."""
        return ZoneBoundaries([self]).compute_signed_distance_m(xy)[:, 0]


class ZoneBoundaries:
    """The edges of several zones, as arrays for vectorised distance queries."""

    def __init__(self, zones: list[Zone]) -> None:
        starts = np.concatenate([zone.polygon for zone in zones])
        ends = np.concatenate([[*zone.polygon[1:], zone.polygon[0]] for zone in zones])
        (self._x, self._y), (self._edge_dx, self._edge_dy) = (
            starts.T.copy(),
            (ends - starts).T.copy(),
        )
        self._squared_length_m2 = np.maximum(self._edge_dx**2 + self._edge_dy**2, 1e-12)
        self._first_edge_indices = np.cumsum([0, *(len(zone.polygon) for zone in zones[:-1])])

    def compute_signed_distance_m(self, xy: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the distances from `xy` to each boundary (points × zones), positive inside."""
        dx, dy, edge_dx, edge_dy = (
            xy[:, :1] - self._x,
            xy[:, 1:] - self._y,
            self._edge_dx,
            self._edge_dy,
        )
        edge_fraction = ((dx * edge_dx + dy * edge_dy) / self._squared_length_m2).clip(0, 1)
        squared_distance = (dx - edge_fraction * edge_dx) ** 2 + (dy - edge_fraction * edge_dy) ** 2
        distance = np.sqrt(np.minimum.reduceat(squared_distance, self._first_edge_indices, axis=1))
        crosses_ray = ((dy < 0) != (dy < edge_dy)) & (
            (edge_dx * dy > edge_dy * dx) == (edge_dy > 0)
        )
        inside = np.logical_xor.reduceat(crosses_ray, self._first_edge_indices, axis=1)
        return np.asarray(np.where(inside, distance, -distance))


class Wall(Struct, frozen=True):
    """A polyline that attenuates a signal crossing it by `loss_db`."""

    line: Annotated[list[Point], Meta(min_length=2)]
    loss_db: Annotated[float, Meta(ge=0, le=100)] = 5.0
    floor: str | None = None

    def intersects_segments(
        self, start_xy: NDArray[np.float64], end_xy: NDArray[np.float64]
    ) -> NDArray[np.bool_]:
        """Return whether each segment from `start_xy` to `end_xy` crosses the wall.

        Both have x and y on their last axis, and broadcast against each other.
        """
        vertices = np.array(self.line)
        intersects = np.zeros(np.broadcast_shapes(start_xy.shape, end_xy.shape)[:-1], dtype=bool)
        for p, q in pairwise(vertices):
            intersects |= (
                _compute_orientation(p, q, start_xy) * _compute_orientation(p, q, end_xy) < 0
            ) & (
                _compute_orientation(start_xy, end_xy, p)
                * _compute_orientation(start_xy, end_xy, q)
                <= 0
            )
        return intersects


class Door(Struct, frozen=True):
    """An opening of `width_m` in any wall that passes through the point `at`."""

    at: Point
    width_m: Annotated[float, Meta(gt=0, le=100)] = 1.0
    floor: str | None = None


class Site(Struct, frozen=True):
    """The contents of a site file."""

    name: str
    plan: Plan | None = None
    floors: dict[str, Floor] = field(default_factory=dict)
    anchors: dict[str, Anchor] = field(default_factory=dict)
    zones: dict[str, Zone] = field(default_factory=dict)
    walls: list[Wall] = field(default_factory=list)
    doors: list[Door] = field(default_factory=list)
    # Replaced anchor's id → its replacement's id.
    retired: dict[str, str] = field(default_factory=dict)

    @property
    def floor_names(self) -> list[str | None]:
        """Floor names, lowest first, or `[None]` for one floor. Arrays store indices into it."""
        return [*sorted(self.floors, key=self.get_floor_z)] or [None]

    def find_anchor(self, key: str) -> tuple[str, Anchor | None]:
        """Return the display name of the anchor `key`, and its entry or None."""
        entries = (
            (a.name or id, a) for id, a in self.anchors.items() if normalize_anchor_id(id) == key
        )
        return next(entries, (key, None))

    def get_replacement_keys(self) -> dict[str, str]:
        """Map each retired anchor's key to the key that inherits its survey data and model."""
        return {
            normalize_anchor_id(old): normalize_anchor_id(new) for old, new in self.retired.items()
        }

    def get_floor_z(self, floor: str | None) -> float:
        return self.floors[floor].z if floor else 0.0


def get_self_mode_keys(site: Site | None) -> dict[int, str]:
    """Map each self-mode address to its anchor's key: `a00`… unless `site` numbers the anchor."""
    anchors = site.anchors.items() if site else ()
    ids = {anchor.number: id for id, anchor in anchors}
    return {
        address: normalize_anchor_id(ids.get(number, f"{address:x}"))
        for number, address in enumerate(SELF_ADDRESSES)
    }


def index_anchors_by_label(site: Site | None) -> dict[str, str]:
    """Map every label of an anchor of `site` (id, name or self-mode address) to its key."""
    anchors = site.anchors.items() if site else ()
    labels = {
        normalize_anchor_id(label): normalize_anchor_id(id)
        for id, a in anchors
        for label in (id, a.name or id)
    }
    # An ESPresense node's topic contains only the slug of its name.
    node_labels = {
        (slugify_node_name(label), normalize_anchor_id(id))
        for id, a in anchors
        for label in (id, a.name or id)
    }
    label_counts = Counter(label for label, _ in node_labels)
    unambiguous_labels = {
        label: key for label, key in node_labels if label and label_counts[label] == 1
    }
    return unambiguous_labels | index_anchors_by_number(site) | labels


def index_anchors_by_number(site: Site | None) -> dict[str, str]:
    """Map the self-mode addresses `a00`… to the keys of the numbered anchors of `site`."""
    keys = get_self_mode_keys(site).items()
    return {f"{address:x}": key for address, key in keys if key != f"{address:x}"}


def _compute_orientation(
    a: NDArray[np.float64], b: NDArray[np.float64], point: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return a cross product that is positive where `point` is left of the line `a` → `b`."""
    line, offset = b - a, point - a
    return np.asarray(line[..., 0] * offset[..., 1] - line[..., 1] * offset[..., 0])
