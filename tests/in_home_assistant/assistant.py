"""A real Home Assistant, driven by the checks: `assistant.py DIRECTORY BROKER_PORT [HTTP_PORT]`.

It runs under Home Assistant's own Python. Each input line is JSON with the name and arguments of a
`HomeAssistantDriver` method, and gets one line in reply. USB, discovery and local Bluetooth are
disabled, so it connects only to the broker. With HTTP_PORT, it serves the frontend on loopback.
"""

import asyncio
import json
import logging
import os
import re
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path
from types import MappingProxyType
from unittest.mock import AsyncMock, Mock, patch

from bleak.backends.device import BLEDevice
from bleak.backends.scanner import AdvertisementData
from habluetooth import get_manager
from homeassistant import auth, bootstrap, config_entries, const, core, loader, setup
from homeassistant.components import bluetooth
from homeassistant.components.http.config import HTTP_STORAGE_SCHEMA, HTTPConfigStore
from homeassistant.components.mqtt.config_flow import FlowHandler
from homeassistant.config import async_hass_config_yaml
from homeassistant.helpers import (
    area_registry,
    device_registry,
    entity_registry,
    floor_registry,
    recorder,
    storage,
)

DOMAINS = "homeassistant", "recorder", "mqtt", "bluetooth", "automation"
DASHBOARDS = {"test-card": {"mode": "yaml", "filename": "dashboard.yaml", "title": "Test"}}


class StubAdapter(bluetooth.BaseHaScanner):
    """Stores and reports packets as habluetooth's Bleak scanner does."""

    def __init__(self, source, adapter):
        super().__init__(source, adapter)
        self.scanning, self._records = True, {}

    @property
    def discovered_devices_and_advertisement_data(self):
        return self._records

    @property
    def discovered_addresses(self):
        return self._records

    def get_discovered_device_advertisement_data(self, address):
        return self._records.get(address)

    def receive_packet(self, address, rssi, apple_data):
        advertisement = AdvertisementData(None, {0x004C: apple_data}, {}, [], None, rssi, ())
        record = self._records[address] = BLEDevice(address, None, {}), advertisement
        packet = bluetooth.BluetoothServiceInfoBleak.from_device_and_advertisement_data(
            *record, self.source, bluetooth.MONOTONIC_TIME(), False
        )
        get_manager().scanner_adv_received(packet)


class HomeAssistantDriver:
    """The operations that the checks can call on `hass`."""

    def __init__(self, hass):
        self.hass, self.entries = hass, hass.config_entries
        self.devices, self.entities = (
            device_registry.async_get(hass),
            entity_registry.async_get(hass),
        )
        self.changes, self.notices, self.played = [], [], []
        self.notifications = []
        hass.services.async_register("notify", "mobile_app_sofa", self._record_notification)
        hass.bus.async_listen("state_changed", self._record_state_change)
        hass.bus.async_listen("notice", lambda event: self.notices.append(dict(event.data)))

    async def get_version(self):
        return const.__version__

    async def run_config_flow(self, domain, user_input):
        """Submit `user_input` to the config flow of `domain`; return errors, reason or type."""
        step = await self.entries.flow.async_init(domain, context={"source": "user"})
        if step["type"] == "form":
            step = await self.entries.flow.async_configure(step["flow_id"], user_input)
        await self.hass.async_block_till_done()
        return step.get("errors") or step.get("reason") or step["type"]

    async def set_entry_loaded(self, title, is_loaded):
        entry = self._find_entry(title)
        await (self.entries.async_setup if is_loaded else self.entries.async_unload)(entry.entry_id)

    async def update_device(self, title, area=None, floor=None, level=None, name=None):
        (device,) = device_registry.async_entries_for_config_entry(
            self.devices, self._find_entry(title).entry_id
        )
        if area:
            areas = area_registry.async_get(self.hass)
            id = areas.async_get_or_create(area).id
            self.devices.async_update_device(device.id, area_id=id)
            if floor:
                floors = floor_registry.async_get(self.hass)
                floor_entry = floors.async_get_floor_by_name(floor) or floors.async_create(
                    floor, level=level
                )
                areas.async_update(id, floor_id=floor_entry.floor_id)
        if name:
            self.devices.async_update_device(device.id, name_by_user=name)

    async def inject_packets(self, packets):
        """Inject `packets`, each a (proxy name, address, RSSI, advertisement in hex) tuple."""
        for proxy, address, rssi, data in packets:
            if scanner := getattr(self._find_entry(proxy), "runtime_data", None):
                now = time.monotonic()
                scanner._async_on_raw_advertisement(address, rssi, bytes.fromhex(data), {}, now)

    async def add_local_adapter(self, source):
        """Register a scanner that, like a local adapter, keeps records with no timestamps."""
        self.adapter = StubAdapter(source, "hci0")
        bluetooth.async_register_scanner(self.hass, self.adapter)

    async def inject_adapter_packet(self, address, rssi, apple_data):
        self.adapter.receive_packet(address, rssi, bytes.fromhex(apple_data))

    async def set_sensor_state(self, name, state, device_class="motion", area=None, device=None):
        """Set `binary_sensor.<name>`, which is in `area` or belongs to the proxy `device`."""
        entry = self.entities.async_get_or_create(
            "binary_sensor", "test", name, suggested_object_id=name
        )
        self.entities.async_update_entity(
            entry.entity_id,
            area_id=area and area_registry.async_get(self.hass).async_get_or_create(area).id,
            device_id=device and await self.get_device_id(device),
        )
        self.hass.states.async_set(entry.entity_id, state, {"device_class": device_class})

    async def set_entity_area(self, entity_id, area):
        area_id = area_registry.async_get(self.hass).async_get_or_create(area).id
        self.entities.async_update_entity(entity_id, area_id=area_id)

    async def get_device_id(self, title):
        entry_id = self._find_entry(title).entry_id
        return device_registry.async_entries_for_config_entry(self.devices, entry_id)[0].id

    async def set_up_component(self, domain, config):
        assert await setup.async_setup_component(self.hass, domain, {domain: config})
        await self.hass.async_block_till_done()

    async def set_up_platform(self, domain, config):
        """Add the YAML platform `config` to `domain`, which may already be set up."""
        assert await setup.async_setup_component(self.hass, domain, {})
        platform = config.pop("platform")
        await self.hass.data["entity_components"][domain].async_setup_platform(platform, config)

    async def get_state(self, entity_id):
        state = self.hass.states.get(entity_id)
        return state and state.state

    async def turn_off_lights(self):
        await self.hass.services.async_call("light", "turn_off", {"entity_id": "all"}, True)

    async def fire_event(self, event_type, **data):
        self.hass.bus.async_fire(event_type, data)

    async def get_diagnostics(self):
        integration = await loader.async_get_integration(self.hass, "blepos")
        platform = await integration.async_get_platform("diagnostics")
        entry = self._find_entry("blepos")
        return await platform.async_get_config_entry_diagnostics(self.hass, entry)

    async def create_access_token(self, url):
        """Return the access token of a new user, who is no administrator, for the client `url`."""
        await self.hass.auth.async_create_user("Owner")
        user = await self.hass.auth.async_create_user("User", group_ids=["system-users"])
        refresh_token = await self.hass.auth.async_create_refresh_token(user, url)
        return self.hass.auth.async_create_access_token(refresh_token)

    async def replay_packets(self, timed_packets):
        """Inject `timed_packets` in real time; return the start time and the CPU seconds used."""
        start_time, initial_cpu_s = time.monotonic(), time.process_time()
        for at_s, *packet in timed_packets:
            await asyncio.sleep(start_time + at_s - time.monotonic())
            self.played.append((time.monotonic(), *packet[:2]))
            await self.inject_packets([packet])
        return start_time, time.process_time() - initial_cpu_s

    async def get_states(self):
        """Return the state of each entity by `<device>.<key>`, the key that all methods use."""
        return {
            key: "disabled" if entity.disabled else state and state.state
            for key, entity in self._get_entities_by_key().items()
            for state in [self.hass.states.get(entity.entity_id)]
        }

    async def get_entity(self, key):
        state = self.hass.states.get(id := self._get_entities_by_key()[key].entity_id)
        return {"id": id, "attributes": state and dict(state.attributes)}

    async def enable_entity(self, key):
        self.entities.async_update_entity(
            self._get_entities_by_key()[key].entity_id, disabled_by=None
        )

    async def get_attribute(self, name):
        return getattr(self, name)

    async def count_state_rows(self):
        await recorder.get_instance(self.hass).async_block_till_done()
        with closing(sqlite3.connect(self.hass.config.path("home-assistant_v2.db"))) as database:
            return database.execute("select count(*) from states").fetchone()[0]

    async def load_automations(self, automations):
        path = Path(self.hass.config.path("configuration.yaml"))
        await asyncio.to_thread(path.write_text, json.dumps({"automation": automations}))
        await self.hass.services.async_call("automation", "reload", blocking=True)
        return [state.state for state in self.hass.states.async_all("automation")]

    def _find_entry(self, title):
        return next(e for e in self.entries.async_entries() if title in (e.title, e.unique_id))

    def _get_entities_by_key(self):
        return {
            f"{self.devices.async_get(e.device_id).name}.{_get_entity_key(e)}": e
            for e in self.entities.entities.values()
            if e.device_id
        }

    @core.callback
    def _record_notification(self, call):
        self.notifications.append(dict(call.data))

    @core.callback
    def _record_state_change(self, event):
        if state := event.data["new_state"]:
            self.changes.append((time.monotonic(), state.entity_id, state.state))


def _get_entity_key(entity):
    """Return the part of `entity`'s unique id that follows the address or hash."""
    return re.split(r"(?:[0-9a-f]{12}|:..)_", entity.unique_id)[-1]


async def start_home_assistant(directory, port, http_port=None):
    hass = core.HomeAssistant(directory)
    hass.config.skip_pip = True
    loader.async_setup(hass)
    hass.config_entries = config_entries.ConfigEntries(hass, {})
    await bootstrap.async_load_base_functionality(hass)
    recorder.async_initialize_recorder(hass)
    hass.config.components.update(["usb", "image_upload"])
    if http_port:
        await set_up_frontend(hass, http_port)
    else:
        hass.config.components.update(["http", "file_upload", "websocket_api"])
    driver = HomeAssistantDriver(hass)
    config = await async_hass_config_yaml(hass)
    config["recorder"] = {"commit_interval": 0}
    for domain in dict.fromkeys([*DOMAINS, *hass.config_entries.async_domains()]):
        assert await setup.async_setup_component(hass, domain, config), domain
    if not hass.config_entries.async_entries("mqtt"):
        await hass.config_entries.async_add(make_mqtt_entry(port))
    await hass.async_start()
    return driver


async def set_up_frontend(hass, port):
    """Serve the frontend on the loopback `port`, with onboarding complete."""
    hass.auth = await auth.auth_manager_from_config(hass, [], [])
    steps = ["user", "core_config", "analytics", "integration"]
    await storage.Store(hass, 4, "onboarding").async_save({"done": steps})
    http_config = HTTP_STORAGE_SCHEMA({"server_host": ["127.0.0.1"], "server_port": port})
    with (
        patch("homeassistant.components.http.async_load_config", return_value=http_config),
        # The fallback for a port in use would listen on every interface.
        patch.object(HTTPConfigStore, "async_get_fallback_config", side_effect=OSError),
        patch("homeassistant.components.http.async_get_source_ip", return_value="127.0.0.1"),
    ):
        config = {"lovelace": {"dashboards": DASHBOARDS}}
        assert await setup.async_setup_component(hass, "frontend", config)


def make_mqtt_entry(port):
    return config_entries.ConfigEntry(
        domain="mqtt",
        title="broker",
        data={"broker": "127.0.0.1", "port": port, "protocol": "5"},
        options={},
        source="user",
        unique_id=None,
        version=FlowHandler.VERSION,
        minor_version=FlowHandler.MINOR_VERSION,
        discovery_keys=MappingProxyType({}),
        subentries_data=None,
    )


async def main():
    try:
        driver = await start_home_assistant(sys.argv[1], *map(int, sys.argv[2:]))
        while line := await asyncio.to_thread(sys.stdin.readline):
            method, arguments, options = json.loads(line)
            result = await getattr(driver, method)(*arguments, **options)
            print(json.dumps(result, default=str), flush=True)
    except Exception:
        logging.exception("the check's call failed")
        os._exit(1)  # Home Assistant's threads would block a normal exit
    await driver.hass.async_stop()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s %(name)s %(message)s")
    no_adapters = Mock(refresh=AsyncMock(), adapters={}, history={}, default_adapter="hci0")
    with (
        patch("homeassistant.components.bluetooth.get_adapters", return_value=no_adapters),
        patch("homeassistant.components.usb.async_register_scan_request_callback"),
        patch("bleak_retry_connector.BleakSlotManager.async_setup"),
        patch("homeassistant.components.bluetooth.async_get_bluetooth", return_value=[]),
        # Describing the actions would import integrations whose requirements are not installed.
        patch(
            "homeassistant.components.websocket_api.commands.async_get_all_service_descriptions",
            return_value={},
        ),
        patch("habluetooth.manager.IS_LINUX", False),
    ):
        asyncio.run(main())
