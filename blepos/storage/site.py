"""Loading and validation of `site.toml`."""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import asdict, replace

from blepos.core.ids import normalize_anchor_id
from blepos.core.records import AWAY, ELSEWHERE
from blepos.core.site import MAX_ANCHORS, MAX_FLOORS, MAX_SITE_CORNERS, Anchor, Site
from blepos.storage.toml import read_toml, suggest_name
from firmware_protocol.messages import SELF_ADDRESSES


def read_site(path: Path) -> Site:
    """Read and validate the site at `path`, with anchor replacements applied."""
    return _apply_replacements(read_toml(path, Site, _validate_site))


def _apply_replacements(site: Site) -> Site:
    """Return `site` without its replaced anchors.

    A successor inherits every field that it does not set itself.
    """
    anchors_by_key = {normalize_anchor_id(id): anchor for id, anchor in site.anchors.items()}
    replaced_keys = {
        normalize_anchor_id(anchor.replaces)
        for anchor in anchors_by_key.values()
        if anchor.replaces
    }
    anchors, retired, defaults = {}, dict(site.retired), asdict(Anchor())
    for id, anchor in site.anchors.items():
        if normalize_anchor_id(id) not in replaced_keys:
            fields, predecessor_id = asdict(anchor), anchor.replaces
            while predecessor_id and retired.get(predecessor_id) != id:
                retired[predecessor_id], predecessor = (
                    id,
                    anchors_by_key.get(normalize_anchor_id(predecessor_id), Anchor()),
                )
                fields = asdict(predecessor) | {k: v for k, v in fields.items() if v != defaults[k]}
                predecessor_id = predecessor.replaces
            anchors[id] = Anchor(**fields)
    return replace(site, anchors=anchors, retired=retired)


def _validate_replacements(site: Site) -> Iterator[str]:
    """Yield an error message for each anchor replaced twice, and for each replacement cycle."""
    successors: dict[str, str] = {}
    for id, anchor in site.anchors.items():
        if (
            anchor.replaces
            and successors.setdefault(normalize_anchor_id(anchor.replaces), id) != id
        ):
            other_id = successors[normalize_anchor_id(anchor.replaces)]
            yield f"anchors.{id}.replaces: {other_id} replaces that one too; choose one of them"
    for id in site.anchors:
        chain = [normalize_anchor_id(id)]
        while chain[-1] in successors and chain[-1] not in chain[:-1]:
            chain.append(normalize_anchor_id(successors[chain[-1]]))
        if len(chain) > 1 and chain[-1] == chain[0]:
            yield f"anchors.{id}.replaces: it leads back to {id}; name the anchor that is gone"


def validate_site_limits(site: Site) -> Iterator[str]:
    """Yield an error message for each size limit that `site` exceeds."""
    polylines = [
        *(zone.polygon for zone in site.zones.values()),
        *(wall.line for wall in site.walls),
    ]
    for description, count, limit in (
        ("anchors", len(site.anchors), MAX_ANCHORS),
        ("floors", len(site.floors), MAX_FLOORS),
        ("corners of zones and walls", sum(map(len, polylines)), MAX_SITE_CORNERS),
    ):
        if count > limit:
            yield f"{description}: {count:,} is over the limit of {limit:,}; split the site"


def _validate_site(site: Site) -> Iterator[str]:
    """Yield a message for each semantic error in `site`, prefixed with its key."""
    yield from validate_site_limits(site)
    if len(site.anchors) <= MAX_ANCHORS:
        yield from _validate_replacements(site)
    site, owners = _apply_replacements(site), dict[str, str]()
    for id, anchor in site.anchors.items():
        if (anchor.x is None) != (anchor.y is None):
            yield f"anchors.{id}.{'xy'[anchor.y is None]}: missing; give both x and y, or neither"
        for label in (id, anchor.name or id):
            if (owner := owners.setdefault(normalize_anchor_id(label), id)) != id:
                yield f"anchors.{id}: {label!r} already means the anchor {owner}; change one"
                break
        if anchor.zone in (AWAY, ELSEWHERE) or (
            anchor.zone is not None and not anchor.zone.strip()
        ):
            yield f"anchors.{id}.zone: {anchor.zone!r} cannot be a room's name; choose another"
        if anchor.number is not None:
            owner = owners.setdefault(f"{SELF_ADDRESSES[anchor.number]:x}", id)
            if owner != id:
                yield f"anchors.{id}.number: {anchor.number} already means {owner}; change one"
    for name in site.zones:
        if name in (AWAY, ELSEWHERE):
            yield f"zones.{name}: blepos gives this word another meaning; choose another name"
    floors_by_key = (
        {f"anchors.{id}": a.floor for id, a in site.anchors.items() if a.floor or a.x is not None}
        | {f"zones.{name}": zone.floor for name, zone in site.zones.items()}
        | {f"walls[{number}]": wall.floor for number, wall in enumerate(site.walls, start=1)}
        | {f"doors[{number}]": door.floor for number, door in enumerate(site.doors, start=1)}
    )
    for key, floor in floors_by_key.items():
        if floor is None and site.floors:
            yield f"{key}.floor: missing; use one of: {', '.join(site.floors)}"
        elif floor is not None and floor not in site.floors:
            yield f"{key}.floor: there is no [floors.{floor}]; {suggest_name(floor, site.floors)}"
