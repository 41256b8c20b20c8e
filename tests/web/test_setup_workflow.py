"""The setup workflow on a phone, from an empty directory to a live map."""

import math

import pytest
from playwright.sync_api import expect

from blepos.storage.config import read_config
from blepos.storage.site import read_site
from tests.support import DEMO_SITE, wait_until
from tests.web.harness import (
    HTML_INJECTION,
    get_drawn_tags,
    get_screen_position,
    make_demo_plan_upload,
    press_button,
    submit_dialog,
    tap_map,
)

pytestmark = pytest.mark.long

SURVEY_POINTS = [(3, 2), (13, 2), (13, 8), (3, 8), (8, 5)]


def test_setup_from_empty_directory_tracks_moving_tag(web_harness, phone):
    steer = web_harness.start_steered_simulator("--link", web_harness.serial_link, "--tags", 1)
    daemon = web_harness.start_web_service("--mqtt", web_harness.url, bare=True)
    phone.goto(web_harness.web_url)
    choose_port(phone, web_harness)
    set_up_plan(phone)
    set_up_anchors(phone, web_harness)
    set_up_zone_and_tag(phone)

    press_button(phone, "Next: Survey")
    phone.get_by_label("For at least").select_option("2 s")
    for number, (x, y) in enumerate(SURVEY_POINTS, start=1):
        steer(f"{x},{y}")
        tap_map(phone, x, y)
        expect(phone.locator(".card header").first).to_contain_text(f"{number} point")

    press_button(phone, "Train")
    phone.locator("#sheet").get_by_role("button", name="Train").tap()
    expect(phone.locator(".in-use")).to_contain_text("Only 5 places")

    # Neither endpoint was surveyed, and they are too far apart for one estimate to match both.
    press_button(phone, "Live")
    for command, truth in [("3.5,2.5", (3.5, 2.5)), ("walk 7.5,4.7", (7.5, 4.7))]:
        steer(command)
        wait_until(lambda at=truth: math.dist(get_drawn_tags(phone).get("keys", (99, 99)), at) < 2)

    daemon.kill()
    expect(phone.get_by_text("No connection to blepos")).to_be_visible()
    web_harness.start_web_service("--mqtt", web_harness.url, bare=True)
    expect(phone.get_by_text("No connection to blepos")).to_be_hidden()
    wait_until(lambda: "keys" in get_drawn_tags(phone))
    config = read_config(web_harness.working_directory / "blepos.toml")
    assert list(config.tags) == ["keys"]
    assert list(config.load_site_and_model()[1].site.zones) == [HTML_INJECTION]


def choose_port(phone, web_harness):
    phone.route("**/api/ports", lambda route: route.fulfill(json=[str(web_harness.serial_link)]))
    press_button(phone, "Add a ZigBee", exact=False)
    phone.get_by_role("textbox").fill(str(web_harness.working_directory))
    press_button(phone, "Listen")
    expect(phone.get_by_role("dialog")).to_contain_text("There is no serial port at")
    phone.locator(".suggestion").tap()
    submit_dialog(phone)
    assert "already" in web_harness.post_json("port", port=str(web_harness.serial_link))


def set_up_plan(phone):
    press_button(phone, "Plan")
    with phone.expect_file_chooser() as chooser:
        press_button(phone, "Choose a picture")
    chooser.value.set_files(make_demo_plan_upload())
    expect(phone.get_by_text("tap one end")).to_be_visible()
    tap_map(phone, 0, 3)  # an image is assumed 20 m wide until its scale is set
    tap_map(phone, 20, 3)
    press_button(phone, "Enter the length")
    submit_dialog(phone, length=16)
    expect(phone.get_by_text("16.0 × 10.0 m")).to_be_visible()


def set_up_anchors(phone, web_harness):
    """Position the first anchor by dragging it from the list, and the others by tapping."""
    press_button(phone, "Next: Receivers")
    truth = dict(sorted(read_site(DEMO_SITE).anchors.items()))
    expect(phone.locator(".draggable")).to_have_count(len(truth))
    for number, (id, anchor) in enumerate(truth.items()):
        expect(phone.get_by_text(f"Tap where …{id[-4:]} is")).to_be_visible()
        if number:
            tap_map(phone, anchor.x, anchor.y)
        else:
            phone.locator(".draggable").first.hover()
            phone.mouse.down()
            phone.mouse.move(*get_screen_position(phone, anchor.x, anchor.y), steps=3)
            phone.mouse.up()
        expect(phone.get_by_text("Not placed")).to_have_count(len(truth) - number - 1)
    for id, anchor in read_site(web_harness.working_directory / "site.toml").anchors.items():
        assert (anchor.x, anchor.y) == pytest.approx((truth[id].x, truth[id].y), abs=0.15)


def set_up_zone_and_tag(phone):
    press_button(phone, "Next: Rooms")
    press_button(phone, "Draw a room")
    tap_map(phone, 0, 10)
    tap_map(phone, 16, 0)
    press_button(phone, "Finish")
    submit_dialog(phone, name=HTML_INJECTION)
    expect(phone.locator(".words")).to_contain_text(HTML_INJECTION)
    press_button(phone, "Next: Tags")
    press_button(phone, "c0de00000001", exact=False)
    submit_dialog(phone, name="keys")


def test_zone_survey_with_mqtt_receivers_gives_zones(web_harness, phone):
    web_harness.start_broker()
    steer = web_harness.start_steered_simulator(
        "--mqtt", web_harness.url, "--as", "json", "--every", 0.1, "--tags", 1
    )
    web_harness.start_web_service("--readings")
    phone.goto(web_harness.web_url)
    press_button(phone, "Survey")
    tag = web_harness.wait_for_state(lambda state: state["heard"])["heard"][0]["tag"]
    for zone in ("workshop", "kitchen"):
        steer(zone)
        assert web_harness.post_json("survey/begin", tag=tag, zone=zone, seconds=1.5) is None
        expect(phone.locator(".room", has_text=zone)).to_contain_text("1 walk")
    assert web_harness.post_json("train/start") is None
    press_button(phone, "Live")
    expect(phone.locator(".room", has_text="kitchen")).to_contain_text(tag)
    steer("workshop")
    expect(phone.locator(".room", has_text="workshop")).to_contain_text(tag)


def test_invalid_user_input_shows_error_messages(web_harness, phone):
    web_harness.start_web_service()
    phone.goto(web_harness.web_url)
    for plan, expected_error_count in [
        (make_demo_plan_upload() | {"buffer": b"%PDF"}, 1),
        (make_demo_plan_upload(), 0),
    ]:
        with phone.expect_file_chooser() as chooser:
            press_button(phone, "Choose a picture")
        chooser.value.set_files(plan)
        expect(phone.get_by_text("not a whole PNG")).to_have_count(
            expected_error_count, timeout=10_000
        )
    press_button(phone, "Cancel")
    press_button(phone, "Rooms")
    press_button(phone, "Draw a room")
    for corner in [(1, 1), (9, 7), (9, 1), (1, 4)]:
        tap_map(phone, *corner)
    expect(phone.get_by_text("Edges cross")).to_be_visible()
    expect(phone.get_by_role("button", name="Finish")).to_be_disabled()
    press_button(phone, "Take the last corner back")
    press_button(phone, "Finish")
    phone.get_by_label("Name", exact=True).fill("  ")
    press_button(phone, "Save")
    expect(phone.locator("dialog input:invalid")).to_have_count(1)
    submit_dialog(phone, name=" nook ")
    assert list(read_site(web_harness.working_directory / "site.toml").zones) == ["nook"]
