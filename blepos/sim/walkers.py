"""Random-waypoint movement: a tag pauses, walks to another point on its floor, and repeats."""

import math
import random
from bisect import bisect_right
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from blepos.core.area import WalkableArea, build_walkable_areas
from blepos.core.site import Point, Site, Wall
from blepos.errors import InputError
from blepos.sim.propagation import Indices
from blepos.storage.toml import suggest_name

SPEED_M_S = (0.8, 1.2)
PAUSE_S = (2.0, 10.0)
SURVEYING_PAUSE_S = (0.2, 1.0)

# Not a round number: a tag exactly on a survey point would have identical fading, which would bias
# every model's error low. It is also small enough to pass through any door.
_STEP_M = 0.37
_MAX_NODES = 100_000
_DESTINATION_COUNT = 64  # few, so that the tags share cached route searches
_WALL_PENALTY_M = 1e6  # longer than any detour
_MAX_WAYPOINT_COUNT = 1000


class NavigationGraph:
    """The graph of possible steps between the grid nodes of one floor."""

    def __init__(self, floor: int, area: WalkableArea, walls: list[Wall]) -> None:
        self.floor = floor
        grid = area.build_grid(max(_STEP_M, math.sqrt(area.size_m.prod() / _MAX_NODES)))
        inside = area.contains_points(grid.reshape(-1, 2)).reshape(grid.shape[:2])
        xy = grid[inside]
        a, b = _find_adjacent_nodes(np.where(inside, inside.cumsum().reshape(inside.shape) - 1, -1))
        # A diagonal step can cut a corner of the area. Its exact midpoint may lie on a zone
        # boundary.
        within = area.contains_points(0.49 * xy[a] + 0.51 * xy[b])
        a, b = a[within], b[within]
        start, end = xy[a], xy[b]
        cost_m = np.linalg.norm(end - start, axis=1)
        for wall in walls:
            cost_m += _WALL_PENALTY_M * wall.intersects_segments(start, end)
        self.points: list[Point] = [(x, y) for x, y in xy.tolist()]
        self._edges = csr_array((cost_m, (a, b)), shape=(len(xy), len(xy)))
        self._get_next_nodes = cache(self._compute_next_nodes)

    def find_route(self, start: int, end: int) -> list[int]:
        """Return the nodes from `start` to `end`, or only `start` if they are not connected."""
        next_nodes, nodes = self._get_next_nodes(end), [start]
        while (node := int(next_nodes[nodes[-1]])) >= 0:
            nodes.append(node)
        return nodes

    def _compute_next_nodes(self, end: int) -> Indices:
        search_result = dijkstra(self._edges, directed=False, indices=end, return_predecessors=True)
        return np.asarray(search_result[1])


class Walker:
    """A deterministic random walk between `destinations`, which are nodes of `graph`."""

    def __init__(
        self,
        graph: NavigationGraph,
        destinations: list[int],
        seed: int,
        start: Point | None = None,
        pause_s: tuple[float, float] = PAUSE_S,
    ) -> None:
        self.floor = graph.floor
        self._graph, self._destinations, self._seed = graph, destinations, seed
        self._start, self._pause_s = start, pause_s
        self._reset_walk()

    def get_position(self, time_s: float) -> Point:
        """Return the position at `time_s`, which may be in the past or the future."""
        time_s = max(time_s, 0.0)
        if time_s < self._times_s[0]:  # already discarded; the seed reproduces the walk
            self._reset_walk()
        while time_s >= self._times_s[-1]:
            self._extend_walk()
        index = bisect_right(self._times_s, time_s)
        before_s, after_s = self._times_s[index - 1 : index + 1]
        (x0, y0), (x1, y1) = self._points[index - 1 : index + 1]
        fraction = (time_s - before_s) / (after_s - before_s)
        return x0 + fraction * (x1 - x0), y0 + fraction * (y1 - y0)

    def _reset_walk(self) -> None:
        self._rng = random.Random(self._seed)
        self._node = self._rng.randrange(len(self._graph.points))
        self._times_s = [0.0, self._rng.uniform(0, self._pause_s[1] / 2)]
        self._points = [self._graph.points[self._node]] * 2
        if start := self._start:
            distance_m = np.linalg.norm(np.subtract(self._graph.points, start), axis=1)
            self._node = int(distance_m.argmin())
            self._times_s[1] = float(distance_m[self._node]) / SPEED_M_S[0]
            self._points = [start, self._graph.points[self._node]]

    def _extend_walk(self) -> None:
        del self._times_s[:-_MAX_WAYPOINT_COUNT], self._points[:-_MAX_WAYPOINT_COUNT]
        route = self._graph.find_route(self._node, self._rng.choice(self._destinations))
        self._node = route[-1]
        points = [self._graph.points[node] for node in route]
        speed_m_s = self._rng.uniform(*SPEED_M_S)
        durations_s = [math.dist(a, b) / speed_m_s for a, b in pairwise(points)]
        durations_s.append(self._rng.uniform(*self._pause_s))
        self._times_s[-1:] = accumulate(durations_s, initial=self._times_s[-1])
        self._points += [*points[1:], points[-1]]


class WalkerFactory:
    """Creates walkers for a site, each over a whole floor or within one zone."""

    def __init__(self, site: Site, seed: int) -> None:
        self._site, self._areas, self._rng = site, build_walkable_areas(site), random.Random(seed)
        self._get_graph = cache(self._build_graph)

    def create_walkers(self, count: int) -> list[Walker]:
        """Return `count` walkers distributed over the floors. A walker never changes floor."""
        floors = [
            navigation for floor in self._areas if (navigation := self._get_graph(floor, None))
        ]
        if not floors:
            name = self._site.name
            raise InputError(f"the site {name!r} has no zone with room for a tag; enlarge one")
        return [Walker(*floors[n % len(floors)], self._rng.getrandbits(64)) for n in range(count)]

    def create_walker(self, start: Point, floor: int, zone: str | None) -> Walker:
        """Return a walker that continues from `start` or, with `zone`, walks there with short
        pauses.
        """
        if zone is not None:
            if zone not in self._site.zones:
                raise InputError(
                    f"there is no zone {zone!r}; {suggest_name(zone, self._site.zones)}"
                )
            floor = self._site.floor_names.index(self._site.zones[zone].floor)
        if not (floor in self._areas and (navigation := self._get_graph(floor, zone))):
            raise InputError(f"{zone or 'that floor'} has no room to walk in; choose another")
        seed = self._rng.getrandbits(64)
        if zone is None:
            return Walker(*navigation, seed, start)
        return Walker(*navigation, seed, pause_s=SURVEYING_PAUSE_S)

    def get_floor_index(self, name: str) -> int:
        if name not in self._site.floors:
            remedy = suggest_name(name, self._site.floors) if self._site.floors else "leave it out"
            raise InputError(f"there is no floor {name!r}; {remedy}")
        return self._site.floor_names.index(name)

    def _build_graph(
        self, floor: int, zone: str | None
    ) -> tuple[NavigationGraph, list[int]] | None:
        area = self._areas[floor] if zone is None else WalkableArea([self._site.zones[zone]])
        walls = [wall for wall in self._site.walls if wall.floor == self._site.floor_names[floor]]
        if not (graph := NavigationGraph(floor, area, walls)).points:
            return None
        return graph, self._rng.choices(range(len(graph.points)), k=_DESTINATION_COUNT)


def _find_adjacent_nodes(node: Indices) -> tuple[Indices, Indices]:
    """Return the node pairs adjacent by a side or corner in the grid `node`, where -1 is no
    node.
    """
    sources = node[:-1], node[:, :-1], node[:-1, :-1], node[:-1, 1:]
    targets = node[1:], node[:, 1:], node[1:, 1:], node[1:, :-1]
    a, b = np.concatenate(sources, axis=None), np.concatenate(targets, axis=None)
    is_valid = (a >= 0) & (b >= 0)
    return a[is_valid], b[is_valid]
