"""Polak et al. (2021): classifiers that predict the survey point from two advertisements."""

from typing import ClassVar, Literal, NamedTuple

import numpy as np
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from blepos.core.site import Site
from blepos.errors import InputError
from blepos.methods.polak.model import PAIR_WINDOW_S, FeatureSelector, extract_last_pairs
from blepos.research.methods.base import Count, Estimator, Grid, Locate, Method, Positive
from blepos.research.methods.recording import Moments, Recording
from blepos.training.radio_map.samples import WALK_BIN_M
from firmware_protocol import NOT_HEARD_DBM


class TrainingSet(NamedTuple):
    inputs: FeatureSelector
    features: np.ndarray
    point_index: np.ndarray  # each row's index in `survey_points`
    survey_points: np.ndarray


class Polak(Method, frozen=True):
    """Base class of the paper's classifiers. The defaults are its best values for the corridor."""

    # The paper drops incomplete samples, which leaves none unless all anchors detect each tag.
    # `auto` therefore imputes missing values unless over two thirds of the samples are complete.
    missing: Literal["auto", "drop", "fill"] = "auto"

    def classifier(self, sample_count: int, seed: int) -> Estimator:
        """Return an unfitted scikit-learn classifier for `sample_count` training rows."""
        raise NotImplementedError

    def fit(self, site: Site, recording: Recording, seed: int) -> Locate:
        inputs, features, point_index, survey_points = self.build_training_set(recording)
        classifier = self.classifier(len(point_index), seed).fit(features, point_index)

        def locate(moments: Moments) -> np.ndarray:
            rows, features = inputs.extract_features(
                moments.aggregate_readings(extract_last_pairs, PAIR_WINDOW_S)
            )
            points = np.full((len(moments), 3), np.nan)
            if len(rows):
                points[rows] = survey_points[classifier.predict(features)]
            return points

        return locate

    def build_training_set(self, recording: Recording) -> TrainingSet:
        """Return the features of `recording`, labelled by survey point."""
        moments = recording.sample_pairs()
        pairs_dbm = moments.aggregate_readings(extract_last_pairs, PAIR_WINDOW_S)
        detected = pairs_dbm > NOT_HEARD_DBM
        cells = np.flatnonzero(detected.any(axis=0))
        is_mostly_complete = bool(detected[:, cells].all(axis=1).mean() > 2 / 3)
        inputs = FeatureSelector(
            cells, is_mostly_complete if self.missing == "auto" else self.missing == "drop"
        )
        rows, features = inputs.extract_features(pairs_dbm)
        survey_points, point_of_stop = recording.group_survey_points(WALK_BIN_M)
        stop_indices: np.ndarray = moments.stop[rows]
        position_indices: np.ndarray = point_of_stop[stop_indices]
        used_points, point_index = np.unique(position_indices, return_inverse=True)
        if len(used_points) < 2:
            remedy = "use --param missing=fill" if len(survey_points) > 1 else "survey more"
            raise InputError(f"it needs complete samples from two places or more; {remedy}")
        return TrainingSet(inputs, features, point_index, survey_points[used_points])


class PolakKnn(Polak, frozen=True):
    k: Count = 1
    metric: Literal["euclidean", "manhattan", "chebyshev", "cosine"] = "euclidean"

    grid: ClassVar[Grid] = {"k": range(1, 21)}

    def classifier(self, sample_count: int, seed: int) -> Estimator:
        return KNeighborsClassifier(
            min(self.k, sample_count), metric=self.metric, algorithm="brute"
        )


class PolakSvm(Polak, frozen=True):
    c: Positive = 20.0

    grid: ClassVar[Grid] = {"c": (1, 2, 5, 10, 20, 38)}

    def classifier(self, sample_count: int, seed: int) -> Estimator:
        return SVC(C=self.c)


class PolakMlp(Polak, frozen=True):
    layers: tuple[Count, ...] = (640, 320)
    epochs: Count = 200

    grid: ClassVar[Grid] = {
        "layers": ((80,), (320,), (160, 80), (640, 320), (1280, 1280), (320, 160, 80))
    }

    def classifier(self, sample_count: int, seed: int) -> Estimator:
        return MLPClassifier(self.layers, max_iter=self.epochs, random_state=seed)
