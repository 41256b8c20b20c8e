"""The dashboard card, in Home Assistant's own frontend in Chromium."""

import json
import signal
import time

import pytest
from playwright.sync_api import expect

from blepos.service.mqtt.embedded_broker import reserve_port
from tests.in_home_assistant.conftest import CAT_ADDRESS, KEYS_ADDRESS, KEYS_TAG_NAME, PROXIES, TAGS
from tests.web.conftest import browser  # noqa: F401
from tests.web.harness import HTML_INJECTION, make_demo_plan_upload

CONFIG_LINES = "away_after_s = 10", f'people."{HTML_INJECTION}".tags = ["{KEYS_TAG_NAME}"]'
PLAN = 'plan = {image = "plan.png", metres_per_pixel = 0.02, origin_pixel = [0, 500]}\n'
POLYGONS = """
[zones]
Kitchen.polygon = [[10, 5], [16, 5], [16, 10], [10, 10]]
"Living Room".polygon = [[0, 0], [8, 0], [8, 5], [0, 5]]
Bedroom.polygon = [[0, 5], [6, 5], [6, 10], [0, 10]]
"""


@pytest.fixture
def http_port():
    return reserve_port()


def open_dashboard(home, browser):  # noqa: F811
    """Return a page that shows a dashboard with the card, and can reach only Home Assistant."""
    cards = [{"type": "custom:blepos-card", "title": "Who is where"}]
    (home.ha_directory / "dashboard.yaml").write_text(json.dumps({"views": [{"cards": cards}]}))
    url = f"http://127.0.0.1:{home.http_port}"
    tokens = {
        "access_token": home.assistant.create_access_token(f"{url}/"),
        "expires": 1000 * (time.time() + 1800),
        "hassUrl": url,
        "clientId": f"{url}/",
    }
    page = browser.new_page(viewport={"width": 420, "height": 720}, service_workers="block")
    page.route(lambda request_url: not request_url.startswith(url), lambda route: route.abort())
    page.add_init_script(f"localStorage.hassTokens = {json.dumps(json.dumps(tokens))}")
    page.goto(f"{url}/test-card", wait_until="commit")
    return page


def test_card_shows_occupants_in_tiles_then_on_floor_plan(home, browser):  # noqa: F811
    def wait_for_occupants(zone, *names):
        buttons = card.get_by_role("group", name=zone, exact=True).get_by_role("button")
        home.advertise_until(lambda: buttons.all_text_contents() == [*names])

    home.set_up_integrations()
    home.write_config(TAGS, *CONFIG_LINES)
    home.set_nearest_proxy(KEYS_ADDRESS, "Sofa")
    page = open_dashboard(home, browser)
    card = page.locator("blepos-card")
    expect(card).to_contain_text("Waiting for blepos", timeout=120_000)
    home.start_daemon()
    wait_for_occupants("Living Room", HTML_INJECTION)
    wait_for_occupants("Away", "猫")
    assert card.locator("svg, img").count() == 0

    (home.blepos_directory / "plan.png").write_bytes(make_demo_plan_upload()["buffer"])
    anchors = "".join(f'anchors."{id}".zone = "{area}"\n' for id, area in PROXIES.values())
    (home.blepos_directory / "site.toml").write_text(f'name = "Home"\n{PLAN}{anchors}{POLYGONS}')
    home.daemon.send_signal(signal.SIGHUP)
    home.set_nearest_proxy(CAT_ADDRESS, "Kitchen proxy")
    home.advertise_until(lambda: card.locator("polygon.occupied").count() == 2)
    wait_for_occupants("Kitchen", "猫")
    plan_box = card.locator("image").bounding_box()
    kitchen_box = card.get_by_role("group", name="Kitchen").bounding_box()
    centre_x = kitchen_box["x"] + kitchen_box["width"] / 2 - plan_box["x"]
    centre_y = kitchen_box["y"] + kitchen_box["height"] / 2 - plan_box["y"]
    assert (16 * centre_x / plan_box["width"], 10 - 10 * centre_y / plan_box["height"]) == (
        pytest.approx((13, 7.5), abs=0.1)
    )
    assert "blepos/layout" not in home.fetch_retained_messages()

    home.daemon.terminate()
    wait_for_occupants("Not known", HTML_INJECTION, "猫")
    assert card.locator("polygon.occupied").count() == 0
    card.get_by_role("button", name="猫").click()
    expect(page.locator("ha-more-info-dialog")).to_be_attached()
