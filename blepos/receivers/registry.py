"""The registry of receiver types."""

from typing import get_args, get_type_hints

from msgspec import Struct, field

from blepos.receivers.captured import CapturedInput
from blepos.receivers.espresense import Espresense
from blepos.receivers.forwarded import ForwardedInput
from blepos.receivers.home_assistant import HomeAssistantScanners
from blepos.receivers.motion import MotionSensors
from blepos.receivers.openmqttgateway import OpenMqttGateway
from blepos.receivers.readings import PlainReadings
from blepos.receivers.receiver import Receiver
from blepos.receivers.rig.receiver import SerialReceiver


class Receivers(Struct, kw_only=True):
    """Each field gives a receiver type its `blepos.toml` table, CLI flag and `doctor` checks."""

    serial: list[SerialReceiver] = field(default_factory=list)
    espresense: Espresense | None = None
    openmqttgateway: OpenMqttGateway | None = None
    readings: PlainReadings | None = None
    home_assistant_scanners: HomeAssistantScanners | None = None

    @property
    def mqtt_receivers(self) -> dict[str, Receiver]:
        """The enabled MQTT receivers, by table name."""
        return {name: table for name in MQTT_RECEIVER_TYPES if (table := getattr(self, name))}


_TYPES_BY_TABLE = {name: get_args(hint)[0] for name, hint in get_type_hints(Receivers).items()}

MQTT_RECEIVER_TYPES: dict[str, type[Receiver]] = {
    n: kind for n, kind in _TYPES_BY_TABLE.items() if kind != SerialReceiver
}
RECEIVER_TYPES_BY_CODE: dict[int, type[Receiver]] = {
    k.code: k for k in (*_TYPES_BY_TABLE.values(), ForwardedInput, CapturedInput, MotionSensors)
}
