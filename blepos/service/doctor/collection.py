"""Observes all inputs concurrently. It changes no setting and retains nothing on the broker."""

import asyncio
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from blepos.async_utils import wait_for_first
from blepos.core.method import Model
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.receivers.diagnostic_session import DiagnosticSession
from blepos.receivers.health import get_anchor_labels
from blepos.receivers.receiver import Receiver
from blepos.receivers.registry import MQTT_RECEIVER_TYPES
from blepos.receivers.rig.diagnostics import ProbeResult, RigDiagnosticSession
from blepos.receivers.rig.receiver import SerialReceiver
from blepos.service.clock import Clock
from blepos.service.doctor.diagnosis import Observations
from blepos.service.inputs import Inputs, check_broker
from blepos.service.mqtt.broker import Broker
from blepos.service.rig import operations
from blepos.service.rig.port import PortError
from blepos.service.topics import HEALTH_INTERVAL_S, ComponentFailure, Health, Message, Topics
from blepos.storage.config import Config, MqttConfig
from blepos.storage.history.schema import open_database, query_integer, translate_errors

_PROBE_TOPIC_LEVEL = "blepos-doctor"


async def collect_observations(
    config: Config, site: Site | None, model: Model | None, seconds: float, broker: bool
) -> Observations:
    """Observe every input for `seconds`. Check the broker if `broker` is true or a receiver uses
    it.
    """
    observations = Observations()
    coroutines = [
        _inspect_rig(observations, serial, config, site, seconds) for serial in config.serial
    ]
    if broker or config.mqtt_receivers:
        coroutines.append(_inspect_broker(observations, config, site, model, seconds))
    await asyncio.gather(*coroutines)
    if config.history:
        observations.history_error = _check_history_file(Path(config.history.file))
    return observations


async def discover_receivers(mqtt: MqttConfig, seconds: float) -> dict[str, list[str]]:
    """Return the anchor ids found on the broker, by their receiver type's TOML table name.

    Raises InputError if the broker is unreachable.
    """
    await check_broker(Broker(mqtt))
    config = Config(mqtt=mqtt)
    inspections = await asyncio.gather(
        *(
            _inspect_receiver(config, name, receiver_type(), None, [], seconds)
            for name, receiver_type in MQTT_RECEIVER_TYPES.items()
        )
    )
    return {
        name: sorted(get_anchor_labels(key, None)[0] for key in inspection.anchors)
        for name, inspection in zip(MQTT_RECEIVER_TYPES, inspections, strict=True)
        if inspection.anchors
    }


async def _inspect_rig(
    observations: Observations,
    serial: SerialReceiver,
    config: Config,
    site: Site | None,
    seconds: float,
) -> None:
    observations.rigs.append(
        inspection := RigDiagnosticSession((clock := Clock()).now(), serial.description)
    )
    inspection.port, inspection.requested_filter = serial.port, config.get_filter_tag_id(serial)
    inspection.needs_commands = bool(serial.filter or serial.mode)
    single_input_config = Config(serial=[serial], tags=config.tags)
    inputs = Inputs(
        single_input_config,
        site,
        inspection.handle_input,
        inspection.dropped,
        clock,
        passive=True,
        retry=False,
    )
    (coordinator,) = inputs.coordinators

    async def listen_and_probe() -> None:
        await coordinator.opened.wait()
        await asyncio.sleep(seconds)
        reply = await operations.execute_request(
            operations.ProbeNetwork(), coordinator, config, site
        )
        inspection.probe = ProbeResult(
            reply.network, reply.is_managed, reply.filter, reply.noncompliant_anchors
        )

    try:
        await wait_for_first(inputs.run(), listen_and_probe())
    except PortError as error:
        inspection.error = str(error)
    inspection.end_session(clock.now())


async def _inspect_broker(
    observations: Observations,
    config: Config,
    site: Site | None,
    model: Model | None,
    seconds: float,
) -> None:
    try:
        await check_broker(broker := Broker(config.mqtt))
    except PortError as error:
        observations.broker_error = str(error)
    except OSError as error:  # systemd's credential is root-only
        observations.broker_error = (
            f"the broker's login was not tried: {error.filename}: {error.strerror}; "
            "check mqtt.password_file, or use sudo"
        )
    else:
        observations.broker, anchors = broker.name, model.anchors if model else []
        receivers = config.mqtt_receivers.items()
        inspections = (
            _inspect_receiver(
                config, table_name, receiver, site, anchors, seconds, request_all_tags=True
            )
            for table_name, receiver in receivers
        )
        (
            observations.receivers,
            observations.denied_patterns,
            observations.failed_components,
        ) = await asyncio.gather(
            asyncio.gather(*inspections),
            _find_denied_patterns(broker, config),
            _fetch_failures(broker, config, seconds),
        )


def _check_history_file(path: Path) -> str | None:
    """Return why the history at `path` cannot be opened, or None. Nothing is created."""
    try:
        if not path.parent.is_dir():
            return f"{path.parent}: no such directory; create it, or correct history.file"
        if path.exists() and path.stat().st_size:
            with translate_errors(path), closing(open_database(path)) as database:
                query_integer(database, "SELECT count(*) FROM tags")
    except (InputError, OSError) as error:
        return str(error)
    return None


async def _fetch_failures(
    broker: Broker, config: Config, timeout_s: float
) -> list[ComponentFailure]:
    """Return the failures in the health topic. That of a stopped service is stale, and ignored."""
    topics = Topics(config.mqtt.prefix, (), node=config.node)
    payloads: dict[str, bytes] = {}
    both_received = asyncio.Event()

    def store_payload(message: Message) -> None:
        payloads[message.topic] = message.payload
        if len(payloads) == 2:
            both_received.set()

    with suppress(OSError):  # includes TimeoutError, when no service has published
        async with broker.open_client(on_message=store_payload) as client:
            await client.subscribe_patterns([topics.status.topic, topics.health_topic])
            async with asyncio.timeout(min(timeout_s, HEALTH_INTERVAL_S)):
                await both_received.wait()
    if payloads.get(topics.status.topic) != topics.status.online.payload:
        return []
    try:
        health = msgspec.json.decode(payloads.get(topics.health_topic, b""), type=Health)
    except msgspec.DecodeError, ValueError, RecursionError:
        return []
    return health.failed_components


async def _find_denied_patterns(broker: Broker, config: Config) -> list[str]:
    """Return the patterns that the ACL drops, probing each with an empty, unretained message."""
    prefixes = [config.mqtt.prefix]
    prefixes += [f"{config.home_assistant.prefix}/device"] if config.home_assistant else []
    denied_topics = [f"{prefix}/{_PROBE_TOPIC_LEVEL}" for prefix in prefixes]
    with suppress(OSError):  # some brokers disconnect instead
        denied_topics = await broker.find_denied_topics(denied_topics)
    return [topic.removesuffix(_PROBE_TOPIC_LEVEL) + "#" for topic in denied_topics]


async def _inspect_receiver(
    config: Config,
    table_name: str,
    receiver: Receiver,
    site: Site | None,
    anchors: list[str],
    seconds: float,
    request_all_tags: bool = False,
) -> DiagnosticSession:
    """Observe only `receiver`, whose TOML table is `table_name`, for `seconds`."""
    inspection = receiver.session_class((clock := Clock()).now(), receiver.description)
    single_input_config = Config(mqtt=config.mqtt, tags=config.tags)
    setattr(single_input_config, table_name, receiver)
    inputs = Inputs(
        single_input_config,
        site,
        inspection.handle_input,
        inspection.dropped,
        clock,
        anchors=anchors,
    )
    if request_all_tags:
        inputs.request_all_tags(seconds)
    await wait_for_first(inputs.run(), asyncio.sleep(seconds))
    inspection.end_session(clock.now())
    return inspection
