"""Fits mixture components and transition counts to samples that have zones."""

import warnings
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import euclidean_distances

from blepos.methods.zones.estimator import ZoneParameters
from blepos.methods.zones.mixture import MixtureComponents
from blepos.methods.zones.model import ZoneModel
from blepos.methods.zones.motion import TransitionCounts
from blepos.training.zones.samples import Samples

_MAX_ELEMENT_COUNT = 5000  # anchors × components, which every served step processes
_MAX_FIT_STEPS = 1500  # of each zone, for the labelled and the pseudo-labelled steps each


class FitParameters(Struct, frozen=True):
    """The priors of a component's statistics."""

    max_components: int = 5  # per zone
    prior_count: float = 10.0  # a component with fewer readings resembles its zone as a whole
    prior_std_db: float = 5.0
    extra_std_db: float = 2.0  # for another day, or another pocket
    # A zone with no labels gets few and broad components, which cannot memorise the errors of
    # its pseudo-labels.
    max_unlabelled_components: int = 2
    unlabelled_extra_std_db: float = 4.0
    fallback_std_db: float = 6.0
    min_detection: float = 0.003  # no detection, or missed detection, is impossible
    # Steps whose features differ by less than this, in RMS, are at one position. One position, such
    # as a drawer, counts for at most so many time constants.
    same_position_db: float = 3.0
    max_position_weight: float = 25.0
    max_transition_duration_s: float = 300.0  # at a component, so that a new route stays possible
    max_transition_gap_s: float = 20.0  # after a longer silence, the tag may have come any way


class ZoneAssignment(NamedTuple):
    """One row per step."""

    zone_index: np.ndarray
    weight: np.ndarray  # 0 for a step that is not used
    gain_db: np.ndarray  # of the step's tag, which is subtracted from its RSSI


class ComponentFitter:
    """Fits the components of one set of samples, for any assignment of zones."""

    def __init__(
        self, samples: Samples, seed: int = 0, parameters: FitParameters | None = None
    ) -> None:
        parameters = parameters or FitParameters()
        self._samples, self._parameters, self._seed = samples, parameters, seed
        self._is_listening = samples.steps.liveness >= 0
        readings_dbm = samples.links.rssi_dbm[samples.steps.readings.is_received]
        self._floor_dbm, self._median_dbm = np.quantile(readings_dbm, [0.01, 0.5]).tolist()
        self._zone_count = samples.proximity.shape[1] - 1
        affordable_count = _MAX_ELEMENT_COUNT // (self._zone_count * self._is_listening.shape[1])
        self._component_count = min(max(affordable_count, 2), parameters.max_components)

    def compute_features(self, rows: np.ndarray, gain_db: np.ndarray) -> np.ndarray:
        """Return `rows` × anchors: the smoothed RSSI above the floor, times the detection rate.

        An anchor that was not listening gets its mean over the other rows.
        """
        links, is_listening = self._samples.links, self._is_listening[rows]
        margin_db = links.smoothed_dbm[rows] - gain_db[rows, None] - self._floor_dbm + 3
        features = margin_db.clip(0) * links.detection_rate[rows].clip(0, 1) * is_listening
        return np.where(is_listening, features, features.sum(0) / is_listening.sum(0).clip(1))

    def fit_components(self, model: ZoneModel, assignment: ZoneAssignment) -> ZoneModel:
        """Return `model` with components and transitions that are fitted to `assignment`.

        A zone that has anchors and too few assigned steps also gets fallback components.
        """
        anchor_zone, sufficient_s = model.anchor_zone, ZoneParameters().sufficient_label_s
        parts, component = list[MixtureComponents](), np.full(len(assignment.weight), -1)
        rng = np.random.default_rng(self._seed)
        for zone in range(self._zone_count):
            (rows,) = ((assignment.zone_index == zone) & (assignment.weight > 0)).nonzero()
            assigned_s = assignment.weight[rows] @ self._samples.duration_s[rows]
            if len(rows):
                fit_rows, weight = self._subsample_rows(rows, assignment, rng)
                features = self.compute_features(rows, assignment.gain_db)
                count = min(self._component_count, len(fit_rows))
                if not self._samples.steps.label_weight[rows].any():
                    count = min(count, self._parameters.max_unlabelled_components)
                cluster = _cluster_features(
                    features, rows.searchsorted(fit_rows), weight, count, rng
                )
                component[rows] = sum(map(len, parts)) + cluster
                fit_cluster = cluster[rows.searchsorted(fit_rows)]
                membership = np.eye(cluster.max() + 1)[fit_cluster] * weight[:, None]
                parts.append(self._fit_zone(zone, fit_rows, membership, assignment.gain_db))
            if assigned_s < sufficient_s and (anchor_zone == zone).any():
                lacking_s = sufficient_s - assigned_s
                parts.append(self._create_fallback(zone, anchor_zone == zone, lacking_s))
        components = MixtureComponents.concatenate(parts).normalize_weights()
        transitions = self._count_transitions(component, components)
        return structs.replace(model, components=components, transitions=transitions)

    def _subsample_rows(
        self, rows: np.ndarray, assignment: ZoneAssignment, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return some of one zone's `rows`, with weights by which no position counts for long."""
        samples, parameters = self._samples, self._parameters
        is_labelled, selected, weights = samples.steps.label_weight[rows] > 0, [], []
        for group in filter(len, (rows[is_labelled], rows[~is_labelled])):
            kept = rng.permutation(group)[:_MAX_FIT_STEPS]
            weight = assignment.weight[kept] * len(group) / len(kept)
            features = self.compute_features(kept, assignment.gain_db)
            # Anchors that receive neither of two steps say nothing about their distance.
            anchor_count = max(np.count_nonzero(features > 1) / len(kept), 1)
            max_distance_db2 = anchor_count * parameters.same_position_db**2
            is_near = euclidean_distances(features, squared=True) < max_distance_db2
            near_weight = is_near @ (
                weight * samples.duration_s[kept] / samples.time_constant_s[kept]
            )
            selected.append(kept)
            weights.append(weight * np.minimum(parameters.max_position_weight / near_weight, 1))
        return np.concatenate(selected), np.concatenate(weights)

    def _fit_zone(
        self, zone: int, rows: np.ndarray, membership: np.ndarray, gain_db: np.ndarray
    ) -> MixtureComponents:
        """Return the components of `zone`, with weights in seconds.

        `membership` is `rows` × components. Each statistic is shrunk towards that of the zone.
        """
        parameters, links = self._parameters, self._samples.links[rows]
        prior_count, is_listening = parameters.prior_count, self._is_listening[rows]
        rssi_dbm = links.rssi_dbm - gain_db[rows, None]
        weight, hits = links.rssi_weight * is_listening, links.hits * is_listening
        terms = weight, weight * rssi_dbm, weight * rssi_dbm**2, hits, links.misses * is_listening
        count, total, squares, hits, misses = sums = np.array([t.T @ membership for t in terms])
        zone_count, zone_total, _, zone_hits, zone_misses = sums.sum(axis=2, keepdims=True)
        # An anchor that never receives the zone is taken to just miss it, unless it was absent.
        was_listening = is_listening.any(axis=0)[:, None]
        default_dbm = np.where(was_listening, self._floor_dbm + 3, self._median_dbm)
        zone_dbm = (zone_total + 0.2 * default_dbm) / (zone_count + 0.2)
        mean_dbm = (total + prior_count * zone_dbm) / (count + prior_count)
        scatter = squares - 2 * mean_dbm * total + mean_dbm**2 * count
        prior_variance = (parameters.prior_std_db * np.where(was_listening, 1, 2)) ** 2
        variance = (scatter + 5 * prior_count * prior_variance) / (count + 5 * prior_count)
        zone_detection = (zone_hits + 0.2) / (zone_hits + zone_misses + 0.4)
        detection = (hits + prior_count * zone_detection) / (hits + misses + prior_count)
        has_labels = self._samples.steps.label_weight[rows].any()
        extra_std_db = parameters.extra_std_db if has_labels else parameters.unlabelled_extra_std_db
        durations_s = membership * self._samples.duration_s[rows, None]
        duration_s = durations_s.sum(axis=0) + 1e-9
        mean_proximity = np.minimum(self._samples.proximity[rows].T @ durations_s / duration_s, 1)
        mean_proximity[zone] = 1  # proximity to a zone is never evidence against its components
        return MixtureComponents(
            mean_dbm,
            np.sqrt(variance + extra_std_db**2),
            detection.clip(parameters.min_detection, 1 - parameters.min_detection),
            mean_proximity,
            duration_s + 0.01 * duration_s.sum(),
            np.full(len(duration_s), zone, np.int32),
            np.zeros(len(duration_s), np.int32),
        )

    def _create_fallback(self, zone: int, is_own: np.ndarray, weight_s: float) -> MixtureComponents:
        """Return components, weighing `weight_s` in all, in which an own anchor is the strongest.

        They have the RSSI and detection probability that the strongest anchor, and the others,
        typically have in the samples, for a tag that is far from the anchor and one that is near.
        """
        (strongest_dbm, strongest_detection), (other_dbm, other_detection) = self._typical_links
        group_count = min(np.count_nonzero(is_own), self._component_count)
        group = np.where(is_own, is_own.cumsum() % group_count, -1)
        is_strongest = np.tile(group[:, None] == np.arange(group_count), 2)
        near_db = np.repeat([-5.0, 8.0], group_count)
        other_dbm = min(other_dbm, strongest_dbm - 10) + near_db.clip(None, 0)
        count = len(near_db)
        return MixtureComponents(
            np.where(is_strongest, strongest_dbm + near_db, other_dbm),
            np.full(is_strongest.shape, self._parameters.fallback_std_db),
            np.where(is_strongest, strongest_detection, other_detection),
            np.eye(self._zone_count + 1)[:, [zone] * count],
            np.full(count, weight_s / count),
            np.full(count, zone, np.int32),
            np.ones(count, np.int32),
        )

    @cached_property
    def _typical_links(self) -> list[tuple[float, float]]:
        """The mean RSSI and detection probability of each step's strongest link, and the others."""
        links, strength_dbm = self._samples.links, self._samples.strength_dbm
        is_strongest = strength_dbm == strength_dbm.max(axis=1, keepdims=True)
        statistics, limit = [], self._parameters.min_detection
        for mask in is_strongest, ~is_strongest & self._is_listening:
            weight, hits = links.rssi_weight[mask], links.hits[mask].sum()
            mean_dbm = (weight @ links.rssi_dbm[mask] + self._floor_dbm) / (weight.sum() + 1)
            detection = (hits + 0.5) / (hits + links.misses[mask].sum() + 1)
            statistics.append((float(mean_dbm), float(np.clip(detection, limit, 1 - limit))))
        return statistics

    def _count_transitions(
        self, component: np.ndarray, components: MixtureComponents
    ) -> TransitionCounts:
        """Return the changes of `component`, each step's component index or else −1."""
        parameters, elapsed_s = self._parameters, self._samples.steps.elapsed_s
        is_assigned, count = component >= 0, np.zeros((len(components),) * 2)
        is_change = (np.diff(component) != 0) & (elapsed_s[1:] < parameters.max_transition_gap_s)
        (before,) = (is_change & is_assigned[1:] & is_assigned[:-1]).nonzero()
        run, zone = (elapsed_s == np.inf).cumsum(), components.zone_index[component]
        is_counted = is_assigned & np.isin(run, run[before[zone[before] != zone[before + 1]]])
        before = before[is_counted[before]]
        np.add.at(count, (component[before], component[before + 1]), 0.5)
        duration_s = np.bincount(
            component[is_counted], self._samples.duration_s[is_counted], len(components)
        )
        scale = np.minimum(parameters.max_transition_duration_s / duration_s.clip(1), 1)
        return TransitionCounts(
            ((count + count.T) * scale[:, None]).astype("f4"), duration_s * scale
        )


def _cluster_features(
    features: np.ndarray, rows: np.ndarray, weight: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the cluster of each row of `features`, of `count` that are fitted to `rows`."""
    k_means = KMeans(count, n_init=1, max_iter=10, random_state=rng.integers(2**31))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        k_means.fit(features[rows], sample_weight=weight)
    centres = k_means.cluster_centers_[np.unique(k_means.labels_)]
    return np.asarray(euclidean_distances(features, centres).argmin(axis=1))
