"""The settings of a serial coordinator, and the decoder for its port."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

import firmware_protocol as wire
from blepos.core.ids import normalize_anchor_id
from blepos.receivers.diagnostic_session import DiagnosticSession
from blepos.receivers.health import RIG_TIMEOUT_S
from blepos.receivers.inputs import RIG_CODE, DecodedInput, LivenessSignal, ReceiverTraits, Record
from blepos.receivers.receiver import Decoder, DecoderContext, Receiver
from blepos.receivers.rig.decoder import RigStreamDecoder
from blepos.receivers.rig.diagnostics import RigDiagnosticSession


class _Decoder(Decoder):
    def __init__(self, context: DecoderContext) -> None:
        super().__init__(context)
        self._stream_decoder = RigStreamDecoder(context.dropped, context.site)

    def decode_record(self, record: Record) -> DecodedInput:
        messages = self._stream_decoder.decode_messages(record.data)
        reports = self._stream_decoder.extract_reports(messages, record.arrival)
        decoded = DecodedInput(
            record, list(self.context.identities.resolve_reports(reports)), messages
        )
        if len(messages) > len(reports):
            heartbeats = (message for message in messages if type(message) is wire.Heartbeat)
            decoded.liveness_signals = [
                LivenessSignal(normalize_anchor_id(heartbeat.sender), True)
                for heartbeat in heartbeats
            ]
        return decoded

    def get_clock_offsets_ms(self) -> dict[str, float]:
        return self._stream_decoder.get_clock_offsets_ms()


class SerialReceiver(Receiver):
    """One `[[serial]]` table: a coordinator of the ZigBee rig."""

    port: str
    filter: str | None = None  # a listed tag's name, or an address
    mode: Literal["remote", "self"] | None = None  # None leaves the anchors' mode unchanged
    sync_every_s: Annotated[float, Meta(ge=10, le=86_400)] = 120

    code: ClassVar[int] = RIG_CODE
    description: ClassVar[str] = "anchors of the ZigBee rig"
    # The rig can pause for 9 s. Frames have no checksum, so noise can produce spurious senders.
    traits: ClassVar[ReceiverTraits] = ReceiverTraits(
        listen_s=12, lease_s=RIG_TIMEOUT_S, min_signal_count=3
    )
    decoder_class: ClassVar[type[Decoder]] = _Decoder
    session_class: ClassVar[type[DiagnosticSession]] = RigDiagnosticSession
