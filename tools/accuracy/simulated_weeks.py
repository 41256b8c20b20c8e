"""Each model's accuracy before and after training on a simulated week of unlabelled data.

    python -m tools.accuracy.simulated_weeks [WEEK ...] [--start START ...] [--slow] [--seed N]

Some scenarios must not degrade the model, and others contain an anchor change that training should
correct. The metrics are the zone hit rate and, for coordinates, the mean error of a tag left at
random positions in each zone. The exit status is 1 if training degraded any model.
"""

import argparse
import io
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from heapq import merge
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from blepos.cli import main as blepos
from blepos.core.pipeline import Pipeline
from blepos.core.records import Position, Report
from blepos.core.settings import Settings
from blepos.core.site import Anchor, Site
from blepos.storage.edits.site import format_site_toml
from blepos.storage.model_file import read_model
from blepos.storage.sample.reservoir import SegmentReservoir
from blepos.storage.sample.schema import StoredSample, write_sample
from blepos.storage.training_result import TrainingMessage, TrainingResult
from tools.common.household import DAY_S, FIRST_DAY, Household, NodeTrack
from tools.common.sites import create_house_site

INITIAL_MODELS = "rooms", "rooms-unsurveyed", "coordinates", "coordinates-unsurveyed"
AT_HOME_S = 8 * 3600
MAX_HIT_RATE_DROP, MAX_ERROR_INCREASE_M = 0.02, 0.1
# 18 positions each; one in six changes its estimate, so the noise is under 2 points.
TOUR_COUNT = 30


class Week:
    """The unlabelled data of two people, and of keys left at a different position each day."""

    def __init__(self, home: Household) -> None:
        self.home, self.sample, self._day = home, SegmentReservoir(), 0

    def simulate_days(
        self,
        day_count: int,
        gain_offsets_db: tuple[float, ...] = (0, -3),
        excluded_zones: tuple[str, ...] = (),
        failed_anchors: tuple[str, ...] = (),
        get_extra_tags: Callable[[float], list[tuple[np.ndarray, float]]] = lambda _: [],
    ) -> None:
        """Add `day_count` days to the sample.

        `get_extra_tags` returns, for each additional tag, the nodes that it stays at and its dwell
        time.
        """
        home = self.home
        for _ in range(day_count):
            start, self._day = FIRST_DAY + self._day * DAY_S, self._day + 1
            for index, gain_offset_db in enumerate(gain_offsets_db):
                track = home.simulate_resident(start, AT_HOME_S, excluded_zones)
                self.sample.add_segments(
                    home.generate_segments(track, f"person{index}", gain_offset_db, failed_anchors)
                )
            for index, (nodes, dwell_s) in enumerate(
                [(home.zone_nodes["hall"], DAY_S), *get_extra_tags(start)]
            ):
                track = home.simulate_stationary_tag(start, AT_HOME_S, nodes, dwell_s)
                self.sample.add_segments(
                    home.generate_segments(track, f"thing{index}", 0, failed_anchors)
                )

    def change_anchors(self, **anchors: Anchor) -> None:
        self.home.update_anchors(replace(self.home.site, anchors=self.home.site.anchors | anchors))


def simulate_ordinary_week(week: Week) -> None:
    week.simulate_days(7)


def simulate_drawer_week(week: Week) -> None:
    """After one day, all but three tags in one drawer are away."""
    week.simulate_days(1)
    week.simulate_days(
        6, (), get_extra_tags=lambda _: [(week.home.zone_nodes["hall"][40:41], DAY_S)] * 3
    )


def simulate_garden_week(week: Week) -> None:
    """A tag moves around the garden all day, and another is stationary next door."""
    nodes = week.home.garden_nodes
    week.simulate_days(7, get_extra_tags=lambda _: [(nodes, 30), (nodes[:1], DAY_S)])


def simulate_unvisited_week(week: Week) -> None:
    week.simulate_days(7, excluded_zones=("nursery", "bathroom"))


def simulate_dead_week(week: Week) -> None:
    """A receiver is offline for the last five days, and online again for the test."""
    week.simulate_days(2)
    week.simulate_days(5, failed_anchors=("kitchen",))


def simulate_powers_week(week: Week) -> None:
    week.simulate_days(7, gain_offsets_db=(-12, 6))


def simulate_added_week(week: Week) -> None:
    week.simulate_days(6)
    week.change_anchors(bathroom=Anchor(x=0.3, y=7.0, z=0.5, floor="upstairs"))
    week.simulate_days(1)


def simulate_moved_week(week: Week) -> None:
    week.simulate_days(6)
    week.change_anchors(dining=Anchor(x=0.3, y=7.0, z=0.5, floor="upstairs"))
    week.simulate_days(1)


def simulate_swapped_week(week: Week) -> None:
    week.simulate_days(6)
    anchors = week.home.site.anchors
    week.change_anchors(kitchen=anchors["bedroom"], bedroom=anchors["kitchen"])
    week.simulate_days(1)


def simulate_covered_week(week: Week) -> None:
    """Two receivers are attenuated by 10 dB."""
    week.simulate_days(6)
    week.home.rssi_dbm[:, [0, 4]] -= 10
    week.simulate_days(1)


UNCHANGED_SITE_SCENARIOS = (
    simulate_ordinary_week,
    simulate_drawer_week,
    simulate_garden_week,
    simulate_unvisited_week,
    simulate_dead_week,
    simulate_powers_week,
)
SCENARIOS = {
    week.__name__.removeprefix("simulate_").removesuffix("_week"): week
    for week in (
        *UNCHANGED_SITE_SCENARIOS,
        simulate_added_week,
        simulate_moved_week,
        simulate_swapped_week,
        simulate_covered_week,
    )
}


class Score(NamedTuple):
    hit_rate: float
    mean_m: float  # 0 for a zone model

    def __str__(self) -> str:
        return f"{self.hit_rate:6.1%}" + (f" {self.mean_m:5.2f} m" if self.mean_m else "")


def build_configured_site(site: Site, start: str) -> Site:
    """Return `site` as the household would configure it. Each receiver is named after its zone."""
    if start.startswith("coordinates"):
        return site
    anchors = {name: Anchor(floor=a.floor, zone=name) for name, a in site.anchors.items()}
    return Site(site.name, floors=site.floors, anchors=anchors)


def prepare_training_arguments(home: Household, start: str, work_directory: Path) -> list[object]:
    """Write the input files for the initial model `start`, and return the arguments of `train`."""
    (work_directory / "site.toml").write_text(
        format_site_toml(build_configured_site(home.site, start))
    )
    if not start.endswith("unsurveyed"):
        home.write_survey(survey := work_directory / f"{start}.csv", by_zone=start == "rooms")
        return [
            survey,
            "--site",
            (work_directory / "site.toml").rename(work_directory / f"{start}.toml"),
        ]
    return ["--site", (work_directory / "site.toml").rename(work_directory / f"{start}.toml")]


def run_training(arguments: list[object], model: Path) -> TrainingResult:
    with redirect_stdout(output := io.StringIO()), redirect_stderr(errors := io.StringIO()):
        failed = blepos(["train", *map(str, arguments), "--output", str(model), "--json"])
    if failed:
        sys.exit(errors.getvalue())
    result = msgspec.json.decode(output.getvalue().splitlines()[-1], type=TrainingMessage).result
    assert result
    return result


def summarise_result(result: TrainingResult) -> str:
    change_labels = [f"{change.kind} {'+'.join(change.anchors)}" for change in result.changes]
    return ", ".join(["not learned"] * (not result.learned) + change_labels)


def score_model(
    model: Path, home: Household, tours: list[NodeTrack], reports: list[Report]
) -> Score:
    pipeline = Pipeline(read_model(model), Settings(interval_s=1.0))
    positions = [e for e in pipeline.push(map(replace, reports)) if isinstance(e, Position)]
    zones = {n: name for name, nodes in home.zone_nodes.items() for n in nodes.tolist()}
    pairs = [(p, int(tours[int(p.tag)].node[int(p.time)])) for p in positions]
    hit_rate = np.mean([p.zone == zones[n] for p, n in pairs if n in zones])
    errors_m = [np.hypot(*(home.xy[n] - (p.x, p.y))) for p, n in pairs if p.x is not None]
    return Score(float(hit_rate), float(np.mean(errors_m or [0])))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weeks", nargs="*", metavar="WEEK", help=", ".join(SCENARIOS))
    parser.add_argument("--start", action="append", choices=INITIAL_MODELS)
    parser.add_argument("--slow", action="store_true", help="receivers like ESPresense's")
    parser.add_argument("--seed", type=int, default=0)
    options, any_degraded = parser.parse_args(), False
    with TemporaryDirectory() as directory:
        work_directory, starts = Path(directory), options.start or INITIAL_MODELS
        inputs = {
            s: prepare_training_arguments(
                Household(create_house_site(), options.seed, options.slow), s, work_directory
            )
            for s in starts
        }
        for start in starts:
            run_training(inputs[start], work_directory / f"{start}.model")
        for name in options.weeks or SCENARIOS:
            SCENARIOS[name](
                week := Week(home := Household(create_house_site(), options.seed, options.slow))
            )
            write_sample(sample := work_directory / "sample", StoredSample(week.sample.segments))
            tours = [home.simulate_tour(0, visit_s=40, rounds=2) for _ in range(TOUR_COUNT)]
            tour_reports = (
                home.generate_reports(tour, str(index)) for index, tour in enumerate(tours)
            )
            test = home, tours, list(merge(*tour_reports, key=attrgetter("time")))
            for start in starts:
                result = run_training(
                    [*inputs[start], "--learn", sample], work_directory / "learned.model"
                )
                before, after = (
                    score_model(work_directory / f"{m}.model", *test) for m in (start, "learned")
                )
                is_degraded = (
                    after.hit_rate < before.hit_rate - MAX_HIT_RATE_DROP
                    or after.mean_m > before.mean_m + MAX_ERROR_INCREASE_M
                )
                notes = "HARM " * is_degraded + summarise_result(result)
                print(f"{name:10}{start:23}{before} →{after}  {notes}", flush=True)
                any_degraded |= is_degraded
    return any_degraded


if __name__ == "__main__":
    sys.exit(main())
