"""How often real stationary and moving tags are classified as still.

    python -m tools.accuracy.stillness DATA

DATA contains `brno`, `tetam`, `apartment` and `flat`.
"""

import argparse
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from blepos.core.method import STEP_S
from blepos.core.records import Report
from blepos.core.stationarity import MIN_STATIONARY_S, StationarityDetector
from blepos.storage.recordings import read_reports

Run = list[Report]

_SLOW_S, _MEAN_S = 5.0, 15.0


def read_run(path: Path) -> Run:
    inputs = read_reports(path, None, Counter())
    return sorted((r for r in inputs if isinstance(r, Report)), key=lambda report: report.time)


def read_stationary_runs(path: Path) -> list[Run]:
    runs = defaultdict(list)
    for report in read_run(path):
        runs[report.ground_truth].append(report)
    return list(runs.values())


def downsample_run(run: Run) -> Run:
    """Return `run` with one packet per anchor every five seconds."""
    return list({(r.anchor, r.time // _SLOW_S): r for r in reversed(run)}.values())[::-1]


def average_run(run: Run) -> Run:
    """Return `run` as the running means that ESPresense 4 sends."""
    recent: dict[str, deque[tuple[float, float]]] = defaultdict(deque)
    means, sent = [], set(map(id, downsample_run(run)))
    for report in run:
        (rssi_window := recent[report.anchor]).append((report.time, max(report.rssi_dbm)))
        while rssi_window[0][0] < report.time - _MEAN_S:
            rssi_window.popleft()
        if id(report) in sent and report.time - run[0].time > _MEAN_S / 2:
            dbm = fmean(dbm for _, dbm in rssi_window)
            means.append(replace(report, channels=[0], rssi_dbm=[dbm], mean_over_s=_MEAN_S))
    return means


def classify_steps(run: Run) -> Iterator[bool]:
    """Yield whether the tag is still at each step, from the earliest time it could be."""
    stillness, run = StationarityDetector(), sorted(run, key=lambda report: report.time)
    for _, group in groupby(run, lambda report: report.time // STEP_S):
        reports = list(group)
        since = stillness.update(reports[-1].time, reports)
        if reports[-1].time - run[0].time > MIN_STATIONARY_S + 2 * _SLOW_S:
            yield since is not None


def compute_still_fraction(runs: list[Run], transform: Callable[[Run], Run] = list) -> float:
    return fmean(is_still for run in runs for is_still in classify_steps(transform(run)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    for name, runs in {
        "Brno, standing": [*map(read_run, sorted((data / "brno/corridor").iterdir()))],
        "TETAM, standing": read_stationary_runs(data / "tetam/survey.csv"),
        "the apartment, placed": [*map(read_run, sorted(data.glob("apartment/still-*.csv")))],
        "TETAM, walking": [*map(read_run, sorted((data / "tetam/walks").iterdir()))],
        "the flat's slow robot": [read_run(data / "flat/walk.csv")],
    }.items():
        fractions = (
            f"{label} {compute_still_fraction(runs, transform):.1%}"
            for label, transform in (("slow", downsample_run), ("averaged", average_run))
        )
        print(
            f"{name}: still {compute_still_fraction(runs):.1%} of the time;", ", ".join(fractions)
        )


if __name__ == "__main__":
    main()
