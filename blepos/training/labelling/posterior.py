"""The posterior over the zone of every cluster, given anchors, labels, answers and motion."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, softmax

from blepos.core.records import ZoneInfo
from blepos.core.site import Site
from blepos.methods.zones.model import get_anchor_zones
from blepos.storage.dataset import UNLABELLED, Dataset, LabelInterval
from blepos.storage.survey.zones import normalize_zone_name
from blepos.training.labelling.clusters import Clusters, fit_clusters
from blepos.training.labelling.frames import Frames, compute_frames
from blepos.training.labelling.motion import (
    SensorEvidence,
    add_sensor_evidence,
    compute_sensor_evidence,
    estimate_trust,
)
from blepos.training.labelling.trees import ZoneTrees

ANSWER_ERROR_PROBABILITY = 0.15  # a wrong answer, or a cluster that is mostly in another zone
UNNAMED_ZONE_COUNT = 4  # placeholders for the zones that nobody has named yet
_UNNAMED_ZONE_WEIGHT = 0.25  # the prior of a placeholder, relative to a named zone with no anchor
# The log-odds that a cluster is in a zone with an anchor, and their increase for each standard
# deviation of the RSSI of its strongest anchor.
_ANCHOR_ZONE_LOG_ODDS, _STRENGTH_COEFFICIENT = 0.85, 1.0
_PROXIMITY_EXPONENT = 3.0
_DETECTION_EXPONENT = 0.45
_MIN_PROXIMITY = 0.02
_PEAK_LIKELIHOOD_RATIO = 4.0  # for the cluster in which a zone's anchors receive best
_FULL_SURVEY_S = 10.0  # of survey in a cluster, which then counts as two answers


class ZoneIndex:
    """The zones that `site` and `dataset` name, each with its first spelling."""

    def __init__(self, site: Site, dataset: Dataset) -> None:
        anchor_zones = get_anchor_zones(site)
        mentioned = [
            *(ZoneInfo(name, zone.floor) for name, zone in site.zones.items()),
            *anchor_zones.values(),
            *dataset.zones,
            *(ZoneInfo(answer.zone) for answer in dataset.answers if answer.zone),
            *map(ZoneInfo, dict.fromkeys(event.zone for event in dataset.motion)),
        ]
        by_key: dict[str, str] = {}
        for zone in mentioned:
            by_key.setdefault(normalize_zone_name(zone.zone), zone.zone)
        self.names = [by_key[key] for key in sorted(by_key)]
        self.indices = {
            zone.zone: self.names.index(by_key[normalize_zone_name(zone.zone)])
            for zone in mentioned
        }  # by any of the spellings
        self.has_anchor = np.zeros(len(self.names), bool)
        self.has_anchor[[self.indices[zone.zone] for zone in anchor_zones.values()]] = True
        self.anchor_in_zone = np.zeros((len(dataset.anchors), len(self.names)), bool)
        for index, key in enumerate(dataset.anchors):
            if key in anchor_zones:
                self.anchor_in_zone[index, self.indices[anchor_zones[key].zone]] = True


class Answer(NamedTuple):
    """An answer about frames that the dataset has."""

    interval: LabelInterval
    zone_index: int  # UNLABELLED for "not sure"
    membership: np.ndarray  # per cluster: its fraction of the interval


@dataclass
class ZonePosterior:
    """The zones of the clusters. The zone axis has the named zones, then the placeholders."""

    zones: ZoneIndex
    frames: Frames
    clusters: Clusters
    trees: ZoneTrees
    log_likelihood: np.ndarray  # clusters × zones, of all the evidence
    frame_zone: np.ndarray  # per frame: the zone index of its segment's label, or UNLABELLED
    answers: list[Answer]
    sensors: list[SensorEvidence]
    seed: int

    @classmethod
    def from_dataset(cls, site: Site, dataset: Dataset, seed: int) -> Self | None:
        """Return the posterior, or None if `dataset` has too few readings to make a frame."""
        if not (frames := compute_frames(dataset)):
            return None
        zones = ZoneIndex(site, dataset)
        clusters = fit_clusters(frames, int(zones.has_anchor.sum()), seed)
        prior, log_likelihood = _compute_anchor_evidence(frames, clusters, zones)
        trees = ZoneTrees.from_clusters(clusters, prior, seed)
        zone_indices = np.array([*(zones.indices[zone.zone] for zone in dataset.zones), UNLABELLED])
        frame_zone = zone_indices[dataset.zone_index[frames.segment]]
        posterior = cls(zones, frames, clusters, trees, log_likelihood, frame_zone, [], [], seed)
        posterior._add_labels(dataset.weight[frames.segment])
        posterior._add_answers(dataset)
        events = ((event, zones.indices[event.zone]) for event in dataset.motion)
        evidence = compute_sensor_evidence(frames, clusters, events)
        posterior.sensors = estimate_trust(evidence, trees, log_likelihood)
        trusted = (sensor for sensor in posterior.sensors if sensor.is_trusted)
        posterior.log_likelihood = add_sensor_evidence(log_likelihood, trusted)
        return posterior

    @property
    def answer_log_ratio(self) -> float:
        """log p(an answer names the true zone) − log p(it names one particular other zone)."""
        other_count = self.log_likelihood.shape[1] - 1
        return float(np.log((1 / ANSWER_ERROR_PROBABILITY - 1) * other_count))

    @cached_property
    def probability(self) -> np.ndarray:
        """Clusters × zones: the marginal posterior."""
        probability: np.ndarray = self.sample_indicators(self.log_likelihood).mean(axis=0)
        return probability

    def sample_indicators(self, log_likelihood: np.ndarray) -> np.ndarray:
        """Return one-hot samples × clusters × zones of the posterior given `log_likelihood`."""
        samples = self.trees.sample_zones(log_likelihood, self.seed)
        indicators: np.ndarray = np.eye(log_likelihood.shape[1], dtype=np.float32)[samples]
        return indicators

    def compute_membership(self, dataset: Dataset, interval: LabelInterval) -> np.ndarray | None:
        """Return each cluster's fraction of `interval`, or None if it has no unlabelled frame."""
        if interval.tag not in dataset.tag_ids:
            return None
        tag = dataset.tag_ids.index(interval.tag)
        rows = self.frames.select_interval(tag, interval.start, interval.end)
        rows = rows[self.frame_zone[rows] == UNLABELLED]
        if not len(rows):
            return None
        overlap_end = self.frames.end[rows].clip(max=interval.end)
        overlap_s = overlap_end - self.frames.start[rows].clip(interval.start) + 1e-6
        membership: np.ndarray = overlap_s @ self.clusters.membership[rows] / overlap_s.sum()
        return membership

    def _add_labels(self, frame_weight: np.ndarray) -> None:
        """Add the evidence of the frames that already have a zone, such as a survey's."""
        (rows,) = (self.frame_zone != UNLABELLED).nonzero()
        frame_s = np.zeros((len(rows), self.log_likelihood.shape[1]))
        weighted_s = frame_weight[rows] * self.frames.duration_s[rows]
        frame_s[np.arange(len(rows)), self.frame_zone[rows]] = weighted_s
        labelled_s = self.clusters.membership[rows].T @ frame_s
        total_s = labelled_s.sum(axis=1, keepdims=True).clip(_FULL_SURVEY_S)
        self.log_likelihood += 2 * self.answer_log_ratio * labelled_s / total_s

    def _add_answers(self, dataset: Dataset) -> None:
        """Add the answers of `dataset`. Each one's evidence is divided among its clusters."""
        for interval in dataset.answers:
            if (membership := self.compute_membership(dataset, interval)) is None:
                continue
            zone_index = self.zones.indices[interval.zone] if interval.zone else UNLABELLED
            self.answers.append(Answer(interval, zone_index, membership))
            if interval.zone:
                log_ratio = interval.weight * self.answer_log_ratio
                self.log_likelihood[:, zone_index] += log_ratio * membership


def _compute_anchor_evidence(
    frames: Frames, clusters: Clusters, zones: ZoneIndex
) -> tuple[np.ndarray, np.ndarray]:
    """Return the prior and the log-likelihood that the anchors' zones give, as clusters × zones.

    Among the zones with anchors, a frame's prior is proportional to (Σ amplitude · rate^a)^b over
    the zone's anchors. The zones without anchors, named or not, share the rest.
    """
    anchor_in_zone = np.pad(zones.anchor_in_zone, [(0, 0), (0, UNNAMED_ZONE_COUNT)])
    has_anchor = anchor_in_zone.any(axis=0)
    weight = (~has_anchor).astype(float)
    weight[-UNNAMED_ZONE_COUNT:] = _UNNAMED_ZONE_WEIGHT
    prior = np.tile(weight / weight.sum(), (len(clusters.duration_s), 1))
    log_likelihood = np.zeros_like(prior)
    if not has_anchor.any():
        return prior, log_likelihood
    amplitude = 10 ** (frames.strength_db / 20) * frames.detection_rate**_DETECTION_EXPONENT
    log_amplitude = np.log(amplitude @ anchor_in_zone[:, has_anchor] + 1e-9)
    frame_proximity = softmax(_PROXIMITY_EXPONENT * log_amplitude, axis=1)
    proximity = clusters.membership.T @ (frame_proximity * frames.duration_s[:, None])
    proximity /= clusters.duration_s[:, None]
    strength_db = clusters.mean_db[:, anchor_in_zone.any(axis=1)].max(axis=1, keepdims=True)
    standard_score = (strength_db - strength_db.mean()) / max(strength_db.std(), 1.0)
    anchored = expit(_ANCHOR_ZONE_LOG_ODDS + _STRENGTH_COEFFICIENT * standard_score)
    prior *= 1 - anchored
    prior[:, has_anchor] = anchored * (proximity + _MIN_PROXIMITY)
    for zone_index, zone_proximity in zip(np.flatnonzero(has_anchor), proximity.T, strict=True):
        strongest_db = clusters.mean_db[:, anchor_in_zone[:, zone_index]].max(axis=1)
        peak_cluster = (zone_proximity * strongest_db).argmax()
        log_likelihood[peak_cluster, zone_index] = np.log(_PEAK_LIKELIHOOD_RATIO)
    return prior / prior.sum(axis=1, keepdims=True), log_likelihood
