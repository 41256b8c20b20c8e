"""Tests of importing an ESPresense-companion configuration."""

import json
import shlex
import stat

import pytest
import tomlkit
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from blepos.errors import InputError
from blepos.storage.companion import convert_companion_config
from blepos.storage.config import read_config
from blepos.storage.site import read_site
from tests.service.conftest import harness  # noqa: F401
from tests.support import run_blepos, wait_until

IRK_HEX = "ec0234a357c8ad05341010a60a397d9b"
HOUSE_YAML = """
mqtt:
  host: 127.0.0.1
  port: 1883
  ssl: false
  username: companion
  password: 0123#é
gps: {latitude: 50, longitude: 14}
away_timeout: 90
floors:
  - id: first
    name: Downstairs
    bounds: [[0, 0, 0], [12, 6, 2.8]]
    rooms:
      - name: Kitchen
        points: [[0, 0], [6, 0], [6, 6], [0, 6], [0, 0]]
      - name: Bathroom
        points: [[6, 0], [12, 0], [12, 6], [6, 6]]
  - name: Up Stairs
    bounds: [[0, 0, 3.1], [12, 6, 5.9]]
    rooms:
      - name: Kid's Room
        points: [[0, 0], [6, 0], [6, 6], [0, 6]]
      - name: Bathroom
        points: [[6, 0], [12, 0], [12, 6], [6, 6]]
      - name: No
        points: [[0, 0], [1, 1]]
  - id: outside
    bounds: [[-10, -10, -10], [28, 30, 20]]
nodes:
  - {name: Kitchen, point: [1, 3, 0.9], floors: [first]}
  - {name: WashRoom, point: [11, 3, 1.2], floors: [first, up_stairs, outside]}
  - {name: Kid's Room, point: [1, 3, 3.6], floors: [up_stairs]}
  - {id: bath2, name: Shower, point: [12.1, 3, 4.1]}
  - {name: Roomba, point: [5, 5, 0], stationary: false}
  - {name: Spare, point: [5, 5, 0], enabled: no}
devices:
  - name: "*"
  - id: "tile:*"
"""


def test_import_converts_house_and_lists_skipped_entries():
    imported = convert_companion_config(HOUSE_YAML.encode(), "config.yaml")
    site = imported.site
    assert {name: floor.z for name, floor in site.floors.items()} == {
        "Downstairs": 0,
        "Up Stairs": 3.1,
    }
    assert {id: (a.name, a.z, a.floor, a.zone) for id, a in site.anchors.items()} == {
        "kitchen": ("Kitchen", 0.9, "Downstairs", "Kitchen"),
        "wash_room": ("WashRoom", 1.2, "Downstairs", "Bathroom (Downstairs)"),
        "kid_s_room": ("Kid's Room", 0.5, "Up Stairs", "Kid's Room"),
        "bath2": ("Shower", 1.0, "Up Stairs", "Bathroom (Up Stairs)"),
    }
    assert site.zones["Kitchen"].polygon == [(0, 0), (6, 0), (6, 6), (0, 6)]
    assert (imported.password, imported.config["away_after_s"]) == ("0123#é", 90)
    assert "tags" not in imported.config
    assert [note.partition(":")[0] for note in imported.notes] == [
        *("gps", "room No", "floor outside", "room Bathroom", "room Bathroom"),
        *("node Roomba", "node Spare", "devices name *, tile"),
    ]


def test_floors_with_zero_based_heights_are_stacked():
    zero_based_yaml = HOUSE_YAML.replace("0, 3.1]", "0, 0]").replace("3, 3.6]", "3, 0.5]")
    site = convert_companion_config(zero_based_yaml.encode(), "").site
    assert site.floors["Up Stairs"].z == 3
    assert (site.anchors["kid_s_room"].floor, site.anchors["kid_s_room"].z) == ("Up Stairs", 0.5)


def test_rooms_of_enclosing_floor_merge_into_ground_floor():
    garden = "20]]\n    rooms: [{name: Garden, points: [[-9, -9], [20, -9], [20, 20], [-9, 20]]}]"
    site = convert_companion_config(HOUSE_YAML.replace("20]]", garden).encode(), "").site
    assert (len(site.floors), site.zones["Garden"].floor) == (2, "Downstairs")
    assert site.anchors["kitchen"].zone == "Kitchen"


def test_specific_devices_become_tags_and_notes_omit_irks():
    devices = (
        f"  - {{id: 'irk:{IRK_HEX}', name: Ann}}\n  - id: keys\n  - id: 'irk:{IRK_HEX[:-1]}'\n"
    )
    imported = convert_companion_config((HOUSE_YAML + devices).encode(), "")
    assert imported.config["tags"] == {"Ann": {"irk": IRK_HEX}, "keys": {"id": "keys"}}
    assert IRK_HEX[:20] not in str(imported.notes)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_crlf_give_same_result(encoding):
    assert convert_companion_config(
        HOUSE_YAML.replace("\n", "\r\n").encode(encoding), ""
    ) == convert_companion_config(HOUSE_YAML.encode(), "")


ALIAS_BOMB_YAML = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no `floors` or `nodes`"),
        ("floors: []", "no node"),
        (HOUSE_YAML.replace("0123#é", '"hunter2'), "not valid YAML"),
        (HOUSE_YAML.replace("  port", "\tport"), "line 4"),
        (HOUSE_YAML.replace("[1, 3, 0.9]", "[1]"), r"node Kitchen: \[1\] is no point"),
        (HOUSE_YAML.replace("[1, 3, 0.9]", "[1, .nan, nan]"), "is no point"),
        (
            HOUSE_YAML.replace("[6, 0], [6, 6], [0, 6], [0, 0]", "6"),
            r"floors\[0\].rooms\[0\].points",
        ),
        ("nodes: " + "[" * 2000, "nested too deeply"),
        ("nodes: &a [*a]", "nested too deeply"),
        (ALIAS_BOMB_YAML, "aliases"),
        ("#" * 300_000, "over the limit"),
    ],
    ids=lambda value: value[:12],
)
def test_invalid_file_is_rejected_with_cause(text, cause):
    with pytest.raises(InputError, match=f"^c.yaml: .*{cause}") as error:
        convert_companion_config(text.encode(), "c.yaml")
    assert "hunter2" not in str(error.value)


names = st.sampled_from(["away", "Hall", "hall", "0a", "a", ":", "客厅", "1", ""]) | st.text(
    max_size=4
)
id_and_name_fields = {"id": names, "name": names}
lengths = st.integers(-4, 8)
rooms = st.fixed_dictionaries(
    {"points": st.lists(st.lists(lengths, min_size=2, max_size=2), max_size=4)},
    optional=id_and_name_fields,
)
xyz = st.lists(lengths, min_size=3, max_size=3)
floors = st.fixed_dictionaries(
    {},
    optional=id_and_name_fields
    | {"bounds": st.lists(xyz, max_size=2), "rooms": st.lists(rooms, max_size=3)},
)
nodes = st.fixed_dictionaries(
    {"point": xyz}, optional=id_and_name_fields | {"floors": st.lists(names, max_size=2)}
)
files = st.fixed_dictionaries(
    {
        "floors": st.lists(floors, max_size=3),
        "nodes": st.lists(nodes, max_size=3).map(lambda n: [*n, {"id": "n", "point": [0, 0, 0]}]),
        "devices": st.lists(st.fixed_dictionaries({}, optional=id_and_name_fields), max_size=3),
        "mqtt": st.dictionaries(st.sampled_from(["host", "port", "username", "password"]), names),
    }
)


@settings(max_examples=60)
@given(files)
def test_any_import_result_is_a_valid_site_and_config(tmp_path_factory, file):
    imported, directory = (
        convert_companion_config(yaml.safe_dump(file).encode(), ""),
        tmp_path_factory.getbasetemp(),
    )
    (directory / "site.toml").write_text(imported.site_toml)
    (directory / "blepos.toml").write_text(tomlkit.dumps(imported.config))
    assert read_site(directory / "site.toml") == imported.site
    assert read_config(directory / "blepos.toml").espresense


@pytest.mark.long
def test_import_train_and_run_publish_zones_without_manual_edits(harness):  # noqa: F811
    source, directory = harness.directory / "companion.yaml", harness.directory / "new folder"
    source.write_text(HOUSE_YAML.replace("1883", str(harness.port)))
    result = run_blepos("import", source, "--output", directory)
    assert "node Roomba: left out" in result.stdout
    assert "0123" not in result.stdout + (directory / "blepos.toml").read_text().replace(
        str(harness.port), ""
    )
    assert stat.S_IMODE((directory / "mqtt.password").stat().st_mode) == 0o600
    train_arguments, run_arguments = (
        shlex.split(line)[1:] for line in result.stdout.splitlines()[-2:]
    )
    assert run_blepos(*train_arguments).returncode == 0
    harness.start_broker()
    harness.start_blepos(*(word for word in run_arguments if word != "--web"))

    def publish_and_check_zone(zone, rssi_values):
        for node, rssi in zip(
            ("kitchen", "washroom", "kid_s_room", "bath2"), rssi_values, strict=True
        ):
            harness.publish(
                f"espresense/devices/keys/{node}", json.dumps({"id": "keys", "rssi": rssi})
            )
        return harness.get_payloads("blepos/zone/keys")[-1:] == [zone]

    wait_until(lambda: publish_and_check_zone("Kitchen", (-60, -80, -82, -92)))
    wait_until(lambda: publish_and_check_zone("Bathroom (Up Stairs)", (-92, -82, -80, -60)))

    (directory / "site.toml").write_text("# mine")
    assert run_blepos("import", source, "--output", directory).returncode == 2
    assert (directory / "site.toml").read_text() == "# mine"


def convert_yaml(text):
    return convert_companion_config(text.encode(), "config.yaml")


TWO_FLOORS_YAML = """
floors:
  - id: lower
    bounds: [[0, 0, 0], [5, 5, 2.8]]
    rooms: [{name: Hall, points: [[0, 0], [5, 0], [5, 5], [0, 5]]}]
  - id: upper
    name: Loft / Attic
    bounds: [[0, 0, 3], [5, 5, 6]]
    rooms: [{name: Study, points: [[0, 0], [5, 0], [5, 5], [0, 5]]}]
  - id: cellar
    bounds: [[0, 0, -3], [5, 5, -0.2]]
nodes:
"""


@pytest.mark.parametrize(
    ("point", "floors", "expected"),
    [
        ("[1, 3, 0.5]", "[upper]", ("Loft - Attic", 0.5, "Study")),
        ("[1, 3, 4]", "[UPPER]", ("Loft - Attic", 1, "Study")),
        ("[1, 3]", "[upper]", ("Loft - Attic", 0, "Study")),
        ("[1, 3, 3.2]", "[lower]", ("lower", 3.2, "Hall")),
        ("[1, 3, 4]", "[lower, upper]", ("Loft - Attic", 1, "Study")),
        ("[1, 3, 0.5]", "[]", ("lower", 0.5, "Hall")),
        ("[1, 3, -1]", "[cellar]", ("cellar", 2, None)),
    ],
)
def test_node_is_on_a_floor_that_it_lists(point, floors, expected):
    imported = convert_yaml(f"{TWO_FLOORS_YAML}  - {{id: n, point: {point}, floors: {floors}}}")
    anchor = imported.site.anchors["n"]
    assert (anchor.floor, anchor.z, anchor.zone) == expected


def test_missing_away_timeout_is_the_companions_default():
    assert convert_yaml(HOUSE_YAML.replace("away_timeout: 90", "")).config["away_after_s"] == 120


def test_device_names_lose_only_the_characters_that_mqtt_reserves():
    devices = "  - {id: phone, name: Galaxy S23+}\n  - {id: fob, name: 'Key #2 / spare'}\n"
    assert [*convert_yaml(HOUSE_YAML + devices).config["tags"]] == [
        "Galaxy S23 Plus",
        "Key 2 spare",
    ]


def test_excluded_devices_are_never_tracked():
    exclusions = "exclude_devices: [{id: 'KEY*'}, {name: Guest}]\n"
    devices = "  - id: keys\n  - {id: fob, name: Guest}\n"
    assert convert_yaml(HOUSE_YAML + devices + exclusions).config["tags"] == {}
    imported = convert_yaml(HOUSE_YAML + devices + "  - id: cat\n" + exclusions)
    assert imported.config["tags"] == {"cat": {"id": "cat"}}


@pytest.mark.parametrize(
    ("exclusions", "expected"),
    [("", "each device in the home"), ("exclude_devices: [{id: x}]", "no device until")],
)
def test_import_reports_which_devices_it_tracks(tmp_path, exclusions, expected):
    (path := tmp_path / "config.yaml").write_text(HOUSE_YAML + exclusions)
    assert expected in run_blepos("import", path, "--output", tmp_path).stdout
