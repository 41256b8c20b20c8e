"""The config flow: a single step that asks for the MQTT topic prefix."""

from typing import Any

import probatio
from homeassistant.components import mqtt
from homeassistant.config_entries import ConfigFlow, ConfigFlowResult
from homeassistant.const import CONF_PREFIX

from .const import DOMAIN

_USER_SCHEMA = probatio.Schema({probatio.Required(CONF_PREFIX, default="blepos"): str})


class BleposConfigFlow(ConfigFlow, domain=DOMAIN):
    async def async_step_user(self, user_input: dict[str, Any] | None = None) -> ConfigFlowResult:
        if not await mqtt.async_wait_for_mqtt_client(self.hass):
            return self.async_abort(reason="no_mqtt")
        if user_input is None:
            return self.async_show_form(step_id="user", data_schema=_USER_SCHEMA)
        try:
            prefix = mqtt.valid_publish_topic(user_input[CONF_PREFIX].strip().strip("/"))
        except probatio.Invalid:
            errors = {CONF_PREFIX: "bad_prefix"}
            return self.async_show_form(step_id="user", data_schema=_USER_SCHEMA, errors=errors)
        await self.async_set_unique_id(prefix)
        self._abort_if_unique_id_configured()
        return self.async_create_entry(title=prefix, data={CONF_PREFIX: prefix})
