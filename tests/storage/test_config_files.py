"""Tests of loading and validating `site.toml` and `blepos.toml`."""

from contextlib import suppress

import pytest
import tomlkit
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from blepos.errors import InputError
from blepos.sim.privacy import IRK
from blepos.storage.config import Config, TagConfig, read_config
from blepos.storage.site import read_site
from tests.support import DEMO_MODEL


@pytest.fixture
def save_toml(tmp_path):
    def write_file(text):
        (tmp_path / "file.toml").write_text(text, encoding="utf-8-sig")
        return tmp_path / "file.toml"

    return write_file


def test_all_validation_errors_are_listed_with_remedies(save_toml):
    with pytest.raises(InputError) as raised:
        read_config(save_toml('modle = "m"\ninterval = -1\n[mqtt]\nusr_name = "x"\n[[serial]]\n'))
    assert [line.split(": ", 1)[1] for line in str(raised.value).splitlines()] == [
        "modle: unknown key; did you mean 'model'?",
        "interval: Expected `float` >= 0.0",
        "mqtt.usr_name: unknown key; did you mean 'username'?",
        "serial[1].port: missing; add it",
    ]


def get_error_keys(read, path):
    with pytest.raises(InputError) as raised:
        read(path)
    return [line.split(": ")[1] for line in str(raised.value).splitlines()]


def test_schema_and_semantic_errors_are_listed_without_secondary_errors(save_toml):
    config = """
        mqtt = {prefix = "a/#", user_name = "me", password_file = "p"}
        node = {name = "n", share = 2, shares = "3"}
        serial = [7, {port = "p", filter = "nobody"}]
        tags = {a = {idd = "x"}, b = "fed7cea75cbe", c = {irk = "0123456789abcdef"}}
    """
    assert get_error_keys(read_config, save_toml(config)) == [
        *("mqtt.user_name", "node.shares", "serial[1]", "tags.a.idd", "tags.b"),
        *("mqtt.prefix", "tags.c", "serial[2].filter"),
    ]
    site = """
        floors.top.z = "3"
        anchors = {a = {x = "1", y = 2, floor = "top"}, b = {x = 1, floor = "tpo"}}
        zones.away = {polygon = 4, flor = "top"}
    """
    assert get_error_keys(read_site, save_toml(site)) == [
        *("floors.top.z", "anchors.a.x", "zones.away.polygon", "zones.away.flor", "name"),
        *("anchors.b.y", "zones.away", "anchors.b.floor"),
    ]


KEYS = "name floors anchors zones walls x y z floor number polygon line tags id irk serial port"
KEYS += " filter mqtt prefix node share shares model web espresense"
toml_values = st.recursive(
    st.integers(-1, 9) | st.sampled_from(["", "a", "\0", "irk:1", 1.5, True]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=100, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.sampled_from(KEYS.split()), toml_values, max_size=5))
def test_arbitrary_table_loads_or_raises_input_error(save_toml, table):
    for read in (read_config, read_site):
        with suppress(InputError):
            read(save_toml(tomlkit.dumps(table)))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_site_in_windows_encoding_is_readable(tmp_path, encoding):
    (tmp_path / "site.toml").write_text('name = "Büro"\r\n', encoding)
    assert read_site(tmp_path / "site.toml").name == "Büro"


def test_tag_resolves_by_name_or_irk_and_unlisted_irk_is_rejected():
    config = Config(tags={"phone": TagConfig("fed7cea75cbe", IRK)})
    assert {*map(config.resolve_tag_id, ["phone", IRK, f"irk:{IRK}"])} == {"fed7cea75cbe"}
    with pytest.raises(InputError, match="looks like an IRK"):
        config.resolve_tag_id(IRK[:-1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[tags."a\\U0001FFFE"]\nid = "x"', "printable characters"),
        (f'tags.{"a" * 201}.id = "x"', "printable characters"),
        ('mqtt.prefix = "\\uFDD0"', "not a topic"),
        ('model = "a\\u0000"', "not a path"),
        ('[serial]\nport = "p"', r"write \[\[serial"),
        ('tags.a.id = "c0:de:00:00:00:1"', "six pairs"),
        ("model = ", "not valid TOML"),
        (f'tags.a.id = "{"ab12" * 8}"', "write it as irk"),
        ('[espresense]\nmodel = "m"', "move it above"),
        ('tags.a = "x"', r"write \[tags.a"),
        ('[node]\nname = "n"\nshares = 2', "node.share: missing"),
        ('[tags."a/b"]\nid = "x"', "printable characters"),
        ('[mqtt]\nprefix = "a/#"', "not a topic"),
        ('[tags]\na.id = "fed7cea75cbe"\nb.id = "FE:D7:CE:A7:5C:BE"', "same as that of a"),
        ('tags.keys.id = "fed7cea75cbe"\n[[serial]]\nport = "p"\nfilter = "key"', "mean 'keys'"),
    ],
)
def test_invalid_config_is_rejected(save_toml, text, cause):
    with pytest.raises(InputError, match=cause):
        read_config(save_toml(text))


def test_paths_are_relative_to_config_and_site_overrides_model_zones(save_toml, tmp_path):
    (tmp_path / "m").symlink_to(DEMO_MODEL)
    (tmp_path / "s.toml").write_text('name = "New"\nzones.all.polygon = [[0, 0], [9, 0], [0, 9]]')
    config = read_config(save_toml('model = "m"\nsite = "s.toml"\n[[serial]]\nport = "/dev/x"'))
    assert list(config.load_site_and_model()[1].site.zones) == ["all"]
    assert config.serial[0].port == "/dev/x"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("".join(f"floors.{n}.z = 0\n" for n in range(101)), "over the limit of 100"),
        ("anchors.a.x = 1", "both x and y"),
        ("anchors.a = {x = nan, y = 0}", "anchors.a.x"),
        ('anchors.0A.name = "p"\nanchors.a.name = "q"', "already means"),
        ("zones.z.polygon = [[0, 0], [1, 1]]", "length >= 3"),
        ("zones.away.polygon = [[0, 0], [1, 1], [1, 0]]", "choose another name"),
        ("floors.top.z = 3\nanchors.a = {x = 0, y = 0}", "floor: missing"),
        ('floors.top.z = 3\nanchors.a.floor = "Top"', "did you mean 'top'"),
    ],
)
def test_invalid_site_is_rejected(save_toml, text, cause):
    with pytest.raises(InputError, match=cause):
        read_site(save_toml(f'name = "Site"\n{text}'))
