"""The survey's HTTP routes, and its state in the feed."""

import asyncio

from blepos.application.survey.recording import WalkRecording
from blepos.application.survey.session import (
    BeginRequest,
    EndRequest,
    HeartbeatRequest,
    MoveEntriesRequest,
    MoveTagCallback,
    SurveyController,
    SurveyOutcome,
    SurveySession,
    WaypointRequest,
)
from blepos.application.workspace import Workspace
from blepos.core.ids import normalize_anchor_id
from blepos.core.records import ZoneInfo
from blepos.core.site import Site
from blepos.receivers.inputs import DecodedInput
from blepos.service.clock import Clock
from blepos.service.component import Component
from blepos.service.monitor import Monitor
from blepos.web.hooks import WebHooks
from blepos.web.survey_view import describe_survey


class SurveyRoutes(Component):
    """Connects a `SurveyController` to the web UI and to the service's input."""

    component_name = "survey"

    def __init__(
        self,
        clock: Clock,
        monitor: Monitor,
        hooks: WebHooks,
        workspace: Workspace,
        move_tag: MoveTagCallback | None,
    ) -> None:
        self._clock, self._monitor = clock, monitor
        self._feed, self._workspace = hooks.feed, workspace
        self._controller = controller = SurveyController(
            workspace, clock.now, self._describe_input_fault, self, move_tag
        )
        hooks.server.add_json_route("survey/begin", BeginRequest, controller.begin_recording)
        hooks.server.add_json_route("survey/attend", HeartbeatRequest, controller.handle_heartbeat)
        hooks.server.add_json_route("survey/reach", WaypointRequest, controller.add_waypoint)
        hooks.server.add_json_route("survey/end", EndRequest, controller.end_recording)
        hooks.server.add_json_route("survey/move", MoveEntriesRequest, controller.move_entries)
        self._feed.update_state(take=None, outcome=None)

    async def run(self) -> None:
        await self._controller.run()

    def handle_reload(self) -> None:
        self._workspace.survey_is_stale.set()

    def handle_input(self, decoded_input: DecodedInput) -> None:
        self._controller.handle_input(decoded_input)

    def publish_session(self, session: SurveySession) -> None:
        self._feed.update_state(take=self._serialize_session(session), outcome=None)

    async def publish_entries(self, **state: SurveyOutcome | None) -> None:
        controller, session = self._controller, self._controller.get_active_session()
        survey = await asyncio.to_thread(
            describe_survey,
            controller.directory,
            self._workspace.installation.site or Site(""),
            controller.rejection_reasons,
            session.recording.entry_numbers if session else [],
        )
        self._feed.update_state(survey=survey, **state)

    def _describe_input_fault(self) -> str | None:
        """Return a message if the broker or a serial port is disconnected, or else None."""
        monitor = self._monitor
        if monitor.needs_broker and not monitor.is_broker_connected:
            return "The MQTT broker could not be reached."
        ports = monitor.health.serial if monitor.health else []
        return next((f"{port.port} was not open." for port in ports if not port.connected), None)

    def _serialize_session(self, session: SurveySession) -> dict[str, object]:
        recording, request, site = (
            session.recording,
            session.request,
            self._workspace.installation.site,
        )
        now, expected_anchors = (
            self._clock.now(),
            map(normalize_anchor_id, site.anchors) if site else (),
        )
        view: dict[str, object] = {
            "id": session.id,
            "browser": request.browser,
            "tag": request.tag,
            "floor": request.floor,
            "reports": dict(recording.report_counts),
            "tag_is_silent": recording.is_tag_inactive(now),
            "silent_anchors": recording.get_inactive_anchors(
                self._monitor.anchor_tracker, expected_anchors, now
            ),
        }
        if isinstance(recording, WalkRecording):
            polylines = [[*polyline] for polyline in recording.paths]
            return view | {
                "kind": "walk",
                "ways": polylines,
                "tapped": session.last_tap_time,
                "note": session.note,
            }
        view["progress"] = round(recording.progress, 3)
        if isinstance(recording.label, ZoneInfo):
            return view | {"kind": "zone", "ways": [], "zone": recording.label.zone}
        return view | {"kind": "point", "ways": [[recording.label]]}
