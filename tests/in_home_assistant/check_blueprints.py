"""Every blueprint, in normal use and across a restart, an outage and a silent device."""

import json
import time

import pytest

from blepos.core.records import Availability, Position
from blepos.service.home_assistant.discovery import Discovery
from blepos.service.home_assistant.tag_state import STILL_AFTER_S, TagStateTracker
from blepos.service.topics import Topics
from tests.in_home_assistant.conftest import CAT_ADDRESS, KEYS_ADDRESS, KEYS_TAG_NAME, PROXIES, TAGS

SETTLE_S = 2  # in which an automation would have run
SIX_HOURS_S = 6 * 3600


def make_blueprint_automation(name, **inputs):
    return {
        "id": name,
        "alias": name,
        "use_blueprint": {"path": f"blepos/{name}.yaml", "input": inputs},
    }


def make_notice_action(kind, **data):
    return [{"event": "notice", "event_data": {"kind": kind, **data}}]


def get_notices(home):
    return [tuple(notice.values()) for notice in home.assistant.get_attribute("notices")]


def wait_for_lights(home, *lit_proxies):
    for proxy in PROXIES:
        home.wait_for_states(proxy, lamp="on" if proxy in lit_proxies else "off")


def start_zone_automations(home, *config_lines):
    """Start the service, and the three blueprints that act on zones. The tags begin away."""
    home.set_up_integrations()
    home.write_config(TAGS, "away_after_s = 10", *config_lines)
    home.start_daemon()
    for tag in TAGS:
        home.wait_for_states(tag, room="away")
    room_entity_ids = [home.assistant.get_entity(f"{tag}.room")["id"] for tag in TAGS]
    event_data = {"tag": "{{ tag }}", "zone": "{{ zone }}"}
    automations = [
        make_blueprint_automation("light_follows", rooms=room_entity_ids, linger=0),
        make_blueprint_automation(
            "forbidden_zone",
            tag="猫",
            zone="Bedroom",
            actions=make_notice_action("in", **event_data),
        ),
        make_blueprint_automation(
            "left_the_building", tag=KEYS_TAG_NAME, actions=make_notice_action("left", **event_data)
        ),
    ]
    assert home.assistant.load_automations(automations) == ["on"] * 3


def move_tags_to_dark_bedroom(home):
    for address in (KEYS_ADDRESS, CAT_ADDRESS):
        home.set_nearest_proxy(address, "Bedside")
    home.wait_for_states("Bedroom", count="2")
    wait_for_lights(home, "Bedside")
    home.advertise_for(SETTLE_S)
    home.assistant.turn_off_lights()
    assert get_notices(home) == [("in", "猫", "Bedroom")]


def stop_service(home):
    home.daemon.terminate()
    home.daemon.wait()


def stop_broker(home):
    home.broker.kill()
    home.broker.wait()


def start_broker(home):
    home.broker = home.start_broker()


# The functions that begin and end each kind of interruption.
INTERRUPTIONS = {
    "service restart": (stop_service, lambda home: home.start_daemon()),
    "receiver outage": (
        lambda home: home.assistant.set_entry_loaded("blepos", False),
        lambda home: home.assistant.set_entry_loaded("blepos", True),
    ),
    "broker outage": (stop_broker, start_broker),
}


def test_blueprints_trigger_on_zone_changes_and_departures(home):
    start_zone_automations(home)
    home.set_nearest_proxy(KEYS_ADDRESS, "Kitchen proxy")
    wait_for_lights(home, "Kitchen proxy")
    home.set_nearest_proxy(KEYS_ADDRESS, "Bedside")
    wait_for_lights(home, "Bedside")
    assert get_notices(home) == []
    home.set_nearest_proxy(CAT_ADDRESS, "Bedside")
    assert home.advertise_until(lambda: get_notices(home)) == [("in", "猫", "Bedroom")]
    home.set_nearest_proxy(KEYS_ADDRESS, "Sofa")
    wait_for_lights(home, "Sofa", "Bedside")  # the second tag is still in the bedroom
    home.advertisers.clear()
    home.set_nearest_proxy("C0:DE:00:00:00:03", "Sofa")  # shows that the proxies work
    wait_for_lights(home)
    home.advertise_until(lambda: len(get_notices(home)) > 1)
    assert get_notices(home)[1:] == [("left", KEYS_TAG_NAME, "Living Room")]


@pytest.mark.parametrize("interruption", INTERRUPTIONS)
def test_interruption_triggers_only_changes_made_during_it(home, interruption):
    begin_interruption, end_interruption = INTERRUPTIONS[interruption]
    start_zone_automations(home)
    move_tags_to_dark_bedroom(home)

    begin_interruption(home)
    home.wait_for_states(KEYS_TAG_NAME, room="unavailable")
    end_interruption(home)
    for tag in TAGS:
        home.wait_for_states(tag, room="Bedroom")
    home.advertise_for(SETTLE_S)
    wait_for_lights(home)
    assert get_notices(home) == [("in", "猫", "Bedroom")]

    begin_interruption(home)
    home.wait_for_states(KEYS_TAG_NAME, room="unavailable")
    del home.advertisers[KEYS_ADDRESS]
    home.set_nearest_proxy(CAT_ADDRESS, "Sofa")
    end_interruption(home)
    wait_for_lights(home, "Sofa")
    home.advertise_until(lambda: len(get_notices(home)) > 1)
    assert get_notices(home)[1:] == [("left", KEYS_TAG_NAME, "Bedroom")]


def test_home_assistant_restart_triggers_nothing(home):
    start_zone_automations(home)
    move_tags_to_dark_bedroom(home)
    home.restart_assistant()
    for tag in TAGS:
        home.wait_for_states(tag, room="Bedroom")
    home.advertise_for(SETTLE_S)
    wait_for_lights(home)
    assert get_notices(home) == []
    home.set_nearest_proxy(CAT_ADDRESS, "Sofa")
    wait_for_lights(home, "Sofa")


def test_silent_device_changes_no_light(home):
    start_zone_automations(home, "not_home_after_s = 600")
    move_tags_to_dark_bedroom(home)
    home.set_nearest_proxy(CAT_ADDRESS, "Sofa")
    wait_for_lights(home, "Sofa")
    advertisers, home.advertisers = home.advertisers, {}
    home.set_nearest_proxy("C0:DE:00:00:00:03", "Sofa")  # shows that the proxies work
    for tag in TAGS:
        home.wait_for_states(tag, room="away", presence="home")
    home.advertise_for(SETTLE_S)
    wait_for_lights(home, "Sofa")
    home.advertisers = advertisers
    home.wait_for_states(KEYS_TAG_NAME, room="Bedroom")
    home.advertise_for(SETTLE_S)
    wait_for_lights(home, "Sofa")


def test_tapped_answer_reaches_service(home):
    def get_notifications():
        return home.assistant.get_attribute("notifications")

    home.set_up_integrations()
    phone = home.assistant.get_device_id("Sofa")
    home.assistant.load_automations([make_blueprint_automation("ask_room", phone=phone)])
    home.write_config(TAGS, "learning = {question_interval_minutes = 0.5, quiet_hours = []}")
    home.start_daemon()
    home.set_nearest_proxy(KEYS_ADDRESS, "Sofa")
    notification = home.advertise_until(lambda: [n for n in get_notifications() if "title" in n])[0]
    assert KEYS_TAG_NAME in notification["message"]
    (action,) = (a for a in notification["data"]["actions"] if a["title"] == "Another room")
    home.assistant.fire_event(
        "mobile_app_notification_action", action=action["action"], reply_text="Study"
    )
    home.wait_for_states(KEYS_TAG_NAME, room="Study")
    home.advertise_until(lambda: get_notifications()[-1]["message"] == "clear_notification")


class BackdatedTag:
    """Publishes the service's own messages with a backdated `still_since`, to avoid waiting."""

    def __init__(self, home):
        self._home, self.topics = home, Topics("blepos", [KEYS_TAG_NAME])
        self._discovery = Discovery("homeassistant", "blepos", self.topics)
        self._tracker = TagStateTracker(self._discovery.build_device_id("tag", KEYS_TAG_NAME))
        self._tracker.apply_event(Availability(KEYS_TAG_NAME, True, 0, ""))
        self.publish_retained(self.topics.status.online)
        self.publish_retained(self.topics.build_availability_message(KEYS_TAG_NAME, True))
        self.publish_retained(
            self._discovery.build_tag_config(KEYS_TAG_NAME, self._tracker.state, False, False)
        )
        self.publish_position(time.time() - STILL_AFTER_S + 1)
        home.wait_for_states(KEYS_TAG_NAME, room="den", still_since="unknown")
        sensor = home.assistant.get_entity(f"{KEYS_TAG_NAME}.still_since")["id"]
        automation = make_blueprint_automation(
            "not_moved", still_since=sensor, actions=make_notice_action("still")
        )
        assert home.assistant.load_automations([automation]) == ["on"]

    def publish_retained(self, message):
        self._home.publish(message.topic, message.payload, retain=True)

    def publish_position(self, still_since):
        tracker = self._tracker
        tracker.apply_event(
            Position(KEYS_TAG_NAME, time.time(), None, None, None, None, "den", 3, 1, still_since)
        )
        self.publish_retained(self._discovery.build_state_message(tracker.id, tracker.state))


def test_not_moved_blueprint_triggers_once_after_six_hours(home):
    tag, deadline = BackdatedTag(home), time.time() + 10
    tag.publish_position(deadline - SIX_HOURS_S)
    assert home.advertise_until(lambda: get_notices(home)) == [("still",)]
    assert time.time() > deadline - 2

    tag.publish_position(None)  # as when the device is silent
    home.wait_for_states(KEYS_TAG_NAME, still_since="unknown")
    tag.publish_position(deadline - SIX_HOURS_S)
    home.advertise_for(SETTLE_S)
    assert get_notices(home) == [("still",)]
    home.restart_assistant()
    home.wait_for_states(KEYS_TAG_NAME, room="den")
    home.advertise_for(SETTLE_S)
    assert get_notices(home) == []


def test_not_moved_blueprint_triggers_after_outage_that_spans_deadline(home):
    tag, deadline = BackdatedTag(home), time.time() + 5
    tag.publish_position(deadline - SIX_HOURS_S)
    tag.publish_retained(tag.topics.status.offline)
    home.advertise_until(lambda: time.time() > deadline + SETTLE_S)
    assert get_notices(home) == []
    tag.publish_retained(tag.topics.status.online)
    assert home.advertise_until(lambda: get_notices(home)) == [("still",)]


def test_question_is_notified_once_answered_and_cleared(home):
    def publish_question(tag, age_s=0):
        number = round(1000 * (time.time() - age_s))
        question = {"question": number, "tag": tag, "text": "Which room is {{ 1 }} in now?"}
        question |= {
            "zones": ["101", "a|b's", "Hall"],
            "can_add_zone": True,
            "asked": number / 1000,
        }
        home.publish("blepos/question", json.dumps(question), retain=True)
        return number

    def get_notifications():
        return home.assistant.get_attribute("notifications")

    def tap_action(action, **data):
        """Return the answer that the notification's `action` publishes."""
        home.messages.clear()
        home.assistant.fire_event("mobile_app_notification_action", action=action["action"], **data)
        (answer,) = home.advertise_until(lambda: home.get_payloads("blepos/request/answer"))
        return json.loads(answer)

    home.set_up_integrations()
    phone = home.assistant.get_device_id("Sofa")  # the driver registers notify.mobile_app_sofa
    automation = make_blueprint_automation("ask_room", phone=phone, tags=["phone"])
    assert home.assistant.load_automations([automation]) == ["on"]
    publish_question("another tag")
    home.advertise_for(SETTLE_S)
    number = publish_question("phone", age_s=60)
    (notification,) = home.advertise_until(get_notifications)
    assert notification["message"] == "Which room is {{ 1 }} in now?"
    actions = {action["title"]: action for action in notification["data"]["actions"]}
    assert list(actions) == ["101", "a|b's", "Another room", "Hall", "Not sure"]

    home.restart_assistant()
    home.assistant.fire_event("mobile_app_notification_action", action="OPEN_GARAGE")
    home.advertise_for(2 * SETTLE_S)
    assert get_notifications() == home.get_payloads("blepos/request/answer") == []
    for title, zone in {"101": "101", "a|b's": "a|b's", "Not sure": ""}.items():
        assert tap_action(actions[title]) == {"question": number, "zone": zone}
    assert tap_action(actions["Another room"], reply_text=' "Den" ')["zone"] == '"Den"'

    home.publish("blepos/question", "", retain=True)
    publish_question("phone")
    home.advertise_until(lambda: len(get_notifications()) == 2)
    assert get_notifications()[0] == {
        "message": "clear_notification",
        "data": {"tag": notification["data"]["tag"]},
    }
