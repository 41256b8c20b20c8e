"""Tests that the installed configuration also works outside systemd."""

import tomllib
from pathlib import Path

from blepos.service.mqtt import broker
from tests.support import ROOT


def test_password_is_read_from_its_source_without_systemds_copy(tmp_path, monkeypatch):
    config = tomllib.loads((ROOT / "systemd/blepos.toml").read_text())
    path = Path(config["mqtt"]["password_file"])
    assert path.parent == broker._CREDENTIAL_COPY_DIRECTORY
    source_path = broker._CREDENTIAL_SOURCE_DIRECTORY / path.name
    assert (
        f"LoadCredential={path.name}:{source_path}" in (ROOT / "systemd/blepos.service").read_text()
    )
    monkeypatch.setattr(broker, "_CREDENTIAL_COPY_DIRECTORY", tmp_path / "absent")
    monkeypatch.setattr(broker, "_CREDENTIAL_SOURCE_DIRECTORY", tmp_path)
    (tmp_path / path.name).write_text("secret\n")
    assert broker._read_password(tmp_path / "absent" / path.name) == "secret"
