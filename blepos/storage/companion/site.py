"""Converts the companion's floors, rooms and nodes to a `Site`."""

import re
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from itertools import count, groupby

import numpy as np

from blepos.core.ids import MAX_ID_CHARACTERS, normalize_anchor_id, slugify_node_name
from blepos.core.records import AWAY, ELSEWHERE
from blepos.core.site import MAX_ANCHORS, MAX_FLOORS, Anchor, Floor, Site, Zone, ZoneBoundaries
from blepos.storage.companion import schema
from blepos.storage.companion.schema import CompanionConfig, is_true, parse_point

DEFAULT_STOREY_HEIGHT_M = 3.0  # for floors whose bounds give no usable elevation
_NODE_HEIGHT_RANGE_M = (-1.5, 3.5)  # above the floor; bounds often start at tag height
_WALL_TOLERANCE_M = 0.3  # a node within this distance of a room's outline is in that room


@dataclass
class _Storey:
    """A companion floor during conversion. `z` is its elevation in the resulting site."""

    name: str
    aliases: set[str]  # the names by which nodes refer to it
    min_z_m: float  # from the bounds in the file
    max_z_m: float
    rooms: list[tuple[str, list[tuple[float, float]]]]
    z: float = 0.0


def build_site(companion: CompanionConfig, notes: list[str]) -> Site:
    """Return the site that `companion` describes, appending warnings to `notes`."""
    if len(companion.floors) > MAX_FLOORS or len(companion.nodes) > MAX_ANCHORS:
        raise ValueError(f"over {MAX_FLOORS} floors or {MAX_ANCHORS:,} nodes; split the site")
    storeys = _build_storeys(companion, notes)
    floors = {storey.name: Floor(storey.z) for storey in storeys} if len(storeys) > 1 else {}
    site = Site("Home", floors=floors)
    _add_zones(site, storeys, notes)
    for node in companion.nodes:
        if reason := _add_anchor(site, storeys, node):
            notes.append(f"node {node.label}: left out, since {reason}")
    if not site.anchors:
        raise ValueError("no node is enabled, stationary and at a `point`; add them under `nodes`")
    if is_true(companion.map.flip_x) or not is_true(companion.map.flip_y):
        notes.append("map: the coordinates are kept, but the page draws x rightwards and y upwards")
    return site


def _build_storeys(companion: CompanionConfig, notes: list[str]) -> list[_Storey]:
    """Return at least one storey, sorted by ascending elevation."""
    storeys: list[_Storey] = []
    for floor in companion.floors:
        # A floor's name is also the name of its survey directory.
        label = " - ".join(filter(None, re.split(r" ?/ ?", floor.label))).lstrip(". ")
        name = _make_unique_name(label or "Floor", {storey.name for storey in storeys})
        if label != floor.label:
            notes.append(f"floor {floor.label}: named {name}, with no / and no leading dot")
        corners = [corner for corner in floor.bounds if len(corner) != 2]  # 2-D corners have no z
        heights = [parse_point(corner, 3, f"floor {name}, bounds")[2] for corner in corners] or [
            0.0
        ]
        aliases = {floor.id.lower(), floor.name.lower(), _to_snake_case(floor.name)} - {""}
        storeys.append(
            _Storey(name, aliases, min(heights), max(heights), _parse_room_polygons(floor, notes))
        )
    if any(storey.rooms for storey in storeys):
        room_aliases = {alias for storey in storeys if storey.rooms for alias in storey.aliases}
        required_aliases = {
            alias
            for node in companion.nodes
            if not node.floor_aliases & room_aliases
            for alias in node.floor_aliases
        }
        unused = [s for s in storeys if not (s.rooms or s.aliases & required_aliases)]
        notes += [f"floor {s.name}: left out, since it has no rooms" for s in unused]
        storeys = [storey for storey in storeys if storey not in unused]
    inner_storeys = [s for s in storeys if not any(_encloses_storey(s, other) for other in storeys)]
    for outer_storey in (storey for storey in storeys if storey not in inner_storeys):
        ground_storey = min(inner_storeys, key=lambda storey: abs(storey.min_z_m))
        ground_storey.rooms, ground_storey.aliases = (
            ground_storey.rooms + outer_storey.rooms,
            ground_storey.aliases | outer_storey.aliases,
        )
        notes.append(
            f"floor {outer_storey.name}: it encloses others, so its rooms are on "
            f"{ground_storey.name}"
        )
    inner_storeys.sort(key=lambda storey: storey.min_z_m)
    for storey, lower_storey in zip(inner_storeys, [None, *inner_storeys], strict=False):
        storey.z = storey.min_z_m
        if lower_storey and storey.z < lower_storey.z + 1:
            storey.z = lower_storey.z + DEFAULT_STOREY_HEIGHT_M
            notes.append(
                f"floor {storey.name}: as low as {lower_storey.name}, so put at {storey.z:g} m"
            )
    return inner_storeys or [_Storey("", set(), 0, 0, [])]


def _encloses_storey(outer: _Storey, other: _Storey) -> bool:
    """Return whether `outer` spans `other` vertically, as an `outside` floor spans a house."""
    is_tall = outer.max_z_m - outer.min_z_m > 2 * DEFAULT_STOREY_HEIGHT_M
    return is_tall and outer.min_z_m < other.min_z_m and other.max_z_m < outer.max_z_m


def _parse_room_polygons(
    floor: schema.Floor, notes: list[str]
) -> list[tuple[str, list[tuple[float, float]]]]:
    """Return the name and polygon of each room of `floor` that has a nonzero area."""
    rooms = []
    for room in floor.rooms:
        name = room.label or "Room"
        points = [parse_point(point, 2, f"room {name}") for point in room.points]
        ring = [(x, y) for (x, y), _ in groupby(points)]
        ring = ring[:-1] if ring[:1] == ring[-1:] else ring
        if len(ring) >= 3 and Zone(ring).area_m2:
            rooms.append((name, ring))
        else:
            notes.append(f"room {name}: left out, since its points enclose nothing")
    return rooms


def _add_zones(site: Site, storeys: list[_Storey], notes: list[str]) -> None:
    floor_counts = Counter(name for storey in storeys for name in dict(storey.rooms))
    for storey in storeys:
        for name, ring in storey.rooms:
            preferred_name = f"{name} ({storey.name})" if floor_counts[name] > 1 else name
            zone_name = _make_unique_name(
                preferred_name.title() if preferred_name in (AWAY, ELSEWHERE) else preferred_name,
                site.zones,
            )
            site.zones[zone_name] = Zone(ring, storey.name if site.floors else None)
            if zone_name != name:
                notes.append(f"room {name}: named {zone_name}, since its name is taken")


def _add_anchor(site: Site, storeys: list[_Storey], node: schema.Node) -> str | None:
    """Add `node` to `site` as an anchor and return None, or return the rejection reason."""
    id = node.id or _to_snake_case(node.name) or node.name
    used_keys = {
        normalize_anchor_id(label) for id, a in site.anchors.items() for label in (id, a.name or id)
    }
    for is_rejected, reason in (
        (not is_true(node.enabled), "it is not enabled"),
        (not is_true(node.stationary), "it is not stationary"),
        (not node.point, "it has no point"),
        (not 0 < len(normalize_anchor_id(id)) <= MAX_ID_CHARACTERS, "it has no usable id or name"),
        (normalize_anchor_id(id) in used_keys, f"another is called {id}"),
    ):
        if is_rejected:
            return reason
    point = [*node.point, "0"] if len(node.point) == 2 else node.point  # as the companion pads it
    x, y, z = parse_point(point, 3, f"node {node.label}")
    storey, height_m = _find_storey(node, z, storeys)
    floor = storey.name if site.floors else None
    name = (
        node.name
        if node.name not in ("", id) and normalize_anchor_id(node.name) not in used_keys
        else None
    )
    zone = _find_zone(site, x, y, floor)
    site.anchors[id] = Anchor(name, x, y, round(height_m, 3), floor, zone=zone)
    return None


def _find_storey(node: schema.Node, z: float, storeys: list[_Storey]) -> tuple[_Storey, float]:
    """Return the storey of `node`, and the node's height above it.

    `node.floors` lists the floors that the node covers, and `z` chooses among them. `z` is a height
    in the building, or else one above the node's own floor, as the companion's manual once said.
    """
    candidates = [storey for storey in storeys if storey.aliases & node.floor_aliases] or storeys
    storey = ([storey for storey in candidates if storey.z <= z] or candidates[:1])[-1]
    min_height_m, max_height_m = _NODE_HEIGHT_RANGE_M
    for base_m in (storey.z, storey.min_z_m, 0.0):  # `min_z_m` differs if z restarts on each floor
        if min_height_m <= z - base_m <= max_height_m:
            return storey, z - base_m
    return storey, z - storey.z


def _find_zone(site: Site, x: float, y: float, floor: str | None) -> str | None:
    if not (zones := {name: zone for name, zone in site.zones.items() if zone.floor == floor}):
        return None
    depths_m = ZoneBoundaries([*zones.values()]).compute_signed_distance_m(np.array([[x, y]]))[0]
    containing_zones = [name for name, depth_m in zip(zones, depths_m, strict=True) if depth_m > 0]
    if containing_zones:  # choose the smallest, as a garden may enclose the house
        return min(containing_zones, key=lambda name: zones[name].area_m2)
    return [*zones][depths_m.argmax()] if depths_m.max() > -_WALL_TOLERANCE_M else None


def _to_snake_case(name: str) -> str:
    return slugify_node_name(re.sub("(?<=[a-z])(?=[A-Z])", "_", name))


def _make_unique_name(name: str, used_names: Container[str]) -> str:
    candidates = (f"{name} {number}" for number in count(2))
    return (
        name
        if name not in used_names
        else next(candidate for candidate in candidates if candidate not in used_names)
    )
