"""The survey controller, on a real workspace and without the web UI."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from blepos.application.errors import SurveyActiveError
from blepos.application.survey.session import BeginRequest, SurveyController
from blepos.application.workspace import Workspace
from blepos.service.installation import Installation
from blepos.storage.config import Config
from tests.application.test_survey_recording import TAG, make_mqtt_input


def test_input_after_cancellation_is_ignored_and_earlier_readings_are_kept(tmp_path):
    workspace = Workspace(Installation(Config), tmp_path / "blepos.toml")
    listener = Mock(publish_entries=AsyncMock())
    controller = SurveyController(workspace, lambda: 1.0, lambda: None, listener)

    async def record_until_cancelled():
        task = asyncio.create_task(controller.run())
        await controller.begin_recording(BeginRequest(TAG, zone="kitchen"))
        with pytest.raises(SurveyActiveError):
            await controller.begin_recording(BeginRequest(TAG, zone="hall"))
        controller.handle_input(make_mqtt_input(2))
        while not listener.publish_entries.called:  # noqa: ASYNC110
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(record_until_cancelled())
    (entry,) = controller.directory.quarantined.list_entries()
    contents = entry.path.read_text()
    controller.handle_input(make_mqtt_input(3))
    assert entry.path.read_text() == contents
