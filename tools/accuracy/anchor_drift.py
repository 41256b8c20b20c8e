"""Detection delay and false alarms of anchor drift detection, on the real recordings.

python -m tools.accuracy.anchor_drift DATA
"""

import math
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from blepos.core.method import DRIFT_ALARM_DB
from blepos.core.pipeline import Pipeline
from blepos.core.records import Event
from blepos.sim.reporting import REPORTING_POLICIES
from blepos.storage.site import read_site
from tools.common.recordings import (
    Case,
    Run,
    build_outcome,
    concatenate_runs,
    extract_track,
    format_summary,
    load_outside_cases,
    parse_data_directory,
    read_run,
    read_stationary_run,
    split_brno_logs,
    train_model,
)

OFFSET_START_S = 300.0  # by then the detector has a full window of fault-free data
OFFSET_END_S = 1200.0
TOUR_S = 1800.0
STILL_S = 7200.0
SAMPLE_INTERVAL_S = 10.0


class DriftTrace(NamedTuple):
    time: np.ndarray
    drift_db: np.ndarray  # times × anchors; 0 where there is not enough evidence
    track: np.ndarray


def record_drift(case: Case, run: Run) -> DriftTrace:
    pipeline, times, drift_rows = Pipeline(case.model), [], []
    events: list[Event] = []
    for sample_index, reports in groupby(run, lambda report: report.arrival // SAMPLE_INTERVAL_S):
        events += pipeline.push(reports)
        drift_db = pipeline.get_anchor_offsets_db()
        times.append((sample_index + 1) * SAMPLE_INTERVAL_S)
        drift_rows.append([drift_db.get(anchor, 0.0) for anchor in case.model.anchors])
    return DriftTrace(np.array(times), np.array(drift_rows), extract_track(events))


def apply_offsets(
    case: Case, db: Mapping[str, float], start_s: float = 0, end_s: float = TOUR_S
) -> Run:
    (run,) = case.runs
    start_index, end_index = np.searchsorted([report.time for report in run], [start_s, end_s])
    offset_case = replace(case, runs=[run[start_index:end_index]]).transform_rssi(
        lambda _, a, dbm: dbm + db.get(a, 0)
    )
    return run[:start_index] + offset_case.runs[0] + run[end_index:]


def create_tour_case(case: Case, seconds: float = TOUR_S) -> Case:
    """Return `case` with one tag repeating its runs in a random order for `seconds`."""
    rounds = math.ceil(seconds / sum(run[-1].time - run[0].time for run in case.runs))
    runs = random.Random(0).sample(case.runs, len(case.runs)) * rounds
    return replace(
        case, runs=[[report for report in concatenate_runs(runs) if report.time < seconds]]
    )


def measure_detection(name: str, case: Case) -> None:
    """Offset each anchor in turn by ±10 dB, restore it later, and print the detection delays."""
    detection_delays_s, reported_db, cleared_s, misattribution_count, trial_count = [], [], [], 0, 0
    for anchor_index, anchor in enumerate(case.model.anchors):
        for db in (-10, 10):
            time, drift_db, _ = record_drift(
                case, apply_offsets(case, {anchor: db}, OFFSET_START_S, OFFSET_END_S)
            )
            trial_count += 1
            misattribution_count += (
                np.abs(np.delete(drift_db, anchor_index, axis=1)) >= DRIFT_ALARM_DB
            ).any()
            anchor_drift_db = drift_db[:, anchor_index] * np.sign(db)
            if len(alarms := time[anchor_drift_db >= DRIFT_ALARM_DB]):
                detection_delays_s.append(alarms[0] - OFFSET_START_S)
                cleared_s.append(alarms[-1] - OFFSET_END_S)
                reported_db.append(anchor_drift_db[time <= OFFSET_END_S][-1])
    print(
        f"{name}: {len(detection_delays_s)} of {trial_count} caught, after "
        f"{_format_median_and_range(detection_delays_s)} s, "
        f"as {_format_median_and_range(reported_db)} dB; cleared "
        f"{_format_median_and_range(cleared_s)} s after mending; "
        f"another anchor blamed in {misattribution_count}",
        flush=True,
    )


def measure_correction(name: str, case: Case) -> None:
    """Print the errors in the second half of the tour, with one anchor offset by 15 dB."""
    second_half = [report for report in case.runs[0] if report.time > TOUR_S / 2]
    anchors = case.model.anchors[:: len(case.model.anchors) // 4]
    for db in (0, -15, 15):
        tracks = [
            record_drift(case, apply_offsets(case, {a: db})).track
            for a in anchors[: 4 if db else 1]
        ]
        outcome = build_outcome([second_half] * len(tracks), tracks, case.along_x)
        print(
            f"{name}, an anchor {db:+} dB: {format_summary(outcome, case.model.site)}", flush=True
        )


def measure_false_alarms(name: str, case: Case, runs: Iterable[Run]) -> None:
    largest_db = [np.abs(record_drift(case, run).drift_db).max() for run in runs]
    alarms = sum(db >= DRIFT_ALARM_DB for db in largest_db)
    print(f"{name}: {alarms} of {len(largest_db)} alarm; at most {max(largest_db):.1f} dB")


def generate_gain_variants(case: Case) -> Iterator[Run]:
    return (apply_offsets(case, dict.fromkeys(case.model.anchors, db)) for db in (0, -8, 8))


def main() -> None:
    data = parse_data_directory(__doc__)
    brno, tetam = read_site(data / "brno/site.toml"), read_site(data / "tetam/site.toml")
    (surveyed, others), outside = split_brno_logs(data), load_outside_cases(data)
    between = Case(train_model(brno, *surveyed), [read_stationary_run(log, brno) for log in others])
    other_day = [
        read_stationary_run(log, brno)
        for log in sorted((data / "brno/corridor-other-day").iterdir())
    ]
    walks = [read_run(path, tetam) for path in sorted((data / "tetam/walks").iterdir())]
    cases = {
        "between": create_tour_case(between),
        "other day": create_tour_case(Case(outside["next room"].model, other_day, along_x=True)),
        "walks": create_tour_case(Case(train_model(tetam, data / "tetam/survey.csv"), walks)),
    }
    for name, case in cases.items():
        measure_false_alarms(f"{name}, a tag of any power", case, generate_gain_variants(case))
        measure_false_alarms(
            f"{name}, a dead anchor",
            case,
            (apply_offsets(case, {a: -200}) for a in case.model.anchors),
        )
        measure_detection(name, case)
    for name in ("between", "walks"):
        measure_correction(name, cases[name])
    for name, case in outside.items():
        measure_false_alarms(
            f"passers-by, {name}", case := create_tour_case(case), generate_gain_variants(case)
        )
    stands = (read_stationary_run(log, brno, seconds=60) for log in others[:: len(others) // 4])
    still = (create_tour_case(replace(between, runs=[run]), STILL_S).runs[0] for run in stands)
    measure_false_alarms("a tag that lies still for hours", between, still)
    for policy_name in ("espresense", "espresense-v3"):
        slow = replace(
            cases["walks"],
            runs=[REPORTING_POLICIES[policy_name](0).process_reports(cases["walks"].runs[0])],
        )
        measure_false_alarms(f"walks, {policy_name}", slow, generate_gain_variants(slow))
        measure_detection(f"walks, {policy_name}", slow)


def _format_median_and_range(values: list[float]) -> str:
    return "{:.0f} ({:.0f} to {:.0f})".format(*np.quantile(values or [math.nan], [0.5, 0, 1]))


if __name__ == "__main__":
    main()
