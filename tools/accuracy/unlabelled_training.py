"""Coordinate errors on real recordings with and without unlabelled data, and injected changes.

    python -m tools.accuracy.unlabelled_training DATA

DATA contains `tetam`, `flat` and `brno`, laid out as docs/measurements.md describes.
"""

import csv
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec.structs import replace

from blepos.core.pipeline import Pipeline
from blepos.core.records import Location, Position, Report
from blepos.core.settings import Settings
from blepos.core.site import Site
from blepos.storage.model_file import read_model
from blepos.storage.recordings import read_reports
from blepos.storage.site import read_site
from blepos.storage.survey.files import parse_position_from_name
from tools.accuracy.simulated_weeks import run_training, summarise_result

POINT_DURATION_S = 20.0  # used per survey point of the rig; more would only add run time


def read_recordings(paths: Iterable[Path], site: Site) -> list[Report]:
    """Return the reports of `paths`, concatenated in time as those of one tag."""
    reports: list[Report] = []
    for path in paths:
        file_reports = sorted(read_reports(path, site, Counter()), key=lambda report: report.time)
        file_position, start = (
            parse_position_from_name(path),
            reports[-1].time + 200 if reports else 1e9,
        )
        for report in file_reports:
            if not file_position or report.time - file_reports[0].time < POINT_DURATION_S:
                time = report.time - file_reports[0].time + start
                position = file_position or report.ground_truth
                reports.append(
                    replace(report, arrival=time, time=time, tag="tag", ground_truth=position)
                )
    return reports


def write_readings(path: Path, reports: Iterable[Report]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["time", "tag", "anchor", "rssi", "channel", "antenna", "x", "y"])
        writer.writerows(
            (f"{r.time:.3f}", r.tag, r.anchor, dbm, channel, antenna, *(r.ground_truth or ())[:2])
            for r in reports
            for antenna, (dbm, channel) in enumerate(zip(r.rssi_dbm, r.channels, strict=True))
        )
    return path


def score_model(model: Path, test: Sequence[Report], along_x: bool) -> str:
    pipeline = Pipeline(read_model(model), Settings(interval_s=1.0))
    positions = [e for e in pipeline.push(map(replace, test)) if isinstance(e, Position)]
    rows: np.ndarray = np.searchsorted([r.time for r in test], [p.time for p in positions]).clip(
        max=len(test) - 1
    )
    truth = np.array(
        [position[:2] for row in rows if isinstance(position := test[row].ground_truth, Location)]
    )
    offsets_m = np.array([(p.x, p.y) for p in positions]) - truth
    errors_m = abs(offsets_m[:, 0]) if along_x else np.hypot(*offsets_m.T)
    radii_m = np.array([p.accuracy for p in positions])
    coverage = np.mean(errors_m <= radii_m)
    return f"{errors_m.mean():.2f} m (radius {np.median(radii_m):4.1f} m holds {coverage:4.0%})"


def generate_anchor_changes(anchors: list[str]) -> Iterator[tuple[str, Callable[[Report], Report]]]:
    swap, covered = {anchors[0]: anchors[-1], anchors[-1]: anchors[0]}, anchors[:2]

    def attenuate_report(report: Report) -> Report:
        loss_db = 10 * (report.anchor in covered)
        return replace(report, rssi_dbm=[dbm - loss_db for dbm in report.rssi_dbm])

    yield f"{' and '.join(swap)} swapped", lambda r: replace(r, anchor=swap.get(r.anchor, r.anchor))
    yield f"{' and '.join(covered)} 10 dB down", attenuate_report


def compare_training(
    name: str, directory: Path, surveys: list[Path], later: list[Path], work_directory: Path
) -> None:
    site = read_site(site_file := directory / "site.toml")
    survey, later_reports = read_recordings(surveys, site), read_recordings(later, site)
    middle = later_reports[len(later_reports) // 2].time
    halves = (
        [r for r in later_reports if r.time < middle],
        [r for r in later_reports if r.time >= middle],
    )
    if name == "brno":  # its points are in order along the corridor
        survey_points = [*dict.fromkeys(r.ground_truth for r in later_reports)]
        halves = (
            [r for r in later_reports if r.ground_truth in survey_points[::2]],
            [r for r in later_reports if r.ground_truth in survey_points[1::2]],
        )

    def run_case(
        case: str, labelled: list[Report], unlabelled: list[Report], test: list[Report]
    ) -> None:
        inputs: list[object] = (
            [write_readings(work_directory / "survey.csv", labelled)] if labelled else []
        )
        inputs += ["--site", site_file]
        run_training(inputs, baseline_model := work_directory / "without.model")
        result = run_training(
            [*inputs, "--learn", write_readings(work_directory / "life.csv", unlabelled)],
            work_directory / "with.model",
        )
        scores = (
            score_model(model, test, name == "brno")
            for model in (baseline_model, work_directory / "with.model")
        )
        print(f"{name}, {case}:\n  {' → '.join(scores)}  {summarise_result(result)}", flush=True)

    run_case("no survey; its readings are unlabelled data", [], survey, later_reports)
    run_case("no survey; the later readings are unlabelled data", [], later_reports, survey)
    run_case("a survey; half of the later readings are unlabelled data", survey, *halves)
    anchors = sorted({report.anchor for report in survey})
    older = [report for report in survey if report.anchor not in anchors[1::3]]
    run_case(
        "a survey without a third of the anchors; its readings are unlabelled data",
        older,
        survey,
        later_reports,
    )
    for case, alter in generate_anchor_changes(anchors):
        altered = [*map(alter, later_reports)]
        run_case(
            f"{case} since the survey; the unlabelled data is the test set",
            survey,
            altered,
            altered,
        )


def main(data: Path) -> None:
    tetam, flat, brno = data / "tetam", data / "flat", data / "brno"
    with TemporaryDirectory() as directory:
        work_directory = Path(directory)
        sites = {
            "tetam": (tetam, [tetam / "survey.csv"], sorted(tetam.glob("walks/*.csv"))),
            "flat": (flat, [flat / "survey.csv"], [flat / "walk.csv"]),
            "brno": (
                brno,
                sorted(brno.glob("corridor/*")),
                sorted(brno.glob("corridor-other-day/*")),
            ),
        }
        for name in sys.argv[2:] or sites:
            compare_training(name, *sites[name], work_directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
