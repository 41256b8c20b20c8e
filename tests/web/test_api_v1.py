"""`/api/v1` of a running service, checked against its OpenAPI description."""

import json

from jsonschema import Draft202012Validator

from tests.support import ROOT, wait_until

CONFIG = """
[tags]
phone = { id = "c0:de:00:00:00:01" }
keys = { id = "c0:de:00:00:00:02", away_after_s = 2 }
unused = { id = "c0:de:00:00:00:03" }
[people.Ann]
tags = ["phone"]
"""
SITE = """
name = "Flat"
zones.kitchen.polygon = [[0, 0], [4, 0], [4, 4]]
anchors = { a = { zone = "kitchen" }, b = { zone = "study" } }
"""


def test_responses_give_current_state_and_match_openapi_description(web_harness):
    (web_harness.working_directory / "blepos.toml").write_text(CONFIG)
    (web_harness.working_directory / "site.toml").write_text(SITE)
    web_harness.start_broker()
    web_harness.start_web_service("--readings")

    def get_json(path, status=200, **headers):
        with web_harness.send_request("GET", path, **headers) as response:
            assert (response.status, response.headers.get_content_type()) == (
                status,
                "application/json",
            )
            return json.load(response)

    description = get_json("/api/v1/openapi.json")
    assert description == json.loads((ROOT / "docs/schemas/openapi.json").read_text())
    for schema in description["components"]["schemas"].values():
        schema |= {"additionalProperties": False, "required": [*schema["properties"]]}

    def get_resource(name, status=200, **headers):
        responses = description["paths"][f"/api/v1/{name}"]["get"]["responses"]
        schema = responses[str(status)]["content"]["application/json"]["schema"]
        body = get_json(f"/api/v1/{name}", status, **headers)
        Draft202012Validator(schema | {"components": description["components"]}).validate(body)
        return body

    def publish_and_get_presence(*tag_numbers):
        readings = [
            {"tag": f"c0:de:00:00:00:0{number}", "anchor": anchor, "rssi": rssi}
            for number in tag_numbers
            for anchor, rssi in (("a", -50), ("b", -90))
        ]
        web_harness.publish("blepos/reading", json.dumps(readings))
        return {p["tag"]: (p["zone"], p["present"]) for p in get_resource("positions")}

    assert get_resource("positions") == get_resource("people") == []
    present, away = ("kitchen", True), ("kitchen", False)
    wait_until(lambda: publish_and_get_presence(1, 2, 9) == {"phone": present, "keys": present})
    wait_until(lambda: publish_and_get_presence(1) == {"phone": present, "keys": away})
    assert [(p["name"], p["zone"], p["tag"]) for p in get_resource("people")] == [
        ("Ann", "kitchen", "phone")
    ]
    assert [(z["name"], z["polygon"], z["tags"], z["people"]) for z in get_resource("zones")] == [
        ("kitchen", [[0, 0], [4, 0], [4, 4]], ["phone"], ["Ann"]),
        ("study", None, [], []),
    ]
    for path in description["paths"]:
        assert get_resource(name := path.rpartition("/")[2], 401, Authorization="")["error"]
        assert get_resource(name, 403, Host="other.example")["error"]


def test_tag_with_restored_zone_is_present_before_its_first_reading(web_harness):
    (web_harness.working_directory / "blepos.toml").write_text(CONFIG)
    (web_harness.working_directory / "site.toml").write_text(SITE)
    web_harness.start_broker()
    service = web_harness.start_web_service("--readings")

    def get_presence():
        with web_harness.send_request("GET", "/api/v1/positions") as response:
            return [(p["tag"], p["zone"], p["present"]) for p in json.load(response)]

    def publish_and_get_presence():
        readings = [
            {"tag": "c0:de:00:00:00:01", "anchor": anchor, "rssi": rssi}
            for anchor, rssi in (("a", -50), ("b", -90))
        ]
        web_harness.publish("blepos/reading", json.dumps(readings))
        return get_presence()

    expected = [("phone", "kitchen", True)]
    wait_until(lambda: publish_and_get_presence() == expected)
    service.terminate()
    service.wait()
    web_harness.start_web_service("--readings")
    wait_until(get_presence)
    assert get_presence() == expected
