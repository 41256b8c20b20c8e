"""Keeps each door on its wall or zone edge, when that is reshaped or removed."""

from collections.abc import Iterator, Sequence

lazy import shapely

from blepos.core.site import Point
from blepos.storage.edits.toml_editor import KeyPath, TomlEditor

_MAX_DOOR_OFFSET_M = 0.2  # from the line of its wall: half the thickness of a thick wall


def move_doors(site: TomlEditor, key_path: KeyPath, new_line: Sequence[Point] | None) -> None:
    """Update the doors on the wall or zone at `key_path`, before it gets the corners `new_line`.

    If `new_line` is None, the doors are removed, and otherwise they move to the nearest point on
    it. A door that is also on another wall stays, as does a zone's door that is on another zone.
    """
    if not (site.get("doors") and (item := site.get(*key_path))):
        return
    is_zone, floor = key_path[0] == "zones", item.get("floor")
    lines = dict(_iter_lines(site, floor, include_zones=is_zone))
    old_line, other_lines = lines.pop(key_path), shapely.GeometryCollection([*lines.values()])
    for index, door in reversed([*enumerate(site.get("doors"))]):
        point = shapely.Point(door["at"])
        is_on_line, is_shared = shapely.dwithin([old_line, other_lines], point, _MAX_DOOR_OFFSET_M)
        if door.get("floor") != floor or not is_on_line or is_shared:
            continue
        if new_line is None:
            site.remove_key(("doors", index))
        elif not (line := _build_line(new_line, is_zone)).dwithin(point, 0.01):
            x, y = line.interpolate(line.project(point)).coords[0]
            site.set_value(("doors", index, "at"), [round(x, 2), round(y, 2)])


def _iter_lines(
    site: TomlEditor, floor: str | None, include_zones: bool
) -> Iterator[tuple[KeyPath, shapely.LineString]]:
    for index, wall in enumerate(site.get("walls") or ()):
        if wall.get("floor") == floor:
            yield ("walls", index), _build_line(wall["line"], is_closed=False)
    for name, zone in (site.get("zones") or {}).items() if include_zones else ():
        if zone.get("floor") == floor:
            yield ("zones", name), _build_line(zone["polygon"], is_closed=True)


def _build_line(corners: Sequence[Point], is_closed: bool) -> shapely.LineString:
    return shapely.LineString([*corners, *corners[:is_closed]])
