"""Naive Bayes (Liu et al., 2007): a point's likelihood is the product over the anchors."""

from collections.abc import Callable
from typing import ClassVar, Literal

import numpy as np
from scipy.ndimage import gaussian_filter1d
from sklearn.naive_bayes import CategoricalNB, GaussianNB

from blepos.core.records import MAX_VALID_RSSI_DBM
from blepos.research.methods.base import Decibels, Estimator, Examples, Grid, OnLevels, Predict

_PSEUDOCOUNT = 0.01  # added to every bin, so that no RSSI has zero probability

FeatureTransform = Callable[[np.ndarray], np.ndarray]


class Bayes(OnLevels, frozen=True):
    """p(point | RSSI) ∝ Π p(anchor's RSSI | point). The posterior mean is Σ p · point."""

    estimate: Literal["mean", "best"] = "mean"  # posterior mean or mode

    def fit_classifier(self, examples: Examples) -> tuple[Estimator, FeatureTransform]:
        """Return a classifier fitted with a uniform prior, and the transform from RSSI to its
        input.
        """
        raise NotImplementedError

    def learn(self, examples: Examples) -> Predict:
        (classifier, transform), survey_points = (
            self.fit_classifier(examples),
            examples.survey_points,
        )
        if self.estimate == "best":
            return lambda rssi_dbm: survey_points[classifier.predict(transform(rssi_dbm))]
        return lambda rssi_dbm: classifier.predict_proba(transform(rssi_dbm)) @ survey_points


class BayesGaussian(Bayes, frozen=True):
    # Added to the fitted deviation: RSSI varies far less at a fixed point than across nearby ones.
    spread_db: Decibels = 2.0

    grid: ClassVar[Grid] = {"spread_db": (0.5, 1.0, 2.0, 3.0, 5.0)}

    def fit_classifier(self, examples: Examples) -> tuple[Estimator, FeatureTransform]:
        impute, point_count = examples.create_imputer(), len(examples.survey_points)
        naive_bayes = GaussianNB(priors=np.full(point_count, 1 / point_count))
        naive_bayes.fit(impute(examples.rssi_dbm), examples.point_index).var_ += self.spread_db**2
        return naive_bayes, impute


class BayesHistogram(Bayes, frozen=True):
    bin_db: Decibels = 4.0

    grid: ClassVar[Grid] = {"bin_db": (1.0, 2.0, 4.0, 6.0, 10.0)}

    def fit_classifier(self, examples: Examples) -> tuple[Estimator, FeatureTransform]:
        return _fit_histograms(examples, self.bin_db)


class BayesKernel(Bayes, frozen=True):
    spread_db: Decibels = 2.5

    grid: ClassVar[Grid] = {"spread_db": (0.5, 1.0, 2.5, 4.0, 6.0)}

    def fit_classifier(self, examples: Examples) -> tuple[Estimator, FeatureTransform]:
        """Fit a kernel density estimate as a fine, smoothed histogram, which needs one lookup."""
        bin_db = max(self.spread_db / 4, 0.5)
        naive_bayes, bin_rssi = _fit_histograms(examples, bin_db)
        naive_bayes.feature_log_prob_ = [
            np.log(gaussian_filter1d(np.exp(log_probabilities), self.spread_db / bin_db))
            for log_probabilities in naive_bayes.feature_log_prob_
        ]
        return naive_bayes, bin_rssi


def _fit_histograms(examples: Examples, bin_db: float) -> tuple[Estimator, FeatureTransform]:
    impute, edges = (
        examples.create_imputer(),
        np.arange(examples.missing_rssi_dbm, MAX_VALID_RSSI_DBM, bin_db),
    )

    def bin_rssi(rssi_dbm: np.ndarray) -> np.ndarray:
        return np.searchsorted(edges, impute(rssi_dbm))

    naive_bayes = CategoricalNB(alpha=_PSEUDOCOUNT, fit_prior=False, min_categories=len(edges) + 1)
    return naive_bayes.fit(bin_rssi(examples.rssi_dbm), examples.point_index), bin_rssi
