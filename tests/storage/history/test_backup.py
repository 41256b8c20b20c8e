"""Tests of `blepos backup` and `blepos restore`."""

import io
import json
import shutil
import tomllib
import zipfile
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blepos import History, InputError
from blepos.storage.backup import create
from blepos.storage.backup.restore import stage_backup
from blepos.storage.config import read_config
from blepos.storage.history.journal import Journal
from blepos.storage.history.settings import resolve_history_settings
from blepos.storage.history.writer import HistoryWriter
from tests.storage.history.helpers import TAG_NAMES, make_position, write_history
from tests.support import DEMO_MODEL, DEMO_SITE, ROOT

CONFIG = """# Mine.
model = "site.model"
site = "site.toml"
[mqtt]
username = "me"
password_file = "mqtt.password"
[history]
"""
PLAN = '\n[plan]\nimage = "{}"\nmetres_per_pixel = 0.02\n'


def read_directory_tree(directory):
    return {
        str(p.relative_to(directory)): p.read_bytes() for p in directory.rglob("*") if p.is_file()
    }


@pytest.fixture
def installation(tmp_path):
    """A populated configuration directory, reached through a symlink as under systemd."""
    (directory := tmp_path / "private/blepos").mkdir(parents=True)
    texts = {
        "blepos.toml": CONFIG,
        "site.toml": DEMO_SITE.read_text() + PLAN.format("pictures/ground.png"),
        **dict.fromkeys(
            ["pictures/ground.png", "survey/0001-point.csv", "survey/.undone/2.csv"], "x"
        ),
        **dict.fromkeys(["history/site.0001.toml", "calibration.json", "learning.sample"], "y"),
        **dict.fromkeys(["mqtt.password", "web.token"], "secret"),
    }
    for name, text in texts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    shutil.copy(DEMO_MODEL, directory / "site.model")
    write_history(directory / "history.db", [make_position(0), make_position(9)])
    (link := tmp_path / "blepos").symlink_to("private/blepos")
    return link


@pytest.fixture
def backup(run_cli, installation, tmp_path):
    assert "Left out" not in run_cli("backup", tmp_path / "b.zip", "--config", installation).err
    return tmp_path / "b.zip"


def test_runtime_state_is_neither_saved_nor_reported_as_unused(run_cli, installation, tmp_path):
    state_names = {"tag-state.json", "tag-state1.json", "questions.json"}
    for name in (*state_names, "notes.txt"):
        (installation / name).write_text("{}")
    result = run_cli("backup", tmp_path / "b.zip", "--config", installation)
    assert "Left out, as blepos does not use them: notes.txt" in result.err.splitlines()
    with zipfile.ZipFile(tmp_path / "b.zip") as archive:
        assert state_names.isdisjoint(archive.namelist())


def test_restore_reproduces_all_files_with_private_permissions(
    run_cli, installation, backup, tmp_path
):
    run_cli("restore", backup, "--config", (restore_directory := tmp_path / "new") / "blepos.toml")
    assert read_directory_tree(restore_directory) | {"history.db": b""} == read_directory_tree(
        installation
    ) | {"history.db": b""}
    assert (
        History(restore_directory / "history.db").visits()
        == History(installation / "history.db").visits()
        != []
    )
    assert {
        path.stat().st_mode & 0o077
        for path in [backup, restore_directory, *restore_directory.rglob("*")]
    } == {0}


def test_backup_snapshots_history_with_active_writer(run_cli, installation, tmp_path):
    journal = Journal(TAG_NAMES)
    journal.handle_events([make_position(20), make_position(30, "shed"), make_position(35, "shed")])
    with closing(HistoryWriter(installation / "history.db")) as writer:
        writer.write(journal.drain_entries(35))
        run_cli("backup", backup := tmp_path / "b.zip", "--config", installation, "--all")
        assert (
            "is running"
            in run_cli("restore", backup, "--config", installation, "--force", code=2).err
        )
    run_cli("restore", backup, "--config", restore_directory := tmp_path / "new")
    assert [visit.left for visit in History(restore_directory / "history.db").visits()] == [
        9,
        30,
        35,
    ]
    assert [path.name for path in restore_directory.glob("history.db*")] == ["history.db"]


def test_backup_restarts_when_files_change_concurrently(
    run_cli, installation, tmp_path, monkeypatch
):
    add, saves = (
        create._add_member,
        [lambda: (installation / "survey/0001-point.csv").rename(installation / "survey/3.csv")],
    )

    def add_then_save(archive, name, source):
        add(archive, name, source)
        if name == "survey/0001-point.csv" and saves:
            saves.pop()()

    monkeypatch.setattr(create, "_add_member", add_then_save)
    run_cli("backup", tmp_path / "b.zip", "--config", installation)
    with zipfile.ZipFile(tmp_path / "b.zip") as archive:
        assert {"survey/3.csv", "survey/0001-point.csv"} & {*archive.namelist()} == {"survey/3.csv"}


def test_backup_includes_external_files_except_secrets(run_cli, installation, tmp_path):
    for name in ("site.model", "pictures", "survey", "mqtt.password"):
        (installation / name).rename(tmp_path / name)
    (installation / "survey").symlink_to(tmp_path / "survey")
    (installation / "notes.txt").touch()
    (installation / "site.toml").write_text(
        DEMO_SITE.read_text() + PLAN.format("../../pictures/ground.png")
    )
    config = CONFIG.replace('"site.toml', f'"{installation.resolve()}/site.toml')
    (installation / "blepos.toml").write_text(
        config.replace('"site.m', f'"{tmp_path}/site.m').replace('"mqtt.p', f'"{tmp_path}/mqtt.p')
    )
    stderr = run_cli("backup", backup := tmp_path / "b.zip", "--config", installation).err
    assert f"secret: {tmp_path}/mqtt.password" in stderr and "use them: notes.txt" in stderr
    for removed_name in ("site.model", "mqtt.password", "blepos"):
        (tmp_path / removed_name).unlink()

    restore_directory = tmp_path / "new"
    assert (
        "mqtt.password, which is not here"
        in run_cli("restore", backup, "--config", restore_directory).err
    )
    site, model = read_config(restore_directory / "blepos.toml").load_site_and_model()
    assert model and (restore_directory / site.plan.image).read_text() == "x"
    assert (restore_directory / "survey/0001-point.csv").exists() and not (
        restore_directory / "survey"
    ).is_symlink()
    assert (restore_directory / "blepos.toml").read_text().startswith("# Mine.")


def test_backup_without_secrets_contains_no_password(installation):
    config = installation / "blepos.toml"
    for path in (config, installation / "history/blepos.0001.toml"):
        path.write_text(
            "[mqtt]\nurl = 'mqtt://m%40e:secret@broker.example'\n"
            "[web]\nread_token_file = 'read.token'"
        )
    (installation / "read.token").write_text("secret")
    file = io.BytesIO()
    create.write_backup(
        file, config, lambda: read_config(config), installation / "b", include_secrets=False
    )
    with zipfile.ZipFile(file) as archive:
        assert [name for name in archive.namelist() if b"secret" in archive.read(name)] == []
        assert tomllib.loads(archive.read("blepos.toml").decode())["mqtt"] == {
            "url": "mqtt://broker.example",
            "username": "m@e",
            "password_file": "mqtt.password",
        }


def test_overwrite_requires_force_and_preserves_displaced_files(
    run_cli, installation, backup, tmp_path
):
    (installation / "survey/0002-point.csv").write_text("later")
    (installation / "history.db-wal").write_text("of another history")
    original_files = read_directory_tree(installation)
    assert "--force" in run_cli("restore", backup, "--config", installation, code=2).err
    assert (
        "not a backup"
        in run_cli("backup", installation / "site.toml", "--config", installation, code=2).err
    )
    assert read_directory_tree(installation) == original_files

    (installation / "pictures").rename(tmp_path / "pictures")
    (installation / "pictures").symlink_to(tmp_path / "pictures")
    (tmp_path / "pictures/ground.png").write_text("outside")
    run_cli("restore", backup, "--config", installation, "--force")
    assert (tmp_path / "pictures/ground.png").read_text() == "outside"
    assert (
        read_directory_tree(installation / "before-restore-1") | {"pictures/ground.png": b"x"}
        == original_files
    )
    assert (
        not (installation / "survey/0002-point.csv").exists()
        and not (installation / "history.db-wal").exists()
    )


def test_failed_restore_rolls_back(run_cli, installation, backup, monkeypatch):
    (installation / "site.toml").write_text("later")
    original_files, rename = read_directory_tree(installation), Path.rename

    def failing_rename(path, target):
        if path.match(".restore*/survey"):
            raise OSError(5, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing_rename)
    run_cli("restore", backup, "--config", installation, "--force", code=1)
    assert read_directory_tree(installation) == original_files


def test_corrupt_history_and_model_do_not_block_backup(run_cli, installation, tmp_path):
    history_data = bytes(4096) + (installation / "history.db").read_bytes()[4096:]
    (installation / "history.db").write_bytes(history_data)
    arguments = "backup", tmp_path / "b.zip", "--config", installation
    assert "saved as history.db.damaged-1" in run_cli(*arguments).err
    run_cli("restore", tmp_path / "b.zip", "--config", tmp_path / "new")
    assert (tmp_path / "new/site.model").read_bytes() == DEMO_MODEL.read_bytes()
    assert (tmp_path / "new/history.db.damaged-1").read_bytes() == history_data
    (installation / "site.model").write_text("corrupt")
    run_cli(*arguments)
    with zipfile.ZipFile(tmp_path / "b.zip") as archive:
        assert {"blepos.toml", "site.toml", "pictures/ground.png"} <= {*archive.namelist()}


def test_backup_includes_custom_history_that_is_switched_off(run_cli, installation, tmp_path):
    (installation / "history.db").rename(tmp_path / "where.db")
    (installation / "blepos.toml").write_text(
        f"#off [history]\n#off file = '{tmp_path}/where.db'\n#off keep_days = 90\n"
    )
    run_cli("backup", tmp_path / "b.zip", "--config", installation)
    run_cli("restore", tmp_path / "b.zip", "--config", tmp_path / "new")
    config = read_config(config_path := tmp_path / "new/blepos.toml")
    restored_settings = resolve_history_settings(config, config_path)
    assert (config.history, restored_settings.keep_days) == (None, 90)
    assert History(restored_settings.file).tags() == ["keys"]
    assert Path(restored_settings.file).parent == config_path.parent


def build_archive(files, /, **manifest):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        files = {"blepos.toml": ""} | files
        for name, content in files.items():
            archive.writestr(name, content)
        manifest = {"format": 1, "files": list(files)} | manifest
        archive.writestr("blepos-backup.json", json.dumps(manifest))
    return data.getvalue()


@pytest.mark.parametrize(
    ("make_archive", "cause"),
    [
        (lambda _: b"", "not a whole backup"),
        (lambda _: build_archive({"a": "x" * 99})[:-30], "not a whole backup"),
        (lambda _: build_archive({}, format=2), "newer version"),
        (
            lambda _: build_archive({}, files=["blepos.toml", "site.model"]),
            "not those that it lists",
        ),
        (lambda _: build_archive({"../escaped": "x"}), "outside the directory"),
        (lambda directory: build_archive({f"{directory}/escaped": "x"}), "outside the directory"),
        (lambda _: build_archive({".profile": "x"}), "hidden"),
        (lambda _: build_archive({"a": "x", "a/b": "x"}), "not a whole backup"),
        (lambda _: build_archive({"a": bytes(80_000_000)}), "times its size"),
        (
            lambda _: build_archive({"blepos.toml": "[history]\nfile = '../h'"}),
            "outside its directory",
        ),
        (lambda _: build_archive({"blepos.toml": "modle = 1"}), "blepos.toml: modle"),
        (lambda _: build_archive({"site.model": "x"}), "not a blepos model"),
        (lambda _: build_archive({"history.db": "x" * 999}, history="history.db"), "not a history"),
    ],
)
def test_invalid_backup_is_rejected_without_writing_files(run_cli, tmp_path, make_archive, cause):
    (invalid_path := tmp_path / "bad.zip").write_bytes(make_archive(tmp_path))
    assert cause in run_cli("restore", invalid_path, "--config", tmp_path / "new", code=2).err
    assert list(read_directory_tree(tmp_path)) == ["bad.zip"]


@settings(max_examples=60)
@given(st.integers(0, 400), st.integers(1, 255))
def test_corrupted_byte_is_rejected_or_has_no_effect(tmp_path_factory, offset, xor_mask):
    data, directory = (
        bytearray(build_archive({"survey/1.csv": "time,tag"})),
        tmp_path_factory.mktemp("new"),
    )
    data[offset % len(data)] ^= xor_mask
    with (
        suppress(InputError),
        stage_backup(io.BytesIO(data), "b", directory / "blepos.toml") as backup,
    ):
        backup.install_files()
    assert read_directory_tree(directory) in ({}, {"blepos.toml": b"", "survey/1.csv": b"time,tag"})


def test_format_1_backup_and_history_are_readable(run_cli, tmp_path):
    run_cli("restore", ROOT / "tests/formats/backup-1.zip", "--config", tmp_path)
    assert read_config(tmp_path / "blepos.toml").load_site_and_model()[0].name == "Frozen"
    for path in (tmp_path / "history.db", ROOT / "tests/formats/history-1.db"):
        assert [(v.tag, v.zone, v.entered, v.left, v.cut) for v in History(path).visits()] == [
            ("dog", "away", 100, 120, True),
            ("keys", "hall", 100, 110, False),
            ("keys", "shed", 110, 120, True),
        ]
        assert [(p.time, p.floor, p.x, p.y, p.accuracy) for p in History(path).track()] == [
            (100, "ground", 0, 4, 3),
            (101.5, "ground", 5, -2, 3),
            (110, "up", None, None, None),
        ]
