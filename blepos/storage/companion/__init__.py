"""Converts ESPresense-companion's `config.yaml` to a site and a configuration."""

from typing import Any, NamedTuple

from blepos.core.identity import redact_secrets
from blepos.core.ids import escape_control_characters
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.storage.companion.config import NO_BROKER_NOTE as NO_BROKER_NOTE
from blepos.storage.companion.config import build_config
from blepos.storage.companion.config import describe_tracked_devices as describe_tracked_devices
from blepos.storage.companion.schema import MAX_BYTES as MAX_BYTES
from blepos.storage.companion.schema import read_companion
from blepos.storage.companion.site import build_site
from blepos.storage.edits.site import format_site_toml
from blepos.storage.site import validate_site_limits


class ImportResult(NamedTuple):
    """The site, configuration and warnings produced by `convert_companion_config`."""

    site: Site
    config: dict[str, Any]  # the tables of `blepos.toml`
    password: str | None  # the broker password, to write to `mqtt.password_file`
    notes: list[str]  # settings that were skipped or altered

    @property
    def site_toml(self) -> str:
        """The text of `site.toml`."""
        return format_site_toml(self.site)


def convert_companion_config(data: bytes, name: str) -> ImportResult:
    """Convert the YAML document in `data`. `name` identifies the file in error messages."""
    notes: list[str] = []
    try:
        companion = read_companion(data, notes)
        site = build_site(companion, notes)
        for violation in validate_site_limits(site):
            raise ValueError(violation)
    except ValueError as error:
        raise InputError(
            f"{name}: {escape_control_characters(redact_secrets(str(error)))}"
        ) from None
    config = build_config(companion, notes)
    password = companion.mqtt.password if "password_file" in config.get("mqtt", ()) else None
    return ImportResult(
        site, config, password, [escape_control_characters(redact_secrets(note)) for note in notes]
    )
