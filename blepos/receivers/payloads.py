"""Decoding shared by MQTT receivers. None sends a timestamp, so the arrival time is used."""

import json
import re
from abc import abstractmethod
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from blepos.core.ids import MAX_ID_CHARACTERS, normalize_name
from blepos.receivers.inputs import Battery, DecodedInput, LivenessSignal, Record
from blepos.receivers.receiver import Decoder

MAX_RSSI_DBM = 200

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_CHARACTERS)]
Rssi = Annotated[float, Meta(ge=-MAX_RSSI_DBM, le=MAX_RSSI_DBM)]
Percent = Annotated[float, Meta(ge=0, le=100)]
Volts = Annotated[float, Meta(ge=0, le=100)]

_MAX_NAME_CHARACTERS = 60
# A JSON string, which is kept, or a non-finite number as C and Arduino print it.
_STRING_OR_NON_FINITE = re.compile(
    r'("(?:[^"\\]|\\.)*+"?)|[-+]?\b(?:nan|inf(?:inity)?|ovf)\b', re.IGNORECASE | re.DOTALL
)
_ONLINE_BY_PAYLOAD = {b"online": True, b"offline": False, b"": None}


class MessageDecoder(Decoder):
    """Base class that decodes `…/<anchor>/status`: `online`, `offline`, or empty to clear it."""

    status_segment = "status"

    def decode_record(self, record: Record) -> DecodedInput:
        topic, _, payload = record.data.partition(b"\0")
        segments = _split_topic(topic)
        if segments[-1] == self.status_segment and payload in _ONLINE_BY_PAYLOAD:
            signal = LivenessSignal(
                self.context.resolve_anchor(segments[-2]), _ONLINE_BY_PAYLOAD[payload]
            )
            # The broker retains a replaced anchor's `offline` message indefinitely.
            return DecodedInput(
                record,
                [],
                liveness_signals=[] if signal.anchor in self.context.retired else [signal],
            )
        return self.decode_message(record, segments, payload)

    @abstractmethod
    def decode_message(self, record: Record, segments: list[str], payload: bytes) -> DecodedInput:
        """Decode a non-status message with topic `segments`. Raises as `decode_record` does."""


class LenientJsonDecoder[T: Struct]:
    """Decodes JSON into `struct_type`, dropping invalid fields other than `required_field`."""

    def __init__(self, struct_type: type[T], required_field: str = "rssi") -> None:
        self._struct_type, self._required_field = struct_type, required_field
        self._decode = msgspec.json.Decoder(struct_type).decode
        self._field_types = {f.encode_name: f.type for f in msgspec.structs.fields(struct_type)}

    def decode(self, payload: bytes) -> T:
        try:
            return self._decode(payload)
        except ValueError:
            return self.convert_fields(parse_lenient_json(payload))

    def convert_fields(self, fields: Any) -> T:
        """Return the struct for the valid entries of `fields`. Raises ValueError on failure."""
        if not isinstance(fields, dict):
            raise ValueError("not an object")
        valid_fields = {n: fields[n] for n in fields.keys() & {self._required_field}}
        for name in fields.keys() & self._field_types.keys():
            with suppress(ValueError):
                valid_fields[name] = msgspec.convert(
                    fields[name], self._field_types[name], strict=False
                )
        return msgspec.convert(valid_fields, self._struct_type)


def parse_lenient_json(payload: bytes) -> Any:
    """Parse `payload`, accepting the `nan`, `inf` and raw name bytes that receivers write."""
    text = payload.decode(errors="replace")
    return json.loads(
        _STRING_OR_NON_FINITE.sub(lambda match: match[1] or "NaN", text), strict=False
    )


def make_batteries(tag: str, percent: float | None, volts: float | None) -> tuple[Battery, ...]:
    """Return the battery state of `tag`, if any. A `volts` of 0 means unknown."""
    return (Battery(tag, percent, volts or None),) if volts or percent is not None else ()


def make_advertised_names(tag: str, name: str | None) -> tuple[tuple[str, str], ...]:
    """Return `tag` paired with its sanitised `name`, or nothing if `name` is empty."""
    return ((tag, normalize_name(name[:_MAX_NAME_CHARACTERS])),) if name else ()


@lru_cache(maxsize=4096)
def _split_topic(topic: bytes) -> list[str]:
    segments = topic.decode().split("/")
    if max(map(len, segments)) > MAX_ID_CHARACTERS:
        raise ValueError("a topic segment is too long for an id")
    return segments
