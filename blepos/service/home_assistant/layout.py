"""Sends the dashboard card the site's floors, zones and plans, and the Room entities to show."""

import asyncio
import base64
from pathlib import Path

import msgspec
import structlog

from blepos.core.site import Plan, Site
from blepos.errors import InputError
from blepos.receivers.home_assistant import get_scanner_topic
from blepos.service.component import Component
from blepos.service.home_assistant.discovery import DeviceKind, Discovery
from blepos.service.installation import Installation
from blepos.service.mqtt.session import MqttSession
from blepos.service.topics import Message
lazy from blepos.storage.edits.plan_images import encode_thumbnail

MAX_PLAN_BYTES = 1_500_000  # of all floors' images, before Base64 encoding
MIN_INTERVAL_S = 1.0

log = structlog.get_logger()


class LayoutPublisher(Component):
    """Publishes `<prefix>/layout` on request, and after each reload once it has been requested.

    It is not retained, so a floor plan reaches the broker only if a card displays it.
    """

    component_name = "Home Assistant card"

    def __init__(self, installation: Installation, mqtt: MqttSession, discovery: Discovery) -> None:
        self._installation, self._mqtt, self._discovery = installation, mqtt, discovery
        self._prefix = installation.config.mqtt.prefix
        self._is_due, self._was_requested = asyncio.Event(), False
        self._payload: bytes | None = None  # cached until a reload
        mqtt.subscribe(get_scanner_topic(self._prefix, "layout_request"), self._handle_request)

    def handle_reload(self) -> None:
        self._payload = None
        if self._was_requested:
            self._is_due.set()

    async def run(self) -> None:
        while await self._is_due.wait():
            self._is_due.clear()
            config = self._installation.config
            payload = self._payload or await asyncio.to_thread(self._encode_layout)
            if config is self._installation.config:  # otherwise a reload has made it due again
                self._payload = payload
                self._mqtt.enqueue_messages([Message(f"{self._prefix}/layout", payload)])
            await asyncio.sleep(MIN_INTERVAL_S)

    def _handle_request(self, _: Message) -> None:
        self._was_requested = True
        self._is_due.set()

    def _encode_layout(self) -> bytes:
        """Return the JSON of the floors, top floor first, and of the people and unowned tags."""
        config, model = self._installation.config, self._installation.model
        site = self._installation.site or Site("")
        zones_by_floor: dict[str | None, list[object]] = {name: [] for name in site.floor_names}
        floor_by_zone = {name: zone.floor for name, zone in site.zones.items()}
        for name, floor in (dict(model.list_zones() if model else ()) | floor_by_zone).items():
            polygon = site.zones[name].polygon if name in site.zones else None
            zones_by_floor.setdefault(floor, []).append({"name": name, "polygon": polygon})
        plans = {name: site.floors[name].plan if name else site.plan for name in site.floor_names}
        max_bytes = MAX_PLAN_BYTES // max(sum(map(bool, plans.values())), 1)
        directory = Path(config.site or config.model or "").parent
        floors = [
            {
                "name": name,
                "zones": zones,
                "plan": plan and _encode_plan(plan, directory, max_bytes),
            }
            for name, zones in reversed(zones_by_floor.items())
            if (plan := plans.get(name)) or zones
        ]
        devices: list[tuple[DeviceKind, str]] = [("person", name) for name in config.people]
        devices += [("tag", name) for name in config.tags if not config.get_owner(name)]
        occupants = [
            {
                "name": name,
                "is_person": kind == "person",
                "unique_id": f"{self._discovery.build_device_id(kind, name)}_room",
            }
            for kind, name in devices
        ]
        return msgspec.json.encode({"floors": floors, "occupants": occupants})


def _encode_plan(plan: Plan, directory: Path, max_bytes: int) -> dict[str, object] | None:
    """Return the image of `plan` as a data URL, with its left, top, width and height in metres.

    Returns None if the image in `directory` cannot be read.
    """
    try:
        data, (width, height) = encode_thumbnail(directory / plan.image, max_bytes)
    except InputError as error:
        log.warning("the card cannot show a floor plan", cause=str(error))
        return None
    origin_x, origin_y = plan.origin_pixel
    return {
        "image": f"data:image/webp;base64,{base64.b64encode(data).decode()}",
        "box": [pixels * plan.metres_per_pixel for pixels in (-origin_x, origin_y, width, height)],
    }
