"""Neither SIGKILL nor a mistyped output path causes data loss."""

import shutil
import subprocess

import pytest
import structlog

from blepos.cli import main
from blepos.storage.files import guard_temporary_files, write_atomically
from tests.support import COMMAND, DEMO_MODEL, DEMO_SITE, ROOT, wait_until

FORMATS_DIRECTORY = ROOT / "tests/formats"
SIMULATE_COMMAND = f"simulate --site {DEMO_SITE}"


@pytest.fixture(autouse=True)
def survey(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FORMATS_DIRECTORY / "survey-1", tmp_path / "survey")
    yield
    structlog.reset_defaults()  # `main` redirected the logs to this test's stderr


def read_visible_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [f"train --site {DEMO_SITE} --output", f"{SIMULATE_COMMAND} --spacing 0.1 --force --survey"],
    ids=["train", "simulate"],
)
def test_sigkill_preserves_output_and_temporary_files_do_not_accumulate(tmp_path, arguments):
    shutil.copy(DEMO_MODEL, "out")
    files_before, temporary_files = read_visible_files(tmp_path), []
    for _ in range(2):
        with subprocess.Popen([*COMMAND, *arguments.split(), "out"]) as process:
            temporary_files.append(tmp_path / f".out.{process.pid}.part")
            wait_until(temporary_files[-1].exists)
            process.kill()
    assert read_visible_files(tmp_path) == files_before
    assert list(tmp_path.glob(".*")) == temporary_files[1:]


def test_stale_temporary_file_is_removed_and_active_one_is_kept(tmp_path):
    (stale_path := tmp_path / ".out.1.part").mkdir()
    (stale_path / "dist.1m.txt").touch()
    (unrelated := tmp_path / ".other.1.part").touch()
    with write_atomically(tmp_path / "out"):
        assert not stale_path.exists()
        (active_path := tmp_path / ".out.2.part").touch()
        with guard_temporary_files(tmp_path / "out"):
            pass
    assert active_path.exists() and unrelated.exists()


@pytest.mark.parametrize("protected_path", ["survey/0001-point.csv", "hall.capture"])
@pytest.mark.parametrize(
    "arguments",
    [
        f"train --site {DEMO_SITE} --output",
        f"evaluate survey --site {DEMO_SITE} --predictions",
        f"evaluate survey --site {DEMO_SITE} --report",
        f"export {FORMATS_DIRECTORY}/1.capture --as readings --output",
        f"export {FORMATS_DIRECTORY}/1.capture --as log --output",
        "record --serial absent --output",
        "survey --serial absent --tag t --at 1,1 --output",
        f"{SIMULATE_COMMAND} --survey",
        f"{SIMULATE_COMMAND} --link rig --truth",
    ],
    ids=lambda arguments: arguments.split()[0] + arguments.split()[-1],
)
def test_commands_do_not_overwrite_survey_or_capture(tmp_path, capsys, arguments, protected_path):
    shutil.copy(FORMATS_DIRECTORY / "1.capture", "hall.capture")
    files_before = read_visible_files(tmp_path)
    assert main([*arguments.split(), protected_path]) == 2
    assert protected_path in capsys.readouterr().err
    assert read_visible_files(tmp_path) == files_before
