"""The likelihood of one step's link observations under each mixture component."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from blepos.methods.zones.links import LinkObservations
from blepos.methods.zones.mixture import MixtureComponents


class ObservationParameters(Struct, frozen=True):
    """The weights of the terms of the likelihood."""

    degrees_of_freedom: float = 20.0  # of Student's t, which allows for body shadowing
    range_width_db: float = 4.0  # the odds that a packet is too weak rise e-fold over this
    max_detection: float = 0.997
    proximity_weight: float = 1.0  # per independent reading of the average anchor
    min_proximity: float = 0.03  # bounds the penalty for disagreeing with proximity


class Likelihood(NamedTuple):
    """Tags × components, unless stated otherwise."""

    log_likelihood: np.ndarray  # up to a constant for each tag
    gain_score: np.ndarray  # its derivative by the gain offset, per dB
    gain_information: np.ndarray  # minus its second derivative, per dB²
    dead_probability: np.ndarray  # tags × anchors × components, after this step


class ObservationModel:
    """Student's t for RSSI, and Bernoulli detections by anchors that may be dead."""

    def __init__(self, components: MixtureComponents, parameters: ObservationParameters) -> None:
        self._parameters = parameters
        self._mean_dbm = components.mean_dbm.astype(np.float32)
        # Outside, a tag may be any amount weaker than the component's mean.
        self._min_residual_db = np.where(components.membership[:, -1], 0, -np.inf).astype("f4")
        self._variance_db2 = components.std_db.astype(np.float32) ** 2
        self._is_inside = 1 - components.membership[:, -1].astype(np.float32)
        # The odds that a packet is too weak. The weakest mean of any zone is the limit of range.
        margin_db = np.maximum(self._mean_dbm - self._mean_dbm[:, self._is_inside > 0].min(), 0)
        self._loss_odds = np.exp(-margin_db / parameters.range_width_db)
        self._max_detection = components.detection_probability.astype("f4") * (1 + self._loss_odds)
        self._mean_proximity = components.mean_proximity.astype(float) + parameters.min_proximity

    def compute_likelihood(
        self,
        links: LinkObservations,
        proximity: np.ndarray | None,
        gain_db: np.ndarray,
        gain_variance_db2: np.ndarray,
        dead_probability: np.ndarray,
    ) -> Likelihood:
        """Return the likelihood of `links` and of the zone probabilities `proximity`.

        With g the component's `gain_db`, h its detection probability at that gain, and d the
        anchor's `dead_probability` (tags × anchors; 0 if it reported in this step):

            p = Πₐ t(rssi − μ − g; σ² + var g)^rssi_weight · h^hits · ((1 − d)(1 − h)^misses + d)
                · (proximity · mean_proximity)^(proximity_weight · mean rssi_weight)
        """
        freedom = self._parameters.degrees_of_freedom
        columns = [links.rssi_dbm, links.rssi_weight, links.hits, links.misses, dead_probability]
        rssi_dbm, weight, hits, misses, dead = np.array(columns, np.float32)[..., None]
        residual_db = rssi_dbm - self._mean_dbm - gain_db[:, None]
        np.maximum(residual_db, self._min_residual_db, out=residual_db)
        variance_db2 = self._variance_db2 + (gain_variance_db2 * self._is_inside)[:, None]
        tail = 1 + residual_db * residual_db / (freedom * variance_db2)
        cost = 0.5 * np.log(variance_db2) + (freedom + 1) / 2 * np.log(tail)
        loss_factor = np.exp(gain_db / -self._parameters.range_width_db)[:, None]
        detection = self._max_detection / (1 + self._loss_odds * loss_factor)
        np.minimum(detection, self._parameters.max_detection, out=detection)
        silence = (1 - dead) * (1 - detection) ** misses + dead
        precision = weight / (tail * self._variance_db2)
        log_likelihood = hits * np.log(detection) + np.log(silence) - weight * cost
        if proximity is not None:
            agreement = np.log(proximity[:, None] @ self._mean_proximity, dtype=np.float32)
            log_likelihood += weight * (
                agreement * (self._parameters.proximity_weight / weight.shape[1])
            )
        terms = np.array([log_likelihood, precision * residual_db, precision]).sum(axis=2)
        return Likelihood(terms[0], terms[1], terms[2], dead / silence)
