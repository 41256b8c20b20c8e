"""Times, days and visits on the History tab, in a browser."""

import re
import shutil
import time

import pytest
from playwright.sync_api import expect

from blepos import History
from blepos.core.people import PeopleTracker
from blepos.storage.history.times import parse_time
from tests.storage.history.helpers import make_position, write_history
from tests.support import DEMO_MODEL, wait_until
from tests.web.harness import press_button

pytestmark = pytest.mark.long

NAMES = {"z1": "Zoë", **{f"t{n}": f"tag {n}" for n in range(5)}}


@pytest.fixture
def service(web_harness, phone):
    """A service with a custom history that is switched off, and `phone` on its History tab.

    Three days ago Zoë entered the kitchen at noon. Two days ago she entered the office at 01:00,
    made 300 visits of 2 s from 09:00, and was in the hall from 23:00 until yesterday's noon.
    """
    today, directory = time.time(), web_harness.working_directory

    def get_time(days_ago, time_of_day):
        day = time.strftime(
            "%Y-%m-%d", time.localtime(parse_time("12:00", today) - days_ago * 86_400)
        )
        return parse_time(f"{day} {time_of_day}", today)

    visits = [
        (get_time(3, "12:00"), "kitchen"),
        (get_time(2, "01:00"), "office"),
        *((get_time(2, "09:00") + 2 * n, ("kitchen", "office")[n % 2]) for n in range(300)),
        (get_time(2, "23:00"), "hall"),
        (get_time(1, "12:00"), "hall"),
    ]
    events = [make_position(at, zone, id="z1") for at, zone in visits]
    events += [make_position(visits[-1][0] + s, id=f"t{n}") for s in (0, 5) for n in range(5)]
    for event in events:
        event.tag = NAMES[event.id]
    write_history(
        directory / "where.db", events, names=NAMES, people=PeopleTracker({"Ann": ["Zoë"]})
    )
    shutil.copy(DEMO_MODEL, directory / "site.model")
    (directory / "blepos.toml").write_text("#off [history]\n#off file = 'where.db'\n")
    service = web_harness.start_web_service()
    phone.goto(web_harness.web_url)
    press_button(phone, "History")
    return service


def get_timeline_button(page, name):
    return page.locator(".timeline button", has_text=name)


def test_past_day_has_correct_times_and_every_visit_is_reachable(service, phone):
    timeline, time_input = get_timeline_button(phone, "Zoë"), phone.get_by_label("Time of day")
    press_button(phone, "The day before")
    expect(time_input).to_have_value("00:00:00")
    expect(timeline).to_contain_text("kitchen")
    expect(phone.locator(".ends > small")).to_have_text(
        [re.compile(r"^12:00\sAM"), re.compile(r"^11:59\sPM")]
    )
    slider, day = (
        phone.get_by_label("Time", exact=True),
        phone.get_by_label("Day", exact=True).input_value(),
    )
    slider.fill(slider.get_attribute("max"))
    expect(time_input).to_have_value("23:59:59")
    expect(get_timeline_button(phone, "Ann")).to_contain_text("hall")

    timeline.tap()
    phone.get_by_text("303 visits").tap()
    visit_rows = phone.locator("details .row")
    expect(visit_rows.first).to_contain_text(
        re.compile(r"\w{3} \d+, 12:00:00\sPM to \w{3} \d+, 1:00:00\sAM")
    )
    for offset in range(50, 303, 50):
        phone.get_by_role("button", name="Later").click()
        expect(phone.locator(".pages")).to_contain_text(f"{offset + 1} to")
    expect(visit_rows).to_have_count(3)

    time_input.fill("09:04:01")
    expect(timeline).to_contain_text("kitchen")
    press_button(phone, "5 min")
    expect(slider).to_have_attribute("max", "300")  # under a second per pixel
    slider.fill(str(int(slider.input_value()) + 2))
    time_input.blur()
    expect(time_input).to_have_value("09:04:03")
    expect(timeline).to_contain_text("office")
    phone.wait_for_url(re.compile(rf"time={parse_time(f'{day} 09:04:03', 0):.0f}&zoom=300"))
    phone.reload()
    expect(time_input).to_have_value("09:04:03")
    expect(phone.get_by_label("Day", exact=True)).to_have_value(day)
    expect(timeline).to_contain_text("office")

    service.terminate()
    service.wait()
    time_input.fill("23:30:00")
    expect(timeline).to_contain_text("not loaded")


def test_search_ignores_accents_and_switched_off_history_can_be_forgotten(
    web_harness, service, phone
):
    phone.get_by_label("Find").fill("zoe")
    expect(phone.locator(".timeline")).to_have_count(1)
    get_timeline_button(phone, "Zoë").tap()
    press_button(phone, "Forget this tag's history")
    press_button(phone, "Forget")
    expected_names = [f"tag {n}" for n in range(5)]
    wait_until(lambda: History(web_harness.working_directory / "where.db").tags() == expected_names)


def test_zone_rename_continues_ongoing_visit(web_harness):
    web_harness.start_broker()
    shutil.copy(DEMO_MODEL, web_harness.working_directory / "site.model")
    (web_harness.working_directory / "blepos.toml").write_text("[history]\n[tags.keys]\nid = 'k1'")
    service = web_harness.start_web_service("--readings")
    web_harness.publish_until_positioned("k1")
    assert not web_harness.post_json("site", edit="zone", was="kitchen", name="galley")
    wait_until(
        lambda: (
            web_harness.publish_until_positioned("k1")
            or web_harness.get_positions()[-1]["zone"] == "galley"
        )
    )
    service.terminate()
    service.wait()
    visits = History(web_harness.working_directory / "history.db").visits()
    assert [visit.zone for visit in visits] == ["galley"]
