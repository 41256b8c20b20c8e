"""An untrusted tag name must remain one MQTT topic level and one CSV cell."""

import csv
import io
import json

from tests.support import DEMO_MODEL, run_blepos, wait_until

UNSAFE_NAMES = [
    "a/b",
    "+",
    "#",
    "../..",
    "=1+1",
    "a\0",
    "a\r=b",
    "a\nb",
    "a\x85b",
    "\ufdd0",
    "\U0001ffff",
]


def test_unsafe_tag_names_are_escaped_in_topics_and_csv_without_disconnect(harness, demo_model):
    harness.start_broker()
    capture_directory = harness.directory / "captures"
    harness.start_blepos(
        "run",
        "--readings",
        "--model",
        DEMO_MODEL,
        "--mqtt",
        harness.url,
        "--record",
        capture_directory,
    )

    def publish_and_get_topics(*names):
        for name in names:
            reading = {"tag": name, "anchor": demo_model.anchors[0], "rssi": -60}
            harness.publish("blepos/reading", json.dumps(reading))
        return {m.topic for m in harness.messages if m.topic.startswith("blepos/position/")}

    wait_until(lambda: publish_and_get_topics("first"))
    publish_and_get_topics("\ud800", *UNSAFE_NAMES)
    wait_until(lambda: len(publish_and_get_topics()) == 2 + len(UNSAFE_NAMES))
    assert {topic.count("/") for topic in publish_and_get_topics()} == {2}
    assert harness.get_payloads("blepos/status") == ["online"]

    result = run_blepos(
        "replay", *capture_directory.iterdir(), "--model", DEMO_MODEL, "--format", "csv"
    )
    rows = list(csv.reader(io.StringIO(result.stdout)))[1:]
    assert ({len(row) for row in rows}, len({row[0] for row in rows})) == (
        {11},
        2 + len(UNSAFE_NAMES),
    )
    assert not any(row[0].startswith(("=", "+")) for row in rows)
