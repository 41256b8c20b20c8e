"""The model of the zones method."""

from typing import ClassVar, Self

import numpy as np
from msgspec import structs

from blepos.core.ids import normalize_anchor_id
from blepos.core.method import Model
from blepos.core.records import ZoneInfo
from blepos.core.site import Site
from blepos.methods.zones.mixture import MixtureComponents
from blepos.methods.zones.motion import TransitionCounts


class ZoneModel(Model, frozen=True):
    """The zones, the anchors that stand in them, and whatever has been fitted to recordings."""

    has_coordinates: ClassVar[bool] = False

    zones: list[ZoneInfo]
    anchor_zone: np.ndarray  # each anchor's index into `zones`; len(zones) if it has no zone
    anchor_offset_db: np.ndarray  # applies until the anchor's floor has been measured online
    components: MixtureComponents  # none if the model was built from the site alone
    transitions: TransitionCounts
    labelled_s: np.ndarray  # the weighted duration of each zone's labels
    report_interval_s: float  # typical of the training data; 0 if there was none

    @property
    def has_survey(self) -> bool:
        return bool(self.labelled_s.any())

    def list_zones(self) -> list[ZoneInfo]:
        return self.zones

    def transform_to_site(self, site: Site) -> Self:
        """Return a copy for `site`, in which the zones that it renames have their new names."""
        new_names = _find_renamed_zones(self.site, site)
        taken_names = {zone.zone.casefold() for zone in self.zones}
        zones = []
        for zone in self.zones:
            new_name = new_names.get(old_key := zone.zone.casefold())
            if new_name and new_name.casefold() not in taken_names - {old_key}:
                taken_names.add(new_name.casefold())
                zones.append(zone._replace(zone=new_name))
            else:
                zones.append(zone)
        return structs.replace(self, site=site, zones=zones)


def get_anchor_zones(site: Site) -> dict[str, ZoneInfo]:
    """Map the key of each anchor that has a `zone` to that zone. Names are case-insensitive."""
    zones = {name.casefold(): ZoneInfo(name, zone.floor) for name, zone in site.zones.items()}
    return {
        normalize_anchor_id(id): zones.setdefault(
            anchor.zone.casefold(), ZoneInfo(anchor.zone, anchor.floor)
        )
        for id, anchor in site.anchors.items()
        if anchor.zone
    }


def _find_renamed_zones(old: Site, new: Site) -> dict[str, str]:
    """Map the case-folded name of each zone that `new` renames to its new name.

    A zone is renamed if its name is gone, and its outline or all its anchors have one new name.
    """
    old_zones, new_zones = get_anchor_zones(old), get_anchor_zones(new)
    pairs = [(old_zones[key].zone, new_zones[key].zone) for key in old_zones if key in new_zones]
    for old_name in old.zones.keys() - new.zones.keys():
        pairs += [(old_name, name) for name in new.zones if new.zones[name] == old.zones[old_name]]
    kept_names = {*new.zones, *(zone.zone for zone in new_zones.values())}
    candidates: dict[str, set[str]] = {}
    for old_name, new_name in pairs:
        if old_name not in kept_names:
            candidates.setdefault(old_name.casefold(), set()).add(new_name)
    return {key: names.pop() for key, names in candidates.items() if len(names) == 1}
