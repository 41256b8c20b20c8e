"""The question card, the zones' status, and the list of answers and corrections."""

import time

import pytest
from playwright.sync_api import expect

from blepos.core.records import Report, ZoneInfo
from blepos.storage.edits.site import format_site_toml
from blepos.storage.survey.directory import SurveyDirectory
from blepos.storage.survey.labels import list_label_entries
from tests.service.test_questions import (
    ANCHORS,
    CONFIG,
    RSSI_BY_ROOM,
    SITE,
    TAG_ID,
    write_learning_sample,
)
from tests.support import wait_until
from tests.web.harness import double_tap, press_button, submit_dialog
from tests.web.test_household import FakeEspresenseNodes

pytestmark = pytest.mark.long

TRAINING_TIMEOUT_MS = 180_000


def start_service(harness, config):
    (harness.working_directory / "site.toml").write_text(format_site_toml(SITE))
    (harness.working_directory / "blepos.toml").write_text(config)
    harness.start_broker()
    harness.start_web_service("--readings")


@pytest.fixture
def start_in_study(web_harness, request):
    """A function that starts the service, with `[learning]` options and a tag in the study."""

    def start_with_options(learning_toml):
        write_learning_sample(web_harness.working_directory)
        config = CONFIG.format(top_level="", learning=learning_toml)
        start_service(web_harness, config.replace("[readings]", "[espresense]"))
        rssi_by_anchor = dict(zip(ANCHORS, RSSI_BY_ROOM["study"], strict=True))
        request.addfinalizer(FakeEspresenseNodes(web_harness, rssi_by_anchor, TAG_ID).stopped.set)

    return start_with_options


def list_label_zones(harness):
    return [entry.zone for entry in list_label_entries(harness.working_directory / "survey")]


def write_label(harness, kind, zone):
    now = time.time() - 600
    writer = SurveyDirectory(harness.working_directory / "survey").create_entry(kind)
    label = zone and ZoneInfo(zone)
    writer.write([Report(now, now, TAG_ID, "hall", [0], [-60], ground_truth=label)])
    writer.close(finished=True)


def test_answer_adds_room_to_status_and_can_be_removed(web_harness, phone, start_in_study):
    start_in_study("")
    phone.goto(web_harness.web_url)
    card = phone.get_by_role("region", name="Question")
    expect(card).to_contain_text("Which room is phone in now?", timeout=TRAINING_TIMEOUT_MS)
    expected_zones = web_harness.get_state()["question"]["zones"]
    expect(card.get_by_role("button")).to_have_text([*expected_zones, "Another room", "Not sure"])

    press_button(phone, "Another room")
    phone.locator("dialog [name=zone]").fill("Away")
    press_button(phone, "Answer")
    expect(phone.get_by_role("dialog")).to_contain_text("another meaning")
    submit_dialog(phone, zone="study")
    expect(phone.locator(".room", has_text="study")).to_contain_text(
        "phone", timeout=TRAINING_TIMEOUT_MS
    )
    press_button(phone, "Train")
    expect(phone.locator(".row", has_text="From answers")).to_contain_text(
        "studyFrom answersKnown", timeout=TRAINING_TIMEOUT_MS
    )
    expect(phone.locator(".row", has_text="From its receiver")).to_have_count(len(ANCHORS))
    expect(phone.locator(".row", has_text="Answer: study")).to_contain_text("phone")
    press_button(phone, "Remove number 1")
    expect(phone.locator(".room", has_text="study")).to_have_count(0, timeout=TRAINING_TIMEOUT_MS)
    assert list_label_zones(web_harness) == []


def test_double_tap_answers_once_and_undo_removes_answer(web_harness, phone, start_in_study):
    start_in_study("questions = false")
    start_time = time.time()
    phone.goto(f"{web_harness.web_url}#tab=train")
    ask_button = phone.get_by_role("button", name="Ask me now")
    card = phone.get_by_role("region", name="Question")
    ask_button.wait_for(timeout=TRAINING_TIMEOUT_MS)
    # A question needs 15 s of the current stay.
    web_harness.wait_for_state(lambda state: state["now"] > start_time + 20)
    ask_button.tap()
    card.locator("button:enabled").first.wait_for(timeout=TRAINING_TIMEOUT_MS)
    double_tap(phone, "hall")
    expect(phone.locator("#toast")).to_contain_text("blepos learns hall")
    assert list_label_zones(web_harness) == ["hall"]
    press_button(phone, "Undo")
    wait_until(lambda: list_label_zones(web_harness) == [])


def test_every_label_can_be_reached_removed_and_restored(web_harness, phone):
    write_label(web_harness, "correction", "bedroom")
    for zone in [*["hall"] * 33, None]:
        write_label(web_harness, "answer", zone)
    start_service(web_harness, f'[tags.phone]\nid = "{TAG_ID}"\n')
    phone.goto(f"{web_harness.web_url}#tab=survey")
    expect(phone.locator(".row").first).to_contain_text("Answer: not surephone · 10 min ago")
    for count in 10, 10, 5:
        press_button(phone, f"Show {count} more")
    expect(phone.locator(".row")).to_have_count(35)
    expect(phone.locator(".row").last).to_contain_text("Correction: bedroom")
    press_button(phone, "Remove number 1")
    expect(phone.locator(".row")).to_have_count(34)
    assert "bedroom" not in list_label_zones(web_harness)
    phone.locator("#toast").get_by_role("button", name="Undo").tap()
    expect(phone.locator(".row").last).to_contain_text("Correction: bedroom")
