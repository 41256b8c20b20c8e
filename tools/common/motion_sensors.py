"""Simulated motion sensors for a `Household`, and a family whose tags and sensors disagree."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs
from scipy.ndimage import maximum_filter1d

from blepos.core.records import MotionEvent
from blepos.core.site import Site
from blepos.storage.dataset import UNLABELLED, Dataset, LabelInterval
from blepos.storage.sample.reservoir import SegmentReservoir
from tools.common.household import DAY_S, FIRST_DAY, Household, NodeTrack

# Assumed probabilities, in each second, of a detection.
_WALKING_DETECTION, _SEATED_DETECTION = 0.6, 0.02


def assign_anchor_zones(site: Site) -> Site:
    """Return `site` with no floor plan, and each anchor in the zone of the same name."""
    anchors = {
        name: structs.replace(anchor, zone=name, x=None, y=None, floor=None)
        for name, anchor in site.anchors.items()
    }
    return Site(site.name, anchors=anchors)


def get_node_zones(home: Household) -> np.ndarray:
    """Return the zone name of each node of `home`, or "" for a node in none."""
    names = np.full(len(home.xy), "", object)
    for name, nodes in home.zone_nodes.items():
        names[nodes] = name
    return names


def simulate_sensor(
    home: Household,
    movers: Sequence[NodeTrack],
    zone: str,
    hold_s: int,
    rng: np.random.Generator,
    other_coverage: Mapping[str, float] = frozendict(),
) -> list[MotionEvent]:
    """Return the events of a sensor in `zone`, for `movers` of equal start and length.

    It stays on for `hold_s` after each detection. `other_coverage` gives the fraction of the area
    of other zones that it also sees.
    """
    is_seen = np.zeros(len(home.xy), bool)
    for name, fraction in {zone: 1.0, **other_coverage}.items():
        nodes = home.zone_nodes[name]
        distance_m = np.linalg.norm(home.xy[nodes] - home.xy[home.zone_nodes[zone]].mean(0), axis=1)
        is_seen[nodes[distance_m <= np.quantile(distance_m, fraction)]] = True
    is_detected = np.zeros(len(movers[0].node), bool)
    for _, node in movers:
        probability = np.where(np.diff(node, prepend=-1), _WALKING_DETECTION, _SEATED_DETECTION)
        is_detected |= is_seen[node] & (rng.random(len(node)) < probability)
    is_on = maximum_filter1d(is_detected, hold_s, origin=(hold_s - 1) // 2)
    return [
        MotionEvent(float(movers[0].start + second), f"{zone}_motion", zone, bool(is_on[second]))
        for second in np.flatnonzero(np.diff(is_on, prepend=False))
    ]


@dataclass
class Family:
    """The tracks of the people and pets in `home`, and of their tags."""

    home: Household
    movers: list[NodeTrack]
    tags: dict[str, NodeTrack]

    @classmethod
    def simulate(
        cls, home: Household, seconds: int, person_count: int, start: float = FIRST_DAY
    ) -> Family:
        """Return `person_count` people, of whom the first carries the tag "phone"."""
        movers = [home.simulate_resident(start, seconds) for _ in range(person_count)]
        return cls(home, movers, {"phone": movers[0]})

    def simulate_sensors(self, hold_s: int, seed: int = 0) -> list[MotionEvent]:
        """Return the events of one sensor in each zone, in time order."""
        rng, home = np.random.default_rng(seed), self.home
        events = (simulate_sensor(home, self.movers, zone, hold_s, rng) for zone in home.zone_nodes)
        return sorted(chain.from_iterable(events))

    def build_dataset(self, gains_db: Mapping[str, float] = frozendict()) -> Dataset:
        """Return the learning sample of the tags. `gains_db` has the gain of any of them."""
        sample = SegmentReservoir()
        for tag, track in self.tags.items():
            sample.add_segments(self.home.generate_segments(track, tag, gains_db.get(tag, 0.0)))
        return Dataset.from_segments(sample.segments)

    def get_true_zones(self, tag: str, time: np.ndarray) -> np.ndarray:
        """Return the zone name of `tag` at each `time`."""
        start, node = self.tags[tag]
        seconds = (time - start).astype(int).clip(0, len(node) - 1)
        names: np.ndarray = get_node_zones(self.home)[node[seconds]]
        return names

    def answer_question(self, tag: str, start: float, end: float) -> LabelInterval:
        """Return the zone that holds 80% of the interval, or else "not sure"."""
        zones, counts = np.unique(
            self.get_true_zones(tag, np.arange(start, end)), return_counts=True
        )
        is_sure = counts.max() >= 0.8 * counts.sum()
        return LabelInterval(tag, start, end, (is_sure and zones[counts.argmax()]) or None)

    def score_labels(self, dataset: Dataset, zones: Collection[str] = ()) -> tuple[float, float]:
        """Return the fractions of the readings in `dataset` with a correct and an incorrect zone.

        If there are `zones`, only the readings that were made in them count.
        """
        expected, row = np.full(len(dataset.time), "", object), dataset.readings.row
        for index, tag in enumerate(dataset.tag_ids):
            is_own = dataset.tag[row] == index
            expected[is_own] = self.get_true_zones(tag, dataset.time[is_own])
        is_scored = np.isin(expected, [*(zones or self.home.zone_nodes)])
        zone_index = dataset.zone_index[row][is_scored]
        actual = np.array([*(zone.zone for zone in dataset.zones), None], object)[zone_index]
        correct = float(np.mean(actual == expected[is_scored]))
        return correct, float(np.mean(zone_index != UNLABELLED)) - correct


class InputPaths(NamedTuple):
    """The files that `write_inputs` wrote."""

    site: Path
    recording: Path
    motion: Path


def write_inputs(family: Family, directory: Path, hold_s: int = 30) -> InputPaths:
    """Write the site, the readings and the motion events of `family` to `directory`."""
    paths = InputPaths(*(directory / name for name in ("site.toml", "readings.csv", "motion.csv")))
    write_site(family.home, paths.site)
    with paths.recording.open("w") as file:
        file.write("time,tag,anchor,rssi\n")
        for offset_s in range(0, len(family.movers[0].node), DAY_S):
            reports = []
            for tag, (start, node) in family.tags.items():
                track = NodeTrack(start + offset_s, node[offset_s : offset_s + DAY_S])
                reports += family.home.generate_reports(track, tag)
            reports.sort(key=lambda report: report.time)
            file.writelines(f"{r.time:.2f},{r.tag},{r.anchor},{r.rssi_dbm[0]}\n" for r in reports)
    write_motion(family.simulate_sensors(hold_s), paths.motion)
    return paths


def write_site(home: Household, path: Path) -> None:
    """Write a site with no floor plan, in which each anchor is in the zone of the same name."""
    tables = (f'[anchors.{name}]\nzone = "{name}"\n' for name in home.site.anchors)
    path.write_text(f'name = "House"\n{"".join(tables)}')


def write_motion(events: Sequence[MotionEvent], path: Path) -> None:
    """Write `events` as the table that `--motion` reads."""
    rows = (f"{e.time},{e.sensor},{e.zone},{'on' if e.is_on else 'off'}\n" for e in events)
    path.write_text(f"time,sensor,zone,state\n{''.join(rows)}")
