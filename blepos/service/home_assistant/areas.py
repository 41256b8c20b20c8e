"""Synchronises Home Assistant's scanners into the site file, using each area as the zone."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import structlog

from blepos.core.ids import (
    find_equivalent_name,
    is_address,
    normalize_anchor_id,
    normalize_name,
    normalize_tag_id,
)
from blepos.core.records import AWAY, ELSEWHERE
from blepos.core.site import MAX_ANCHORS, MAX_FLOORS, MAX_ZONES
from blepos.receivers.home_assistant import Scanner, decode_scanner_list, get_scanner_topic
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.mqtt.session import MqttSession
from blepos.service.topics import Message
from blepos.storage.default_paths import SURVEY_NAME
from blepos.storage.edits.toml_editor import TomlEditor
from blepos.storage.files import write_atomically

# The last scanner list from Home Assistant. Only changes are copied, so that local edits persist.
SNAPSHOT_FILENAME = "scanners.json"

_FLOOR_HEIGHT_M = 3.0

log = structlog.get_logger()


class CopyScanners(NamedTuple):
    """A site edit that copies the changed fields of `scanners` into the anchors."""

    scanners: list[Scanner]
    previous_scanners: dict[str, Scanner]  # by scanner id
    may_add_floors: bool  # false if a model or survey exists, since floors would invalidate it

    def apply(self, site: TomlEditor) -> None:
        if self.may_add_floors and not any(map(site.get, ("floors", "anchors", "zones", "plan"))):
            levels = {normalize_name(s.floor): s.level for s in self.scanners if s.floor}
            for index, (floor, level) in enumerate(levels.items()):
                if 1 < len(levels) <= MAX_FLOORS:
                    z = _FLOOR_HEIGHT_M * (index if None in levels.values() else level or 0)
                    site.set_value(("floors", floor), {"z": z})
        for scanner in self.scanners:
            self._copy_scanner(scanner, site)

    def _copy_scanner(self, scanner: Scanner, site: TomlEditor) -> None:
        anchors, previous = site.get("anchors") or {}, self.previous_scanners.get(scanner.id)
        id = next(
            (id for id in anchors if normalize_anchor_id(id) == normalize_anchor_id(scanner.id)),
            scanner.id,
        )
        # Removed by the user, or full.
        if id not in anchors and (previous or len(anchors) >= MAX_ANCHORS):
            return
        changes: dict[str, Any] = {}
        if not previous or previous.name != scanner.name:
            other_anchors = {
                other_id: anchor for other_id, anchor in anchors.items() if other_id != id
            }
            changes["name"] = _choose_unique_name(scanner, other_anchors)
        if not previous or (previous.area, previous.floor) != (scanner.area, scanner.floor):
            changes["zone"] = _get_zone_for_area(scanner.area, site)
            if "x" not in anchors.get(id, {}):  # an anchor with coordinates keeps its floor
                changes["floor"] = find_equivalent_name(site.get("floors") or (), scanner.floor)
        if not previous:  # existing values in the site file take precedence
            changes = {
                key: value for key, value in changes.items() if key not in anchors.get(id, {})
            }
        site.set_value(("anchors", id), changes)


class ScannerSynchroniser(Component):
    """Calls `edit_site` whenever Home Assistant reports new or changed scanners."""

    component_name = "Home Assistant areas"

    def __init__(
        self,
        installation: Installation,
        mqtt: MqttSession,
        directory: Path,
        edit_site: Callable[[CopyScanners], Awaitable[object]],
    ) -> None:
        self._installation, self._directory, self._edit_site = installation, directory, edit_site
        self._scanners: list[Scanner] = []
        self._list_received = asyncio.Event()
        mqtt.subscribe(
            get_scanner_topic(installation.config.mqtt.prefix, "list"), self._handle_scanner_list
        )

    async def run(self) -> None:
        snapshot = await asyncio.to_thread(self._read_snapshot)
        while await self._list_received.wait():
            self._list_received.clear()
            if changed_scanners := [
                scanner for scanner in self._scanners if snapshot.get(scanner.id) != scanner
            ]:
                is_new_site = not (
                    self._installation.model or (self._directory / SURVEY_NAME).exists()
                )
                await self._edit_site(CopyScanners(changed_scanners, snapshot, is_new_site))
                snapshot |= {scanner.id: scanner for scanner in changed_scanners}
                await asyncio.to_thread(self._write_snapshot, snapshot)
                log.info(
                    "copied scanners into the site",
                    names=[scanner.name for scanner in changed_scanners],
                )

    def _handle_scanner_list(self, message: Message) -> None:
        with suppress(ValueError, RecursionError):
            self._scanners = [s for s in decode_scanner_list(message.payload).scanners if s.alive]
            self._list_received.set()

    def _read_snapshot(self) -> dict[str, Scanner]:
        """Return the saved scanner list. If it is missing or invalid, the site file takes
        precedence.
        """
        with suppress(FileNotFoundError, ValueError):
            data = (self._directory / SNAPSHOT_FILENAME).read_bytes()
            if self._installation.site:
                return msgspec.json.decode(data, type=dict[str, Scanner])
        return {}

    def _write_snapshot(self, snapshot: dict[str, Scanner]) -> None:
        with write_atomically(self._directory / SNAPSHOT_FILENAME) as file:
            file.write(msgspec.json.encode(snapshot))


def _choose_unique_name(scanner: Scanner, other_anchors: dict[str, Any]) -> str | None:
    """Return a name for `scanner` that none of `other_anchors` uses, or None."""
    labels = (
        label for id, anchor in other_anchors.items() for label in (id, anchor.get("name", id))
    )
    used_keys, name = set(map(normalize_anchor_id, labels)), normalize_name(scanner.name)
    if is_address(normalize_tag_id(name)):  # a scanner without a device is named by its address
        return None
    candidates = name, f"{name} {scanner.id[-5:]}"
    return next(
        (
            name
            for name in candidates
            if normalize_anchor_id(name) and normalize_anchor_id(name) not in used_keys
        ),
        None,
    )


def _get_zone_for_area(area: str | None, site: TomlEditor) -> str | None:
    """Return the zone name for `area`, or None if it would exceed `MAX_ZONES`.

    If `site` defines zone polygons, the name must be one of those.
    """
    anchor_zones = [
        anchor["zone"] for anchor in (site.get("anchors") or {}).values() if "zone" in anchor
    ]
    if len(set(anchor_zones)) >= MAX_ZONES:
        return find_equivalent_name(anchor_zones, area)
    if drawn_zones := site.get("zones"):
        return find_equivalent_name(drawn_zones, area)
    zone = find_equivalent_name(anchor_zones, area) or normalize_name(area or "")
    return (zone.title() if zone in (AWAY, ELSEWHERE) else zone) or None
