"""The effect of an ESPresense node's settings on the zone detection delay.

    python -m tools.accuracy.node_settings DATA

The packets are real: those of five people in the SPHERE house (Twomey et al. 2016). The nodes that
average and downsample them are simulated. Each person is the surveyor in turn, and the others are
tracked.
"""

import csv
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from blepos.core.method import Model
from blepos.core.pipeline import Pipeline
from blepos.core.records import Report, ZoneChange, ZoneInfo
from blepos.sim.reporting import REPORTING_POLICIES, EspresensePolicy, ReportingPolicy
from blepos.storage.model_file import read_model
from blepos.storage.recordings import read_reports
from tools.common.recordings import parse_data_directory

MIN_VISIT_S = 20  # a shorter visit is a transit, and its delay is not scored
SETTINGS: dict[str, Callable[[int], ReportingPolicy]] = {
    "defaults": REPORTING_POLICIES["espresense"],
    "skip_ms 1000": lambda seed: EspresensePolicy(seed, report_interval_s=1),
    "skip_ms 1000, max_distance 0": REPORTING_POLICIES["espresense-fast"],
    "skip_ms 500, max_distance 0": lambda seed: EspresensePolicy(
        seed, report_interval_s=0.5, max_distance_m=0
    ),
}


def get_true_zone(report: Report) -> str:
    assert isinstance(report.ground_truth, ZoneInfo)
    return report.ground_truth.zone


def train_model(survey: list[Report]) -> Model:
    with TemporaryDirectory() as directory:
        table, model = Path(directory, "survey.csv"), Path(directory, "home.model")
        with table.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["time", "tag", "anchor", "rssi", "mean_over_s", "zone"])
            writer.writerows(
                (r.time, r.tag, r.anchor, r.rssi_dbm[0], r.mean_over_s, get_true_zone(r))
                for r in survey
            )
        command = sys.executable, "-m", "blepos", "train", str(table), "--output", str(model)
        subprocess.run(command, check=True, capture_output=True)
        return read_model(model)


def score_visits(model: Model, packets: list[Report], sent: list[Report]) -> list[list[bool]]:
    """Return, for each second of each visit, whether the published zone was correct."""
    pipeline = Pipeline(model)
    changes = [e for e in pipeline.push(sent) + pipeline.finish() if isinstance(e, ZoneChange)]
    seconds = np.arange(packets[0].time + 1, packets[-1].time)
    truth = [
        get_true_zone(packets[i - 1]) for i in np.searchsorted([p.time for p in packets], seconds)
    ]
    zones = ["", *(change.zone for change in changes)]
    published = [zones[i] for i in np.searchsorted([change.time for change in changes], seconds)]
    runs = groupby(zip(truth, published, strict=True), lambda pair: pair[0])
    return [[true_zone == zone for true_zone, zone in run] for _, run in runs]


def measure_table_row(
    people: list[list[Report]], models: list[Model], sent: list[list[Report]]
) -> str:
    trials = [(m, n) for m in range(len(people)) for n in range(len(people)) if m != n]
    scored = [visit for m, n in trials for visit in score_visits(models[m], people[n], sent[n])[1:]]
    delays_s = [[*visit, True].index(True) for visit in scored if len(visit) >= MIN_VISIT_S]
    hit_rate = sum(map(sum, scored)) / sum(map(len, scored))
    return f"{np.median(delays_s):.0f} | {np.mean(delays_s):.1f} | {hit_rate:.1%}"


def main() -> None:
    paths = sorted((parse_data_directory(__doc__) / "sphere").glob("person-*.csv"))
    people = [list(read_reports(path, None, Counter())) for path in paths]
    print("| nodes | median delay, s | mean | right | the same, with a model from the defaults |")
    default_models: list[Model] = []
    for name, create_policy in SETTINGS.items():
        sent = [create_policy(seed).process_reports(packets) for seed, packets in enumerate(people)]
        models = [*map(train_model, sent)]
        default_models = default_models or models
        cells = (
            measure_table_row(people, model_set, sent) for model_set in (models, default_models)
        )
        print("|", name, *(f"| {cell}" for cell in cells), "|", flush=True)


if __name__ == "__main__":
    main()
