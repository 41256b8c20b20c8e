"""Reproduction of tables 2 and 3 of Polak et al. (2021).

    python -m tools.papers.reproduce_polak DIRECTORY [--table 1-D] [--method polak-knn]

DIRECTORY is a clone of https://github.com/slaninam/Loc1D, or contains its logs as `corridor/`,
`lab105/` and `lab106/`, the last with corrected file names.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from blepos.core.site import Site
from blepos.research.evaluation.compare import compare_methods
from blepos.research.evaluation.splits import split_by_time
from blepos.research.evaluation.trial import build_trials
from blepos.research.methods.base import Method
from blepos.research.methods.polak import PolakKnn, PolakMlp, PolakSvm
from blepos.research.methods.polak_forest import PolakForest
from blepos.research.methods.recording import Recording
from blepos.storage.survey.reader import read_surveys

SITE = Site("Brno")  # classifiers need no coordinates of the anchors
PAIR_S = 0.21  # two advertisements
LAB106_Y_OFFSET_M = 3.3  # in the clone's file names; the authors' tables also correct it

# Each method with the paper's best parameters, and its published fraction of exact results.
TABLES: dict[str, dict[str, tuple[Method, float]]] = {
    "1-D": {
        "polak-knn": (PolakKnn(k=1), 0.995813),
        "polak-svm": (PolakSvm(c=20), 0.996046),
        "polak-forest": (PolakForest(trees=180), 0.999534),
        "polak-mlp": (PolakMlp(layers=(640, 320)), 0.970697),
    },
    "2-D": {
        "polak-knn": (PolakKnn(k=2), 0.992174),
        "polak-svm": (PolakSvm(c=38), 0.991553),
        "polak-forest": (PolakForest(trees=240), 0.999503),
        "polak-mlp": (PolakMlp(layers=(1280, 1280)), 0.975965),
    },
}


def read_brno(data_directory: Path) -> Recording:
    is_clone = (data_directory / "data_new").is_dir()
    names = ("data_new", "SE7.105", "SE7.106") if is_clone else ("corridor", "lab105", "lab106")
    logs = [log for name in names for log in sorted((data_directory / name).glob("dist.*mX*m.txt"))]
    if not logs:
        raise SystemExit(
            f"{data_directory}: has no logs in data_new/ or corridor/; give the data's folder"
        )
    survey = read_surveys(logs, SITE)
    x, y, _ = survey.points.T
    in_lab106 = (x >= 10) & (y > 2)
    stops = survey.points - np.outer(in_lab106 & is_clone, (0, LAB106_Y_OFFSET_M, 0))
    return Recording.from_survey(replace(survey, points=stops.round(2)))


def select_table_points(table: str, recording: Recording) -> Recording:
    """Select the corridor's centre line, or the paper's 300 points, which omit six in one lab."""
    x, y, _ = recording.stops.T
    used = y == 0.9 if table == "1-D" else ~((x == 9) & (y > 2))
    return recording.select(used[recording.readings.row])


def main(data_directory: Path, tables: list[str], names: list[str]) -> None:
    full_recording = read_brno(data_directory)
    print("| table | method | theirs | ours | difference | mean m | max m | train CPU s | MB |")
    print("|---" * 9 + "|")
    for table in tables:
        recording = select_table_points(table, full_recording)
        trials = build_trials(recording, split_by_time(recording, 1, 0), PAIR_S)
        for name in names:
            method, published_rate = TABLES[table][name]
            (outcome,) = compare_methods(SITE, {name: method}, trials).outcomes
            metrics = outcome.compute_metrics(SITE)
            exact_rate = metrics["exact"] or 0.0
            print(
                f"| {table} | {name} | {published_rate:.2%} | {exact_rate:.2%} | "
                f"{100 * (exact_rate - published_rate):+.2f} "
                f"| {metrics['mean_m']:.4f} | {metrics['max_m']:.1f} | {outcome.train_s:.0f} "
                f"| {outcome.model_bytes / 1e6:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--table", action="append", choices=TABLES)
    parser.add_argument("--method", action="append", choices=TABLES["1-D"])
    options = parser.parse_args()
    main(options.directory, options.table or [*TABLES], options.method or [*TABLES["1-D"]])
