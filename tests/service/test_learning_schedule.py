"""The learning sample and the training schedule under clock steps, and the activation policy."""

import asyncio
import time
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from blepos.application.model_registry import ModelMetadata
from blepos.application.workspace import Workspace
from blepos.core.records import Report
from blepos.receivers.inputs import DecodedInput, Record
from blepos.service.clock import Clock
from blepos.service.installation import Installation
from blepos.service.learning import policy
from blepos.service.learning.scheduler import LearningScheduler
from blepos.service.learning.trainer import Trainer
from blepos.service.mqtt.session import MqttSession
from blepos.storage.config import read_config
from blepos.storage.sample.schema import SAMPLE_NAME, StoredSample, read_sample, write_sample
from blepos.storage.sample.segment import Segmenter

DAY_S, NOW = 86_400, time.time()


def make_reports(start):
    return [Report(start + n, start + n, "keys", "hall", [0], [-60]) for n in range(60)]


def make_segments(start):
    segmenter = Segmenter(Counter())
    return [*segmenter.push_inputs(make_reports(start)), *segmenter.flush_segments()]


@pytest.fixture
def set_clock_error(monkeypatch):
    """A function that sets the wall clock's error, in days."""
    errors, get_time = [0], time.time
    monkeypatch.setattr(time, "time", lambda: get_time() + errors[-1] * DAY_S)
    return errors.append


@asynccontextmanager
async def run_scheduler(directory):
    """Run a scheduler on `directory`, and yield it with a coroutine function for its status."""
    (directory / "site.toml").write_text(
        'name = "Home"\nanchors.hall.zone = "hall"\nanchors.study.zone = "study"'
    )
    (path := directory / "blepos.toml").write_text(
        'site = "site.toml"\nlearning = {}\ntags.keys.id = "keys"'
    )
    installation, clock = Installation(lambda: read_config(path), path), Clock()
    trainer = Trainer(installation, Workspace(installation, path))
    mqtt = MqttSession(installation.config, Counter())
    scheduler = LearningScheduler(installation, clock, mqtt, trainer)

    async def wait_for_status():
        scheduler.status, scheduler.on_status = None, (published := asyncio.Event()).set
        clock.now()
        scheduler.handle_reload()
        await published.wait()
        return scheduler.status

    task = asyncio.create_task(scheduler.run())
    try:
        await wait_for_status()
        yield scheduler, wait_for_status
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.mark.parametrize("error_days", [60, -60, -20_000])
@pytest.mark.parametrize("is_wrong_at_start", [False, True])
def test_wrong_clock_loses_no_data_and_does_not_postpone_training(
    tmp_path, set_clock_error, error_days, is_wrong_at_start
):
    stored = StoredSample(make_segments(NOW - 20 * DAY_S), last_training_time=NOW - 3600)
    write_sample(tmp_path / SAMPLE_NAME, stored)

    async def run_scenario():
        set_clock_error(error_days * is_wrong_at_start)
        async with run_scheduler(tmp_path) as (scheduler, wait_for_status):
            set_clock_error(error_days)
            assert (await wait_for_status()).state == "gathering"
            await scheduler.write_sample()
            scheduler.handle_input(DecodedInput(Record(0, 0), make_reports(time.time() - 60)))
            set_clock_error(0)
            assert 0 < (await wait_for_status()).next - time.time() <= 6 * 3600 + 1

    asyncio.run(run_scenario())
    ages_s = [NOW - segment.start for segment in read_sample(tmp_path / SAMPLE_NAME).segments]
    assert [round(age_s / DAY_S) for age_s in ages_s] == [20, 0]


def test_segments_expire_after_thirty_days(tmp_path):
    segments = make_segments(NOW - 31 * DAY_S) + make_segments(NOW - 60)
    write_sample(tmp_path / SAMPLE_NAME, StoredSample(segments))

    async def run_scenario():
        async with run_scheduler(tmp_path):
            pass

    asyncio.run(run_scenario())
    assert read_sample(tmp_path / SAMPLE_NAME).segments == segments[1:]


def test_files_of_killed_training_are_removed_at_start(tmp_path):
    (tmp_path / ".training").mkdir()
    (tmp_path / ".training/site.model").touch()

    async def run_scenario():
        async with run_scheduler(tmp_path):
            assert not (tmp_path / ".training").exists()

    asyncio.run(run_scenario())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"learned": True, "passed_comparison": True}, True),
        ({"learned": True, "passed_comparison": False}, False),
        ({"learned": False, "passed_comparison": True}, False),
        ({"survey": [], "passed_comparison": False}, True),
        ({"site_crc": 2, "passed_comparison": False}, True),
    ],
)
def test_only_a_change_by_the_user_bypasses_comparison(changes, expected):
    inputs = {"survey": ["0001-answer.csv"], "site_crc": 1}
    candidate, active = ModelMetadata(**inputs | changes), ModelMetadata(**inputs)
    assert policy.should_activate(candidate, active) is expected
