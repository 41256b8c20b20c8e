"""Zone accuracy in a real house with reduced surveys and unlabelled data.

    python -m tools.accuracy.zones DIRECTORY [--zone ANCHOR=ZONE ...]

These are the cases that `evaluate` does not cover. DIRECTORY contains a zone-labelled table per
person. Each is the survey in turn, the next is the test set, and the others are unlabelled data.
With `--zone`, models without a survey are also scored.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from blepos.core.pipeline import Pipeline
from blepos.core.records import Position, Report, ZoneInfo
from blepos.core.site import Anchor, Site
from blepos.methods.zones.model import ZoneModel
from blepos.research.evaluation.zone_score import ZoneScore
from blepos.storage.dataset import Dataset, concatenate_datasets
from blepos.storage.recordings import read_reports
from blepos.storage.sample.reader import read_unlabelled_data
from blepos.storage.survey.reader import read_labelled_data
from blepos.training.zones.train import fit_zone_model, train_zone_model

EMPTY_SITE = Site("Home")
SEGMENT_S, MAX_SEGMENT_COUNT = 5, 24


def shorten_survey(survey: Dataset) -> Dataset:
    """Reduce `survey` to a household's: up to two minutes across each zone, with no transitions."""
    time, reading_zone = np.full(len(survey.time), np.nan), survey.zone_index[survey.readings.row]
    for zone_index in np.unique(reading_zone):
        (rows,) = (reading_zone == zone_index).nonzero()
        _, segment = np.unique(survey.time[rows] // SEGMENT_S, return_inverse=True)
        order, skipped = np.divmod(segment, segment.max() // MAX_SEGMENT_COUNT + 1)
        rows, order = rows[skipped == 0], order[skipped == 0]
        time[rows] = 1000 * zone_index + order * SEGMENT_S + survey.time[rows] % SEGMENT_S
    keep_mask = ~np.isnan(time)
    return replace(survey, readings=survey.readings.select_subset(keep_mask), time=time[keep_mask])


def drop_anchor(survey: Dataset, anchor: int) -> Dataset:
    keep_mask = survey.readings.anchor != anchor
    return replace(
        survey, readings=survey.readings.select_subset(keep_mask), time=survey.time[keep_mask]
    )


def train_models(
    survey_path: Path, others: list[Path], site: Site
) -> Iterator[tuple[str, ZoneModel]]:
    survey, unlabelled = (
        read_labelled_data([survey_path], EMPTY_SITE).to_zone_survey(),
        read_unlabelled_data(others, EMPTY_SITE),
    )
    yield "the whole survey", fit_zone_model(EMPTY_SITE, survey)
    yield "a short survey", fit_zone_model(EMPTY_SITE, shorten_survey(survey))
    yield "learning", fit_zone_model(EMPTY_SITE, concatenate_datasets([survey, unlabelled]))
    reduced_survey = drop_anchor(survey, 1)
    yield f"a survey without {survey.anchors[1]}", fit_zone_model(EMPTY_SITE, reduced_survey)
    yield (
        "… and learning",
        fit_zone_model(EMPTY_SITE, concatenate_datasets([reduced_survey, unlabelled])),
    )
    if site.anchors:
        yield "no survey", train_zone_model(site, None)[0]
        yield "no survey, and learning", fit_zone_model(site, unlabelled)


def track_zones(model: ZoneModel, reports: list[Report]) -> Iterator[tuple[object, ...]]:
    """Yield each report's time and true zone, and the latest position's zone and probability."""
    pipeline = Pipeline(model)
    events = pipeline.push(reports) + pipeline.finish()
    positions = [event for event in events if isinstance(event, Position)]
    latest_indices = (
        np.searchsorted([p.time for p in positions], [r.time + 1e-3 for r in reports]) - 1
    )
    for report, index in zip(reports, latest_indices, strict=True):
        if index >= 0 and isinstance(report.ground_truth, ZoneInfo):
            position = positions[index]
            yield report.time, report.ground_truth.zone, position.zone or "", position.probability


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--zone", action="append", default=[], metavar="ANCHOR=ZONE")
    options = parser.parse_args()
    anchor_zones = dict(pair.split("=") for pair in options.zone)
    site = Site(
        "Home", anchors={anchor: Anchor(zone=zone) for anchor, zone in anchor_zones.items()}
    )
    people, moments = sorted(options.directory.glob("*.csv")), dict[str, list[tuple[object, ...]]]()
    for fold_index in range(len(people)):
        surveyor, tested, *others = people[fold_index:] + people[:fold_index]
        reports = list(read_reports(tested, None, Counter()))
        for case, model in train_models(surveyor, others, site):
            moments.setdefault(case, []).extend(
                (fold_index, *row) for row in track_zones(model, reports)
            )
    for case, rows in moments.items():
        metrics = ZoneScore.from_estimates(
            *map(np.array, zip(*rows, strict=True))
        ).compute_metrics()
        print(
            f"{case:28} right {metrics['hit_rate']:.1%}, by zone {metrics['hit_rate_by_zone']:.1%},"
            f" delay {metrics['delay_s']} s, {metrics['false_changes_per_hour']:.1f} false changes"
            f" an hour, probability off by {metrics['calibration_error']:.2f}"
        )


if __name__ == "__main__":
    main()
