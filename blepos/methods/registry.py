"""The schema of each method that the service can run, by the name stored in its model files."""

from typing import Any

from blepos.methods.polak import schema as polak
from blepos.methods.radio_map import schema as radio_map
from blepos.methods.schema import ModelSchema
from blepos.methods.zones import schema as zones

METHODS: dict[str, ModelSchema[Any]] = {
    "forest": radio_map.SCHEMA,
    "polak-forest": polak.SCHEMA,
    "zones": zones.SCHEMA,
}
