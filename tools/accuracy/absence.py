"""How often a real tag that is at home would be declared away.

    python -m tools.accuracy.absence DATA

DATA contains `apartment`, `sphere` and `ucami`. No tag in them leaves, so every absence is false.
"""

import argparse
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from blepos.core.liveness import DEFAULT_AWAY_AFTER_S
from blepos.core.reception_gaps import ReceptionGaps
from blepos.core.stationarity import StationarityDetector
from tools.accuracy.stillness import Run, read_run

SLEEP_S = 45.0


def iter_gaps(run: Run) -> Iterator[tuple[float, float]]:
    """Yield the gap after each report of `run`, and the away timeout during that gap."""
    stationarity, gaps, latest_reports = StationarityDetector(), ReceptionGaps(), {}
    for report, next_report in pairwise(run):
        latest_reports[report.anchor] = report
        if next_report.time > report.time:
            reports = [r for r in latest_reports.values() if r.time == report.time]
            is_stationary = stationarity.update(report.time, reports) is not None
            gaps.update(report.time, latest_reports, is_stationary)
            yield next_report.time - report.time, gaps.compute_timeout_s(DEFAULT_AWAY_AFTER_S)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    for home in "apartment", "sphere", "ucami":
        runs = map(read_run, sorted((data / home).glob("*.csv")))
        gap_s, timeout_s = np.transpose([gap for run in runs for gap in iter_gaps(run)])
        print(
            f"{home}: in {gap_s.sum() / 3600:.1f} h, {(gap_s > DEFAULT_AWAY_AFTER_S).sum()} "
            "absences "
            f"with a fixed timeout and {(gap_s > timeout_s).sum()} with the estimated one; a sleep "
            f"of {SLEEP_S:g} s would be no absence after {(timeout_s > SLEEP_S).mean():.1%} "
            "of reports"
        )


if __name__ == "__main__":
    main()
