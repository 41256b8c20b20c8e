"""Builds a zone model with no recordings, from the zone that each anchor stands in."""

import numpy as np

from blepos.core.records import ZoneInfo
from blepos.core.site import MAX_ZONES, Site
from blepos.errors import InputError
from blepos.methods.zones.mixture import MixtureComponents
from blepos.methods.zones.model import ZoneModel, get_anchor_zones
from blepos.methods.zones.motion import TransitionCounts


def build_unsurveyed_model(site: Site) -> ZoneModel:
    """Return a model of the anchors of `site` that have a `zone`."""
    anchor_zones = get_anchor_zones(site)
    zones = sorted({*anchor_zones.values()})
    if not zones:
        raise InputError("no anchor has a `zone`; give each the room that it stands in")
    if len(zones) > MAX_ZONES:
        raise InputError(f"the anchors stand in over {MAX_ZONES} zones; join some")
    anchor_zone = [zones.index(zone) for zone in anchor_zones.values()]
    return build_proximity_model(site, [*anchor_zones], zones, anchor_zone)


def build_proximity_model(
    site: Site, anchors: list[str], zones: list[ZoneInfo], anchor_zone: list[int]
) -> ZoneModel:
    """Return a model with no components. `anchor_zone` is as in `ZoneModel`."""
    return ZoneModel(
        site,
        anchors,
        zones,
        anchor_zone=np.array(anchor_zone, np.int32),
        anchor_offset_db=np.zeros(len(anchors)),
        components=MixtureComponents.create_empty(len(anchors), len(zones)),
        transitions=TransitionCounts.create_empty(0),
        labelled_s=np.zeros(len(zones)),
        report_interval_s=0.0,
    )
