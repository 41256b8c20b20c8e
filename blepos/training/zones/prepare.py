"""Determines a zone model's zones and anchors from a site and a dataset, and computes samples."""

import numpy as np
from msgspec import structs

from blepos.core.method import STEP_S
from blepos.core.records import ZoneInfo
from blepos.core.site import MAX_ZONES, Site
from blepos.errors import InputError
from blepos.estimation.report_interval import estimate_report_interval_s
from blepos.methods.zones.model import ZoneModel, get_anchor_zones
from blepos.methods.zones.unsurveyed import build_proximity_model
from blepos.storage.dataset import Dataset
from blepos.storage.survey.zones import normalize_zone_name
from blepos.training.zones.samples import Samples, compute_samples
from blepos.training.zones.steps import RecordedSteps, group_into_steps

MIN_ZONE_SURVEY_S = 40.0  # in which any working anchor of a zone would receive a tag in that zone

_ABSENCE_S = 3600.0  # an anchor was absent this long before its first reading, or after its last


def prepare_training(site: Site, dataset: Dataset) -> tuple[ZoneModel, Samples]:
    """Return the model that proximity alone gives for `site` and `dataset`, and the samples."""
    anchor_zones = get_anchor_zones(site)
    zones = _list_zones([*anchor_zones.values()], dataset.zones)
    zone_indices = {normalize_zone_name(zone.zone): index for index, zone in enumerate(zones)}
    received_anchors = {dataset.anchors[index] for index in np.unique(dataset.readings.anchor)}
    anchors = sorted(received_anchors | anchor_zones.keys())
    anchor_zone = np.array(
        [
            zone_indices[normalize_zone_name(zone.zone)] if zone else len(zones)
            for zone in map(anchor_zones.get, anchors)
        ]
    )
    dataset_zones = [zone_indices[normalize_zone_name(zone.zone)] for zone in dataset.zones]
    steps = group_into_steps(dataset.reindex_anchors(anchors), dataset_zones)
    _mark_absent_anchors(steps, anchor_zone, len(zones))

    model = build_proximity_model(site, anchors, zones, anchor_zone.tolist())
    model = structs.replace(model, report_interval_s=_estimate_report_interval_s(steps))
    return compute_samples(model, steps)


def _list_zones(anchor_zones: list[ZoneInfo], labelled_zones: list[ZoneInfo]) -> list[ZoneInfo]:
    """Return the distinct zones of both lists, by name. Raises InputError for too few or many."""
    zones = {normalize_zone_name(zone.zone): zone for zone in [*anchor_zones, *labelled_zones]}
    if labelled_zones and len(zones) < 2:
        raise InputError(
            f"the survey has only the room {labelled_zones[0].zone!r}; survey another to tell it "
            "from, or say which room each receiver is in"
        )
    if not 0 < len(zones) <= MAX_ZONES:
        raise InputError(
            f"a model has 1 to {MAX_ZONES} rooms, not {len(zones)}; check each receiver's room"
        )
    return [zones[key] for key in sorted(zones)]


def _mark_absent_anchors(steps: RecordedSteps, anchor_zone: np.ndarray, zone_count: int) -> None:
    """Set `steps.liveness` to −1 where an anchor's silence says nothing about the tag's position.

    That is so long before the anchor's first reading or after its last, and in recordings with
    labels only, if it has no reading in any. The exception to the latter is the anchor of a zone
    that they do not cover, which may just be out of range.
    """
    is_received, is_survey = steps.readings.is_received, steps.is_survey
    durations_s = steps.step_s[is_survey, 0]
    surveyed_s = np.bincount(steps.zone_index[is_survey], durations_s, zone_count)
    is_expected = np.append(surveyed_s >= MIN_ZONE_SURVEY_S, True)[anchor_zone]
    is_missing = ~is_received[is_survey].any(axis=0)
    steps.liveness[np.ix_(is_survey, is_missing)] = np.where(is_expected[is_missing], -1, 0)
    time = np.broadcast_to(steps.time[:, None], is_received.shape)
    is_evidence = is_received & ~is_survey[:, None]
    first_time = time.min(axis=0, where=is_evidence, initial=np.inf)
    last_time = time.max(axis=0, where=is_evidence, initial=-np.inf)
    is_absent = (time < first_time - _ABSENCE_S) | (time > last_time + _ABSENCE_S)
    steps.liveness[is_absent & ~is_survey[:, None] & (steps.liveness == 0)] = -1


def _estimate_report_interval_s(steps: RecordedSteps) -> float:
    """Return the median gap between the steps in which one anchor reports."""
    step, anchor = steps.readings.is_received.nonzero()
    run = (steps.elapsed_s == np.inf).cumsum()
    link = run[step] * steps.liveness.shape[1] + anchor
    if len(np.unique(link)) == len(link):  # as in a table with no times
        return STEP_S
    return max(estimate_report_interval_s(link, steps.time[step]), STEP_S)
