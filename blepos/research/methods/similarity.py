"""The two baseline methods of the FreeLoc paper."""

from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta
from sklearn.feature_extraction import DictVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

from blepos.research.methods.base import (
    Examples,
    Grid,
    OnLevels,
    Predict,
    select_best_points,
    sort_anchors_by_rssi,
)


class Tanimoto(OnLevels, frozen=True):
    """The survey point with the highest h·s / (|h|² + |s|² − h·s).

    h and s are the measured and the stored RSSI, relative to the value imputed for a missed
    detection.
    """

    def learn(self, examples: Examples) -> Predict:
        survey_points, missing_rssi_dbm = examples.survey_points, examples.missing_rssi_dbm
        stored = np.fmax(examples.point_rssi_dbm - missing_rssi_dbm, 0)

        def predict(rssi_dbm: np.ndarray) -> np.ndarray:
            measured = np.fmax(rssi_dbm - missing_rssi_dbm, 0)
            dot_product = measured @ stored.T
            squared_norms = np.square(measured).sum(axis=1, keepdims=True) + np.square(stored).sum(
                axis=1
            )
            return select_best_points(dot_product / (squared_norms - dot_product), survey_points)

        return predict


class Ngram(OnLevels, frozen=True):
    """The survey point most likely to produce each sequence of `n` anchors, sorted by RSSI."""

    n: Annotated[int, Meta(ge=1, le=20)] = 2

    grid: ClassVar[Grid] = {"n": (1, 2, 3, 4)}

    def learn(self, examples: Examples) -> Predict:
        survey_points = examples.survey_points
        naive_bayes = make_pipeline(DictVectorizer(), MultinomialNB(fit_prior=False))
        naive_bayes.fit(self._extract_ngrams(examples.rssi_dbm), examples.point_index)
        return lambda dbm: select_best_points(
            naive_bayes.predict_log_proba(self._extract_ngrams(dbm)), survey_points
        )

    def _extract_ngrams(self, rssi_dbm: np.ndarray) -> list[dict[str, int]]:
        """Return the n-grams of each row of `rssi_dbm`.

        The leading n-grams are shorter, which marks the strongest anchors and handles rows with few
        detections.
        """
        orders, counts = sort_anchors_by_rssi(rssi_dbm).tolist(), np.isfinite(rssi_dbm).sum(axis=1)
        return [
            {str(order[max(end - self.n, 0) : end]): 1 for end in range(1, detected_count + 1)}
            for order, detected_count in zip(orders, counts, strict=True)
        ]
