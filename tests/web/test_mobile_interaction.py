"""The web UI with network faults, a locked screen, double taps and a second browser."""

import math
import shutil
import time
from collections import Counter
from itertools import combinations, pairwise

import pytest
from playwright.sync_api import expect

from blepos.storage.recordings import list_visible_files, read_reports
from blepos.storage.site import read_site
from blepos.storage.survey.directory import SurveyDirectory
from tests.support import DEMO_MODEL, DEMO_SITE, wait_until
from tests.web.harness import (
    WebHarness,
    double_tap,
    drag_on_map,
    get_drawn_tags,
    get_screen_position,
    make_demo_plan_upload,
    make_image,
    press_button,
    set_hidden,
    submit_dialog,
    tap_map,
)
from tests.web.unreliable_proxy import UnreliableProxy

pytestmark = pytest.mark.long

LONG_NAME_PREFIX = "Wheelchair ward B number 000"
ABSENT_TAG_NAMES = ("Zoë", f"{LONG_NAME_PREFIX}1", f"{LONG_NAME_PREFIX}2", "cart")
CONFIG = "".join(
    f'[tags."{name}"]\nid = "c0:de:00:00:00:0{number}"\n'
    for number, name in enumerate(("dog", "keys", *ABSENT_TAG_NAMES), start=1)
)
COUNT_CIRCLES_SCRIPT = """async (length) => {
    const { drawTags } = await import("./static/map/tags.js");
    const { Pen } = await import("./static/map/pen.js");
    const pen = new Pen(document.createElement("canvas"));
    const radii = [];
    pen.context.arc = (left, top, radius) => radii.push(radius);
    const mark = { at: [8, 5], radius: 3, hue: 0, trail: [], isPast: true };
    drawTags(pen, Array.from({ length }, (_, index) => ({ ...mark, tag: `${index}` })));
    return radii.filter((radius) => radius > 20).length;
}"""
MIN_READINGS_PER_S = 12  # from four anchors
DRAW_NAMES_SCRIPT = """async (names) => {
    const { drawTags } = await import("./static/map/tags.js");
    const { Pen } = await import("./static/map/pen.js");
    const pen = new Pen(document.createElement("canvas"));
    const drawn = [];
    pen.context.fillText = (text, left, top) => {
        const half = pen.context.measureText(text).width / 2;
        drawn.push({ text, top, left: left - half, right: left + half });
    };
    const mark = { radius: 3, hue: 0, trail: [], isPast: true };
    drawTags(pen, names.map((tag, index) => ({ ...mark, tag, at: [index * 1.5, 5] })));
    return drawn;
}"""
SOUTH_WEST_ANCHOR_ID = "000D6F000E29384D"


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    with WebHarness(tmp_path_factory.mktemp("office")) as web_harness:
        (web_harness.working_directory / "blepos.toml").write_text(CONFIG)
        shutil.copy(DEMO_SITE, web_harness.working_directory / "site.toml")
        shutil.copy(DEMO_MODEL, web_harness.working_directory / "site.model")
        web_harness.start_broker()
        options = "--mqtt", web_harness.url, "--as", "json", "--every", 0.25, "--tags", 2
        web_harness.steer = web_harness.start_steered_simulator(*options)
        web_harness.daemon = web_harness.start_web_service("--readings")
        web_harness.survey = SurveyDirectory(web_harness.working_directory / "survey")
        web_harness.site = lambda: read_site(web_harness.working_directory / "site.toml")
        yield web_harness


@pytest.fixture
def proxy(office):
    """An unreliable proxy to `office`. Teardown restores the site and deletes the survey."""
    yield (proxy := UnreliableProxy(office.web_port))
    proxy.close()
    office.post_json("survey/end", keep=False)
    shutil.rmtree(office.survey.path, ignore_errors=True)
    shutil.copy(DEMO_SITE, office.working_directory / "site.toml")
    assert not office.post_json("site", edit="name", name="Office")


def open_survey(phone, proxy, kind="Points", seconds=None):
    phone.goto(f"{proxy.proxy_url}#tab=survey")
    press_button(phone, kind)
    phone.get_by_label("Tag in your hand").select_option("keys")
    if seconds:
        phone.get_by_label("For at least").select_option(f"{seconds} s")


def read_survey_reports(office):
    files = list_visible_files(office.survey.path)
    return [report for file in files for report in read_reports(file, None, Counter())]


def wait_for_readings(office, seconds=1):
    """Wait until the recording has `seconds` more of readings, and return the current time."""
    count_readings = lambda state: sum(state["take"]["reports"].values())  # noqa: E731
    required_count = (
        count_readings(office.wait_for_state(lambda state: state["take"]))
        + MIN_READINGS_PER_S * seconds
    )
    deadline = time.time() + seconds
    office.wait_for_state(
        lambda state: count_readings(state) >= required_count and time.time() > deadline
    )
    return time.time()


def test_reload_preserves_selected_tag_and_active_recording(office, proxy, phone, create_phone):
    assert not office.post_json("site", edit="floor", name="up", z=3, first="down")
    phone.add_init_script("navigator.wakeLock.request = async (kind) => { window.awake = kind; }")
    phone.goto(f"{proxy.proxy_url}#tab=survey")
    expect(phone.locator(".hint")).to_have_text("Choose the tag in your hand")
    open_survey(phone, proxy, "Walk")
    press_button(phone, "up")
    phone.reload()
    expect(phone.locator(".hint")).to_contain_text("with keys")
    tap_map(phone, 3, 3)
    expect(phone.locator(".card")).to_contain_text("Walking · keys")
    assert phone.evaluate("window.awake") == "screen"

    press_button(phone, "Live")
    press_button(phone, "down")
    expect(phone.locator(".banner")).to_have_text("Surveying · Walking · up")
    phone.reload()
    expect(phone.locator(".floors [aria-pressed=true]")).to_have_text("up")
    expect(phone.locator(".hint")).to_have_text("Tap where you are now, to go on")

    (second_phone := create_phone()).goto(f"{proxy.proxy_url}#tab=survey&floor=up")
    expect(second_phone.get_by_text("This is being taken in another browser")).to_be_visible()
    tap_map(second_phone, 9, 9)
    expect(second_phone.locator("#toast")).to_contain_text("another browser")
    assert office.get_state()["take"]["tag"] == "keys"
    assert len(office.get_state()["take"]["ways"][0]) == 1


def test_walk_keeps_waypoints_during_outage_and_drops_hidden_segment(office, proxy, phone):
    open_survey(phone, proxy, "Walk")
    tap_map(phone, 2, 2)
    expect(phone.locator(".card")).to_contain_text("1 waypoint")
    proxy.drop_connections()
    turn_time = wait_for_readings(office)
    tap_map(phone, 4, 2)
    expect(phone.get_by_text("No connection to blepos")).to_be_visible()
    wait_for_readings(office)
    tap_map(phone, 4, 4)
    expect(phone.get_by_text("2 taps kept")).to_be_visible()
    wait_for_readings(office)
    proxy.resume_forwarding()
    expect(phone.get_by_text("kept, to be sent")).to_be_hidden()

    set_hidden(phone, True)
    hidden_until = wait_for_readings(office, 3)  # shorter gaps are not reported
    set_hidden(phone, False)
    tap_map(phone, 7, 4)
    expect(phone.get_by_text("The last leg was left out")).to_be_visible()
    wait_for_readings(office, 3)
    press_button(phone, "Finish the walk")
    expect(phone.locator(".hint")).to_have_text("Tap where you stopped")
    tap_map(phone, 7, 7)
    expect(phone.get_by_text("of the walk were left out")).to_be_visible()

    saved_reports = read_survey_reports(office)
    early_reports = [r for r in saved_reports if r.time < hidden_until]
    assert all(
        abs(r.ground_truth.y - 2) < 0.1 or abs(r.ground_truth.x - 4) < 0.1 for r in early_reports
    )
    assert all(abs(r.ground_truth.y - 2) < 0.1 for r in early_reports if r.time < turn_time)
    assert max(r.time for r in early_reports) < hidden_until - 1.5
    assert {round(r.ground_truth.x) for r in saved_reports if r.time > hidden_until} == {7}
    assert {r.tag for r in saved_reports} == {"c0de00000002"}


def test_delayed_point_is_rejected_and_hidden_point_is_quarantined(office, proxy, phone):
    open_survey(phone, proxy, seconds=5)
    proxy.pause_forwarding()
    tap_map(phone, 12, 2)
    expect(phone.locator("#toast")).to_contain_text("did not get through")
    proxy.resume_forwarding()
    expect(phone.locator(".status")).to_have_text("Live")
    assert not list(office.survey.path.rglob("*.csv"))

    tap_map(phone, 3, 8)
    expect(phone.locator(".card")).to_contain_text("Hold still")
    set_hidden(phone, True)
    office.wait_for_state(lambda state: not state["take"] or state["take"]["reports"])
    assert not read_survey_reports(office)  # training must not read data that may be discarded
    office.wait_for_state(lambda state: not state["take"])
    assert not read_survey_reports(office)
    set_hidden(phone, False)
    expect(phone.locator(".doubt")).to_contain_text("out of sight")
    press_button(phone, "Keep")
    expect(phone.locator(".card header").last).to_contain_text("1 point")
    assert {round(r.ground_truth.x) for r in read_survey_reports(office)} == {3}


def test_double_tap_in_survey_triggers_one_action(office, proxy, phone):
    open_survey(phone, proxy, seconds=2)
    double_tap(phone, "I am at the ring")
    expect(phone.locator(".card header")).to_contain_text("1 point")
    press_button(phone, "Walk")
    tap_map(phone, 2, 2)
    double_tap(phone, "Discard")
    expect(phone.get_by_role("button", name="Undo")).to_be_visible()
    tap_map(phone, 12, 8)
    wait_for_readings(office)
    tap_map(phone, 14, 8)
    double_tap(phone, "Finish the walk")
    expect(phone.locator(".card header")).to_contain_text("1 point · 1 walk")
    for button, kinds in [("Undo", ["point"]), ("Redo", ["point", "walk"])]:
        press_button(phone, button)
        expect(phone.locator("#toast")).to_contain_text(f"{button}ne")
        assert [entry.kind for entry in office.survey.list_entries()] == kinds
    assert not office.get_state()["take"]


def test_empty_or_interrupted_zone_recording_is_reported(office, proxy, phone):
    open_survey(phone, proxy, "Rooms")
    phone.get_by_label("Tag in your hand").select_option("cart")
    press_button(phone, "kitchen", exact=False)
    press_button(phone, "Finish early")
    expect(phone.get_by_text("Nothing was saved")).to_be_visible()

    phone.get_by_label("Tag in your hand").select_option("keys")
    press_button(phone, "kitchen", exact=False)
    expect(phone.locator(".card")).to_contain_text("Walk round kitchen")
    wait_for_readings(office)
    office.daemon.terminate()
    office.daemon.wait()
    office.daemon = office.start_web_service("--readings")
    expect(phone.locator(".doubt")).to_contain_text("Set aside: kitchen")
    expect(phone.locator(".room", has_text="kitchen")).to_contain_text("Tap to survey")
    assert not read_survey_reports(office)


def test_concurrent_browsers_edit_and_undo_independently(office, proxy, phone, create_phone):
    second_phone = create_phone()
    for page in (phone, second_phone):
        page.goto(f"{proxy.proxy_url}#tab=setup")
        press_button(page, "Receivers")
    press_button(phone, "Edit south-west")
    drag_on_map(second_phone, (1, 0.5), (1.6, 1))
    expect(second_phone.locator("#toast")).to_contain_text("Placed")
    submit_dialog(phone, name="door")
    get_anchor = lambda: office.site().anchors[SOUTH_WEST_ANCHOR_ID]  # noqa: E731
    assert (get_anchor().name, round(get_anchor().x)) == ("door", 2)

    for button, expected in [("Undo the last change", ("door", 1)), ("Redo", ("door", 2))]:
        press_button(second_phone, button)
        expect(second_phone.locator("#toast")).to_contain_text(f"{button[:4]}ne")
        assert (get_anchor().name, round(get_anchor().x)) == expected

    press_button(phone, "Edit door")
    assert not office.post_json("site", edit="anchor", id=SOUTH_WEST_ANCHOR_ID, name="gate")
    phone.get_by_label("Name", exact=True).fill("porch")
    press_button(phone, "Save")
    expect(phone.get_by_role("dialog")).to_contain_text("changed elsewhere")
    assert get_anchor().name == "gate"


def test_fault_banner_does_not_cover_or_shift_map(office, proxy, phone):
    phone.goto(f"{proxy.proxy_url}#tab=setup")
    expect(phone.locator(".status")).to_have_text("Live")
    corner = get_screen_position(phone, 0, 10)
    proxy.drop_connections()
    banner = phone.locator(".banner").bounding_box()
    assert get_screen_position(phone, 0, 10) == corner
    assert banner["y"] > get_screen_position(phone, 0, 0)[1]
    for tab in ("Live", "Train"):
        press_button(phone, tab)
        banner = phone.locator("#overlay .banner").bounding_box()
        assert banner["y"] + banner["height"] < get_screen_position(phone, 0, 10)[1]


def test_zone_colours_are_distinct(office, proxy, phone):
    phone.goto(proxy.proxy_url)
    expect(phone.locator(".status")).to_have_text("Live")
    names = [*office.site().zones, *(f"gone {number}" for number in range(15))]
    hue_script = "(names) => import('./static/state.js').then(({ zoneHue }) => names.map(zoneHue))"
    assert min(b - a for a, b in pairwise(sorted(phone.evaluate(hue_script, names)))) > 10


def test_double_tap_positions_only_one_anchor(office, proxy, phone):
    for id in list(office.site().anchors)[:2]:
        assert not office.post_json("site", edit="anchor", id=id, x=None, y=None)
    phone.goto(f"{proxy.proxy_url}#tab=setup")
    press_button(phone, "Receivers")
    phone.touchscreen.tap(*(position := get_screen_position(phone, 15, 0.5)))
    phone.touchscreen.tap(*position)
    expect(phone.locator("#toast")).to_contain_text("Placed")
    press_button(phone, "Undo the last change")
    expect(phone.get_by_text("Not placed")).to_have_count(2)
    proxy.pause_forwarding()  # the user taps again because there is no response
    for _ in range(2):
        tap_map(phone, 15, 0.5)
    proxy.resume_forwarding()
    expect(phone.get_by_text("Not placed")).to_have_count(1)
    assert sum(anchor.x is None for anchor in office.site().anchors.values()) == 1


def test_zone_corner_wall_and_door_edits_are_saved(office, proxy, phone):
    phone.goto(f"{proxy.proxy_url}#tab=setup")
    press_button(phone, "Rooms")
    tap_map(phone, 3, 2)
    get_corners = lambda: [(round(x), round(y)) for x, y in office.site().zones["workshop"].polygon]  # noqa: E731
    drag_on_map(phone, (0, 0), (-1, 1))
    expect(phone.locator("#toast")).to_contain_text("Changed workshop")
    press_button(phone, "Undo the last change")
    expect(phone.locator("#toast")).to_contain_text("Undone")
    drag_on_map(phone, (7, 0), (6, 1))
    expect(phone.locator("#toast")).to_have_text("Changed workshopUndo")
    drag_on_map(phone, (0, 4), (9, 2))
    expect(phone.locator("#toast")).to_contain_text("edges would cross")
    assert get_corners() == [(0, 0), (6, 1), (7, 4), (0, 4)]

    press_button(phone, "Walls")
    press_button(phone, "Draw a wall")
    tap_map(phone, 12, 0)
    tap_map(phone, 12, 4)
    press_button(phone, "Finish")
    press_button(phone, "Add doors")
    tap_map(phone, 12.3, 2)
    expect(phone.locator("#toast")).to_contain_text("Added a door")
    site = office.site()
    assert math.dist(site.walls[-1].line[1], (12, 4)) < 0.1
    assert site.doors[-1].at == pytest.approx((site.walls[-1].line[0][0], 2), abs=0.06)


def test_plan_replacement_keeps_origin_and_upload_can_be_cancelled(office, proxy, phone):
    office.upload_plan(make_image((400, 250)), metres_per_pixel=0.05, corner=(-2, 11))
    phone.goto(f"{proxy.proxy_url}#tab=setup")
    expect(phone.get_by_text("20.0 × 12.5 m")).to_be_visible()
    previous_plan = office.site().plan
    for is_cancelled in (True, False):
        with phone.expect_file_chooser() as chooser:
            press_button(phone, "Replace")
        chooser.value.set_files(make_demo_plan_upload())
        if is_cancelled:
            proxy.pause_forwarding()
            press_button(phone, "Save")
            expect(phone.locator(".hint")).to_have_text("Uploading…")
            press_button(phone, "Cancel")
            proxy.resume_forwarding()
    expect(phone.locator(".hint")).to_contain_text("lines up")
    assert office.site().plan == previous_plan
    press_button(phone, "Save")
    expect(phone.locator("#toast")).to_contain_text("Saved the plan")
    new_plan = office.site().plan
    assert new_plan.image != previous_plan.image
    assert [n * new_plan.metres_per_pixel for n in new_plan.origin_pixel] == pytest.approx(
        [2, 11], abs=0.01
    )

    press_button(phone, "Add a floor")
    submit_dialog(phone, name="up")
    press_button(phone, "Edit up")
    submit_dialog(phone, name="attic", z=2.5)
    assert office.site().floors["attic"].z == 2.5
    press_button(phone, "Remove ground")
    expect(phone.get_by_role("dialog")).to_contain_text("Its plan goes with it")
    assert office.get_state()["model"]


def test_tags_can_be_searched_tracked_and_distinguished(office, proxy, phone):
    phone.goto(proxy.proxy_url)
    rows = phone.locator(".list").first.locator(".words")
    for text, names in [("zoe", ["Zoë"]), ("00:00:02", ["keys"]), ("ward", ABSENT_TAG_NAMES[1:3])]:
        phone.get_by_label("Find").fill(text)
        expect(rows).to_contain_text(names)
        expect(rows).to_have_count(len(names))
    shorten_script = (
        "(name) => import('./static/words.js').then(({ shortened }) => shortened(name))"
    )
    assert phone.evaluate(shorten_script, ABSENT_TAG_NAMES[1]) != phone.evaluate(
        shorten_script, ABSENT_TAG_NAMES[2]
    )
    assert [phone.evaluate(COUNT_CIRCLES_SCRIPT, tags) for tags in (3, 20)] == [3, 0]

    names = phone.evaluate(
        DRAW_NAMES_SCRIPT, [f"{LONG_NAME_PREFIX}{number}" for number in range(10)]
    )
    assert len({name["text"] for name in names}) == len(names) > 3
    for a, b in combinations(names, 2):
        assert a["top"] != b["top"] or a["right"] < b["left"] or b["right"] < a["left"]

    phone.get_by_label("Find").fill("dog")
    press_button(phone, "dog", exact=False)
    expect(phone.get_by_text("19 times in 20")).to_be_visible()
    expect(phone.locator(".end", has_text="dBm")).to_have_count(4)
    for _ in range(4):
        press_button(phone, "Zoom in")
    for x, y in [(2.5, 2.5), (13.5, 7.5)]:
        office.steer(f"{x},{y}")
        wait_until(lambda position=(x, y): math.dist(get_drawn_tags(phone)["dog"], position) < 3)
        wait_until(lambda: 0 < get_screen_position(phone, *get_drawn_tags(phone)["dog"])[0] < 390)

    press_button(phone, "Away after the usual silence", exact=False)
    submit_dialog(phone, away_after_s=45)
    expect(phone.get_by_text("Away after 45 s of silence")).to_be_visible()
    press_button(phone, "Set up")
    press_button(phone, "Survey")
    phone.go_back()
    expect(phone.locator("nav [aria-current=true]")).to_have_text("Set up")
