"""Automatic training, corrections and model restoration through MQTT requests."""

import json
import time

import pytest

from blepos.core.site import Anchor, Site
from blepos.storage.edits.site import format_site_toml
from blepos.storage.sample.schema import (
    SAMPLE_NAME,
    StoredSample,
    delete_tag_from_sample,
    read_sample,
    write_sample,
)
from tests.support import DEMO_MODEL, wait_until
from tools.common.household import Household
from tools.common.sites import create_house_site

ZONE_SITE = Site("Home", anchors={name: Anchor(zone=name) for name in create_house_site().anchors})
KITCHEN_RSSI = {name: -55 if name == "kitchen" else -80 for name in ZONE_SITE.anchors}
CONFIG = """site = "site.toml"
[mqtt]
requests = true
[readings]
[learning]
[tags.anna]
id = "anna"
[tags.keys]
id = "keys"
"""


@pytest.fixture
def site_harness(harness):
    (harness.directory / "site.toml").write_text(format_site_toml(ZONE_SITE))
    harness.start_broker()
    return harness


def start_service(harness, config=CONFIG, model=None):
    service = harness.start_service(config=config, model=model, serial=False)
    wait_until(
        lambda: "online" in harness.get_payloads("blepos/status") and get_learning_status(harness)
    )
    return service


def get_learning_status(harness):
    return json.loads(["{}", *harness.get_payloads("blepos/learning")][-1])


def send_request(harness, operation, **fields):
    """Send a request, and return the response's error message or None."""
    topic = f"blepos/response/{operation}"
    initial_count = len(harness.get_payloads(topic))
    harness.publish(f"blepos/request/{operation}", json.dumps(fields))
    return json.loads(wait_until(lambda: harness.get_payloads(topic)[initial_count:])[0]).get(
        "error"
    )


def train_and_wait(harness):
    initial_count = len(harness.get_payloads("blepos/learning"))
    assert send_request(harness, "learn") is None

    def has_trained():
        states = [
            json.loads(payload)["state"] for payload in harness.get_payloads("blepos/learning")
        ]
        return "training" in states[initial_count:] and states[-1] != "training"

    wait_until(has_trained, 120)
    return get_learning_status(harness)


@pytest.mark.long
def test_service_trains_applies_corrections_and_holds_restored_model(site_harness):
    home, model = Household(create_house_site()), site_harness.directory / "site.model"
    segments = home.generate_segments(
        home.simulate_resident(int(time.time()) - 20_000, 3 * 3600), "anna"
    )
    write_sample(site_harness.directory / SAMPLE_NAME, StoredSample([*segments]))
    start_service(site_harness)
    site_harness.publish_until_positioned("anna", rssi_by_anchor=KITCHEN_RSSI)
    status_after_training = train_and_wait(site_harness)
    assert (
        status_after_training["replaced"],
        status_after_training["cause"],
        status_after_training["hours"],
    ) == (True, None, 3.0)
    first_model_bytes = model.read_bytes()

    site_harness.publish_until_positioned("anna", rssi_by_anchor=KITCHEN_RSSI)
    assert "'dining'" in send_request(site_harness, "correct", tag="anna", zone="dinning")
    assert "not being received" in send_request(site_harness, "correct", tag="keys", zone="dining")
    assert send_request(site_harness, "correct", tag="anna", zone="Dining") is None
    wait_until(lambda: "dining" in site_harness.get_payloads("blepos/zone/anna"))
    (correction_path,) = wait_until(
        lambda: [*site_harness.directory.glob("survey/*-correction.csv")]
    )
    assert "dining" in correction_path.read_text()

    # A survey file that no user has trained on may be incomplete, so it is excluded.
    (site_harness.directory / "survey/0009-zone.csv").write_text(
        correction_path.read_text().replace("dining,", "attic,").replace("attic,-", "dining,-")
    )
    assert train_and_wait(site_harness)["replaced"]
    assert model.read_bytes() != first_model_bytes
    assert "room 'attic'" in send_request(site_harness, "correct", tag="anna", zone="attic")

    assert send_request(site_harness, "restore") is None
    wait_until(lambda: get_learning_status(site_harness)["state"] == "held")
    assert model.read_bytes() == first_model_bytes
    assert get_learning_status(site_harness)["next"] > time.time() + 6 * 86_400
    assert send_request(site_harness, "restore") is None  # restores the model derived from the site
    assert model.read_bytes() != first_model_bytes
    assert "no longer kept" in send_request(site_harness, "restore")
    assert "offline" not in site_harness.get_payloads("blepos/status")


def test_sample_excludes_unlisted_and_deleted_tags(site_harness):
    write_sample(path := site_harness.directory / SAMPLE_NAME, StoredSample())
    service, start_time = (
        start_service(site_harness, "track_unlisted = true\n" + CONFIG),
        time.time(),
    )

    def has_enough_data():
        site_harness.publish_until_positioned(
            "anna", "keys", "visitor", rssi_by_anchor=KITCHEN_RSSI
        )
        return site_harness.get_positions()[-1]["time"] > start_time + 7

    wait_until(has_enough_data)
    delete_tag_from_sample(site_harness.directory, "keys")
    service.terminate()
    service.wait()
    assert {segment.tag for segment in read_sample(path).segments} == {"anna"}
    assert b"keys" not in path.read_bytes()


def test_learning_is_blocked_when_model_survey_is_missing(site_harness):
    start_service(site_harness, CONFIG.partition("\n")[2], DEMO_MODEL)
    assert get_learning_status(site_harness)["state"] == "stuck"
    assert "survey is not here" in send_request(site_harness, "learn")
