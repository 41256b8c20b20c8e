"""The forwarding of motion, occupancy and presence sensors."""

import json

from tests.in_home_assistant.conftest import KEYS_ADDRESS, KEYS_TAG_NAME, TAGS

MOTION = {"device_class": "motion"}


def get_motion_events(home):
    """Return the forwarded events as (sensor's object id, zone, state) tuples."""
    return [
        (event["sensor"].removeprefix("binary_sensor."), event["zone"], event["state"])
        for event in map(json.loads, home.get_payloads("blepos/motion"))
    ]


def test_changes_of_sensors_in_areas_are_forwarded(home):
    set_state = home.assistant.set_sensor_state
    set_state("hall", "on", area="Hall")
    home.set_up_integrations()
    set_state("door", "on", "door", area="Hall")
    set_state("unassigned", "on")
    set_state("radar", "on", "occupancy", device="Sofa")
    set_state("radar", "on", "occupancy", device="Sofa")
    set_state("hall", "unavailable", area="Hall")
    set_state("bed", "off", "presence", area="Bedroom")
    home.assistant.update_device("Sofa", "Study")
    expected_events = [
        ("hall", "Hall", "on"),
        ("radar", "Living Room", "on"),
        ("hall", "Hall", "off"),
        ("bed", "Bedroom", "off"),
        ("radar", "Living Room", "off"),
        ("radar", "Study", "on"),
    ]
    home.advertise_until(lambda: expected_events[-1] in get_motion_events(home))
    assert get_motion_events(home) == expected_events
    assert "blepos/motion" not in home.fetch_retained_messages()

    home.messages.clear()
    home.write_config(TAGS)
    home.start_daemon()
    current_states = {("radar", "Study", "on"), ("bed", "Bedroom", "off")}
    home.advertise_until(lambda: set(get_motion_events(home)) == current_states)


def test_own_occupancy_and_sensors_derived_from_it_are_not_forwarded(home):
    home.set_up_integrations()
    home.write_config(TAGS)
    home.start_daemon()
    home.set_nearest_proxy(KEYS_ADDRESS, "Bedside")
    home.wait_for_states("Bedroom", occupancy="on")
    home.wait_for_states("Living Room", occupancy="off")
    occupancy_id = home.assistant.get_entity("Living Room.occupancy")["id"]
    home.assistant.set_sensor_state("real", "off")
    templates = {"derived": occupancy_id, "independent": "binary_sensor.real"}
    sensors = [
        {"name": name, "unique_id": name, "state": f"{{{{ is_state('{id}', 'on') }}}}"}
        for name, id in templates.items()
    ]
    group = {"platform": "group", "name": "group", "unique_id": "group", "entities": [occupancy_id]}
    home.assistant.set_up_component("template", [{"binary_sensor": [s | MOTION for s in sensors]}])
    home.assistant.set_up_platform("binary_sensor", group | MOTION)
    for name in ("derived", "independent", "group"):
        home.assistant.set_entity_area(f"binary_sensor.{name}", "Living Room")
    home.assistant.set_entity_area(occupancy_id, "Living Room")

    home.set_nearest_proxy(KEYS_ADDRESS, "Sofa")
    home.wait_for_states(KEYS_TAG_NAME, room="Living Room")
    for name in ("derived", "group"):
        home.advertise_until(lambda n=name: home.assistant.get_state(f"binary_sensor.{n}") == "on")
    home.assistant.set_sensor_state("real", "on")
    home.advertise_until(lambda: ("independent", "Living Room", "on") in get_motion_events(home))
    events = get_motion_events(home)
    assert {sensor for sensor, _, state in events if state == "on"} == {"independent"}
    assert {sensor for sensor, *_ in events} <= templates.keys()
