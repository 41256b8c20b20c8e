"""The edits of the inputs in `blepos.toml`: the broker, its receivers and serial ports."""

from typing import Annotated, Any
from urllib.parse import quote

from msgspec import Meta, Struct

from blepos.errors import InputError
from blepos.receivers.registry import MQTT_RECEIVER_TYPES
from blepos.storage.config import MqttConfig
from blepos.storage.default_paths import PASSWORD_NAME
from blepos.storage.edits.toml_editor import TomlEditor

BoundedText = Annotated[str, Meta(max_length=1000)]


class BrokerLogin(Struct):
    """A broker's address and credentials, as entered in the web UI."""

    address: BoundedText
    username: BoundedText | None = None
    password: BoundedText | None = None

    @property
    def url(self) -> str:
        if "@" in self.address:  # credentials in the URL would be saved in a readable file
            raise InputError("give the user name and the password in their own fields")
        return self.address if "://" in self.address else f"mqtt://{self.address}"

    def build_config(self) -> MqttConfig:
        """Return settings with the password in the URL, because it has no file yet."""
        if self.password and not self.username:
            raise InputError("give the user name that goes with the password")
        fields = self.username, self.password
        credentials = ":".join(quote(field or "", safe="") for field in fields)
        return MqttConfig(self.url.replace("://", f"://{credentials}@", 1))


class ReceiversEdit(Struct):
    """An edit that enables the receiver types in `kinds`, and optionally sets the broker."""

    kinds: Annotated[list[str], Meta(min_length=1)]
    login: BrokerLogin | None = None
    discovery: bool = False  # Home Assistant's MQTT discovery
    is_first: bool = False

    def apply(self, config: TomlEditor) -> None:
        if login := self.login:
            password_file = PASSWORD_NAME if login.username and login.password else None
            mqtt = {"url": login.url, "username": login.username, "password_file": password_file}
            config.set_value(("mqtt",), mqtt)
        if self.is_first:
            # An empty list of tags, so that neighbours are not tracked.
            config.set_value(("tags",), {})
        for name in MQTT_RECEIVER_TYPES:
            config.set_table_enabled(name, name in self.kinds)
        config.set_table_enabled("home_assistant", self.discovery)


class SerialPortEdit(Struct):
    """An edit that adds a coordinator, or sets the `port` of the one at `index`.

    A `port` of None removes it.
    """

    port: BoundedText | None
    index: Annotated[int, Meta(ge=0)] | None = None
    is_first: bool = False

    def apply(self, config: TomlEditor) -> None:
        if self.is_first:
            config.set_value(("tags",), {})
        if self.index is None:
            config.append_table("serial", {"port": self.port})
        elif config.get("serial", self.index) is None:
            raise InputError("that coordinator has been removed meanwhile")
        elif self.port:
            config.set_value(("serial", self.index, "port"), self.port)
        else:
            config.remove_key(("serial", self.index))


class MergeTablesEdit(Struct):
    """An edit that merges `tables` into the configuration, preserving existing tables.

    The `mqtt` table is the exception: it is always set.
    """

    tables: dict[str, Any]

    def apply(self, config: TomlEditor) -> None:
        listed_tags = config.get("tags") or {}
        for key, value in self.tables.items():
            if key == "tags":
                new_tags = {
                    n: t
                    for n, t in value.items()
                    if n not in listed_tags and t not in listed_tags.values()
                }
                config.set_value((key,), new_tags)
            elif key == "mqtt" or key not in config.data:
                config.set_value((key,), value)
