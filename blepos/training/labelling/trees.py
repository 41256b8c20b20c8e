"""A prior over the zones of all clusters, under which similar clusters tend to share a zone.

The clusters are the leaves of a dendrogram. Each node inherits its parent's zone with probability
exp(−branch length), and otherwise draws one from the mean prior of its leaves. Inference on a tree
is exact, and several perturbed trees represent the uncertainty of the dendrogram.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform
from scipy.special import expit

from blepos.training.labelling.clusters import Clusters

_TREE_COUNT = 8
_SAMPLES_PER_TREE = 100
_HEIGHT_SCALE = 0.7  # at 0.5, two leaves inherit one zone with exactly their same-zone probability


class ZoneTrees(NamedTuple):
    """Dendrograms whose nodes are numbered as by SciPy: the leaves, then each merge in turn."""

    children: np.ndarray  # trees × merges × 2
    inheritance: np.ndarray  # trees × nodes: the probability of having the parent's zone
    prior: np.ndarray  # trees × nodes × zones

    @classmethod
    def from_clusters(cls, clusters: Clusters, prior: np.ndarray, seed: int) -> Self:
        """Return trees over `clusters`, whose zones have the `prior` clusters × zones."""
        rng, count = np.random.default_rng(seed), len(prior)
        log_odds = squareform(clusters.same_zone_log_odds, checks=False)
        children = np.zeros((_TREE_COUNT, count - 1, 2), int)
        inheritance = np.zeros((_TREE_COUNT, 2 * count - 1))
        mass = np.zeros((_TREE_COUNT, 2 * count - 1, prior.shape[1]))
        mass[:, :count] = prior * clusters.duration_s[:, None]
        for tree in range(_TREE_COUNT if count > 1 else 0):
            merges = linkage(expit(rng.normal(-log_odds)), "average")
            children[tree] = pairs = merges[:, :2].astype(int)
            height = np.r_[np.zeros(count), -_HEIGHT_SCALE * np.log1p(-merges[:, 2] * (1 - 1e-9))]
            inheritance[tree, pairs] = np.exp(height[pairs] - height[count:, None])
            for node, (left, right) in enumerate(pairs, start=count):
                mass[tree, node] = mass[tree, left] + mass[tree, right]
        return cls(children, inheritance.clip(max=1 - 1e-6), mass / mass.sum(axis=2, keepdims=True))

    def compute_log_evidence(self, log_likelihood: np.ndarray) -> float:
        """Return log p(evidence), averaged over trees. `log_likelihood` is clusters × zones."""
        messages, log_scale = self._pass_upward(log_likelihood)
        root_evidence = (self.prior[:, -1] * messages[:, -1]).sum(axis=1)
        return float(np.mean(log_scale + np.log(root_evidence)))

    def sample_zones(self, log_likelihood: np.ndarray, seed: int) -> np.ndarray:
        """Return samples × clusters of zone indices from the posterior given `log_likelihood`."""
        rng, count = np.random.default_rng(seed), len(log_likelihood)
        messages, _ = self._pass_upward(log_likelihood)
        cumulative = (self.prior * messages).cumsum(axis=2)
        total = cumulative[..., -1:]
        draws, thresholds = rng.random((2, *self.inheritance.shape, _SAMPLES_PER_TREE))
        zones = ((draws * total)[..., None] > cumulative[:, :, None, :-1]).sum(axis=3)
        trees = np.arange(_TREE_COUNT)[:, None]
        for merge in reversed(range(count - 1)):
            pair, parent_zone = self.children[:, merge], zones[:, count + merge, None]
            inheritance = self.inheritance[trees, pair, None]
            inherited = inheritance * messages[trees[..., None], pair[..., None], parent_zone]
            redrawn = (1 - inheritance) * total[trees, pair]
            inherits = thresholds[trees, pair] * (inherited + redrawn) < inherited
            zones[trees, pair] = np.where(inherits, parent_zone, zones[trees, pair])
        samples: np.ndarray = zones[:, :count].transpose(0, 2, 1).reshape(-1, count)
        return samples

    def _pass_upward(self, log_likelihood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each node's scaled p(evidence below it | zone), and each tree's log scale."""
        count, peak = len(log_likelihood), log_likelihood.max(axis=1, keepdims=True)
        messages, log_scale = np.empty_like(self.prior), np.full(_TREE_COUNT, float(peak.sum()))
        messages[:, :count] = np.exp(log_likelihood - peak)
        trees = np.arange(_TREE_COUNT)[:, None]
        for merge in range(count - 1):
            pair = self.children[:, merge]
            inheritance, below = self.inheritance[trees, pair, None], messages[trees, pair]
            redrawn = (self.prior[trees, pair] * below).sum(axis=2, keepdims=True)
            message = (redrawn + inheritance * (below - redrawn)).prod(axis=1)
            scale = message.max(axis=1)
            messages[:, count + merge] = message / scale[:, None]
            log_scale += np.log(scale)
        return messages, log_scale
