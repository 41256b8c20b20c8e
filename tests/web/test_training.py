"""The Train tab and zone corrections, in a household with one zone per receiver."""

import io

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from blepos.application.model_registry import MAX_AUTOMATIC_MODELS, ModelMetadata, ModelRegistry
from blepos.core.site import Anchor, Site
from blepos.methods.zones.unsurveyed import build_unsurveyed_model
from blepos.storage.edits.site import format_site_toml
from blepos.storage.model_file import write_model
from tests.support import wait_until
from tests.web.harness import double_tap, press_button

pytestmark = pytest.mark.long

SITE = Site("Home", anchors={name: Anchor(zone=name) for name in ("kitchen", "study", "bedroom")})
RSSI_BY_ANCHOR = {"kitchen": -55, "study": -80, "bedroom": -85}


@pytest.fixture
def household_harness(web_harness):
    (web_harness.working_directory / "site.toml").write_text(format_site_toml(SITE))
    (web_harness.working_directory / "blepos.toml").write_text('[tags.anna]\nid = "anna"\n')
    return web_harness


def add_and_activate_model(registry, name, **metadata):
    write_model(build_unsurveyed_model(replace(SITE, name=name)), model := io.BytesIO())
    registry.activate_model(
        registry.add_model(model.getvalue(), ModelMetadata(kind="zones", **metadata))
    )


def test_comparison_shows_replaced_model_and_double_tap_trains_once(household_harness, phone):
    add_and_activate_model(
        registry := ModelRegistry(household_harness.working_directory / "site.model"),
        "good",
        hit_rate=0.91,
    )
    add_and_activate_model(registry, "rejected", hit_rate=0.42)
    household_harness.start_web_service("--readings")
    phone.goto(household_harness.web_url)
    press_button(phone, "Train")
    active_card, previous_card = (phone.locator(".pair .card").nth(number) for number in (0, 1))
    previous_card.get_by_role("button", name="Restore").tap()
    expect(active_card).to_contain_text("91%")
    expect(previous_card).to_contain_text("Set aside42%")
    phone.locator("#shield").wait_for(state="detached")
    double_tap(phone, "Train again")
    expect(active_card).to_contain_text("Rooms only")
    expect(previous_card).to_contain_text("Before91%")


def test_tap_corrects_zone_and_switch_enables_learning(household_harness, phone):
    household_harness.start_broker()
    household_harness.start_web_service("--readings")
    phone.goto(household_harness.web_url)
    household_harness.publish_until_positioned("anna", rssi_by_anchor=RSSI_BY_ANCHOR)
    press_button(phone, "anna")
    press_button(phone, "bedroom")
    wait_until(lambda: household_harness.get_payloads("blepos/zone/anna")[-1] == "bedroom")
    press_button(phone, "Undo")
    wait_until(lambda: household_harness.get_payloads("blepos/zone/anna")[-1] == "kitchen")
    press_button(phone, "study")
    wait_until(lambda: household_harness.get_payloads("blepos/zone/anna")[-1] == "study")

    press_button(phone, "Train")
    phone.get_by_label("Learn from daily life").tap()
    expect(phone.get_by_text("It will train in 60 min")).to_be_visible()
    assert "[learning]" in (household_harness.working_directory / "blepos.toml").read_text()
    expect(phone.get_by_text("1 correction")).to_be_visible()
    press_button(phone, "Learn now")
    expect(phone.locator(".pair")).to_contain_text("Before")
    (correction_file,) = household_harness.working_directory.glob("survey/*")
    assert ",study," in correction_file.read_text()
    phone.get_by_label("Learn from daily life").tap()
    wait_until(lambda: household_harness.get_payloads("blepos/learning")[-1] == "")


def test_automatically_trained_models_do_not_evict_user_models(tmp_path):
    registry = ModelRegistry(tmp_path / "site.model")
    for number in range(15):
        add_and_activate_model(registry, str(number), by_itself=number > 1)
    assert [model.number for model in registry.list_models()][MAX_AUTOMATIC_MODELS - 1 :] == [
        13,
        2,
        1,
    ]
