"""Queueing, expiry and prioritisation of outgoing MQTT messages."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

from blepos.core.records import Position
from blepos.service.mqtt import outbox
from blepos.service.mqtt.outbox import Outbox
from blepos.service.topics import Message, Topics


def test_full_outbox_drops_oldest_positions_and_keeps_newest_state_per_topic(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_QUEUE_LENGTH", 2)
    queue = Outbox(dropped := Counter())
    queue.enqueue_messages(Message("position", b"%d" % number, qos=0) for number in range(5))
    queue.enqueue_messages([Message("zone", b"hall"), Message("zone", b"away")])
    assert asyncio.run(queue.get_next_state()).payload == b"away"
    assert [message.payload for message in asyncio.run(queue.get_next_positions(9))] == [b"3", b"4"]
    assert dropped == {"unsent_positions": 3}


def test_expired_position_is_not_sent(monkeypatch):
    queue = Outbox(dropped := Counter())
    queue.enqueue_messages([Message("position", b"old", qos=0), Message("zone", b"hall")])
    later_s = time.monotonic() + 3
    monkeypatch.setattr(outbox, "time", SimpleNamespace(monotonic=lambda: later_s))
    queue.enqueue_messages([Message("position", b"new", qos=0)])
    assert [message.payload for message in asyncio.run(queue.get_next_positions(9))] == [b"new"]
    assert asyncio.run(queue.get_next_state()).topic == "zone"
    assert dropped == {"unsent_positions": 1}


def test_unlisted_tags_do_not_displace_listed_tag(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_QUEUE_LENGTH", 2)
    queue = Outbox(Counter())
    unlisted_messages = [Message(f"{n}", b"x", qos) for n in range(9) for qos in (0, 1)]
    queue.enqueue_messages(unlisted_messages)
    queue.enqueue_messages(
        [Message("keys", b"x", qos=0), Message("zone/keys", b"x", retain=True)], high_priority=True
    )
    queue.enqueue_messages(unlisted_messages)
    assert asyncio.run(queue.get_next_positions(1))[0].topic == "keys"
    assert asyncio.run(queue.get_next_state()).topic == "zone/keys"


def test_last_position_is_republished_every_30_s():
    events = [Position("keys", second, 0, 0, 1, None, None, 4) for second in range(70)]
    messages = Topics("p", ["keys"]).build_state_messages(events)
    assert sum(message.topic == "p/last/keys" for message in messages) == 3
