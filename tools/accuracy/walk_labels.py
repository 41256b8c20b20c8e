"""The error of a survey walk's labels, with inferred stops and with an even pace assumed.

python -m tools.accuracy.walk_labels DATA
"""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec.structs import replace

from blepos.application.survey.recording import WalkRecording
from blepos.core.records import Location, Report
from blepos.receivers.inputs import DecodedInput, Record
from blepos.sim.propagation import Propagation
from blepos.storage.recordings import read_reports
from blepos.storage.site import read_site
from blepos.storage.survey.directory import SurveyDirectory
from tools.common.recordings import Run, parse_data_directory, read_run
from tools.common.sites import DEMO_SITE

_NOISE_STD_DB = 2.0
_STOP_S = 20.0
# Each schedule is a list of (time in seconds, metres walked).
SCHEDULES = {
    "even, 1 m/s": [(0, 0), (10, 10)],
    "even, 0.4 m/s": [(0, 0), (25, 10)],
    "25 s stop at the start": [(0, 0), (25, 0), (35, 10)],
    "15 s stop on the way": [(0, 0), (3, 3), (18, 3), (25, 10)],
    "10 s stops at both ends": [(0, 0), (10, 0), (20, 10), (30, 10)],
}


def simulate_leg(
    propagation: Propagation, schedule: list[tuple[int, int]], interval_s: float, seed: int
) -> Run:
    """Return the reports of a leg through the demo office, each `interval_s` from each anchor."""
    rng = np.random.default_rng(seed)
    start, angle = rng.uniform((1, 3), (5, 7)), rng.uniform(-0.2, 0.2)
    times = np.arange(0, schedule[-1][0] + 1e-6, interval_s)
    distance_m = np.interp(times, *np.transpose(schedule))
    xy = start + np.outer(distance_m, (math.cos(angle), math.sin(angle)))
    rssi_dbm = propagation.levels_dbm(xy)[:, :, 0]  # positions × anchors × channels
    rssi_dbm += rng.normal(0, _NOISE_STD_DB, rssi_dbm.shape)
    return [
        Report(
            time,
            time,
            "tag",
            anchor,
            (0,),
            (rng.choice(rssi_dbm[row, column]).round(),),
            Location(*xy[row]),
        )
        for row, time in enumerate(times.tolist())
        for column, anchor in enumerate(propagation.anchors)
    ]


def measure_label_errors(leg: Run) -> tuple[np.ndarray, np.ndarray]:
    """Return the errors in metres of the labels saved for `leg`, and of those of an even pace."""
    leg = [replace(report, tag="tag") for report in leg]
    times = np.array([report.time for report in leg])
    xy = np.array([_get_location(report)[:2] for report in leg])

    def compute_errors_m(label_times: np.ndarray, labels: np.ndarray) -> np.ndarray:
        truth = np.column_stack([np.interp(label_times, times, axis) for axis in xy.T])
        errors_m: np.ndarray = np.linalg.norm(labels - truth, axis=1)
        return errors_m

    with TemporaryDirectory() as path:
        directory = SurveyDirectory(Path(path))
        walk = WalkRecording(directory, "tag", Location(*xy[0]), times[0], on_rig=False)
        walk.handle_input(DecodedInput(Record(times[-1], 0, b""), leg))
        walk.add_waypoint(Location(*xy[-1]), times[-1])
        walk.close(times[-1])
        saved = [r for e in directory.list_entries() for r in read_reports(e.path, None, Counter())]
    labels = np.array([_get_location(report)[:2] for report in saved]).reshape(-1, 2)
    even_labels = np.column_stack(
        [np.interp(times, times[[0, -1]], axis) for axis in xy[[0, -1]].T]
    )
    saved_times = np.array([report.time for report in saved])
    return compute_errors_m(saved_times, labels), compute_errors_m(times, even_labels)


def _get_location(report: Report) -> Location:
    assert isinstance(report.ground_truth, Location)
    return report.ground_truth


def _iter_straight_legs(run: Run) -> Iterator[Run]:
    """Yield the parts of `run` that end 8 m from their start, and stay near the straight line."""
    start = 0
    for end, report in enumerate(run):
        if math.dist(_get_location(run[start])[:2], _get_location(report)[:2]) >= 8:
            leg, start = run[start : end + 1], end
            points = [_get_location(r)[:2] for r in (*leg[::50], report)]
            if sum(math.dist(*pair) for pair in pairwise(points)) < 9.5:
                yield leg


def _prepend_stop(leg: Run, survey: Run) -> Run:
    """Return `leg` after a stop, made of the readings of the nearest survey point."""
    start = _get_location(leg[0])
    point = min({*map(_get_location, survey)}, key=lambda p: math.dist(p[:2], start[:2]))
    reports = [report for report in survey if report.ground_truth == point]
    shift_s = leg[0].time - _STOP_S - reports[0].time
    stop = (replace(r, time=r.time + shift_s, ground_truth=start) for r in reports)
    return [*(report for report in stop if report.time < leg[0].time), *leg]


def _print_errors(name: str, legs: list[Run]) -> None:
    saved_m, even_m = map(np.concatenate, zip(*map(measure_label_errors, legs), strict=True))
    even, saved = (f"{e.mean():.2f} / {np.quantile(e, 0.95):.2f}" for e in (even_m, saved_m))
    kept = len(saved_m) / len(even_m)
    print(f"{name} ({len(legs)} legs): even {even}; saved {saved}, {kept:.0%} kept")


def main() -> None:
    data = parse_data_directory(__doc__)
    print("mean / 95th percentile, m")
    site = read_site(data / "tetam/site.toml")
    walks = [read_run(path, site) for path in sorted((data / "tetam/walks").iterdir())]
    legs = [leg for run in walks for leg in _iter_straight_legs(run)]
    legs = [leg for leg in legs if leg[-1].time - leg[0].time < 30]  # a slower leg is rejected
    _print_errors("TETAM, as walked", legs)
    survey = list(read_reports(data / "tetam/survey.csv", site, Counter()))
    quick_legs = [
        [replace(r, time=8 * r.time / (leg[-1].time - leg[0].time)) for r in leg] for leg in legs
    ]
    _print_errors(
        "TETAM, retimed to 1 m/s after a 20 s stop",
        [_prepend_stop(leg, survey) for leg in quick_legs],
    )
    propagation = Propagation(read_site(DEMO_SITE))
    for interval_s in (0.1, 1.0, 5.0):
        for name, schedule in SCHEDULES.items():
            legs = [simulate_leg(propagation, schedule, interval_s, seed) for seed in range(20)]
            _print_errors(f"simulated, every {interval_s:g} s, {name}", legs)


if __name__ == "__main__":
    main()
