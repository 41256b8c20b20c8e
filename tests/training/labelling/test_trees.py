"""Inference on the trees, compared with enumeration of all the nodes' zones."""

from itertools import product

import numpy as np
import pytest

from blepos.training.labelling.clusters import Clusters
from blepos.training.labelling.trees import ZoneTrees

CLUSTER_COUNT, ZONE_COUNT = 4, 3


def enumerate_joint(trees, tree, likelihood):
    """Return every assignment of zones to the nodes of `tree`, and p(assignment, evidence)."""
    zones = np.array([*product(range(ZONE_COUNT), repeat=2 * CLUSTER_COUNT - 1)])
    joint = trees.prior[tree, -1, zones[:, -1]]
    for parent, pair in enumerate(trees.children[tree], start=CLUSTER_COUNT):
        for node in pair:
            inheritance, prior = trees.inheritance[tree, node], trees.prior[tree, node]
            is_inherited = zones[:, node] == zones[:, parent]
            joint = joint * (inheritance * is_inherited + (1 - inheritance) * prior[zones[:, node]])
    return zones, joint * likelihood[range(CLUSTER_COUNT), zones[:, :CLUSTER_COUNT]].prod(axis=1)


@pytest.mark.parametrize("seed", range(5))
def test_evidence_and_samples_match_enumeration(seed):
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(size=(CLUSTER_COUNT, CLUSTER_COUNT))
    clusters = Clusters(None, None, rng.uniform(1, 9, CLUSTER_COUNT), None, log_odds + log_odds.T)
    prior = rng.dirichlet(np.ones(ZONE_COUNT), CLUSTER_COUNT)
    trees = ZoneTrees.from_clusters(clusters, prior, seed)
    log_likelihood = rng.normal(0, 2, prior.shape)
    log_evidence, agreement = [], []
    for tree in range(len(trees.children)):
        zones, joint = enumerate_joint(trees, tree, np.exp(log_likelihood))
        log_evidence.append(np.log(joint.sum()))
        agreement.append(joint @ (zones[:, :CLUSTER_COUNT] == zones[:, :1]) / joint.sum())
    assert trees.compute_log_evidence(log_likelihood) == pytest.approx(np.mean(log_evidence))
    samples = trees.sample_zones(log_likelihood, seed)
    actual_agreement = (samples == samples[:, :1]).mean(axis=0)
    assert actual_agreement == pytest.approx(np.mean(agreement, axis=0), abs=0.06)
