"""Errors on the TETAM recordings through simulated slow receivers, compared with `centroid`.

python -m tools.accuracy.slow_receivers DATA
"""

from collections.abc import Iterator
from itertools import groupby, product
from typing import Literal

import numpy as np

from blepos.core.settings import Settings
from blepos.core.site import Site
from blepos.research.evaluation.outcome import Outcome
from blepos.research.evaluation.readings import reindex_anchors
from blepos.research.methods.base import Estimates
from blepos.research.methods.geometry import Centroid
from blepos.research.methods.recording import Recording
from blepos.sim.reporting import REPORTING_POLICIES
from blepos.storage.dataset import Dataset
from blepos.storage.site import read_site
from blepos.training.radio_map.train import train_radio_map
from tools.common.recordings import (
    Run,
    build_outcome,
    build_survey,
    compute_track,
    concatenate_runs,
    format_summary,
    parse_data_directory,
    read_run,
    train_model,
)

PHASE_COUNT = 4  # each walk is repeated this often, with different receiver phases
SURVEY_S = {"openmqttgateway": 60.0}
DEFAULT_SURVEY_S = 30.0
SETTLE_S = 30.0
CENTROID_EXPONENTS: tuple[Literal[1, 2, 3, 4], ...] = 1, 2, 3, 4
SETTINGS = Settings(away_after_s=150.0)


def evaluate_centroid(
    site: Site, survey: Dataset, runs: list[Run], sent: list[Run]
) -> Iterator[Outcome]:
    """Yield the outcome of `centroid` for each combination of its parameters."""
    training = Recording.from_survey(survey)
    test_moments = [
        Recording.from_survey(
            reindex_anchors(build_survey([run], site), survey.anchors)
        ).sample_at_interval(0.5)
        for run in sent
    ]
    for window_s, power in product((2, 5, 10, 20, 60), CENTROID_EXPONENTS):
        locate = Centroid(window_s, power=power).fit(site, training, 0)
        tracks = [
            np.c_[m.time, Estimates.from_result(locate(m)).points[:, :2], np.nan * m.time]
            for m in test_moments
        ]
        yield build_outcome(runs, tracks)


def describe_jitter(outcome: Outcome) -> str:
    """Format the error and apparent speed of a stationary tag, from `SETTLE_S` after each move."""
    second = np.arange(len(outcome.truth))
    moved = np.diff(outcome.truth, axis=0, prepend=np.nan).any(axis=1)
    settled = second - np.maximum.accumulate(second * moved) >= SETTLE_S
    steps_m = np.linalg.norm(np.diff(outcome.estimate, axis=0, prepend=np.nan), axis=1)
    error_m, step_m = (np.nanmean(values[settled]) for values in (outcome.errors_m, steps_m))
    return f"{error_m:.2f}, {step_m * 60:.0f} m a minute"


def main() -> None:
    data = parse_data_directory(__doc__) / "tetam"
    site = read_site(data / "site.toml")
    walks = [read_run(path, site) for path in sorted((data / "walks").iterdir())] * PHASE_COUNT
    points = [
        [*run] for _, run in groupby(read_run(data / "survey.csv", site), lambda r: r.ground_truth)
    ]
    raw_model = train_model(site, data / "survey.csv")
    stationary_run = concatenate_runs(points[::3])
    print("Metres: mean / 95th percentile (share inside the radius, and its median)")
    print("| | raw survey | thinned survey | centroid | still | still, centroid |")
    for name, create_policy in REPORTING_POLICIES.items():
        seconds = SURVEY_S.get(name, DEFAULT_SURVEY_S)
        survey_runs = [
            create_policy(seed).process_reports(r for r in run if r.time < run[0].time + seconds)
            for seed, run in enumerate(points)
        ]
        survey = build_survey(survey_runs, site)
        sent = [create_policy(seed).process_reports(walk) for seed, walk in enumerate(walks)]
        walk_outcomes = [
            build_outcome(walks, [compute_track(model, run, SETTINGS) for run in sent])
            for model in (raw_model, train_radio_map(site, survey)[0])
        ]
        walk_outcomes.append(
            min(evaluate_centroid(site, survey, walks, sent), key=_compute_mean_error_m)
        )

        survey = build_survey([run for index, run in enumerate(survey_runs) if index % 3], site)
        messages = create_policy(0).process_reports(stationary_run)
        stationary_outcomes = (
            build_outcome(
                [stationary_run],
                [compute_track(train_radio_map(site, survey)[0], messages, SETTINGS)],
            ),
            min(
                evaluate_centroid(site, survey, [stationary_run], [messages]),
                key=_compute_mean_error_m,
            ),
        )
        cells = (
            *(format_summary(outcome, site) for outcome in walk_outcomes),
            *map(describe_jitter, stationary_outcomes),
        )
        print("|", name, *(f"| {cell}" for cell in cells), "|", flush=True)


def _compute_mean_error_m(outcome: Outcome) -> float:
    return float(np.nanmean(outcome.errors_m))


if __name__ == "__main__":
    main()
