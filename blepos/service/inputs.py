"""Merges all configured inputs into one stream of decoded input."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from blepos.async_utils import wait_for_first
from blepos.core.identity import format_id_for_display
from blepos.core.ids import is_address
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.receivers.input_decoder import InputDecoder
from blepos.receivers.inputs import RIG_CODE, DecodedInput, Record
from blepos.receivers.motion import MotionSensors
from blepos.service.clock import Clock
from blepos.service.home_assistant.requests import ALL_TAGS_DURATION_S, ScannerRequests
from blepos.service.mqtt.broker import Broker
from blepos.service.mqtt.connection import Connection
from blepos.service.rig.anchor_settings import FilterTarget
from blepos.service.rig.coordinator import Coordinator
from blepos.service.rig.port import PortError
from blepos.service.topics import Message
from blepos.storage.config import Config

MAX_MESSAGE_BYTES = 256_000


class Inputs:
    """The serial ports and MQTT receivers, as used by the service, `survey`, `record` and `doctor`.

    `on_input` is called with each decoded record. A port that the service holds is accessed through
    the service. If `passive` is true, no command is sent to the rig. If `retry` is false, `run`
    raises PortError instead of waiting for a port or broker. `anchors` are the model's anchor keys.
    """

    def __init__(
        self,
        config: Config,
        site: Site | None,
        on_input: Callable[[DecodedInput], None],
        dropped: Counter[str],
        clock: Clock | None = None,
        *,
        anchors: Iterable[str] = (),
        passive: bool = False,
        retry: bool = True,
    ) -> None:
        self.decoder = InputDecoder(site, config.build_identities(), dropped, anchors)
        self._on_input, self._dropped, self._clock = on_input, dropped, clock or Clock()
        self.coordinators = [
            Coordinator(
                serial,
                None if serial.filter is None else parse_filter_target(config, serial.filter),
                partial(self._handle_serial_data, port_index),
                passive=passive,
                retry=retry,
            )
            for port_index, serial in enumerate(config.serial)
        ]
        for port_index, coordinator in enumerate(self.coordinators):
            coordinator.on_change.append(partial(self._handle_port_change, port_index))
        self._mqtt_config, self._retry = config.mqtt, retry
        self._mqtt_receivers = config.broker_inputs
        self.connection = self._create_connection() if self._mqtt_receivers else None
        self._scanner_requests = [ScannerRequests(config)] if config.home_assistant_scanners else []

    def apply_config(self, config: Config, site: Site | None, anchors: Iterable[str] = ()) -> None:
        """Apply a reloaded `config`, `site` and list of model `anchors`."""
        self.decoder.apply_configuration(site, config.build_identities(), anchors)
        for requests in self._scanner_requests:
            requests.apply_config(config)

    def request_all_tags(self, seconds: float = ALL_TAGS_DURATION_S) -> None:
        """Ask receivers that forward only listed tags to forward all tags for `seconds`.

        This is used while the user selects a tag.
        """
        for requests in self._scanner_requests:
            requests.request_all_tags(seconds)

    def subscribe_motion(self, connection: Connection) -> None:
        """Receive the `motion` topic through `connection`, which must not be running yet."""
        handler = partial(self._handle_message, MotionSensors.code, False)
        connection.subscribe(f"{self._mqtt_config.prefix}/motion", handler)

    async def run(self) -> None:
        if self.connection and not self._retry:
            await check_broker(Broker(self._mqtt_config))
        for port_index in range(len(self.coordinators)):
            self._handle_port_change(port_index, False)
        self._handle_broker_change(False)
        coroutines = [coordinator.run() for coordinator in self.coordinators] + [
            requests.run() for requests in self._scanner_requests
        ]
        if coroutines := coroutines + ([self.connection.run()] if self.connection else []):
            await wait_for_first(*coroutines)

    def process_record(self, record: Record) -> DecodedInput:
        """Decode `record`, pass the result to `on_input`, and return it."""
        decoded = self.decoder.decode_record(record)
        self._on_input(decoded)
        return decoded

    def _create_connection(self) -> Connection:
        connection, prefix = (
            Connection(Broker(self._mqtt_config), "input", dropped=self._dropped),
            self._mqtt_config.prefix,
        )
        for receiver in self._mqtt_receivers:
            for pattern in receiver.get_reading_topics(prefix):
                connection.subscribe(pattern, partial(self._handle_message, receiver.code, False))
            for pattern in receiver.get_state_topics(prefix):
                connection.subscribe(pattern, partial(self._handle_message, receiver.code, True))
        connection.on_change.append(self._handle_broker_change)
        return connection

    def _handle_serial_data(self, port: int, data: bytes) -> DecodedInput:
        return self.process_record(Record(self._clock.now(), RIG_CODE, data, port))

    def _handle_port_change(self, port: int, connected: bool) -> None:
        self.process_record(Record(self._clock.now(), RIG_CODE, port=port, connected=connected))

    def _handle_broker_change(self, connected: bool) -> None:
        for receiver in self._mqtt_receivers:
            self.process_record(Record(self._clock.now(), receiver.code, connected=connected))

    def _handle_message(self, receiver_code: int, is_state: bool, message: Message) -> None:
        if len(message.payload) > MAX_MESSAGE_BYTES:
            self._dropped["huge_message"] += 1
        elif message.retain and not is_state:
            self._dropped["retained_message"] += 1  # its age is unknown
        else:
            self.process_record(
                Record.from_message(
                    self._clock.now(), receiver_code, message.topic, message.payload
                )
            )


async def check_broker(broker: Broker) -> None:
    """Connect to `broker` with no last will and disconnect. Raise PortError on failure."""
    try:
        async with broker.open_session(None):
            pass
    except OSError as error:
        raise PortError(broker.describe_error(error)) from None


def parse_filter_target(config: Config, tag: str) -> FilterTarget:
    """Return the filter target for `tag`, which is a listed tag's name or an address.

    An optional leading 13th hex digit is the address type.
    """
    if not is_address(id := config.resolve_tag_id(tag)):
        raise InputError(
            f"{format_id_for_display(tag)!r} is not an address or a listed tag with one; "
            "write six pairs of hex digits"
        )
    configured_id = config.tags[tag].id if tag in config.tags else tag
    digits = re.sub("[:-]", "", (configured_id or "").strip())
    return FilterTarget(
        id, int(digits, 16) if len(digits) > len(id) else None, format_id_for_display(tag)
    )
