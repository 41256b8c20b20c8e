"""How often a person's zone is right when one of their two tags lies still.

    python -m tools.accuracy.people DATA

DATA contains `sphere` and `apartment`. A walking wristband is paired with a recording of one that
lies still, which is repeated for as long as the walk lasts. Models are trained on other recordings.
"""

import argparse
from collections.abc import Iterable, Iterator
from itertools import count, groupby, takewhile
from pathlib import Path
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from blepos import train_model
from blepos.core.method import Model
from blepos.core.people import PeopleTracker
from blepos.core.pipeline import Pipeline
from blepos.core.records import Event, Report, ZoneChange
from blepos.core.settings import Settings
from tools.accuracy.stillness import Run, read_run

CARRIED, STILL = "carried", "still"
_LEAD_S = 5.0  # the still tag is detected first, so the person starts with the wrong one


def repeat_run(run: Run, start: float, end: float) -> Iterable[Report]:
    """Return `run` as the tag STILL, played alternately forwards and backwards until `end`."""

    def iter_reports() -> Iterator[Report]:
        duration_s = run[-1].time - run[0].time + 0.5
        for index in count():
            reports = run[:: -1 if index % 2 else 1]
            for report in reports:
                time = start + index * duration_s + abs(report.time - reports[0].time)
                yield replace(report, arrival=time, time=time, tag=STILL)

    return takewhile(lambda report: report.time < end, iter_reports())


def run_pair(model: Model, walk: Run, still: Run) -> list[Event]:
    """Return the pipeline's events for `walk` and `still` together."""
    reports = [replace(report, arrival=report.time, tag=CARRIED) for report in walk]
    reports += repeat_run(still, walk[0].time - _LEAD_S, walk[-1].time)
    pipeline = Pipeline(model, Settings(names={CARRIED: CARRIED, STILL: STILL}))
    return pipeline.push(sorted(reports, key=lambda report: report.time))


def score_pair(walk: Run, events: list[Event]) -> tuple[float, float]:
    """Return the fractions of labelled seconds with the right zone: the tag's and the person's."""
    truth = {int(report.time): report.ground_truth[0] for report in walk if report.ground_truth}

    def score_changes(changes: list[tuple[float, str]]) -> float:
        times, zones = zip((-np.inf, ""), *changes, strict=True)
        indices = np.searchsorted(np.maximum.accumulate(times), [*truth], "right") - 1
        return fmean(zones[i] == zone for i, zone in zip(indices, truth.values(), strict=True))

    states = PeopleTracker({"person": [STILL, CARRIED]}).handle_events(events)
    changes = [(e.time, e.zone) for e in events if isinstance(e, ZoneChange) and e.tag == CARRIED]
    return score_changes(changes), score_changes([(state.time, state.zone) for state in states])


def find_quietest_stay(run: Run, duration_s: float = 60.0) -> Run:
    """Return the `duration_s` of `run` within one zone in which the RSSI varies least."""

    def compute_variance(reports: Run) -> float:
        anchors = {report.anchor for report in reports}
        return fmean(np.var([r.rssi_dbm[0] for r in reports if r.anchor == a]) for a in anchors)

    stays = [[*g] for _, g in groupby(run, lambda r: (r.ground_truth, r.time // duration_s))]
    return min(
        (s for s in stays if s[-1].time - s[0].time > 0.9 * duration_s), key=compute_variance
    )


def iter_pairs(data: Path) -> Iterator[tuple[str, Run, list[Event]]]:
    """Yield the name of a home, a walk in it, and the events of that walk with a still tag."""
    paths = sorted((data / "sphere").glob("*.csv"))
    model, _ = train_model(*paths[:2], site=data / "sphere/site.toml")
    for walk_path, still_path in zip(paths[2:], paths[:3], strict=True):
        walk, still = read_run(walk_path), find_quietest_stay(read_run(still_path))
        yield "SPHERE", walk, run_pair(model, walk, still)
    paths = sorted((data / "apartment").glob("still-*.csv"))
    model, _ = train_model(*paths[1::2], site=data / "apartment/site.toml")
    walk = read_run(next((data / "apartment").glob("tour-*.csv")))
    for still_path in paths[::2]:
        yield "the apartment", walk, run_pair(model, walk, read_run(still_path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    for home, pairs in groupby(iter_pairs(parser.parse_args().data), lambda pair: pair[0]):
        carried, person = np.transpose([score_pair(walk, events) for _, walk, events in pairs])
        print(
            f"{home}, {len(carried)} pairs: the carried tag {carried.mean():.1%}, the person "
            f"{person.mean():.1%}; at worst {100 * (carried - person).max():.1f} points less"
        )


if __name__ == "__main__":
    main()
