"""Assembly of the service. Optional components are imported only if they are enabled.

This reduces start-up time and memory use.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

from blepos.application.workspace import Workspace
from blepos.cli.learning_components import create_learning_components
from blepos.logs import call_isolated
from blepos.service.component import Component
from blepos.service.daemon import Daemon
from blepos.service.history.eraser import TagEraser
from blepos.service.history.recorder import HistoryRecorder
from blepos.service.installation import Installation
from blepos.storage.config import Config
from blepos.storage.locks import hold_service_lock
lazy from blepos.application.survey.session import MoveTagCallback
lazy from blepos.service.home_assistant.areas import ScannerSynchroniser
lazy from blepos.service.home_assistant.devices import DevicePublisher
lazy from blepos.service.home_assistant.discovery import Discovery
lazy from blepos.service.home_assistant.layout import LayoutPublisher
lazy from blepos.service.mqtt.requests import RequestDispatcher
lazy from blepos.service.recorder import Recorder
lazy from blepos.service.rig.port_sharing import PortSharingServer
lazy from blepos.service.rig.udp_logger import UdpLogger
lazy from blepos.web.history.service import HistoryTab
lazy from blepos.web.service import WebUi


async def run_service(
    load_config: Callable[[], Config],
    config_path: Path | None,
    move_tag: MoveTagCallback | None = None,
    on_start: Callable[[Daemon], None] = lambda _: None,
) -> None:
    """Run the service until cancelled, creating a new daemon at each restart.

    `on_start` is called with each daemon. `move_tag` is given only by the demo.
    """
    with hold_service_lock(config_path):
        while True:
            on_start(daemon := create_daemon(Installation(load_config, config_path), move_tag))
            await daemon.serve()
            call_isolated(daemon.installation.before_restart)


def create_daemon(installation: Installation, move_tag: MoveTagCallback | None = None) -> Daemon:
    """Return a daemon with every component that the configuration enables."""
    daemon = Daemon(installation)
    daemon.components.add_components(_create_optional_components(daemon, move_tag))
    return daemon


def _create_optional_components(
    daemon: Daemon, move_tag: MoveTagCallback | None
) -> Iterator[Component]:
    """Yield the enabled optional components, each given only the dependencies it needs."""
    installation, mqtt, dropped = daemon.installation, daemon.mqtt, daemon.dropped
    config, coordinators = installation.config, daemon.inputs.coordinators
    requests = hooks = None
    config_path = installation.config_path
    workspace = Workspace(installation, config_path) if config_path else None
    if coordinators:
        yield from (
            PortSharingServer(installation, coordinator, dropped) for coordinator in coordinators
        )
    if config.record:
        yield Recorder(
            Path(config.record),
            dropped,
            installation,
            daemon.clock,
            daemon.pipeline_runner.pipeline,
        )
    if config.mqtt.requests:
        yield (requests := RequestDispatcher(installation, mqtt, coordinators, dropped))
    if config.logger:
        yield UdpLogger(config.logger.listen, coordinators, dropped)
    if config.home_assistant:
        discovery = Discovery(config.home_assistant.prefix, config.mqtt.prefix, mqtt.topics)
        owns_people = daemon.occupancy is not None
        yield DevicePublisher(installation, mqtt, daemon.monitor, discovery, owns_people)
        if owns_people:
            yield LayoutPublisher(installation, mqtt, discovery)

    history = HistoryRecorder(
        installation,
        daemon.clock,
        mqtt,
        dropped,
        daemon.pipeline_runner.pipeline.get_state_events,
        daemon.people.states,
    )
    yield history
    eraser = None
    if workspace:
        workspace.on_relabel.append(history.schedule_relabel)
        yield (
            eraser := TagEraser(
                installation, workspace.config_path, history, daemon.components.forget_tags
            )
        )
    if config.web:
        yield (
            web_ui := WebUi(
                config.web,
                installation,
                workspace,
                daemon.clock,
                daemon.monitor,
                dropped,
                daemon.people.states,
                daemon.occupancy.zones if daemon.occupancy else {},
                move_tag,
            )
        )
        hooks = web_ui.hooks
        mqtt.subscribe_last_positions(hooks.feed.restore_last_position)
        hooks.on_tag_discovery.append(daemon.inputs.request_all_tags)
        yield HistoryTab(hooks, installation, history, eraser)
    if config.home_assistant_scanners and workspace:
        yield ScannerSynchroniser(installation, mqtt, workspace.directory, workspace.edit_site)
    yield from create_learning_components(daemon, workspace, requests, hooks)
