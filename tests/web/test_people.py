"""Tags' owners, people on the Live tab, and the guide that adds a phone."""

import json
from itertools import product

import pytest
from playwright.sync_api import expect

from blepos.storage.config import read_config
from blepos.storage.edits.site import format_site_toml
from tests.service.test_questions import SITE
from tests.support import wait_until
from tests.web.harness import HTML_INJECTION, press_button, submit_dialog

pytestmark = pytest.mark.long

KITCHEN_RSSI = {"kitchen": -52, "hall": -78, "bedroom": -88}
BEDROOM_RSSI = {"kitchen": -88, "hall": -76, "bedroom": -53}
# The Bluetooth Core specification's sample key, as base64, and an address that it resolves.
IRK, PRIVATE_ADDRESS = "m305CqYQEDQFrchXozQC7A==", "70:81:94:0D:FB:AA"
BEACON_ID = "iBeacon:5a1c0e77-42b9-4d0f-8c33-61aa90d2e4b7-100-40004"
INSTRUCTIONS_SCRIPT = """(pairs) => import("./static/phones/instructions.js").then(
    ({ getInstructions }) => pairs.map((pair) => getInstructions(...pair)))"""


@pytest.fixture
def home(web_harness, phone):
    """A service with no tags, whose Tags step is open in `phone`."""
    (web_harness.working_directory / "site.toml").write_text(format_site_toml(SITE))
    web_harness.config_path = web_harness.working_directory / "blepos.toml"
    web_harness.config_path.write_text("[readings]\n[tags]\n")
    web_harness.start_broker()
    web_harness.start_web_service("--readings")
    phone.goto(f"{web_harness.web_url}#tab=setup")
    press_button(phone, "Tags")
    return web_harness


def publish_until_visible(harness, locator, rssi_by_tag):
    """Publish the readings in `rssi_by_tag` until `locator` is visible."""
    readings = [
        {"tag": tag, "anchor": anchor, "rssi": rssi}
        for tag, rssi_by_anchor in rssi_by_tag.items()
        for anchor, rssi in rssi_by_anchor.items()
    ]

    def publish_and_check():
        harness.publish("blepos/reading", json.dumps(readings))
        locator.page.wait_for_timeout(200)
        return locator.is_visible()

    wait_until(publish_and_check)


def choose_option(page, name):
    page.get_by_role("radio", name=name, exact=True).tap()


def read_people(harness):
    return {name: person.tags for name, person in read_config(harness.config_path).people.items()}


def test_naming_tag_asks_for_owner_and_live_tab_shows_person(home, phone):
    rssi_by_tag = {"fob-1": KITCHEN_RSSI, "fob-2": BEDROOM_RSSI}
    publish_until_visible(home, phone.get_by_text("fob-2"), rssi_by_tag)
    press_button(phone, "fob-1", exact=False)
    expect(phone.get_by_label("The person's name")).to_be_hidden()
    choose_option(phone, "A person")
    phone.locator("dialog [name=name]").fill("watch")
    press_button(phone, "Save")
    expect(phone.get_by_role("dialog")).to_contain_text("Give the person's name")
    submit_dialog(phone, new_owner=HTML_INJECTION)
    press_button(phone, "fob-2", exact=False)
    submit_dialog(phone, name="cat")
    assert read_people(home) == {HTML_INJECTION: ["watch"]}

    press_button(phone, f"{HTML_INJECTION} watch")
    submit_dialog(phone, name="Parent")
    press_button(phone, "Live")
    kitchen, bedroom = (phone.locator(".room", has_text=zone) for zone in ("kitchen", "bedroom"))
    publish_until_visible(home, kitchen.locator(".person"), rssi_by_tag)
    publish_until_visible(home, bedroom.locator(".chip"), rssi_by_tag)
    expect(kitchen.locator(".chip")).to_have_text(["Parent"])
    expect(bedroom.locator(".chip:not(.person)")).to_have_text(["cat"])
    expect(phone.locator(".row", has_text="Parent")).to_contain_text("With watchkitchen")
    kitchen.locator(".person").tap()
    expect(phone.get_by_text("It belongs to Parent.")).to_be_visible()

    press_button(phone, "Set up")
    press_button(phone, "cat fob-2", exact=False)
    choose_option(phone, "Another person")
    submit_dialog(phone, new_owner="parent")  # the existing person, in another case
    assert read_people(home) == {"Parent": ["watch", "cat"]}
    press_button(phone, "watch Parent", exact=False)
    expect(phone.get_by_role("radio", name="Parent")).to_be_checked()
    choose_option(phone, "A pet or a thing")
    submit_dialog(phone)
    assert read_people(home) == {"Parent": ["cat"]}
    press_button(phone, "Parent cat")
    press_button(phone, "Remove")
    wait_until(lambda: not read_people(home))
    assert [*read_config(home.config_path).tags] == ["watch", "cat"]


def test_guide_adds_iphone_after_wrong_key_and_android_by_tap(home, phone):
    dialog = phone.get_by_role("dialog").last
    press_button(phone, "Add a phone or a watch", exact=False)
    choose_option(phone, "iPhone")
    press_button(phone, "Next")
    expect(dialog).to_contain_text("Remote IRK")
    for name, value in {"irk": "12345", "name": "iPhone", "new_owner": "Parent"}.items():
        dialog.locator(f"[name={name}]").fill(value)
    press_button(phone, "Add")
    expect(dialog.get_by_role("alert")).to_contain_text("Not an IRK")
    dialog.locator("[name=irk]").fill("ab" * 16)
    press_button(phone, "Add")
    expect(dialog).to_contain_text("Waiting for a receiver")
    press_button(phone, "Enter it again")
    dialog.locator("[name=irk]").fill(IRK)
    expect(phone.locator("#shield")).to_have_count(0)  # else the next tap counts as a double tap
    press_button(phone, "Add")
    expect(dialog).to_contain_text("Waiting for a receiver")
    success = phone.get_by_text("It is being received")
    publish_until_visible(home, success, {PRIVATE_ADDRESS: KITCHEN_RSSI})
    expect(dialog).to_contain_text("Nearest to kitchen")
    assert IRK not in phone.content()
    press_button(phone, "Close")

    press_button(phone, "Add a phone or a watch", exact=False)
    choose_option(phone, "Android phone")
    press_button(phone, "Next")
    expect(dialog).to_contain_text("BLE Transmitter")
    dialog.locator("[name=name]").fill("Android")  # must survive the redraws
    choose_option(phone, "Parent")
    suggestion = dialog.locator(".suggestion")
    publish_until_visible(home, suggestion, {BEACON_ID: BEDROOM_RSSI, "fob-1": KITCHEN_RSSI})
    suggestion.tap()
    press_button(phone, "Add")
    publish_until_visible(home, success, {BEACON_ID: BEDROOM_RSSI})
    assert read_people(home) == {"Parent": ["iPhone", "Android"]}

    expected_by_receiver = {
        "home_assistant_scanners": ("irk", "beacon", "off by default"),
        "espresense": ("enrolled", "beacon", "Enroll"),
        "openmqttgateway": ("irk", "beacon", "randommacs"),
        "theengs": ("address", "beacon", "identities"),
        "serial": ("irk", "irk", "Remote IRK"),
    }
    pairs = [*product(("iphone", "watch", "android"), expected_by_receiver)]
    for (device, receiver), result in zip(
        pairs, phone.evaluate(INSTRUCTIONS_SCRIPT, pairs), strict=True
    ):
        apple_identifier, android_identifier, apple_text = expected_by_receiver[receiver]
        expected_identifier, expected_text = (
            (android_identifier, "BLE Transmitter")
            if device == "android"
            else (apple_identifier, apple_text)
        )
        assert result["identifier"] == expected_identifier
        assert expected_text in " ".join(result["steps"])


def test_first_named_tag_offers_learning_and_says_what_is_kept(home, phone):
    press_button(phone, "Add by id")
    submit_dialog(phone, name="keys", id="fob-1")
    card = phone.locator(".card", has_text="Learn from daily life")
    expect(card).to_contain_text("It keeps your answers, and a sample of 30 days")
    assert read_config(home.config_path).learning is None
    card.get_by_role("checkbox").tap()
    expect(card.get_by_role("checkbox")).to_be_checked()
    assert read_config(home.config_path).learning is not None
