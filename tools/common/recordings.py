"""The real recordings as test cases, shared by the accuracy tools."""

import argparse
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec import structs

from blepos.core.pipeline import Pipeline
from blepos.core.records import Event, Location, Position, Report
from blepos.core.settings import Settings
from blepos.core.site import Site
from blepos.methods.radio_map.model import RadioMapModel
from blepos.research.evaluation.outcome import Outcome
from blepos.storage.dataset import Dataset
from blepos.storage.recordings import normalize_arrivals, read_reports
from blepos.storage.site import read_site
from blepos.storage.survey.reader import read_surveys
from blepos.training.radio_map.train import train_radio_map
from firmware_protocol import NOT_HEARD_DBM

POINT_DURATION_S = 15.0
MIN_RSSI_DBM = -97
_ADVERTISING_S = 0.105
Run = list[Report]  # one tag's reports, each with its true position


@dataclass(frozen=True)
class Case:
    """A model and its test runs. With `along_x`, only the error in x is scored."""

    model: RadioMapModel
    runs: list[Run]
    along_x: bool = False

    def format_score(self) -> str:
        tracks = [compute_track(self.model, run) for run in self.runs]
        return format_summary(build_outcome(self.runs, tracks, self.along_x), self.model.site)

    def transform_rssi(self, transform: Callable[[int, str, float], float]) -> Case:
        """Return the case with each RSSI replaced by `transform(run index, anchor, dBm)`."""

        def transform_report(index: int, report: Report) -> Report:
            transformed_dbm = (transform(index, report.anchor, dbm) for dbm in report.rssi_dbm)
            pairs = zip(report.rssi_dbm, transformed_dbm, strict=True)
            rssi_dbm = [
                new if min(old, new) >= MIN_RSSI_DBM else NOT_HEARD_DBM for old, new in pairs
            ]
            return structs.replace(report, rssi_dbm=rssi_dbm)

        return replace(
            self, runs=[[transform_report(n, r) for r in run] for n, run in enumerate(self.runs)]
        )


def parse_data_directory(description: str | None) -> Path:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data", type=Path, help="holds brno, tetam and flat; see docs/measurements.md"
    )
    return Path(parser.parse_args().data)


def train_model(site: Site, *surveys: Path) -> RadioMapModel:
    return train_radio_map(site, read_surveys(surveys, site))[0]


def build_survey(runs: Iterable[Run], site: Site) -> Dataset:
    """Convert `runs` to a survey through a readings table, using only the first antenna."""
    rows = (
        f"{r.time},tag,{r.anchor},{r.rssi_dbm[0]},{r.ground_truth.x},{r.ground_truth.y}\n"
        for r in chain.from_iterable(runs)
        if isinstance(r.ground_truth, Location)
    )
    with TemporaryDirectory() as directory:
        (path := Path(directory, "survey.csv")).write_text(
            f"time,tag,anchor,rssi,x,y\n{''.join(rows)}"
        )
        return read_surveys([path], site)


def compute_track(
    model: RadioMapModel, reports: Run, settings: Settings | None = None
) -> np.ndarray:
    pipeline = Pipeline(model, settings)
    return extract_track(pipeline.push(reports) + pipeline.finish())


def extract_track(events: Iterable[Event]) -> np.ndarray:
    """Return a row of (time, x, y, radius) for each position in `events`."""
    estimate_rows = [(e.time, e.x, e.y, e.accuracy) for e in events if isinstance(e, Position)]
    return np.array(estimate_rows, float).reshape(-1, 4)


def build_outcome(
    runs: Sequence[Run], tracks: Sequence[np.ndarray], along_x: bool = False
) -> Outcome:
    """Compare the latest position in `tracks` with the truth in `runs`, once per second."""
    true_positions, estimate_rows = [], []
    for run, track in zip(runs, tracks, strict=True):
        sample_times_s = np.arange(run[0].arrival + 1, run[-1].arrival)
        rows = np.searchsorted([report.arrival for report in run], sample_times_s, "right") - 1
        true_positions += [run[row].ground_truth for row in rows]
        padded_track = np.vstack([np.full(4, np.nan), track])
        estimate_rows.append(padded_track[np.searchsorted(track[:, 0], sample_times_s, "right")])
    truth = np.array(
        [
            (position.x, position.y, 0)
            for position in true_positions
            if isinstance(position, Location)
        ]
    )
    time, x, y, radius_m = np.vstack(estimate_rows).T
    estimate = np.column_stack([x, truth[:, 1] if along_x else y, truth[:, 2]])
    return Outcome("", truth, estimate, radius_m, np.zeros((len(truth), 0)), 0, 0, 0, time=time)


def format_summary(outcome: Outcome, site: Site) -> str:
    """Format the mean / 95th percentile error, with the radius's coverage and median."""
    metrics = outcome.compute_metrics(site)
    errors = f"{metrics['mean_m']:.2f} / {metrics['p95_m']:.2f}"
    if (coverage := metrics["inside_radius"]) is None:
        return errors
    return f"{errors} ({coverage:.0%} in {np.nanmedian(outcome.radius_m):.1f})"


def read_run(path: Path, site: Site) -> Run:
    return list(normalize_arrivals(read_reports(path, site, Counter()), path))


def read_stationary_run(
    log: Path, site: Site, skip_fraction: float = 0.0, seconds: float = POINT_DURATION_S
) -> Run:
    """Return `seconds` of a Brno `log`, retimed to remove pauses and clock resets."""
    reports = read_run(log, site)
    start_index, count = (
        int(len(reports) / 4 * skip_fraction) * 4,
        round(seconds / _ADVERTISING_S) * 4,
    )
    reports = reports[start_index : start_index + count]
    times = (index // 4 * _ADVERTISING_S for index in range(len(reports)))
    return [
        structs.replace(report, arrival=time, time=time, ground_truth=_parse_log_position(log))
        for report, time in zip(reports, times, strict=True)
    ]


def concatenate_runs(runs: Iterable[Run]) -> Run:
    """Concatenate `runs` as those of one tag, with no gaps between them."""
    joined: Run = []
    for run in runs:
        shift_s = (joined[-1].time + _ADVERTISING_S if joined else 0.0) - run[0].time
        joined += [
            structs.replace(r, arrival=r.time + shift_s, time=r.time + shift_s, tag="tag")
            for r in run
        ]
    return joined


def split_brno_logs(data: Path) -> tuple[list[Path], list[Path]]:
    """Split the Brno logs into two sets in a checkerboard pattern."""
    halves: tuple[list[Path], list[Path]] = [], []
    for area_name, spacing_m in [("corridor", 0.5), ("lab105", 0.5), ("lab106", 1.0)]:
        for log in sorted((data / "brno" / area_name).iterdir()):
            x, y, _ = _parse_log_position(log)
            halves[(round(x / spacing_m) + round(y / spacing_m)) % 2].append(log)
    return halves


def load_cases(data: Path) -> dict[str, Case]:
    brno, tetam = read_site(data / "brno/site.toml"), read_site(data / "tetam/site.toml")
    surveyed, others = split_brno_logs(data)
    logs = sorted(surveyed + others)
    whole = train_radio_map(brno, _take_initial_fraction(read_surveys(logs, brno), 0.8))[0]
    between = Case(train_model(brno, *surveyed), [read_stationary_run(log, brno) for log in others])
    other_day = [
        read_stationary_run(log, brno)
        for log in sorted((data / "brno/corridor-other-day").iterdir())
    ]
    walks = [read_run(path, tetam) for path in sorted((data / "tetam/walks").iterdir())]
    anchors, outside = between.model.anchors, load_outside_cases(data)
    flat = read_site(data / "flat/site.toml")
    return {
        "surveyed": Case(
            whole, [read_stationary_run(log, brno, skip_fraction=0.8) for log in logs]
        ),
        "between": between,
        "other day": Case(outside["next room"].model, other_day, along_x=True),
        "weak tag": between.transform_rssi(lambda _n, _a, dbm: dbm - 8),
        "dead anchor": between.transform_rssi(
            lambda n, a, dbm: -200 if a == anchors[n % 4] else dbm
        ),
        "walks": Case(train_model(tetam, data / "tetam/survey.csv"), walks),
        "flat": Case(
            train_model(flat, data / "flat/survey.csv"), [read_run(data / "flat/walk.csv", flat)]
        ),
    } | outside


def load_outside_cases(data: Path) -> dict[str, Case]:
    """Return cases whose model covers part of a site and whose tag is always outside that part."""
    brno, tetam = read_site(data / "brno/site.toml"), read_site(data / "tetam/site.toml")
    labs = [read_stationary_run(log, brno) for log in sorted((data / "brno").glob("lab10?/*"))]
    west, east = [], []
    for position, group in groupby(
        read_run(data / "tetam/survey.csv", tetam), lambda r: r.ground_truth
    ):
        assert isinstance(position, Location)
        if position.x < 10:
            west.append([*group])
        elif position.x > 13:
            east.append((run := [*group])[: len(run) // 4])
    return {
        "next room": Case(train_model(brno, data / "brno/corridor"), labs),
        "half surveyed": Case(train_radio_map(tetam, build_survey(west, tetam))[0], east),
    }


def _parse_log_position(log: Path) -> Location:
    x, _, y = log.stem.removeprefix("dist.").replace("m", "").partition("X")
    return Location(float(x), float(y or 0))


def _take_initial_fraction(survey: Dataset, fraction: float) -> Dataset:
    stop = survey.readings.row
    keep_mask = (
        np.arange(len(stop)) - np.searchsorted(stop, stop) < fraction * np.bincount(stop)[stop]
    )
    return replace(
        survey, readings=survey.readings.select_subset(keep_mask), time=survey.time[keep_mask]
    )
