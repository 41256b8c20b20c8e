"""Tests of the removal of IRKs from earlier versions of the configuration."""

import base64
import zipfile

import pytest

from blepos.storage.config import read_config
from blepos.storage.irk_removal import build_removal_predicate, remove_irks

KEY, OTHER_KEY = bytes(range(40, 56)), bytes(range(60, 76))
KEY_BASE64 = base64.b64encode(KEY).decode()
CURRENT_CONFIG = f"[tags.watch]\nirk = '{OTHER_KEY.hex()}'\n"


def write_configs(directory, removed_tag, encoding="utf-8"):
    """Write the current configuration, and return the path of a version with `removed_tag`."""
    (directory / "blepos.toml").write_text(CURRENT_CONFIG)
    (directory / "history").mkdir()
    (path := directory / "history/blepos.0001.toml").write_text(
        f"# mine\n{removed_tag}\n{CURRENT_CONFIG}", encoding
    )
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("[tags.phone]\nirk = '{0}'", KEY.hex()),
        ("[tags.phone]\nirk = '{0}'  # or {0}", KEY_BASE64),
        ("[tags.phone]\nid = 'phone'\nirk = '{0}'", KEY.hex(":")),
        ("[tags]\nphone = {{ id = 'irk:{0}' }}", KEY.hex()),
        ("[tags]\nphone.irk = '{0}'", KEY.hex(" ").upper()),
        ("# [tags.phone]\n# irk = '{0}'", KEY_BASE64),
    ],
)
def test_removed_irk_is_redacted_and_version_remains_valid(tmp_path, template, secret, encoding):
    path = write_configs(tmp_path, template.format(secret), encoding)
    original_names = read_config(path).settings.names
    config_path = tmp_path / "blepos.toml"
    remove_irks(config_path, build_removal_predicate(read_config(config_path)))
    text, config = path.read_text(encoding), read_config(path)
    assert secret not in text and text.startswith("# mine\n")
    assert config.settings.names == original_names and config.tags["watch"].irk_bytes == OTHER_KEY


def test_backup_omits_removed_irk_of_invalid_version(run_cli, tmp_path):
    write_configs(tmp_path, f"[tags.phone\nirk = '{KEY.hex()}'")
    run_cli("backup", tmp_path / "b.zip", "--config", tmp_path)
    with zipfile.ZipFile(tmp_path / "b.zip") as archive:
        text = archive.read("history/blepos.0001.toml").decode()
    assert KEY.hex() not in text and OTHER_KEY.hex() in text
