"""Real-time publishing for simulated receivers, each on its own broker connection."""

import asyncio
import time
from collections import deque

from blepos.logs import FaultState
from blepos.service.mqtt.broker import Broker
from blepos.service.topics import StatusTopic
from blepos.sim.fleet import Fleet, Publication

_POLL_INTERVAL_S = 0.01
_MAX_STEP_S = 0.2  # a lagging simulator must still yield to other tasks
_RETRY_DELAY_S = 0.5
_MAX_QUEUE_LENGTH = 5000  # per receiver


async def publish_simulation(fleet: Fleet, broker: Broker, epoch_unix_s: float) -> None:
    """Publish `fleet`'s messages to `broker` until cancelled; time 0 is `epoch_unix_s`.

    Like real receivers, they retry while the broker is unreachable.
    """
    start_s = time.monotonic() - (time.time() - epoch_unix_s)
    fault_state = FaultState("no broker")
    queues = {name: deque[Publication](maxlen=_MAX_QUEUE_LENGTH) for name in fleet.status_topics}
    async with asyncio.TaskGroup() as tasks:
        for name, topic in fleet.status_topics.items():
            is_dead = name in fleet.offline_receivers
            tasks.create_task(
                _run_receiver(broker, StatusTopic(topic), is_dead, queues[name], fault_state)
            )
        while True:
            now_s = min(time.monotonic() - start_s, fleet.now_s + _MAX_STEP_S)
            for publication in fleet.advance(now_s):
                queues[publication.receiver].append(publication)
            await asyncio.sleep(_POLL_INTERVAL_S)


async def _run_receiver(
    broker: Broker,
    status: StatusTopic,
    is_dead: bool,
    queue: deque[Publication],
    fault_state: FaultState,
) -> None:
    """Publish the messages in `queue` for one receiver, reconnecting after errors."""
    while True:
        try:
            async with broker.open_session(None if is_dead else status) as client:
                fault_state.clear()
                if is_dead:  # publish only its last-will message
                    return await client.publish(*status.offline)
                while True:
                    while queue:
                        _, _, topic, payload = queue.popleft()
                        await client.publish(topic, payload, qos=0)
                    await asyncio.sleep(_POLL_INTERVAL_S)
        except OSError as error:
            fault_state.report_fault(broker.describe_error(error))
        await asyncio.sleep(_RETRY_DELAY_S)
        queue.clear()  # readings have no timestamp, so stale ones would be taken as current
