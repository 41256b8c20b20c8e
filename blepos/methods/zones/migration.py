"""Converts the zone models of file formats 1 and 2 to the current format.

Their components and transitions are kept. Their forest, which voted on the same readings, is not.
"""

import msgspec
import numpy as np

from blepos.core.records import ZoneInfo
from blepos.core.site import MAX_ANCHORS, MAX_ZONES, Site
from blepos.methods.schema import Document, pack_array, unpack_array
from blepos.methods.zones.estimator import ZoneParameters
from blepos.methods.zones.mixture import MAX_COMPONENTS, MixtureComponents
from blepos.methods.zones.model import get_anchor_zones
from blepos.methods.zones.motion import TransitionCounts
from blepos.methods.zones.unsurveyed import build_proximity_model


def upgrade_document(document: Document) -> Document:
    """Return `document` in the current format. Raises ValueError if it is damaged."""
    if "rooms" not in document:
        return document
    try:
        return _convert_document(document)
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from None


def _convert_document(document: Document) -> Document:
    site = msgspec.convert(document["site"], Site)
    anchors = msgspec.convert(document["anchors"], list[str])
    zones = msgspec.convert(document["rooms"], list[ZoneInfo])
    if len(zones) > MAX_ZONES or len(anchors) > MAX_ANCHORS:
        raise ValueError("it is over the limit of zones or anchors")
    zone_indices = {zone.zone.casefold(): index for index, zone in enumerate(zones)}
    zone_names = {key: zone.zone.casefold() for key, zone in get_anchor_zones(site).items()}
    anchor_zone = [zone_indices.get(zone_names.get(key, ""), len(zones)) for key in anchors]
    model = build_proximity_model(site, anchors, zones, anchor_zone)
    is_surveyed = bool(document.get("surveyed", True))
    # A model that was built from the site alone has a forest of one leaf, and nothing measured.
    if is_surveyed or document["forest"]["depth"]:
        read_components = _read_format_1 if "profiles" in document else _read_format_2
        components, transitions = read_components(document, len(zones))
        model = msgspec.structs.replace(
            model,
            components=components,
            transitions=transitions,
            labelled_s=model.labelled_s + is_surveyed * ZoneParameters().sufficient_label_s,
            report_interval_s=float(np.median(_read_array(document, "pace", "beat_s"))),
        )
    return dict(msgspec.to_builtins(model, builtin_types=[bytes], enc_hook=pack_array))


def _read_format_1(
    document: Document, zone_count: int
) -> tuple[MixtureComponents, TransitionCounts]:
    """Return each zone's RSSI profile as its only component."""
    mean_dbm = _read_array(document, "profiles", "level_dbm").T
    std_db = _read_array(document, "profiles", "spread_db").T
    # The format has no detection probabilities; its estimator took them from this curve.
    detection = 0.5 + 0.44 * np.tanh((mean_dbm + 88) / 8)
    weight, zone_index = np.ones(zone_count), np.arange(zone_count)
    components = _create_components(mean_dbm, std_db, detection, weight, zone_index, zone_count)
    return components, TransitionCounts.create_empty(zone_count)


def _read_format_2(
    document: Document, zone_count: int
) -> tuple[MixtureComponents, TransitionCounts]:
    """Return the stored components, and their transitions with those within each zone added."""
    keys = "level_dbm", "spread_db", "hearing", "share", "room"
    mean_dbm, std_db, detection, weight, zone_index = (
        _read_array(document, "spots", key) for key in keys
    )
    count, duration_s = (_read_array(document, "moves", key) for key in ("count", "spent_s"))
    shape = (weight.size,)
    if {weight.shape, zone_index.shape, duration_s.shape} != {shape} or count.shape != shape * 2:
        raise ValueError("its components do not have the same shape")
    if weight.size > MAX_COMPONENTS:
        raise ValueError(f"components is over the limit of {MAX_COMPONENTS:,}")
    # The format counts only changes of zone, so those within a zone get their prior rate.
    rates_per_s = weight / ZoneParameters().motion.component_dwell_s
    is_same_zone = zone_index[:, None] == zone_index
    count = count + is_same_zone * np.outer(duration_s, rates_per_s)
    components = _create_components(mean_dbm, std_db, detection, weight, zone_index, zone_count)
    return components, TransitionCounts(count, duration_s)


def _create_components(
    mean_dbm: np.ndarray,
    std_db: np.ndarray,
    detection: np.ndarray,
    weight: np.ndarray,
    zone_index: np.ndarray,
    zone_count: int,
) -> MixtureComponents:
    """Return fitted components that agree equally with any proximity."""
    mean_proximity = np.full((zone_count + 1, len(weight)), 0.5)
    is_fallback = np.zeros(len(weight), np.int32)
    return MixtureComponents(
        mean_dbm, std_db, detection, mean_proximity, weight, zone_index, is_fallback
    )


def _read_array(document: Document, table: str, key: str) -> np.ndarray:
    return unpack_array(np.ndarray, document[table][key])
