"""Motion, occupancy and presence sensors. Their states label training data, not positions."""

from typing import ClassVar, Literal

import msgspec

from blepos.core.ids import normalize_name
from blepos.core.records import AWAY, ELSEWHERE, MotionEvent
from blepos.receivers.inputs import DecodedInput, ReceiverTraits, Record
from blepos.receivers.payloads import Id
from blepos.receivers.receiver import Decoder, Receiver

_MAX_ZONE_CHARACTERS = 100


class MotionMessage(msgspec.Struct):
    """The payload of the `motion` topic."""

    sensor: Id
    zone: Id
    state: Literal["on", "off", "ON", "OFF"]


_decode = msgspec.json.Decoder(MotionMessage).decode


class _Decoder(Decoder):
    def decode_record(self, record: Record) -> DecodedInput:
        message = _decode(record.data.partition(b"\0")[2])
        zone = normalize_name(" ".join(message.zone.split()))
        if not 0 < len(zone) <= _MAX_ZONE_CHARACTERS or zone.casefold() in (AWAY, ELSEWHERE):
            raise ValueError("the zone's name is blank, too long or reserved")
        is_on = message.state.lower() == "on"
        event = MotionEvent(record.arrival, normalize_name(message.sensor), zone, is_on)
        return DecodedInput(record, [], motion=event)


class MotionSensors(Receiver):
    """The record type of the messages on the `motion` topic. It has no configuration table."""

    code: ClassVar[int] = 0xFF02
    description: ClassVar[str] = "motion sensors"
    traits: ClassVar[ReceiverTraits] = ReceiverTraits(listen_s=0, has_status=False)
    decoder_class: ClassVar[type[Decoder]] = _Decoder
