"""Decodes records of any receiver type into reports and statuses, live or from a capture."""

from collections import Counter
from collections.abc import Iterable

from blepos.core.identity import IdentityResolver
from blepos.core.site import Site
from blepos.receivers.inputs import DecodedInput, ReceiverTraits, Record
from blepos.receivers.liveness import LivenessTracker
from blepos.receivers.receiver import Decoder, DecoderContext, UnrelatedMessageError
from blepos.receivers.registry import RECEIVER_TYPES_BY_CODE


class InputDecoder:
    """Dispatches each record to the decoder of its port or receiver type.

    `anchors` are the model's anchor keys, so that a node name can match an anchor that `site`
    lacks.
    """

    def __init__(
        self,
        site: Site | None,
        identities: IdentityResolver,
        dropped: Counter[str],
        anchors: Iterable[str] = (),
    ) -> None:
        self._context = DecoderContext(site, identities, dropped, anchors)
        self.apply_configuration = self._context.apply_configuration
        # Keyed by receiver code or port index.
        self._inputs: dict[int, tuple[Decoder, ReceiverTraits, LivenessTracker]] = {}
        # A worker receives its own anchors again through the broker, so forwarded statuses have a
        # separate tracker.
        self._liveness_trackers = {False: LivenessTracker(), True: LivenessTracker()}

    def decode_record(self, record: Record) -> DecodedInput:
        """Decode `record`. An unrelated or malformed message is counted and gives no reports."""
        decoder, traits, liveness_tracker = self._inputs.get(
            record.kind or record.port
        ) or self._add_input(record)
        try:
            decoded = (
                decoder.decode_record(record)
                if record.connected is None
                else DecodedInput(record, [])
            )
        except UnrelatedMessageError as reason:
            self._context.dropped[str(reason) or "foreign_message"] += 1
            decoded = DecodedInput(record, [])
        except ValueError, IndexError, RecursionError:
            self._context.dropped["malformed_message"] += 1
            decoded = DecodedInput(record, [])
        decoded.traits = traits
        decoded.statuses = liveness_tracker.derive_statuses(decoded)
        return decoded

    def get_clock_offsets_ms(self) -> dict[str, float]:
        """Return each anchor's clock offset, from all decoders."""
        decoders = (decoder for decoder, _, _ in self._inputs.values())
        return {
            key: offset_ms
            for source in decoders
            for key, offset_ms in source.get_clock_offsets_ms().items()
        }

    def _add_input(self, record: Record) -> tuple[Decoder, ReceiverTraits, LivenessTracker]:
        receiver_type = RECEIVER_TYPES_BY_CODE[record.kind]
        entry = (
            receiver_type.decoder_class(self._context),
            receiver_type.traits,
            self._liveness_trackers[receiver_type.traits.is_forwarded],
        )
        self._inputs[record.kind or record.port] = entry
        return entry
