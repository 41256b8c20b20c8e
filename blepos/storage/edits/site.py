"""The edits that the web UI can apply to `site.toml`. `read_site` validates the result."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType
lazy import shapely
lazy import tomlkit

from blepos.core.ids import normalize_anchor_id
from blepos.core.site import MAX_FLOORS, Door, Metres, Point, Site, Wall, Zone
from blepos.errors import InputError
from blepos.storage.edits.doors import move_doors
from blepos.storage.edits.names import resolve_entry, validate_name
from blepos.storage.edits.toml_editor import KeyPath, TomlEditor
from blepos.storage.survey.relabel import FloorTransform, LabelTransform, RenameFloor, RenameZone

MAX_CORNERS = 200
MAX_ZONE_OUTLINES = 1000

_MAX_ANCHOR_OFFSET_M = 0.3  # an anchor on a wall may be drawn just outside its zone


class _Edit(Struct, tag_field="edit", forbid_unknown_fields=True):
    """Base class of site edits. A field that is `UNSET` is left unchanged.

    `apply` returns the transform that keeps the survey's labels consistent with the site, if one is
    needed.
    """

    def get_set_fields(self, *names: str) -> dict[str, Any]:
        """Return those of the fields `names` that are not `UNSET`, with tuples converted to
        lists.
        """
        values = {name: getattr(self, name) for name in names}
        return {
            name: _convert_tuples_to_lists(value)
            for name, value in values.items()
            if value is not UNSET
        }


class RenameSite(_Edit, tag="name"):
    """Sets the site's name."""

    name: str

    def apply(self, site: TomlEditor) -> None:
        site.set_value(("name",), validate_name(self.name))


class PutAnchor(_Edit, tag="anchor"):
    """Adds or updates the anchor `id`. If it moves and `zone` is not given, its zone follows."""

    id: str
    name: str | UnsetType | None = UNSET
    x: Metres | UnsetType | None = UNSET
    y: Metres | UnsetType | None = UNSET
    z: Metres | UnsetType | None = UNSET
    floor: str | UnsetType | None = UNSET
    zone: str | UnsetType | None = UNSET

    def apply(self, site: TomlEditor) -> None:
        values = self.get_set_fields("name", "x", "y", "z", "floor", "zone")
        values |= {key: validate_name(values[key]) for key in ("name", "zone") if values.get(key)}
        previous = dict(site.get(*(key_path := _get_anchor_path(site, self.id))) or {})
        site.set_value(key_path, values)
        anchor = site.get(*key_path)
        has_moved = any(previous.get(key) != anchor.get(key) for key in ("x", "y", "floor"))
        if has_moved and self.zone is UNSET and {"x", "y", "zone"} <= anchor.keys():
            site.set_value((*key_path, "zone"), _find_anchor_zone(site, anchor, previous))


class PutAnchorZones(_Edit, tag="rooms"):
    """Sets the zone of each anchor. `zones` is keyed by anchor id."""

    zones: dict[str, str | None]

    def apply(self, site: TomlEditor) -> None:
        for id, zone in self.zones.items():
            if zone or site.get(*_get_anchor_path(site, id)):
                PutAnchor(id, zone=zone).apply(site)


class ReplaceAnchor(_Edit, tag="replace_anchor"):
    """Replaces the anchor `id` with the new anchor `by`, which inherits its settings."""

    id: str
    by: str

    def apply(self, site: TomlEditor) -> None:
        old_path, new_path = _get_anchor_path(site, self.id), _get_anchor_path(site, self.by)
        if site.get(*new_path) is not None:
            raise InputError(f"{self.by} is in the site already; remove it first")
        predecessor_id = site.get(*old_path, "replaces")
        if site.get(*old_path) is not None:
            site.move_key(old_path, new_path)
        if predecessor_id and normalize_anchor_id(predecessor_id) != normalize_anchor_id(self.by):
            # The survey may use the predecessor's id.
            site.set_value(old_path, {"replaces": predecessor_id})
        site.set_value(new_path, {"replaces": old_path[1]})


class RemoveAnchor(_Edit, tag="remove_anchor"):
    id: str

    def apply(self, site: TomlEditor) -> None:
        site.remove_key(_get_anchor_path(site, self.id))


class PutZone(_Edit, tag="zone"):
    """Adds a zone, or updates the zone named `was`."""

    name: str
    polygon: Annotated[list[Point], Meta(min_length=3, max_length=MAX_CORNERS)] | UnsetType = UNSET
    floor: str | UnsetType | None = UNSET
    was: str | None = None

    def apply(self, site: TomlEditor) -> LabelTransform | None:
        if self.polygon is not UNSET and not shapely.LinearRing(self.polygon).is_simple:
            raise InputError("the room's edges would cross; move that corner elsewhere")
        name = validate_name(self.name)
        key_path = resolve_entry(site, "zones", name, self.was)
        if self.polygon is not UNSET:
            move_doors(site, key_path, self.polygon)
        site.set_value(key_path, self.get_set_fields("polygon", "floor"))
        if len(site.get("zones")) > MAX_ZONE_OUTLINES:
            raise InputError(f"over the limit of {MAX_ZONE_OUTLINES} rooms; join some")
        if self.was is None or self.was == name:
            return None
        return relabel_site(site, RenameZone(self.was, name))


class RemoveZone(_Edit, tag="remove_zone"):
    name: str

    def apply(self, site: TomlEditor) -> None:
        move_doors(site, ("zones", self.name), None)
        site.remove_key(("zones", self.name))


class PutWall(_Edit, tag="wall"):
    """Updates the wall that the user saw as `was`, or adds a wall if `was` is None."""

    line: Annotated[list[Point], Meta(min_length=2, max_length=MAX_CORNERS)] | UnsetType = UNSET
    loss_db: float | UnsetType = UNSET
    floor: str | UnsetType | None = UNSET
    was: Wall | None = None

    def apply(self, site: TomlEditor) -> None:
        values = self.get_set_fields("line", "loss_db", "floor")
        if not self.was:
            return site.append_table("walls", values)
        key_path = _find_table(site, self.was)
        if self.line is not UNSET:
            move_doors(site, key_path, self.line)
        return site.set_value(key_path, values)


class PutDoor(_Edit, tag="door"):
    """Updates the door that the user saw as `was`, or adds a door if `was` is None."""

    at: Point | UnsetType = UNSET
    width_m: float | UnsetType = UNSET
    floor: str | UnsetType | None = UNSET
    was: Door | None = None

    def apply(self, site: TomlEditor) -> None:
        values = self.get_set_fields("at", "width_m", "floor")
        if self.was:
            site.set_value(_find_table(site, self.was), values)
        else:
            site.append_table("doors", values)


class RemoveWall(_Edit, tag="remove_wall"):
    """Removes the wall that the user saw as `was`, with its doors."""

    was: Wall

    def apply(self, site: TomlEditor) -> None:
        move_doors(site, key_path := _find_table(site, self.was), None)
        site.remove_key(key_path)


class RemoveDoor(_Edit, tag="remove_door"):
    was: Door

    def apply(self, site: TomlEditor) -> None:
        site.remove_key(_find_table(site, self.was))


class PutFloor(_Edit, tag="floor"):
    """Adds a floor, or updates the floor named `was`.

    A single-floor site has no floor name, so adding a second floor names the existing one `first`.
    """

    name: str
    z: Metres | UnsetType = UNSET
    was: str | None = None
    first: str = ""

    def apply(self, site: TomlEditor) -> LabelTransform | None:
        name = self.name if self.name == self.was else _validate_floor_name(self.name)
        floor_rename = None
        if not site.get("floors"):
            floor_rename = RenameFloor(None, first_floor_name := _validate_floor_name(self.first))
            if site.get("plan") is not None:
                site.move_key(("plan",), ("floors", first_floor_name, "plan"))
            site.set_value(("floors", first_floor_name), {"z": 0.0})
        elif self.was is not None and self.was != name:
            floor_rename = RenameFloor(self.was, name)
        if any(f["z"] == self.z for n, f in site.get("floors").items() if n != self.was):
            raise InputError(f"there is a floor at {self.z:g} m already; give another height")
        site.set_value(resolve_entry(site, "floors", name, self.was), self.get_set_fields("z"))
        if len(site.get("floors")) > MAX_FLOORS:
            raise InputError(f"over the limit of {MAX_FLOORS} floors; split the site")
        return relabel_site(site, floor_rename) if floor_rename else None


class RemoveFloor(_Edit, tag="remove_floor"):
    """Removes an empty floor. Its anchors that have no coordinates remain, on no floor."""

    name: str

    def apply(self, site: TomlEditor) -> None:
        for key_path, item in _list_floor_items(site, self.name):
            if key_path[0] != "anchors" or "x" in item:
                raise InputError(f"{self.name!r} has {key_path[0]}; remove those first")
            site.remove_key((*key_path, "floor"))
        site.remove_key(("floors", self.name))


class PutPlan(_Edit, tag="plan"):
    """Sets a floor's plan image. `corner` is the site position of its top left corner."""

    image: str
    metres_per_pixel: Annotated[float, Meta(ge=1e-5, le=1e5)]
    corner: Point
    floor: str | None = None

    def apply(self, site: TomlEditor) -> None:
        (x, y), scale = self.corner, _round_significant_digits(self.metres_per_pixel)
        origin = [round(-x / scale, 1) or 0.0, round(y / scale, 1)]
        plan = {"image": self.image, "metres_per_pixel": scale, "origin_pixel": origin}
        site.set_value(_get_plan_path(site, self.floor), plan)


class TransformPlan(_Edit, tag="fit_plan", rename={"scale_factor": "stretch"}):
    """Scales a plan by `scale_factor`, and moves `origin` to (0, 0).

    If `carry` is true, the anchors, zones, walls and doors on the floor are transformed too.
    """

    floor: str | None = None
    scale_factor: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0
    origin: Point = (0, 0)
    carry: bool = True

    def apply(self, site: TomlEditor) -> LabelTransform | None:
        if not (plan := site.get(*(key_path := _get_plan_path(site, self.floor)))):
            raise InputError("this floor has no plan; upload one first")
        (origin_column, origin_row), scale = (
            plan.get("origin_pixel", (0, 0)),
            plan["metres_per_pixel"],
        )
        origin = [
            round(origin_column + self.origin[0] / scale, 2),
            round(origin_row - self.origin[1] / scale, 2),
        ]
        site.set_value(
            key_path,
            {
                "metres_per_pixel": _round_significant_digits(scale * self.scale_factor),
                "origin_pixel": origin,
            },
        )
        transform = FloorTransform(self.floor, self.origin, self.scale_factor)
        return relabel_site(site, transform) if self.carry else None


class RemovePlan(_Edit, tag="remove_plan"):
    floor: str | None = None

    def apply(self, site: TomlEditor) -> None:
        site.remove_key(_get_plan_path(site, self.floor))


SiteEdit = (
    RenameSite
    | (PutAnchor | PutAnchorZones | ReplaceAnchor | RemoveAnchor)
    | (PutZone | RemoveZone | PutWall | RemoveWall | PutDoor | RemoveDoor)
    | (PutFloor | RemoveFloor | PutPlan | TransformPlan | RemovePlan)
)


def relabel_site(site: TomlEditor, transform: LabelTransform) -> LabelTransform:
    """Apply `transform` to the anchors, zones, walls and doors of `site`, and return it."""
    if isinstance(transform, RenameZone):
        for id, anchor in list((site.get("anchors") or {}).items()):
            if anchor.get("zone", "").casefold() == transform.old.casefold():
                site.set_value(("anchors", id, "zone"), transform.new)
    elif isinstance(transform, RenameFloor):
        for key_path, _ in _list_floor_items(site, transform.old):
            site.set_value((*key_path, "floor"), transform.new)
    else:
        for key_path, item in _list_floor_items(site, transform.floor):
            if "x" in item:
                x, y = transform.transform_point(item["x"], item["y"])
                site.set_value(key_path, {"x": x, "y": y})
            if "at" in item:
                site.set_value((*key_path, "at"), [*transform.transform_point(*item["at"])])
            for key in {"polygon", "line"} & set(item):
                corners = [[*transform.transform_point(*point)] for point in item[key]]
                site.set_value((*key_path, key), corners)
    return transform


def format_site_toml(site: Site) -> str:
    """Return `site` as TOML text, for a site that has no file yet."""
    return tomlkit.dumps(_remove_empty_values(msgspec.to_builtins(site)))


def _remove_empty_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: _remove_empty_values(v) for k, v in value.items() if v not in (None, {}, [])}
    return [*map(_remove_empty_values, value)] if isinstance(value, list | tuple) else value


def _convert_tuples_to_lists(value: Any) -> Any:
    return [*map(_convert_tuples_to_lists, value)] if isinstance(value, list | tuple) else value


def _get_anchor_path(site: TomlEditor, id: str) -> KeyPath:
    """Return the key path of the anchor `id`, using the file's spelling of that id."""
    key, ids = normalize_anchor_id(id := validate_name(id)), site.get("anchors") or ()
    return "anchors", next(
        (stored_id for stored_id in ids if normalize_anchor_id(stored_id) == key), id
    )


def _get_plan_path(site: TomlEditor, floor: str | None) -> KeyPath:
    if floor not in (site.get("floors") or [None]):
        raise InputError(f"there is no floor {floor!r}; look again")
    return ("plan",) if floor is None else ("floors", floor, "plan")


def _validate_floor_name(name: str) -> str:
    if "/" in (name := validate_name(name)) or name.startswith("."):
        raise InputError("a floor's name is a survey's folder too; leave out / and a leading dot")
    return name


def _find_table(site: TomlEditor, item: Wall | Door) -> KeyPath:
    """Return the key path of the wall or door that has the position of `item`.

    An index cannot identify it, since a removal in another browser shifts the indices.
    """
    key, field = ("walls", "line") if isinstance(item, Wall) else ("doors", "at")
    position = _convert_tuples_to_lists(getattr(item, field)), item.floor
    tables = {
        index: msgspec.convert(table, type(item))
        for index, table in enumerate(site.get(key) or ())
        if (table.get(field), table.get("floor")) == position
    }
    if not tables:
        raise InputError(f"that {key[:-1]} has been moved or removed meanwhile; look again")
    return key, min(tables, key=lambda index: tables[index] != item)


def _iter_site_items(site: TomlEditor) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    for group in ("anchors", "zones"):
        yield from (((group, name), item) for name, item in (site.get(group) or {}).items())
    for group in ("walls", "doors"):
        yield from (((group, index), item) for index, item in enumerate(site.get(group) or ()))


def _list_floor_items(site: TomlEditor, floor: str | None) -> list[tuple[KeyPath, dict[str, Any]]]:
    return [
        (key_path, item) for key_path, item in _iter_site_items(site) if item.get("floor") == floor
    ]


def _find_anchor_zone(
    site: TomlEditor, anchor: dict[str, Any], previous: dict[str, Any]
) -> str | None:
    """Return the zone of `anchor`, which has moved and had the fields `previous`.

    That is the smallest outline that contains it. Outside every outline, it keeps its zone unless
    it has left that zone's outline or floor.
    """
    zones = {
        name: Zone(zone["polygon"], zone.get("floor"))
        for name, zone in (site.get("zones") or {}).items()
    }
    xy, floor = np.array([[anchor["x"], anchor["y"]]], float), anchor.get("floor")
    depths_m = {
        name: zone.compute_signed_distance_m(xy)[0]
        for name, zone in zones.items()
        if zone.floor == floor
    }
    outline = next((name for name in zones if name.casefold() == anchor["zone"].casefold()), None)
    containing = [name for name, depth_m in depths_m.items() if depth_m > 0]
    if outline in containing:
        return str(anchor["zone"])
    if containing:
        return str(min(containing, key=lambda name: zones[name].area_m2))
    if outline:
        has_left = depths_m.get(outline, -np.inf) < -_MAX_ANCHOR_OFFSET_M
    else:
        has_left = previous.get("floor", floor) != floor
    return None if has_left else str(anchor["zone"])


def _round_significant_digits(number: float) -> float:
    return float(f"{number:.6g}")
