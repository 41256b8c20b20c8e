"""k-nearest-neighbour regression on RSSI fingerprints."""

from typing import ClassVar, Literal

import numpy as np
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from blepos.research.methods.base import Count, Estimator, Examples, Grid, OnLevels, Predict


class WeightedKnn(OnLevels, frozen=True):
    """Weighted kNN (Liu et al., 2007). The metric `strong` gives weak RSSI less weight."""

    k: Count = 9
    metric: Literal["euclidean", "manhattan", "chebyshev", "cosine", "strong"] = "euclidean"
    weights: Literal["distance", "uniform"] = "distance"

    grid: ClassVar[Grid] = {"k": (1, 3, 5, 9, 15, 25, 41, 81, 161)}

    def learn(self, examples: Examples) -> Predict:
        missing_rssi_dbm, exponent, metric = examples.missing_rssi_dbm, 1, str(self.metric)
        if metric == "strong":
            # a² − b² = (a − b)(a + b), so squaring weights each difference by signal strength.
            exponent, metric = 2, "euclidean"
        transformer = FunctionTransformer(
            lambda dbm: np.fmax(dbm - missing_rssi_dbm, 0) ** exponent
        )
        k = min(self.k, len(examples.points))
        knn = KNeighborsRegressor(k, weights=self.weights, metric=metric)
        regressor: Estimator = make_pipeline(transformer, knn)
        predict: Predict = regressor.fit(examples.rssi_dbm, examples.points).predict
        return predict


class Differential(WeightedKnn, frozen=True):
    """kNN on mean-centred RSSI, which equals kNN on all pairwise differences and cancels gain."""

    def preprocess_rssi(self, rssi_dbm: np.ndarray) -> np.ndarray:
        rssi_dbm = super().preprocess_rssi(rssi_dbm)
        detected_count = np.maximum(np.isfinite(rssi_dbm).sum(axis=1, keepdims=True), 1)
        total_dbm: np.ndarray = np.nansum(rssi_dbm, axis=1, keepdims=True)
        return np.asarray(rssi_dbm - total_dbm / detected_count)
