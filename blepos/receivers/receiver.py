"""The interface of a receiver type. `registry.py` lists the types."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import ClassVar

from msgspec import Struct

from blepos.core.identity import IdentityResolver
from blepos.core.ids import MAX_ID_CHARACTERS, normalize_anchor_id, slugify_node_name
from blepos.core.site import Site, index_anchors_by_label
from blepos.receivers.diagnostic_session import BrokerDiagnosticSession, DiagnosticSession
from blepos.receivers.inputs import DecodedInput, ReceiverTraits, Record


class DecoderContext:
    """State shared by all decoders. A reload modifies it in place."""

    def __init__(
        self,
        site: Site | None,
        identities: IdentityResolver,
        dropped: Counter[str],
        anchors: Iterable[str] = (),
    ) -> None:
        self.identities, self.dropped = identities, dropped
        self.resolve_anchor = lru_cache(maxsize=4096)(self._resolve_anchor)
        self.apply_configuration(site, identities, anchors)

    def apply_configuration(
        self, site: Site | None, identities: IdentityResolver, anchors: Iterable[str] = ()
    ) -> None:
        """Switch to `site` and `identities`. `anchors` are model keys, which `site` may lack."""
        identities.adopt_state(self.identities)
        self.site, self.identities = site, identities
        self.retired = site.get_replacement_keys() if site else {}
        self._keys_by_label = {key: key for key in anchors} | index_anchors_by_label(site)
        labels = {key: key for key in anchors}
        for id, anchor in site.anchors.items() if site else ():
            labels |= dict.fromkeys((id, anchor.name or id), normalize_anchor_id(id))
        self._keys_by_node_name: dict[str, set[str]] = {}
        for label, key in labels.items():
            self._keys_by_node_name.setdefault(slugify_node_name(label), set()).add(key)
        self.resolve_anchor.cache_clear()

    def _resolve_anchor(self, name: str) -> str:
        """Return the key of the anchor that a receiver calls `name`.

        Raises ValueError if `name` is blank or too long. ESPresense reduces a name with no ASCII
        letters or digits to "", which matches the site's only such anchor. If there is not exactly
        one, this raises UnrelatedMessageError.
        """
        if not name:
            if len(unnamed_keys := self._keys_by_node_name.get("", ())) != 1:
                raise UnrelatedMessageError("unnamed_receiver")
            return next(iter(unnamed_keys))
        if not 0 < len(key := normalize_anchor_id(name)) <= MAX_ID_CHARACTERS:
            raise ValueError("an anchor's name is empty or too long")
        candidates = self._keys_by_node_name.get(slugify_node_name(name) or key, ())
        return self._keys_by_label.get(key) or (
            next(iter(candidates)) if len(candidates) == 1 else key
        )


class UnrelatedMessageError(Exception):
    """A valid message that is not a reading. The optional argument names its drop counter."""


class Decoder(ABC):
    """Decodes one port or one receiver type's topics. It does no I/O and reads no clock."""

    def __init__(self, context: DecoderContext) -> None:
        self.context = context

    @abstractmethod
    def decode_record(self, record: Record) -> DecodedInput:
        """Decode `record`. Raises UnrelatedMessageError, or ValueError if it is malformed."""

    def get_clock_offsets_ms(self) -> dict[str, float]:
        """Return how far each anchor's clock, if it has one, is ahead of the median clock."""
        return {}


class Receiver(Struct):
    """A receiver type. Its fields are the keys of its table in `blepos.toml`."""

    code: ClassVar[int]  # stored in captures; codes of MQTT receivers count down from 0xFFFF
    description: ClassVar[str]  # a plural noun phrase, for messages
    traits: ClassVar[ReceiverTraits]
    decoder_class: ClassVar[type[Decoder]]
    # The checks of `doctor`.
    session_class: ClassVar[type[DiagnosticSession]] = BrokerDiagnosticSession

    def get_reading_topics(self, service_prefix: str) -> list[str]:
        """Return the topic filters for readings. Retained readings have no age, and are dropped."""
        return []

    def get_state_topics(self, service_prefix: str) -> list[str]:
        """Return the topic filters whose retained messages are valid, such as status topics."""
        return []
