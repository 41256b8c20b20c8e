"""Raw input records and their decoded contents."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

import firmware_protocol as wire
from blepos.core.identity import hash_irks
from blepos.core.liveness import DEFAULT_AWAY_AFTER_S
from blepos.core.records import Input, MotionEvent, Report, Status

RIG_CODE = 0  # the `Receiver.code` of the only receiver type on serial ports


class Record(Struct, gc=False):
    """One read from a port, one MQTT message, or a change of a port's or broker's connection."""

    arrival: float  # Unix time
    kind: int  # a `Receiver.code`
    data: bytes = b""
    port: int = 0  # index of the serial port
    connected: bool | None = None  # set only on a connection change, and then `data` is empty

    @classmethod
    def from_message(cls, arrival: float, kind: int, topic: str, payload: bytes) -> Record:
        """Return the record of an MQTT message, with any IRKs removed."""
        return cls(arrival, kind, hash_irks(topic.encode() + b"\0" + payload))


class ReceiverTraits(NamedTuple):
    """Properties shared by all anchors of one receiver type."""

    listen_s: float  # duration of a diagnostic session; longer than the type's normal pauses
    away_after_s: float = DEFAULT_AWAY_AFTER_S  # a tag without reports for this long is away
    lease_s: float | None = None  # for types with heartbeats: an anchor is dead after this timeout
    min_signal_count: int = 1  # liveness signals required to confirm that an anchor exists
    has_status: bool = True  # if false, anchors may be active without having been detected
    status_confirms_anchor: bool = True  # false if other devices use the same status topic
    is_forwarded: bool = False  # another process tracks liveness and supplies the statuses


class LivenessSignal(NamedTuple):
    """An anchor's report of its own state: a status message or a heartbeat."""

    anchor: str
    online: bool | None  # None if its status was cleared, which retires it


class Battery(NamedTuple):
    """A tag's battery state, as it advertises it."""

    tag: str  # the tag id, as in its reports
    percent: float | None
    volts: float | None


class DecodedInput(Struct, gc=False):
    """The contents of one record. `InputDecoder` adds `statuses` and `traits` after decoding."""

    record: Record
    reports: list[Report]  # including those of unlisted devices
    messages: Sequence[wire.Message] = ()  # serial ports only; includes heartbeats and prompts
    liveness_signals: Sequence[LivenessSignal] = ()
    batteries: Sequence[Battery] = ()
    advertised_names: Sequence[tuple[str, str]] = ()  # tag id and advertised name
    anchor_reports: Sequence[Report] = ()  # between anchors: `tag` is the transmitter's key
    statuses: Sequence[Status] = ()
    traits: ReceiverTraits = ReceiverTraits(listen_s=0)
    motion: MotionEvent | None = None

    @property
    def inputs(self) -> Sequence[Input]:
        """The statuses and reports, in the order in which the pipeline takes them."""
        return [*self.statuses, *self.reports] if self.statuses else self.reports
