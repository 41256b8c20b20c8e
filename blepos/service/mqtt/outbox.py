"""The outgoing message queue. Enqueueing never blocks, so a slow broker cannot stall the input."""

import asyncio
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable

from blepos.service.topics import Message

MAX_QUEUE_LENGTH = 20_000
MAX_POSITION_AGE_S = 2.0


class Outbox:
    """Queues positions (QoS 0) until they expire, and keeps the newest QoS 1 message per topic.

    Retained messages and high-priority positions are sent first, so unlisted tags cannot displace
    them.
    """

    def __init__(self, dropped: Counter[str]) -> None:
        self._dropped = dropped
        self._positions = {
            high_priority: deque[tuple[float, Message]]() for high_priority in (True, False)
        }
        self._states = {retain: OrderedDict[str, Message]() for retain in (True, False)}
        self._ordered_messages = deque[Message]()
        self.retained: dict[str, Message] = {}  # the broker's expected retained state
        self._has_positions, self._has_states = asyncio.Event(), asyncio.Event()

    def enqueue_messages(self, messages: Iterable[Message], high_priority: bool = False) -> None:
        now, positions = time.monotonic(), self._positions[high_priority]
        for message in messages:
            if message.qos:
                self._enqueue_state(message)
            else:
                positions.append((now, message))
                self._has_positions.set()
        self._drop_old_positions(positions, now)

    def enqueue_ordered(self, messages: Iterable[Message]) -> None:
        """Queue `messages` to be sent once each, in order. Later messages do not replace them."""
        self._ordered_messages += messages
        self._has_states.set()
        while len(self._ordered_messages) > MAX_QUEUE_LENGTH:
            self._ordered_messages.popleft()
            self._dropped["unsent_states"] += 1

    def requeue_retained(self) -> None:
        """Queue all retained messages again, in case the broker has restarted and lost them."""
        self.enqueue_messages(list(self.retained.values()))

    def is_pending(self, topic: str) -> bool:
        return topic in self._states[True]

    def requeue_state(self, state: Message) -> None:
        """Queue `state` again after an unacknowledged send."""
        if state.retain:
            self._states[True].setdefault(state.topic, state)
        else:
            self._ordered_messages.appendleft(state)

    async def get_next_state(self) -> Message:
        """Wait for and remove the next QoS 1 message: retained, then ordered, then the rest."""
        while not (self._states[True] or self._ordered_messages or self._states[False]):
            self._has_states.clear()
            await self._has_states.wait()
        if self._ordered_messages and not self._states[True]:
            return self._ordered_messages.popleft()
        return (self._states[True] or self._states[False]).popitem(last=False)[1]

    def get_pending_states(self) -> list[Message]:
        """Return the queued retained and ordered messages, to be sent at shutdown."""
        return [*self._states[True].values(), *self._ordered_messages]

    async def get_next_positions(self, max_count: int) -> list[Message]:
        """Wait for and remove up to `max_count` unexpired positions, high-priority ones first."""
        batch: list[Message] = []
        while not batch:
            await self._has_positions.wait()
            for queue in self._positions.values():
                self._drop_old_positions(queue, time.monotonic())
                batch += [
                    queue.popleft()[1] for _ in range(min(len(queue), max_count - len(batch)))
                ]
            if len(batch) < max_count:
                self._has_positions.clear()
        return batch

    def _enqueue_state(self, message: Message) -> None:
        states = self._states[message.retain]
        states[message.topic] = message
        self._has_states.set()
        if message.retain and message.payload:
            self.retained[message.topic] = message
        elif message.retain:
            self.retained.pop(message.topic, None)
        if len(states) > MAX_QUEUE_LENGTH:
            states.popitem(last=False)
            self._dropped["unsent_states"] += 1

    def _drop_old_positions(self, positions: deque[tuple[float, Message]], now: float) -> None:
        while positions and (
            len(positions) > MAX_QUEUE_LENGTH or now - positions[0][0] > MAX_POSITION_AGE_S
        ):
            positions.popleft()
            self._dropped["unsent_positions"] += 1
