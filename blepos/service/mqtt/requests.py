"""Executes requests from `request/<op>`, and publishes the results on `response/<op>`."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from blepos.errors import InputError
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.mqtt.session import MqttSession
from blepos.service.rig import operations
from blepos.service.rig.coordinator import Coordinator
from blepos.service.topics import Message, Response
from blepos.storage.toml import suggest_name

MAX_REQUESTS, RATE_LIMIT_WINDOW_S = 10, 10.0

_Handler = Callable[[Any], Awaitable[None]]


class _Envelope(Struct):
    id: Annotated[str, Meta(max_length=200)] | int | float | None = None
    port: str | None = None


class _RawRequest(NamedTuple):
    operation: str
    payload: bytes


class RequestDispatcher(Component):
    """Rate-limits requests, and executes them one at a time in arrival order.

    If `only_operation` is given, the topics of all other operations are not subscribed to.
    """

    component_name = "requests"

    def __init__(
        self,
        installation: Installation,
        mqtt: MqttSession,
        coordinators: list[Coordinator],
        dropped: Counter[str],
        only_operation: str | None = None,
    ) -> None:
        self._installation, self._mqtt, self._dropped = installation, mqtt, dropped
        self._coordinators = coordinators
        self._handlers: dict[str, tuple[type, _Handler]] = {}
        self.register_handler("reload", dict, lambda _: installation.reload_files())
        parent_topic = mqtt.topics.request_pattern.rpartition("/")[0]
        mqtt.subscribe(f"{parent_topic}/{only_operation or '+'}", self.accept_request)
        self._queue = asyncio.Queue[_RawRequest](MAX_REQUESTS)
        self._accept_times_s = deque([-math.inf] * MAX_REQUESTS, maxlen=MAX_REQUESTS)

    def register_handler[T](
        self, operation: str, request_type: type[T], handler: Callable[[T], Awaitable[None]]
    ) -> None:
        """Register `handler` for a non-rig `operation`. It raises InputError to reject one."""
        self._handlers[operation] = request_type, handler

    def accept_request(self, message: Message) -> None:
        """Queue `message`, or drop it with no response, so that a flood is not amplified."""
        dropped, now_s = self._dropped, time.monotonic()
        if message.retain:  # it would be executed again at every reconnection
            dropped["retained_request"] += 1
        elif len(message.payload) > operations.MAX_REQUEST_BYTES:
            dropped["huge_request"] += 1
        elif now_s - self._accept_times_s[0] < RATE_LIMIT_WINDOW_S or self._queue.full():
            dropped["frequent_request"] += 1
        else:
            self._accept_times_s.append(now_s)
            self._queue.put_nowait(_RawRequest(message.topic.rpartition("/")[2], message.payload))

    async def run(self) -> None:
        while True:
            raw_request = await self._queue.get()
            response = await self._execute_request(raw_request)
            self._mqtt.outbox.enqueue_ordered(
                [self._mqtt.topics.build_response_message(raw_request.operation, response)]
            )

    async def _execute_request(self, raw_request: _RawRequest) -> Response:
        installation, response = self._installation, Response(ok=False)
        try:
            fields = msgspec.json.decode(raw_request.payload or b"{}", type=dict[str, Any])
            response.id = msgspec.convert({"id": fields.pop("id", None)}, _Envelope).id
            port = msgspec.convert({"port": fields.pop("port", None)}, _Envelope).port
            request_type, handler = self._get_operation(raw_request.operation)
            request: Any = msgspec.convert(fields, request_type)
            coordinators = [] if handler else self._select_coordinators(port)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            self._dropped["malformed_request"] += 1
            response.error = f"invalid request: {error}"
            return response
        if not handler:
            config, site = installation.config, installation.site
            response.ports = await asyncio.gather(
                *(
                    operations.execute_request(request, coordinator, config, site)
                    for coordinator in coordinators
                )
            )
            errors = [f"{reply.port}: {reply.error}" for reply in response.ports if reply.error]
            response.error = "\n".join(errors) or None
        else:
            try:
                await handler(request)
            except (InputError, OSError) as error:
                response.error = str(error)
        response.ok = not response.error
        return response

    def _get_operation(self, name: str) -> tuple[type, _Handler | None]:
        """Return the request type and handler of the operation `name`. The rig's have none."""
        available_operations = {
            name: (request_type, None) for name, request_type in operations.REQUEST_TYPES.items()
        } | self._handlers
        if name not in available_operations:
            raise ValueError(f"no such operation; {suggest_name(name, available_operations)}")
        return available_operations[name]

    def _select_coordinators(self, port: str | None) -> list[Coordinator]:
        coordinators = self._coordinators
        if selected := [
            coordinator for coordinator in coordinators if port in (None, coordinator.path)
        ]:
            return selected
        raise ValueError(
            "no such serial port; "
            f"{suggest_name(port or '', (coordinator.path for coordinator in coordinators))}"
        )
