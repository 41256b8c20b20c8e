"""The service's web UI component: status display and request routes."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from aiohttp import web
from msgspec import Struct

from blepos.application.survey.session import MoveTagCallback
from blepos.application.workspace import Workspace
from blepos.async_utils import wait_for_first
from blepos.core.people import PersonState
from blepos.core.records import Event
from blepos.receivers.inputs import DecodedInput
from blepos.service import metrics
from blepos.service.clock import Clock
from blepos.service.component import Component, ComponentGroup
from blepos.service.installation import Installation
from blepos.service.monitor import Monitor
from blepos.service.topics import ComponentFailure, Occupancy
from blepos.storage.config import WebConfig
from blepos.web.access import AccessControl
from blepos.web.api_v1 import ApiV1Routes
from blepos.web.first_run import FirstRunRoutes
from blepos.web.hooks import WebHooks
from blepos.web.nearby import NearbyTags, RssiSample
from blepos.web.setup import SetupRoutes
from blepos.web.survey import SurveyRoutes
from blepos.web.viewer import Viewer

_REFRESH_INTERVAL_S = 0.5


class _TagRequest(Struct):
    tag: str


class WebUi(Component):
    """The web UI of the daemon. It is read-only if there is no `workspace`."""

    component_name = "web UI"

    def __init__(
        self,
        settings: WebConfig,
        installation: Installation,
        workspace: Workspace | None,
        clock: Clock,
        monitor: Monitor,
        dropped: Counter[str],
        people: Mapping[str, PersonState],
        occupancy: Mapping[str, Occupancy],
        move_tag: MoveTagCallback | None = None,
    ) -> None:
        self._installation, self._clock, self._monitor = installation, clock, monitor
        path, self._components = installation.config_path, ComponentGroup()
        self._viewer = viewer = Viewer(
            AccessControl(settings, path.parent if path else Path()), dropped
        )
        self._feed, self._people = viewer.feed, people
        ApiV1Routes(viewer.server, viewer.feed, installation, people, occupancy)
        self._battery_percent: dict[str, int] = {}  # by the id of a listed tag
        self._nearby = NearbyTags(installation.config.settings)
        viewer.server.router.add_get("/metrics", self._serve_metrics)
        viewer.server.router.add_get("/healthz", self._serve_health_check)
        viewer.server.add_json_route("levels", _TagRequest, self._get_tag_rssi)
        self._feed.update_state(mode="demo" if move_tag else "service", editable=bool(path))
        self.hooks = WebHooks(viewer.server, viewer.feed, workspace)
        if workspace:
            self._enable_editing(workspace, move_tag)
        self._publish_configuration()

    def get_failure_cause(self) -> str | None:
        return self._viewer.access.bind_fault.cause

    def get_failures(self) -> list[ComponentFailure]:
        return [*super().get_failures(), *self._components.get_failures()]

    async def run(self) -> None:
        await wait_for_first(
            self._viewer.server.run(), self._publish_status_periodically(), self._run_components()
        )

    def handle_input(self, decoded_input: DecodedInput) -> None:
        self._components.handle_input(decoded_input)
        for battery in decoded_input.batteries:
            if battery.percent is not None and battery.tag in self._nearby.settings.names:
                self._battery_percent[battery.tag] = round(battery.percent)
        if self._feed.subscriber_count:
            self._nearby.handle_input(decoded_input)

    def handle_events(self, events: list[Event]) -> None:
        self._feed.handle_events(events)
        self._components.handle_events(events)

    def handle_reload(self) -> None:
        self._publish_configuration()
        self._components.handle_reload()

    async def _run_components(self) -> None:
        await self._components.run()
        await asyncio.Event().wait()

    def _enable_editing(self, workspace: Workspace, move_tag: MoveTagCallback | None) -> None:
        server = self._viewer.server
        first_run = FirstRunRoutes(server, SetupRoutes(server, workspace), workspace)
        self._feed.update_state(inputs=first_run.describe_inputs())
        survey = SurveyRoutes(self._clock, self._monitor, self.hooks, workspace, move_tag)
        self._components.add_components([survey])
        workspace.on_relabel.append(self._feed.apply_relabel)
        server.add_json_route("picking", dict, self._notify_tag_discovery)

    async def _get_tag_rssi(self, request: _TagRequest) -> dict[str, RssiSample]:
        return self._nearby.get_recent_samples(
            self._installation.config.resolve_tag_id(request.tag), self._clock.now()
        )

    async def _notify_tag_discovery(self, _: object) -> None:
        for listener in self.hooks.on_tag_discovery:
            listener()

    def _publish_configuration(self) -> None:
        """Publish the site, model and configuration, and remove tags that are no longer tracked."""
        installation, previous_settings = self._installation, self._nearby.settings
        self._viewer.publish_site(installation.config, installation.site, installation.model)
        self._nearby.settings = settings = installation.config.settings
        # Remove tags that were renamed or are no longer tracked.
        ids_by_name = {name: id for id, name in previous_settings.names.items()}
        tracks_unlisted = settings.track_unlisted or settings.track_fixed
        for tag in self._feed.known_tags:
            id = ids_by_name.get(tag, tag)
            if not installation.model or tag != settings.names.get(id, tracks_unlisted and id):
                self._feed.remove_tag(tag)
        if workspace := self.hooks.workspace:
            self._feed.update_state(
                versions=workspace.get_versions(), changes=workspace.list_change_ids()
            )

    async def _publish_status_periodically(self) -> None:
        while True:
            health, names = self._monitor.health, self._nearby.settings.names
            self._feed.update_state(
                now=round(self._clock.now(), 2),
                heard=self._nearby.prune_and_list(self._clock.now()),
                batteries={
                    names[id]: percent
                    for id, percent in self._battery_percent.items()
                    if id in names
                },
                people={name: self._people.get(name) for name in self._installation.config.people},
                anchors=dict(self._monitor.anchors),
                ports=health.serial if health else [],
                failed_components=self._monitor.get_service_failures(),
                broker={
                    "connected": self._monitor.is_broker_connected,
                    "needed": self._monitor.needs_broker,
                    "was_connected": self._monitor.get_counters().broker_connection_count > 0,
                    "denies": any(
                        "access list" in cause for cause in self._monitor.get_failure_causes()
                    ),
                },
            )
            await asyncio.sleep(_REFRESH_INTERVAL_S)

    async def _serve_metrics(self, _: web.Request) -> web.Response:
        body, content_type = metrics.render_metrics(self._monitor)
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def _serve_health_check(self, _: web.Request) -> web.Response:
        causes = self._monitor.get_failure_causes()
        return web.Response(text="\n".join(causes or ["ok"]) + "\n", status=503 if causes else 200)
