"""Vectorised simulation of a household, which generates a week in a second or two.

Tags move between the nodes of a grid, and the RSSI at each node is computed once.
"""

import csv
import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from blepos.core.area import WalkableArea
from blepos.core.ids import normalize_anchor_id
from blepos.core.records import Report
from blepos.core.site import Site
from blepos.receivers.espresense import MEAN_OVER_S
from blepos.sim.propagation import Propagation
from blepos.sim.reporting import REPORT_INTERVAL_S
from blepos.sim.walkers import NavigationGraph
from blepos.storage.sample.segment import READING_DTYPE, SEGMENT_DURATION_S, Segment

DAY_S, FIRST_DAY = 86_400, 1_700_000_000
# Assumed: moving people shadow each link temporarily, and plug-in receivers are less sensitive than
# the rig.
BODY_SHADOWING_DB, BODY_SHADOWING_TIME_S, NOISE_DB, LOSS_PROBABILITY = 2.5, 20.0, 1.5, 0.1
RECEIVER_OFFSET_DB, RECEIVER_GAIN_STD_DB, SENSITIVITY_DBM = -14.0, 2.5, -97.0
_NODES_PER_S = 3  # about one metre
_GARDEN_M, _OUTER_WALL_DB = 12.0, 8.0


class NodeTrack(NamedTuple):
    """A tag's node in each second."""

    start: float
    node: np.ndarray


class Household:
    """A simulated home. Receivers send every packet or, with `slow`, ESPresense's running means."""

    def __init__(self, site: Site, seed: int = 0, slow: bool = False) -> None:
        self.site, self.slow, self._rng = site, slow, np.random.default_rng(seed)
        self._graphs = [
            NavigationGraph(
                0,
                WalkableArea([zone for zone in site.zones.values() if zone.floor == floor]),
                [wall for wall in site.walls if wall.floor == floor],
            )
            for floor in site.floor_names
        ]
        inside = np.concatenate([graph.points for graph in self._graphs])
        garden = self._rng.uniform(1, _GARDEN_M, (60, 2))
        garden[:, 0] += inside[:, 0].max()
        sizes = [len(graph.points) for graph in self._graphs]
        self.xy, self._first_nodes = np.r_[inside, garden], np.cumsum([0, *sizes])
        self.floor = np.r_[np.arange(len(sizes)).repeat(sizes), np.zeros(len(garden), int)]
        self.garden_nodes = np.arange(len(inside), len(self.xy))
        floors = np.array(site.floor_names)[self.floor]
        self.zone_nodes = {
            name: np.flatnonzero(
                (zone.compute_signed_distance_m(self.xy) > 0.1) & (floors == zone.floor)
            )
            for name, zone in site.zones.items()
        }
        self._preferred_nodes = {
            name: self._rng.choice(nodes, 3) for name, nodes in self.zone_nodes.items()
        }
        self._receiver_gains_db = self._rng.normal(0, RECEIVER_GAIN_STD_DB, 1000)
        self.update_anchors(site)

    def update_anchors(self, site: Site) -> None:
        """Recompute the RSSI for the anchor positions of `site`."""
        propagation = Propagation(site)
        self.anchors = [normalize_anchor_id(id) for id in propagation.anchors]
        self.rssi_dbm = propagation.levels_dbm(self.xy, self.floor) + RECEIVER_OFFSET_DB
        self.rssi_dbm += self._receiver_gains_db[: len(self.anchors), None, None]
        self.rssi_dbm[self.garden_nodes] -= _OUTER_WALL_DB

    def simulate_resident(
        self, start: float, seconds: float, excluded_zones: Collection[str] = ()
    ) -> NodeTrack:
        """Return the track of a resident who stays at preferred nodes, moves about and changes
        zone.
        """
        rng, names = self._rng, [name for name in self.zone_nodes if name not in excluded_zones]
        node_segments, total = [self._preferred_nodes[names[0]][:1]], 0
        while total < seconds:
            name, visit_s = str(rng.choice(names)), math.ceil(rng.lognormal(math.log(300), 1.2))
            stops = [(rng.choice(self._preferred_nodes[name]), visit_s)]
            if rng.random() < 0.4:
                stops = [
                    (node, int(rng.integers(2, 40)))
                    for node in rng.choice(self.zone_nodes[name], 8)
                ]
            for node, pause_s in stops:
                node_segments.append(
                    np.r_[self._find_route(node_segments[-1][-1], node), np.full(pause_s, node)]
                )
                total += len(node_segments[-1])
        return NodeTrack(start, np.concatenate(node_segments)[: int(seconds)])

    def simulate_tour(self, start: float, visit_s: int = 60, rounds: int = 4) -> NodeTrack:
        """Return the track of a tag left for `visit_s` at a random node of each zone in turn."""
        node_segments = [next(iter(self.zone_nodes.values()))[:1]]
        for name in np.concatenate(
            [self._rng.permutation([*self.zone_nodes]) for _ in range(rounds)]
        ):
            node = self._rng.choice(self.zone_nodes[name])
            node_segments.append(
                np.r_[self._find_route(node_segments[-1][-1], node), np.full(visit_s, node)]
            )
        return NodeTrack(start, np.concatenate(node_segments))

    def simulate_stationary_tag(
        self, start: float, seconds: float, nodes: np.ndarray, dwell_s: float
    ) -> NodeTrack:
        """Return the track of a tag that stays for `dwell_s` at a time at a random one of
        `nodes`.
        """
        count = math.ceil(seconds / dwell_s)
        return NodeTrack(start, self._rng.choice(nodes, count).repeat(int(dwell_s))[: int(seconds)])

    def write_survey(self, path: Path, by_zone: bool, seconds: int = 90) -> None:
        """Write a walk around each zone to `path`. Its fading differs from that of other tracks."""
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            columns = ["zone"] if by_zone else ["x", "y"]
            writer.writerow(["time", "tag", "anchor", "rssi", "mean_over_s", "floor", *columns])
            for index, (name, nodes) in enumerate(self.zone_nodes.items()):
                corners = self._rng.choice(nodes, seconds)
                node = np.concatenate([*map(self._find_route, corners, corners[1:], strict=False)])[
                    :seconds
                ]
                track = NodeTrack(FIRST_DAY - DAY_S + 1000 * index, node)
                for r in self.generate_reports(track, "surveyor", antenna=1):
                    label = [name] if by_zone else self.xy[node[int(r.time - track.start)]].round(2)
                    reading_fields = r.time, r.tag, r.anchor, r.rssi_dbm[0], r.mean_over_s
                    writer.writerow([*reading_fields, self.site.zones[name].floor, *label])

    def generate_reports(self, track: NodeTrack, tag: str, antenna: int = 0) -> list[Report]:
        after_s, anchor, dbm = self._simulate_readings(track, 0.0, antenna)
        times, mean_over_s = (track.start + after_s).tolist(), MEAN_OVER_S * self.slow
        return [
            Report(time, time, tag, self.anchors[index], [0], [rssi], None, mean_over_s)
            for time, index, rssi in zip(times, anchor.tolist(), dbm.tolist(), strict=True)
        ]

    def generate_segments(
        self,
        track: NodeTrack,
        tag: str,
        gain_offset_db: float = 0.0,
        failed_anchors: Sequence[str] = (),
    ) -> Iterator[Segment]:
        """Yield the segments of `track`. `failed_anchors` send nothing, and no status marks
        them.
        """
        after_s, anchor, dbm = self._simulate_readings(track, gain_offset_db, 0)
        kept_rows = np.flatnonzero(~np.isin(np.array(self.anchors), failed_anchors)[anchor])
        for rows in np.split(
            kept_rows, np.flatnonzero(np.diff(after_s[kept_rows] // SEGMENT_DURATION_S)) + 1
        ):
            if len(rows) > 1:
                readings, start = np.zeros(len(rows), READING_DTYPE), after_s[rows[0]]
                anchor_indices, readings["anchor"] = np.unique(anchor[rows], return_inverse=True)
                readings["after_s"], readings["dbm"] = after_s[rows] - start, dbm[rows]
                keys = [self.anchors[index] for index in anchor_indices]
                means_s, alive = [MEAN_OVER_S * self.slow] * len(keys), dict.fromkeys(keys, True)
                yield Segment(
                    tag, float(track.start + start), keys, means_s, alive, readings.tobytes()
                )

    def _find_route(self, start: int | np.integer, end: int | np.integer) -> np.ndarray:
        """Return the nodes from `start` to `end`, using stairs at the centre of each floor."""
        floor = int(self.floor[start])
        if self.floor[end] != floor:
            down, up = (self._find_central_node(int(self.floor[node])) for node in (start, end))
            return np.concatenate([self._find_route(start, down), self._find_route(up, end)])
        first_node = self._first_nodes[floor]
        route = self._graphs[floor].find_route(int(start - first_node), int(end - first_node))
        return np.asarray(first_node + np.array(route[::_NODES_PER_S]))

    def _find_central_node(self, floor: int) -> int:
        xy = np.array(self._graphs[floor].points)
        return int(self._first_nodes[floor] + np.linalg.norm(xy - xy.mean(axis=0), axis=1).argmin())

    def _simulate_readings(
        self, track: NodeTrack, gain_offset_db: float, antenna: int
    ) -> tuple[np.ndarray, ...]:
        """Return each reading's time offset in `track`, anchor index and RSSI."""
        rng, shape = self._rng, (len(track.node), len(self.anchors))
        anchors, correlation = np.arange(shape[1]), math.exp(-1 / BODY_SHADOWING_TIME_S)
        dbm = self.rssi_dbm[track.node[:, None], anchors, antenna, rng.integers(3, size=shape)]
        dbm += lfilter(
            [BODY_SHADOWING_DB * math.sqrt(1 - correlation**2)],
            [1, -correlation],
            rng.normal(size=shape),
            0,
        )
        dbm += rng.normal(gain_offset_db, NOISE_DB, shape)
        detected = (dbm >= SENSITIVITY_DBM) & (rng.random(shape) > LOSS_PROBABILITY)
        if self.slow:
            total, count = (
                lfilter(np.ones(int(MEAN_OVER_S)), 1, a, 0) for a in (dbm * detected, detected)
            )
            dbm = total / count.clip(1)
            detected = (count > 0) & (
                (np.arange(shape[0])[:, None] + anchors) % REPORT_INTERVAL_S == 0
            )
        second, anchor = detected.nonzero()
        return second + anchor / shape[1] / 10, anchor, dbm[detected].round(1)
