"""The stub proxy's config flow, which stores its input unchanged."""

from homeassistant.config_entries import ConfigFlow


class StubProxyConfigFlow(ConfigFlow, domain="stub_proxy"):
    async def async_step_user(self, user_input=None):
        if user_input is None:
            return self.async_show_form(step_id="user")
        return self.async_create_entry(title=user_input["name"], data=user_input)
