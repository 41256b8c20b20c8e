"""The service's anchor health messages, in simulated time."""

import asyncio
import json
import time
from unittest.mock import patch

import pytest
from structlog.testing import capture_logs

from blepos.receivers.inputs import Record
from blepos.receivers.readings import PlainReadings
from blepos.service.daemon import Daemon
from blepos.service.installation import Installation
from blepos.service.monitor import MAX_UNKNOWN_ANCHORS
from blepos.sim.rig import simulate_site
from blepos.storage.config import Config
from tests.support import DEMO_MODEL


@pytest.mark.long
def test_moved_anchor_is_reported_on_its_topic_and_in_log(demo_model):
    simulator, now_s = simulate_site(demo_model.site, 5, faults=["moved"]), [0.0]

    async def wait_for_drift_message():
        daemon = Daemon(Installation(lambda: Config(model=str(DEMO_MODEL))))
        monitor_task = asyncio.create_task(daemon.monitor.run())
        while not (daemon.monitor.health and daemon.monitor.health.drifted):
            assert now_s[0] < 600
            now_s[0] += 0.02
            daemon.inputs.process_record(Record(time.time(), 0, simulator.advance(now_s[0])))
            await asyncio.sleep(0)
        monitor_task.cancel()
        while True:
            message = await daemon.mqtt.outbox.get_next_state()
            if message.topic == f"blepos/anchor/{daemon.monitor.health.drifted[0]}":
                return json.loads(message.payload)

    with (
        patch.object(time, "monotonic", lambda: now_s[0]),
        patch.object(time, "time", lambda: 1.8e9 + now_s[0]),
        capture_logs() as log_entries,
    ):
        anchor = asyncio.run(wait_for_drift_message())
    assert (anchor["name"], anchor["alive"], anchor["drifted"]) == ("south-east", True, True)
    assert -13 < anchor["drift_db"] < -7
    (warning,) = [entry for entry in log_entries if "drifted" in entry["event"]]
    assert "south-east" in warning["cause"]


@pytest.mark.parametrize(("reading_count", "expected_count"), [(1, 0), (3, MAX_UNKNOWN_ANCHORS)])
def test_flood_of_unknown_anchors_retains_a_bounded_number_of_topics(reading_count, expected_count):
    async def get_anchor_topics():
        daemon = Daemon(Installation(lambda: Config(model=str(DEMO_MODEL))))
        for anchor in [*(f"flood{index}" for index in range(1000))] * reading_count + [
            "north-east"
        ]:
            payload = json.dumps({"tag": "t", "anchor": anchor, "rssi": -60}).encode()
            record = Record.from_message(time.time(), PlainReadings.code, "blepos/reading", payload)
            daemon.inputs.process_record(record)
        daemon.monitor._publish_anchor_health(include_unchanged=True)
        return [topic for topic in daemon.mqtt.outbox.retained if "/anchor/" in topic]

    topics = asyncio.run(get_anchor_topics())
    assert sum("flood" in topic for topic in topics) == expected_count
    assert "blepos/anchor/000D6F000E29165A" in topics
