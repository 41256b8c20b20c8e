"""Accuracy from answers and motion sensors, and a check of each kind of advice, in real homes.

    python -m tools.accuracy.labelling HOME... [--motion DIRECTORY] [--only PART...]

HOME is a directory of zone-labelled tables, with a `site.toml` that gives the anchors' zones.
Alternate tables are for training and for testing. The motion events for `HOME/NAME.csv` are in
`DIRECTORY/HOME/NAME.csv`. The recorded zones stand in for the household's answers.
"""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs

from blepos.core.records import MotionEvent, Report, ZoneInfo
from blepos.core.site import Site
from blepos.research.evaluation.zone_score import ZoneScore
from blepos.storage.dataset import Dataset, LabelInterval, LabelSource
from blepos.storage.recordings import read_reports
from blepos.storage.sample.segment import Segmenter
from blepos.storage.site import read_site
from blepos.storage.tables.events import read_motion_events
from blepos.training.labelling.inference import infer_labels
from blepos.training.labelling.questions import choose_questions
from blepos.training.labelling.status import assess_zones
from blepos.training.zones.train import fit_zone_model
from tools.accuracy.zones import track_zones

TAG, GAP_S, ROUND_SIZE = "tag", 600.0, 4


class Home:
    """The training and test recordings of one home, each half joined on one clock."""

    def __init__(self, directory: Path, motion_directory: Path | None) -> None:
        self.site, self._motion_directory = read_site(directory / "site.toml"), motion_directory
        paths = sorted(directory.glob("*.csv"))
        reports, self.motion = self._join_recordings(paths[::2])
        self._test_reports, _ = self._join_recordings(paths[1::2])
        self._time = np.array([report.time for report in reports])
        labels = (report.ground_truth for report in reports)
        self._zone = np.array([z.zone if isinstance(z, ZoneInfo) else "" for z in labels])
        self.zones = sorted(set(self._zone.tolist()) - {""})
        segmenter = Segmenter(Counter())
        segments = [*segmenter.push_inputs(reports), *segmenter.flush_segments()]
        self.unlabelled = Dataset.from_segments(segments)

    def _join_recordings(self, paths: list[Path]) -> tuple[list[Report], list[MotionEvent]]:
        reports, events = list[Report](), list[MotionEvent]()
        for path in paths:
            part = [*read_reports(path, self.site, Counter())]
            shift_s = (reports[-1].time + GAP_S if reports else 0) - part[0].time
            reports += [
                structs.replace(r, arrival=r.time + shift_s, time=r.time + shift_s, tag=TAG)
                for r in part
            ]
            motion_path = Path(self._motion_directory or "", path.parent.name, path.name)
            if self._motion_directory and motion_path.exists():
                motion = read_motion_events(motion_path, self.site)
                events += [event._replace(time=event.time + shift_s) for event in motion]
        return reports, sorted(events)

    def build_survey(self) -> Dataset:
        """Return the training readings that have a recorded zone, labelled with it."""
        (starts,) = np.r_[True, self._zone[1:] != self._zone[:-1]].nonzero()
        bounds = np.r_[self._time[starts], np.inf]
        intervals = map(
            LabelInterval,
            [TAG] * len(starts),
            bounds[:-1],
            bounds[1:],
            self._zone[starts].tolist(),
            strict=True,
        )
        labelled = self.unlabelled.label_intervals(intervals, LabelSource.SURVEY)
        return labelled.select_segments(labelled.is_labelled)

    def collect_answers(self, round_count: int, wrong_index: int | None = None) -> Dataset:
        """Return the unlabelled data with answers, of which the one at `wrong_index` is wrong."""
        dataset = replace(self.unlabelled, answers=[])
        for _ in range(round_count):
            for _, start, end, *_ in choose_questions(self.site, dataset, ROUND_SIZE):
                zones = Counter(self._zone[(self._time >= start) & (self._time <= end)].tolist())
                zone, count = max(zones.items(), key=lambda item: item[1], default=("", 0))
                zone = zone if count >= 0.8 * zones.total() else ""
                if len(dataset.answers) == wrong_index:
                    others = [other for other in self.zones if other != zone]
                    zone = str(np.random.default_rng(wrong_index).choice(others))
                dataset.answers.append(LabelInterval(TAG, start, end, zone or None))
        return dataset

    def compute_hit_rate(self, dataset: Dataset, site: Site | None = None) -> float:
        """Return the hit rate on the test recordings of the model that `dataset` gives."""
        site = site or self.site
        model = fit_zone_model(site, infer_labels(site, dataset))
        reports = [report for report in self._test_reports if report.anchor in dataset.anchors]
        rows = [(0, *row) for row in track_zones(model, reports)]
        return ZoneScore.from_estimates(*map(np.array, zip(*rows, strict=True))).hit_rate


def print_answers(home: Home) -> None:
    for round_count in 0, 1, 3:
        dataset = home.collect_answers(round_count)
        status = assess_zones(home.site, dataset)
        stated = sum(zone.time_fraction * (zone.confidence or 0) for zone in status.zones)
        print(
            f"  {len(dataset.answers)} answers: {home.compute_hit_rate(dataset):.1%}, stated "
            f"{stated:.0%}; next: {status.next_step.action}, for {status.next_step.gain:.1%}"
        )
    for index in 0, 5, 10:
        hit_rate = home.compute_hit_rate(home.collect_answers(3, index))
        print(f"  12 answers, number {index + 1} wrong: {hit_rate:.1%}")


def print_motion(home: Home) -> None:
    if not (events := home.motion):
        return
    period_s = events[-1].time + 1
    unrelated = sorted(e._replace(time=(e.time + period_s / 7) % period_s) for e in events)
    for name, motion in ("motion", events), ("motion at other times", unrelated):
        print(f"  {name}: {home.compute_hit_rate(replace(home.unlabelled, motion=motion)):.1%}")


def print_advice(home: Home) -> None:
    """Withhold each zone's receivers, and then its survey, and print the loss and the advice."""
    survey = home.build_survey()
    full_rate = home.compute_hit_rate(survey)

    def print_case(name: str, site: Site, dataset: Dataset) -> None:
        step, loss = assess_zones(site, dataset).next_step, full_rate
        loss -= home.compute_hit_rate(dataset, site)
        print(f"  {name}: loses {loss:.1%}; next: {step.action} {step.zone}, for {step.gain:.1%}")

    print_case(f"a survey ({full_rate:.1%})", home.site, survey)
    for zone in sorted({anchor.zone for anchor in home.site.anchors.values() if anchor.zone}):
        anchors = {id: anchor for id, anchor in home.site.anchors.items() if anchor.zone != zone}
        reduced = survey.reindex_anchors([key for key in survey.anchors if key in anchors])
        print_case(f"no receiver in {zone}", structs.replace(home.site, anchors=anchors), reduced)
        is_other = np.array([info.zone != zone for info in survey.zones])[survey.zone_index]
        print_case(f"no survey of {zone}", home.site, survey.select_segments(is_other))


PARTS = frozendict(answers=print_answers, motion=print_motion, advice=print_advice)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("homes", nargs="+", type=Path, metavar="HOME")
    parser.add_argument("--motion", type=Path, metavar="DIRECTORY")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    options = parser.parse_args()
    for directory in options.homes:
        print(directory.name)
        home = Home(directory, options.motion)
        for part in options.only:
            PARTS[part](home)


if __name__ == "__main__":
    main()
