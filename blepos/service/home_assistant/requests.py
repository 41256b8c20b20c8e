"""Requests the listed tags' RSSI from the integration, which forwards only what is requested.

`custom_components/blepos/forwarder.py` describes the topics.
"""

import asyncio
import math
import secrets
import time
from collections import Counter
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta

from blepos.async_utils import wait_for_first
from blepos.core.identity import generate_private_address
from blepos.receivers.home_assistant import MAX_LIST_BYTES, decode_scanner_list, get_scanner_topic
from blepos.service.mqtt.broker import Broker
from blepos.service.mqtt.connection import Connection
from blepos.service.mqtt.outbox import Outbox
from blepos.service.topics import Message
from blepos.storage.config import Config

RENEWAL_INTERVAL_S = 10.0
ALL_TAGS_DURATION_S = 30.0
MAX_PRANDS = 500  # per message

_Prands = Annotated[
    list[Annotated[str, Meta(pattern="^[0-9a-f]{6}$")]], Meta(max_length=MAX_PRANDS)
]


class ScannerRequests:
    """Renews the forwarding request, and computes private addresses so that IRKs are never sent."""

    def __init__(self, config: Config) -> None:
        self._prefix, self._sender = config.mqtt.prefix, secrets.token_hex(4)
        self._outbox = Outbox(Counter())
        self._connection = Connection(Broker(config.mqtt), "scanners", outbox=self._outbox)
        self._connection.subscribe(
            get_scanner_topic(self._prefix, "list"), self._handle_scanner_list
        )
        self._connection.subscribe(get_scanner_topic(self._prefix, "prands"), self._handle_prands)
        self._all_tags_until_s = -math.inf
        self.apply_config(config)

    def apply_config(self, config: Config) -> None:
        tags = config.tags.values()
        self._ids = sorted({id for tag in tags for id in tag.ids})
        # Programs differ in the byte order of an IRK, so try both.
        self._keys = [
            key for tag in tags if tag.irk_bytes for key in (tag.irk_bytes, tag.irk_bytes[::-1])
        ]
        self._track_unlisted = config.track_unlisted
        self._send_request()

    def request_all_tags(self, seconds: float) -> None:
        """Request unlisted devices too, for the next `seconds`."""
        was_requesting_all, self._all_tags_until_s = (
            self._is_requesting_all_tags(),
            time.monotonic() + seconds,
        )
        if not was_requesting_all:
            self._send_request()

    async def run(self) -> None:
        await wait_for_first(self._connection.run(), self._renew_periodically())

    async def _renew_periodically(self) -> None:
        try:
            while True:
                await asyncio.sleep(RENEWAL_INTERVAL_S)
                self._send_request()
        finally:  # otherwise forwarding would continue until the request expired
            self._outbox.enqueue_ordered([self._build_request([], False, False)])

    def _is_requesting_all_tags(self) -> bool:
        return time.monotonic() < self._all_tags_until_s

    def _send_request(self) -> None:
        include_unlisted = self._track_unlisted or self._is_requesting_all_tags()
        self._outbox.enqueue_messages(
            [self._build_request(self._ids, include_unlisted, bool(self._keys))]
        )

    def _build_request(self, ids: list[str], include_unlisted: bool, has_keys: bool) -> Message:
        request = {
            "sender": self._sender,
            "ids": ids,
            "others": include_unlisted,
            "has_keys": has_keys,
        }
        return Message(get_scanner_topic(self._prefix, "wanted"), msgspec.json.encode(request))

    def _handle_scanner_list(self, message: Message) -> None:
        """Resend the request if `message` omits this sender, as after a Home Assistant restart."""
        with suppress(ValueError, RecursionError):
            if self._sender not in decode_scanner_list(message.payload).senders:
                self._send_request()

    def _handle_prands(self, message: Message) -> None:
        if message.retain or not self._keys or len(message.payload) > MAX_LIST_BYTES:
            return
        with suppress(ValueError, RecursionError):
            prands = map(bytes.fromhex, msgspec.json.decode(message.payload, type=_Prands))
            addresses = [
                generate_private_address(key, prand) for prand in prands for key in self._keys
            ]
            response = Message(
                get_scanner_topic(self._prefix, "addresses"), msgspec.json.encode(addresses), 0
            )
            self._outbox.enqueue_messages([response])
