"""The service: inputs → pipeline → outbox → broker, plus the components that observe them."""

import asyncio
import signal
from collections import Counter
from contextlib import suppress
from functools import partial

import structlog

from blepos.async_utils import wait_for_first
from blepos.core.people import PeopleTracker, PersonState
from blepos.core.records import AWAY, Event, ZoneChange
from blepos.errors import InputError
from blepos.receivers.inputs import DecodedInput
from blepos.service import systemd
from blepos.service.calibration import CalibrationFile
from blepos.service.clock import Clock
from blepos.service.component import ComponentGroup
from blepos.service.inputs import Inputs
from blepos.service.installation import Installation
from blepos.service.monitor import Monitor
from blepos.service.mqtt.occupancy import OccupancyPublisher
from blepos.service.mqtt.people import PeoplePublisher
from blepos.service.mqtt.publisher import Publisher
from blepos.service.mqtt.remote_tags import subscribe_remote_tags
from blepos.service.mqtt.session import MqttSession
from blepos.service.node import ClusterNode
from blepos.service.peers import PeerMonitor
from blepos.service.pipeline_runner import PipelineRunner
from blepos.service.saved_state import StateFile

log = structlog.get_logger()


class Daemon:
    """Creates and runs the core of the service.

    Only the CLI's component factory reads its attributes, to inject each optional component's
    dependencies.
    """

    def __init__(self, installation: Installation) -> None:
        self.installation, config = installation, installation.config
        self.dropped, self.clock, self.components = Counter[str](), Clock(), ComponentGroup()
        self.mqtt = mqtt = MqttSession(config, self.dropped)
        self.inputs = Inputs(
            config,
            installation.site,
            self._dispatch_input,
            self.dropped,
            self.clock,
            anchors=installation.anchors,
        )
        self.inputs.subscribe_motion(mqtt.connection)  # a serial rig has no input connection
        self.calibration = CalibrationFile(installation)
        self.pipeline_runner = PipelineRunner(
            installation,
            self.clock,
            self.dropped,
            self.calibration.current,
            self._dispatch_events,
        )
        self.monitor = Monitor(
            installation,
            self.clock,
            self.dropped,
            self.inputs,
            self.pipeline_runner,
            mqtt,
            self.components.get_failures,
        )
        self._node = config.node and ClusterNode(installation, mqtt, self.clock, self.dropped)
        self.components.add_components(
            [mqtt, self.monitor, PeerMonitor(installation, mqtt, self.monitor.start_time)]
        )
        self.people = PeopleTracker(config.tags_by_person)
        if config.is_worker or not config.node:
            state_file = StateFile(installation, self.pipeline_runner.pipeline, self.people)
            self.components.add_components(
                [Publisher(installation, mqtt), self.calibration, state_file]
            )
        self._site_publishers = ComponentGroup()
        self.occupancy: OccupancyPublisher | None = None
        self._pending_people: list[PersonState] = []
        if not config.node or config.node.share == 0:
            self._add_site_publishers()
        self.components.add_components([self._node] if self._node else [])
        installation.on_reload = self._apply_reload

    async def serve(self) -> None:
        """Run until cancelled, or until the installation requests a restart."""
        config = self.installation.config
        if not self.installation.model and (config.is_worker or not config.node):
            log.warning("no model, so no positions; say which room each anchor is in, or train one")
        try:
            await wait_for_first(self._run_tasks(), self.installation.wait_for_restart_request())
        except BaseException:
            systemd.send_notification("STOPPING=1")
            raise

    def _add_site_publishers(self) -> None:
        """Add the publishers of people and occupancy, which need the tags of every shard."""
        installation, mqtt, pipeline = self.installation, self.mqtt, self.pipeline_runner.pipeline
        self.occupancy = OccupancyPublisher(
            installation, mqtt, self.people.states, pipeline.can_any_receive
        )
        people_publisher = PeoplePublisher(
            installation, mqtt, self.people, self._pending_people.extend
        )
        self.occupancy.handle_events(pipeline.get_state_events())  # the restored zones
        (publishers := self._site_publishers).add_components([people_publisher, self.occupancy])
        self.components.add_components([publishers])
        if installation.config.node:
            subscribe_remote_tags(
                installation, mqtt, self.clock, partial(self._dispatch_events, target=publishers)
            )

    def _dispatch_events(self, events: list[Event], target: ComponentGroup | None = None) -> None:
        """Pass `events` to `target` or to all components, then the changes of people to all."""
        (target or self.components).handle_events(events)
        if states := self._pending_people.copy():
            self._pending_people.clear()
            self.components.handle_people(states)

    async def _run_tasks(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for runnable in (self.inputs, self.pipeline_runner, self.components):
                tasks.create_task(runnable.run())
            if self.installation.config.has_inputs:  # otherwise no broker is configured yet
                tasks.create_task(self.mqtt.connection.run())
            tasks.create_task(self._reload_on_sighup())
            tasks.create_task(systemd.run_watchdog())
            systemd.send_notification("READY=1")

    def _apply_reload(self) -> None:
        self.inputs.apply_config(
            self.installation.config, self.installation.site, self.installation.anchors
        )
        state_events = self.pipeline_runner.apply_reload()
        self.components.handle_reload()
        self._dispatch_events(state_events)
        # A tag that is away has no further event from which its new owner could be located.
        # It goes last, so that the owner is not away before their other tags are known.
        all_state_events = self.pipeline_runner.pipeline.get_state_events()
        all_state_events.sort(
            key=lambda event: isinstance(event, ZoneChange) and event.zone == AWAY
        )
        self._dispatch_events(all_state_events, self._site_publishers)

    def _dispatch_input(self, decoded: DecodedInput) -> None:
        """Pass `decoded` to the pipeline or forward it to the workers, then to the components."""
        if not self._node:
            self.pipeline_runner.push_inputs(decoded.inputs)
        elif decoded.traits.is_forwarded:
            self.pipeline_runner.push_inputs(self._node.filter_own_shard(decoded.inputs))
        else:
            self._node.forward_inputs(decoded.inputs)
        self.components.handle_input(decoded)

    async def _reload_on_sighup(self) -> None:
        reload_requested = asyncio.Event()
        with suppress(RuntimeError):  # only the main thread can install signal handlers
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload_requested.set)
        while await reload_requested.wait():
            reload_requested.clear()
            try:
                await self.installation.reload_files()
            except InputError as error:
                log.error("not reloaded; the previous configuration stays in use", cause=str(error))
