"""The paper's random forest, as a model that the service can run."""

from collections.abc import Callable, Iterable
from copy import copy
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from blepos.core.site import Site
from blepos.methods.forest import MAX_DEPTH
from blepos.methods.polak.model import PolakModel
from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M
from blepos.research.methods.base import Count, Estimator, Grid, Locate
from blepos.research.methods.polak import Polak
from blepos.research.methods.recording import Recording
from blepos.research.methods.served import ServedModel
from blepos.training.forest import flatten_forest

# scikit-learn stores a value per class at every node: 23 MB per tree for 300 survey points.
_TREES_PER_BATCH = 8

LeafDistribution = tuple[tuple[int, float], ...]  # (survey point index, probability) pairs


class PolakForest(Polak, frozen=True):
    trees: Count = 180

    grid: ClassVar[Grid] = {"trees": (10, 40, 100, 180, 240)}

    def fit(self, site: Site, recording: Recording, seed: int) -> Locate:
        return ServedModel(self.train_model(site, recording, seed))

    def train_model(
        self,
        site: Site,
        recording: Recording,
        seed: int,
        progress: Callable[[range], Iterable[int]] = iter,
    ) -> PolakModel:
        """Train the forest on `recording` in batches of trees, and return it as a servable
        model.
        """
        inputs, features, point_index, survey_points = self.build_training_set(recording)
        # With a shared generator, the batches yield exactly the trees of one large forest.
        rng = np.random.RandomState(seed)
        distributions: dict[LeafDistribution, int] = {
            ((index, 1.0),): index for index in range(len(survey_points))
        }
        trees = []
        for trained_count in progress(range(0, self.trees, _TREES_PER_BATCH)):
            count = min(_TREES_PER_BATCH, self.trees - trained_count)
            batch_forest = RandomForestClassifier(
                count, max_depth=MAX_DEPTH, n_jobs=-1, random_state=rng
            )
            trees += [
                _compact_tree(tree.tree_, distributions)
                for tree in batch_forest.fit(features, point_index)
            ]
        table = np.zeros((len(distributions), max(map(len, distributions)), 2))
        for distribution, index in distributions.items():
            table[index, : len(distribution)] = distribution
        return PolakModel(
            site,
            recording.anchors,
            inputs,
            survey_points / (1, 1, FLOOR_SEPARATION_M),
            flatten_forest(SimpleNamespace(estimators_=trees)),
            table[..., 0].astype(np.int32),
            table[..., 1].copy(),
        )


def _compact_tree(tree: Estimator, distributions: dict[LeafDistribution, int]) -> SimpleNamespace:
    """Return `tree` as a regressor of indices into `distributions`, adding any new ones to it."""
    probabilities = tree.value[:, 0]
    value = probabilities.argmax(axis=1)
    for leaf in np.flatnonzero((tree.children_left < 0) & (probabilities.max(axis=1) < 1)):
        class_indices = np.flatnonzero(probabilities[leaf])
        distribution = tuple(
            zip(class_indices.tolist(), probabilities[leaf, class_indices].tolist(), strict=True)
        )
        value[leaf] = distributions.setdefault(distribution, len(distributions))
    names = "node_count", "max_depth", "children_left", "children_right", "feature", "threshold"
    # Copies, since a view would keep the whole tree alive.
    attributes = {name: copy(getattr(tree, name)) for name in names}
    return SimpleNamespace(tree_=SimpleNamespace(**attributes, value=value[:, None, None]))
