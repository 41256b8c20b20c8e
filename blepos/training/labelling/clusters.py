"""Clusters frames with a Gaussian hidden Markov model that uses no labels.

There are several clusters to a zone, so a cluster is rarely in two zones. All tags share them.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.cluster import KMeans

from blepos.training.labelling.frames import Frames, compute_features

_MIN_CLUSTER_COUNT, _MAX_CLUSTER_COUNT = 48, 128
_CLUSTERS_PER_ZONE = 5
_KMEANS_FRAME_COUNT = 1500
_EM_ITERATIONS = 4
_POOLED_VARIANCE_FRACTION = 0.4
_LIKELIHOOD_EXPONENT = 0.3  # smoothing makes consecutive frames dependent
_CHUNK_FRAMES = 100  # runs are split into chunks, which are smoothed in parallel
_GAINS_DB = np.array(sorted(range(-20, 21, 2), key=abs))
_DIFFUSION_FRAMES = 16
# Logistic regression of "in the same zone" on the pairs of clusters in four homes.
_SIMILARITY_INTERCEPT, _DIFFUSION_COEFFICIENT = -3.7, 4.0


class Clusters(NamedTuple):
    """The clusters of some `Frames`."""

    membership: np.ndarray  # frames × clusters: the posterior given all frames
    causal_membership: np.ndarray  # the same given only the frames so far, as in the service
    duration_s: np.ndarray  # per cluster
    mean_db: np.ndarray  # clusters × anchors: the mean features
    same_zone_log_odds: np.ndarray  # clusters × clusters

    @property
    def same_zone_probability(self) -> np.ndarray:
        """Clusters × clusters: the prior probability that the two are in one zone."""
        probability: np.ndarray = expit(self.same_zone_log_odds)
        return probability


def fit_clusters(frames: Frames, zone_count: int, seed: int) -> Clusters:
    """Return the clusters of `frames`, for a home that has at least `zone_count` zones."""
    count = min(max(_CLUSTERS_PER_ZONE * zone_count, _MIN_CLUSTER_COUNT), _MAX_CLUSTER_COUNT)
    strength_db = frames.strength_db - _estimate_gains_db(frames, seed)[frames.tag, None]
    is_online = frames.is_online.astype(np.float32)
    features = compute_features(strength_db, frames.detection_rate) * is_online
    anchor_mean_db = features.sum(axis=0) / is_online.sum(axis=0).clip(1)
    imputed = np.where(frames.is_online, features, anchor_mean_db)
    kmeans = _fit_kmeans(imputed, count, seed)
    membership = np.eye(kmeans.n_clusters, dtype=np.float32)[kmeans.predict(imputed)]
    transition_counts = membership[:-1].T @ membership[1:]
    squared_features = features**2
    for _ in range(_EM_ITERATIONS + 1):
        counts = membership.T @ is_online + 1e-3
        mean_db = (membership.T @ features + 1e-3 * anchor_mean_db) / counts
        variance = (membership.T @ squared_features / counts - mean_db**2).clip(0)
        pooled_variance = max(float(np.average(variance, weights=counts)), 1.0)  # RSSI is rounded
        variance += _POOLED_VARIANCE_FRACTION * (pooled_variance - variance)
        cost = squared_features @ (1 / variance).T - 2 * features @ (mean_db / variance).T
        cost += is_online @ (mean_db**2 / variance + np.log(variance)).T
        cost -= cost.min(axis=1, keepdims=True)
        likelihood = np.exp(-_LIKELIHOOD_EXPONENT / 2 * cost.clip(max=180))
        prior = membership.mean(axis=0) + 1e-6
        transition = transition_counts + prior / 2
        transition /= transition.sum(axis=1, keepdims=True)
        membership, causal_membership, transition_counts = _run_forward_backward(
            likelihood, frames.run, prior, transition
        )
    log_odds = _compute_same_zone_log_odds(mean_db, transition_counts, prior)
    duration_s = frames.duration_s @ membership + 1e-6
    return Clusters(membership, causal_membership, duration_s, mean_db, log_odds)


def _fit_kmeans(features: np.ndarray, max_count: int, seed: int) -> KMeans:
    """Return k-means with up to `max_count` centres, fitted to evenly spaced rows of `features`."""
    subset = features[:: len(features) // _KMEANS_FRAME_COUNT + 1]
    distinct_count = len(np.unique(subset.round(), axis=0))
    count = max(min(max_count, distinct_count // 2), 1)
    kmeans = KMeans(count, n_init=1, max_iter=10, random_state=seed % 2**32)
    kmeans.fit(subset)
    return kmeans


def _estimate_gains_db(frames: Frames, seed: int) -> np.ndarray:
    """Return the gain of each tag, relative to the tag whose features vary the most.

    It is the gain that minimises the distance from the tag's frames to that tag's k-means centres.
    """
    gains_db = np.zeros(frames.tag.max() + 1, np.float32)
    tags = np.unique(frames.tag)
    if len(tags) == 1:
        return gains_db
    features = compute_features(frames.strength_db, frames.detection_rate)
    by_tag = [features[frames.tag == tag] for tag in tags]
    reference = np.argmax([rows.var(axis=0).sum() * len(rows) for rows in by_tag])
    centres = _fit_kmeans(by_tag[reference], _MIN_CLUSTER_COUNT, seed).cluster_centers_
    for tag in np.delete(tags, reference):
        (rows,) = (frames.tag == tag).nonzero()
        rows = rows[:: len(rows) // 200 + 1]
        strength_db = frames.strength_db[rows] - _GAINS_DB[:, None, None]
        shifted = compute_features(strength_db, frames.detection_rate[rows])
        distances = (centres**2).sum(axis=1) - 2 * shifted @ centres.T
        squared_db = distances.min(axis=2) + (shifted**2).sum(axis=2)
        gains_db[tag] = _GAINS_DB[np.sqrt(squared_db.clip(0)).mean(axis=1).argmin()]
    return gains_db


def _run_forward_backward(
    likelihood: np.ndarray, run: np.ndarray, prior: np.ndarray, transition: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the smoothed and filtered posteriors, and the expected transition counts.

    `likelihood` is frames × clusters. The chain restarts from `prior` wherever `run` changes.
    """
    position = (np.arange(len(run)) - run.searchsorted(run)) % _CHUNK_FRAMES
    rows_by_position = [np.flatnonzero(position == index) for index in range(position.max() + 1)]
    filtered, predicted = np.empty_like(likelihood), np.empty_like(likelihood)
    for index, rows in enumerate(rows_by_position):
        predicted[rows] = filtered[rows - 1] @ transition if index else prior
        joint = predicted[rows] * likelihood[rows]
        filtered[rows] = joint / joint.sum(axis=1, keepdims=True)
    smoothed, counts = filtered.copy(), np.zeros_like(transition)
    for rows in rows_by_position[:0:-1]:
        ratio = smoothed[rows] / predicted[rows]
        counts += filtered[rows - 1].T @ ratio
        smoothed[rows - 1] *= ratio @ transition.T
    return smoothed, filtered, counts * transition


def _compute_same_zone_log_odds(
    mean_db: np.ndarray, transition_counts: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """Return, for each pair of clusters, the log-odds that they are in the same zone.

        log-odds = a + b · cos(i, j) − log(d²(i, j) / E d²)

    d is the distance between their `mean_db`. cos compares the distributions that random walks from
    them reach, so it is near 1 for clusters between which a tag alternates within a minute.
    """
    flow = (transition_counts + transition_counts.T).astype(float) + 1e-6 * np.outer(prior, prior)
    degree = flow.sum(axis=1)
    reached = np.linalg.matrix_power(flow / degree[:, None], _DIFFUSION_FRAMES) / np.sqrt(degree)
    reached /= np.linalg.norm(reached, axis=1, keepdims=True)
    squared_db = np.square(mean_db[:, None] - mean_db).sum(axis=2) + 1e-6
    log_odds: np.ndarray = _SIMILARITY_INTERCEPT + _DIFFUSION_COEFFICIENT * reached @ reached.T
    log_odds -= np.log(squared_db / (prior @ squared_db @ prior))
    return log_odds
