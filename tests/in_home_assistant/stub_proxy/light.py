"""The stub proxy's on/off light."""

from homeassistant.components.light import ColorMode, LightEntity


async def async_setup_entry(hass, entry, add_entities):
    add_entities([StubLight(entry.data["address"])])


class StubLight(LightEntity):
    def __init__(self, address):
        self._attr_unique_id, self._attr_is_on = f"{address}_lamp", False
        self._attr_color_mode, self._attr_supported_color_modes = ColorMode.ONOFF, {ColorMode.ONOFF}
        self._attr_device_info = {"identifiers": {("stub_proxy", address)}}

    async def async_turn_on(self, **_):
        self._attr_is_on = True

    async def async_turn_off(self, **_):
        self._attr_is_on = False
