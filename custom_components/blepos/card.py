"""Serves the dashboard card, and relays the site's layout to it over the websocket API.

The layout is requested on `<prefix>/scanners/layout_request` only while a card is displayed, and
arrives on `<prefix>/layout`. The card reads each occupant's zone from its Room entity.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import probatio
from homeassistant.components import frontend, websocket_api
from homeassistant.components.http import StaticPathConfig
from homeassistant.const import Platform
from homeassistant.core import Event, HomeAssistant, callback
from homeassistant.helpers import entity_registry
from homeassistant.loader import async_get_integration
from homeassistant.util.hass_dict import HassKey

from .const import DOMAIN
from .transport import Transport

CARD_URL = "/blepos/blepos-card.js"
MAX_LAYOUT_BYTES = 3_000_000  # Home Assistant's websocket proxies pass messages up to 4 MiB

_NUMBER = probatio.Any(int, float)
_POINTS = [probatio.All([_NUMBER], probatio.Length(min=2, max=2))]
_PLAN = {
    # A remote URL would make every dashboard contact its host.
    "image": probatio.Match(r"^data:image/webp;base64,"),
    "box": probatio.All([_NUMBER], probatio.Length(min=4, max=4)),
}
_ZONE = {"name": str, "polygon": probatio.Any(None, _POINTS)}
_LAYOUT_SCHEMA = probatio.Schema(
    {
        "floors": [
            {"name": probatio.Any(None, str), "plan": probatio.Any(None, _PLAN), "zones": [_ZONE]}
        ],
        "occupants": [{"name": str, "is_person": bool, "unique_id": str}],
    },
    required=True,
    extra=probatio.REMOVE_EXTRA,
)


class LayoutCache:
    """The layout of each topic prefix, and the cards that display one.

    It outlives the config entries, so a card keeps working when the integration is reloaded.
    """

    def __init__(self, hass: HomeAssistant) -> None:
        self.layouts: dict[str, dict[str, Any]] = {}  # by prefix
        self._hass = hass
        self._transports: dict[str, Transport] = {}  # by prefix
        self._listeners: set[Callable[[], None]] = set()
        hass.bus.async_listen(
            entity_registry.EVENT_ENTITY_REGISTRY_UPDATED, self._handle_registry_update
        )

    async def add_transport(self, transport: Transport) -> None:
        """Receive layouts through `transport` until its config entry is unloaded."""

        def handle_layout(layout: dict[str, Any]) -> None:
            self.layouts[transport.prefix] = layout
            self._notify_listeners()

        def remove_transport() -> None:
            del self._transports[transport.prefix]
            self.layouts.pop(transport.prefix, None)

        await transport.subscribe_json("layout", _LAYOUT_SCHEMA, handle_layout, MAX_LAYOUT_BYTES)
        self._transports[transport.prefix] = transport
        transport.entry.async_on_unload(remove_transport)

    def add_listener(self, listener: Callable[[], None]) -> Callable[[], None]:
        """Call `listener` whenever a layout may have changed; return a function that removes it."""
        self._listeners.add(listener)
        self.request_layouts()
        return lambda: self._listeners.discard(listener)

    def request_layouts(self) -> None:
        """Request the current layout from each service, if any card is displayed."""
        for transport in self._transports.values() if self._listeners else ():
            transport.publish_in_background("scanners/layout_request", {})

    def resolve_layout(self, prefix: str | None) -> dict[str, Any] | None:
        """Return the layout of `prefix` (by default, the first), with its occupants' entity ids."""
        if not (layout := self.layouts.get(prefix or next(iter(self._transports), ""))):
            return None
        get_entity_id = entity_registry.async_get(self._hass).async_get_entity_id
        occupants = [
            occupant | {"entity_id": get_entity_id(Platform.SENSOR, "mqtt", occupant["unique_id"])}
            for occupant in layout["occupants"]
        ]
        return layout | {"occupants": occupants}

    @callback
    def _handle_registry_update(self, _: Event[Any]) -> None:
        self._notify_listeners()

    def _notify_listeners(self) -> None:
        for listener in self._listeners:
            listener()


LAYOUT_CACHE = HassKey[LayoutCache](DOMAIN)


async def register_card(hass: HomeAssistant) -> None:
    """Create the layout cache, and make every dashboard load the card."""
    hass.data[LAYOUT_CACHE] = LayoutCache(hass)
    if frontend.DOMAIN in hass.config.components:
        path = Path(__file__).with_name("blepos-card.js")
        await hass.http.async_register_static_paths([StaticPathConfig(CARD_URL, str(path), False)])
        version = (await async_get_integration(hass, DOMAIN)).version
        frontend.add_extra_js_url(hass, f"{CARD_URL}?version={version}")
        websocket_api.async_register_command(hass, _subscribe_to_layout)


@websocket_api.decorators.websocket_command(
    {probatio.Required("type"): "blepos/subscribe_layout", probatio.Optional("prefix"): str}
)
@callback
def _subscribe_to_layout(
    hass: HomeAssistant,
    connection: websocket_api.connection.ActiveConnection,
    message: dict[str, Any],
) -> None:
    """Send the layout of `message["prefix"]` as an event, as soon as it is known or changes."""
    cache, sent_layout = hass.data[LAYOUT_CACHE], None

    def send_layout() -> None:
        nonlocal sent_layout
        if (layout := cache.resolve_layout(message.get("prefix"))) and layout != sent_layout:
            sent_layout = layout
            connection.send_event(message["id"], layout)

    connection.subscriptions[message["id"]] = cache.add_listener(send_layout)
    connection.send_result(message["id"])
    send_layout()
