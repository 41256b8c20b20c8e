"""Reproduction of the simulations in tables 9 and 10 of Torres-Sospedra and Moreira (2017).

    python -m tools.papers.reproduce_torres

Their model: 50 × 20 m, free-space path loss, Gaussian noise of 2 dB, and RSSI rounded to integers.
"""

import numpy as np

from blepos.core.readings import Readings
from blepos.core.site import TAG_HEIGHT_M, Site
from blepos.research.evaluation.compare import compare_methods
from blepos.research.evaluation.trial import Trial
from blepos.research.methods.neighbours import WeightedKnn
from blepos.research.methods.recording import Recording
from blepos.storage.dataset import Dataset

SITE = Site("PIEP")
# Their configuration 4 approximates the real layout, which the paper gives only as a figure.
ANCHORS = np.array([(x, y, z) for y, z in [(1, 3.9), (19, 5.4)] for x in (5, 17.5, 32.5, 45)])
AT_1_M_DBM = -40.0
NOISE_DB = 2.0
READINGS_PER_POINT = 10
REPEATS = 5

# Readings averaged in the survey and in the test, k, and the published mean error in metres.
CASES = [
    (1, 1, 1, 3.216),
    (5, 5, 1, 1.687),
    (10, 10, 1, 1.336),
    (1, 10, 1, 2.344),
    (10, 1, 1, 2.753),
    (1, 1, 41, 2.328),
]


def simulate_recording(
    xy: np.ndarray, count: int, averaged: int, rng: np.random.Generator
) -> Recording:
    """Simulate `count` fingerprints at each of `xy`, each of `averaged` readings per anchor."""
    tags = np.column_stack([xy, np.full(len(xy), TAG_HEIGHT_M)])
    exact_dbm = AT_1_M_DBM - 20 * np.log10(np.linalg.norm(tags[:, None] - ANCHORS, axis=2))
    stop, fingerprint, reading, anchor = np.indices((len(xy), count, averaged, 8)).reshape(4, -1)
    rssi_dbm = np.rint(rng.normal(exact_dbm[stop, anchor], NOISE_DB))
    # A fingerprint's readings are simultaneous, one minute after those of the previous one.
    time = (stop * count + fingerprint) * 60.0
    readings = Readings(stop, anchor, reading, 0 * stop, rssi_dbm, 0 * stop)
    stops, names = np.pad(xy, [(0, 0), (0, 1)]), [f"ap{n}" for n in range(len(ANCHORS))]
    return Recording.from_survey(Dataset(names, readings, time, stops, np.zeros(len(xy), int)))


def compute_mean_error_m(survey_averaged: int, test_averaged: int, k: int, seed: int) -> float:
    """Return the kNN error with a survey on a 1 m grid and one random test point per cell."""
    rng = np.random.default_rng(seed)
    corners, grid_cells = (np.indices(size).reshape(2, -1).T for size in [(51, 21), (50, 20)])
    survey = simulate_recording(
        corners, READINGS_PER_POINT // survey_averaged, survey_averaged, rng
    )
    test = simulate_recording(grid_cells + rng.random(grid_cells.shape), 1, test_averaged, rng)
    method = WeightedKnn(k=k, weights="uniform")
    (outcome,) = compare_methods(
        SITE, {"knn": method}, [Trial.from_recordings(survey, test, 0.0)]
    ).outcomes
    return float(outcome.errors_m.mean())


def main() -> None:
    print("| averaged in the survey | in the test | k | theirs m | ours m | difference |")
    print("|---" * 6 + "|")
    for survey_averaged, test_averaged, k, published_m in CASES:
        reproduced_m = np.mean(
            [compute_mean_error_m(survey_averaged, test_averaged, k, s) for s in range(REPEATS)]
        )
        print(
            f"| {survey_averaged} | {test_averaged} | {k} | {published_m:.2f} | {reproduced_m:.2f} "
            f"| {reproduced_m / published_m - 1:+.1%} |"
        )


if __name__ == "__main__":
    main()
