"""Preserves a zone that was defined only by an anchor that has since been moved."""

import numpy as np

from blepos.core.records import ZoneInfo
from blepos.core.site import Site
from blepos.estimation.anchor_change import AnchorChange
from blepos.storage.dataset import Dataset, LabelSource, concatenate_datasets

_MIN_MARGIN_DB = 6.0  # over all other anchors, for a segment to count as in the anchor's zone
_MAX_SEGMENTS = 24


def add_vacated_zone(
    survey: Dataset | None, site: Site, unlabelled: Dataset, move: AnchorChange
) -> Dataset | None:
    """Return `survey` with the former zone of the anchor in `move` added.

    Segments of `unlabelled` from before the move, in which that anchor was strongest, serve as the
    zone's survey.
    """
    anchor = site.find_anchor(key := move.anchors[0])[1]
    if not (anchor and anchor.zone and move.since and key in unlabelled.anchors):
        return survey
    zones = [other.zone for other in site.anchors.values()]
    if [*zones, *(zone_info.zone for zone_info in (survey.zones if survey else ()))].count(
        anchor.zone
    ) > 1:
        return survey
    readings, anchor_index = unlabelled.readings, unlabelled.anchors.index(key)
    cells, shape = (readings.row, readings.anchor), unlabelled.alive.shape
    total_dbm, reading_count = np.full(shape, -100.0), np.ones(shape)
    np.add.at(total_dbm, cells, readings.rssi_dbm)
    np.add.at(reading_count, cells, 1)
    margin_db = (mean_dbm := total_dbm / reading_count)[:, anchor_index] - np.delete(
        mean_dbm, anchor_index, 1
    ).max(1)
    segment_rows = np.flatnonzero((margin_db > _MIN_MARGIN_DB) & (unlabelled.start < move.since))
    if not len(segment_rows := segment_rows[:: -(-len(segment_rows) // _MAX_SEGMENTS) or 1]):
        return survey
    zone_survey = unlabelled.select_segments(np.isin(range(len(unlabelled.tag)), segment_rows))
    count = len(segment_rows)
    zone_survey = Dataset(
        zone_survey.anchors,
        zone_survey.readings,
        zone_survey.time,
        zone_survey.points,
        zone_survey.tag,
        tag_ids=zone_survey.tag_ids,
        zones=[ZoneInfo(anchor.zone, anchor.floor)],
        zone_index=np.zeros(count, int),
        source=np.full(count, LabelSource.ANCHOR, np.int8),
    )
    return concatenate_datasets([survey, zone_survey]) if survey else zone_survey
