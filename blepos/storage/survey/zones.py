"""Resolves the zone names of labels."""

import unicodedata
from pathlib import Path

import numpy as np

from blepos.core.records import AWAY, ELSEWHERE, ZoneInfo
from blepos.core.site import MAX_ZONES, Site
from blepos.errors import InputError
from blepos.methods.zone_geometry import ZoneOutlines
from blepos.storage.tables.cells import strip_zero_fraction

MAX_NAME_CHARACTERS = 100
_POINT_BATCH_SIZE = 1024  # bounds the size of the points × edges arrays


def normalize_zone_name(name: str) -> str:
    """Return a key that ignores case, spacing and a zero fraction (`3.0` equals `3`) in `name`."""
    return strip_zero_fraction(" ".join(unicodedata.normalize("NFKC", name).casefold().split()))


def find_zone_names(site: Site, points: np.ndarray) -> list[str | None]:
    """Return the zone name for each row (x, y, floor index) of `points`.

    The name is None for a point that is outside every zone or is not finite.
    """
    zones, names = ZoneOutlines(site), np.full(len(points), None)
    (finite_indices,) = np.isfinite(points).all(axis=1).nonzero()
    for start in range(0, len(finite_indices), _POINT_BATCH_SIZE):
        rows = finite_indices[start : start + _POINT_BATCH_SIZE]
        zone_indices = zones.find_zones(points[rows, :2], points[rows, 2].astype(int))[0]
        names[rows] = [zones.names[index] for index in zone_indices]
    return list(names)


class ZoneNameResolver:
    """Gives each zone a canonical name and floor: the site's, or else the first encountered."""

    def __init__(self, site: Site) -> None:
        self._site_zones = {
            normalize_zone_name(name): ZoneInfo(name, z.floor) for name, z in site.zones.items()
        }
        self.zones: dict[str, ZoneInfo] = {}

    def add_zone(self, zone: ZoneInfo, path: Path) -> str:
        """Validate and register `zone`, and return its key in `zones`. `path` is for error
        messages.
        """
        key, name = normalize_zone_name(zone.zone), " ".join(zone.zone.split())
        if key in (AWAY, ELSEWHERE):
            raise InputError(
                f"{path}: blepos gives the word {name!r} another meaning; choose another name"
            )
        if len(name) > MAX_NAME_CHARACTERS or any(unicodedata.category(c) == "Cc" for c in name):
            raise InputError(
                f"{path}: the zone {name[:20]!r} has a control character, or over "
                f"{MAX_NAME_CHARACTERS} characters; rename it"
            )
        canonical_zone = self.zones.get(key) or self._site_zones.get(key) or ZoneInfo(name)
        if (
            canonical_zone.floor
            and zone.floor
            and normalize_zone_name(canonical_zone.floor) != normalize_zone_name(zone.floor)
        ):
            raise InputError(
                f"{path}: puts the zone {canonical_zone.zone!r} on the floor "
                f"{zone.floor!r}, but it is on "
                f"{canonical_zone.floor!r}; correct the floor, or give each floor's zone "
                "its own name"
            )
        self.zones[key] = ZoneInfo(canonical_zone.zone, canonical_zone.floor or zone.floor)
        if len(self.zones) > MAX_ZONES:
            raise InputError(f"{path}: over the limit of {MAX_ZONES} zones; join some")
        return key
