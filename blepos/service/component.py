"""The base class of service components, and containers that isolate their failures."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

from blepos.core.people import PersonState
from blepos.core.records import Event
from blepos.errors import InputError
from blepos.logs import report_failure
from blepos.receivers.inputs import DecodedInput
from blepos.service.topics import ComponentFailure

_MIN_RETRY_DELAY_S, _MAX_RETRY_DELAY_S = 1.0, 60.0
# A method must work for this long before its error is cleared. This exceeds the interval of the
# health topic, so an intermittent error is published too.
RECOVERY_PERIOD_S = 10.0


class Component:
    """A unit of the service that runs alongside the positioning pipeline.

    A subclass overrides the hooks that it needs, and takes its dependencies in its constructor.
    """

    component_name = "service"  # published in `ComponentFailure.component`

    @cached_property
    def active_errors(self) -> dict[str, tuple[str, float]]:
        """The cause and monotonic time of each uncleared exception, by method name."""
        return {}

    def get_failure_cause(self) -> str | None:
        """Return the cause of a current failure that the component handles without raising."""
        return None

    def get_failures(self) -> list[ComponentFailure]:
        """Return the current failures of this component and of those that it contains."""
        causes = [self.get_failure_cause(), *(cause for cause, _ in self.active_errors.values())]
        return [ComponentFailure(self.component_name, c) for c in dict.fromkeys(causes) if c]

    async def run(self) -> None:
        """Run from service startup until cancelled. It is restarted if it raises."""

    def handle_input(self, decoded: DecodedInput) -> None:
        """Handle `decoded`, the result of one serial port read or one receiver message."""

    def handle_events(self, events: list[Event]) -> None:
        """Handle a batch of the pipeline's output `events`."""

    def handle_people(self, states: list[PersonState]) -> None:
        """Handle the `states` of people that the preceding events changed."""

    def handle_reload(self) -> None:
        """Apply the installation's reloaded configuration, site and model."""

    def forget_tags(self, names_by_id: Mapping[str, str]) -> None:
        """Discard whatever is held or published about where the tags in `names_by_id` were."""


class ComponentGroup(Component):
    """A composite of components. An exception in one is logged and counted; the rest continue."""

    def __init__(self, *components: Component) -> None:
        self._components: list[Component] = []
        self.add_components(components)

    def add_components(self, components: Iterable[Component]) -> None:
        """Append `components` to the group. Must be called before `run`."""
        self._components += components
        # These two hooks are frequent, so they are called only where they are overridden.
        self._input_handlers, self._event_handlers = (
            [c for c in self._components if _overrides_hook(c, name)]
            for name in ("handle_input", "handle_events")
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for component in self._components:
                tasks.create_task(_run_with_restarts(component))

    def handle_input(self, decoded: DecodedInput) -> None:
        for component in self._input_handlers:
            _call_handler(component, "handle_input", decoded)

    def handle_events(self, events: list[Event]) -> None:
        for component in self._event_handlers:
            _call_handler(component, "handle_events", events)

    def handle_people(self, states: list[PersonState]) -> None:
        for component in self._components:
            _call_handler(component, "handle_people", states)

    def handle_reload(self) -> None:
        for component in self._components:
            _call_handler(component, "handle_reload")

    def forget_tags(self, names_by_id: Mapping[str, str]) -> None:
        for component in self._components:
            _call_handler(component, "forget_tags", names_by_id)

    def get_failures(self) -> list[ComponentFailure]:
        return [failure for component in self._components for failure in component.get_failures()]


class OptionalComponent[T](Component):
    """A wrapper that starts, stops or recreates a component when a reload changes its settings."""

    def __init__(
        self,
        get_settings: Callable[[], T | None],
        create_component: Callable[[T], Component],
        get_state_events: Callable[[], list[Event]] = list,
        component_name: str = Component.component_name,
    ) -> None:
        """Create the component, unless `get_settings` returns None.

        A component that is created after startup first receives the result of `get_state_events`,
        which describes the current state.
        """
        self._get_settings, self._create_component, self._get_state_events = (
            get_settings,
            create_component,
            get_state_events,
        )
        self.component_name = component_name
        self._active_settings = get_settings()
        self.component = (
            None if self._active_settings is None else create_component(self._active_settings)
        )
        self._settings_changed = asyncio.Event()

    async def run(self) -> None:
        while True:
            self._settings_changed.clear()
            if (settings := self._get_settings()) != self._active_settings:
                self.component = None  # stays None if `_create_component` raises
                self.component, self._active_settings = (
                    None if settings is None else self._create_component(settings),
                    settings,
                )
                self.handle_events(self._get_state_events())
            async with asyncio.TaskGroup() as tasks:
                task = tasks.create_task(_run_with_restarts(self.component or Component()))
                await self._settings_changed.wait()
                task.cancel()

    def handle_input(self, decoded: DecodedInput) -> None:
        if self.component:
            self.component.handle_input(decoded)

    def handle_events(self, events: list[Event]) -> None:
        if self.component:
            self.component.handle_events(events)

    def handle_people(self, states: list[PersonState]) -> None:
        if self.component:
            self.component.handle_people(states)

    def handle_reload(self) -> None:
        if self._get_settings() != self._active_settings:
            self._settings_changed.set()
        elif self.component:
            self.component.handle_reload()

    def forget_tags(self, names_by_id: Mapping[str, str]) -> None:
        if self.component:
            self.component.forget_tags(names_by_id)

    def get_failures(self) -> list[ComponentFailure]:
        if self._get_settings() is None:
            return []
        return [*super().get_failures(), *(self.component.get_failures() if self.component else ())]


def _overrides_hook(component: Component, name: str) -> bool:
    return getattr(getattr(component, name), "__func__", None) is not getattr(Component, name)


def _call_handler(component: Component, method_name: str, *arguments: object) -> None:
    """Call a method of `component`, and record or clear its error."""
    try:
        getattr(component, method_name)(*arguments)
    except Exception as error:
        _record_error(component, method_name, error)
    else:
        # Reloads are rare, so the first that succeeds clears the error.
        if (active_error := component.active_errors.get(method_name)) and (
            method_name == "handle_reload"
            or time.monotonic() - active_error[1] >= RECOVERY_PERIOD_S
        ):
            del component.active_errors[method_name]


def _record_error(component: Component, method_name: str, error: Exception) -> None:
    report_failure(getattr(component, method_name).__qualname__, error)
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    # /healthz needs no token, and the message of an arbitrary exception may contain a tag's name.
    cause = f"unexpected {type(error).__name__}; the log has the traceback"
    if isinstance(error, InputError | OSError):
        cause = str(error) or type(error).__name__
    component.active_errors[method_name] = cause, time.monotonic()


async def _run_with_restarts(component: Component) -> None:
    """Run `component`, restarting it with exponential backoff whenever it raises."""
    retry_delay_s = _MIN_RETRY_DELAY_S
    loop = asyncio.get_running_loop()
    while True:
        recovery_timer = loop.call_later(
            RECOVERY_PERIOD_S, component.active_errors.pop, "run", None
        )
        try:
            # Use a separate task: a failed TaskGroup leaves its parent task marked as cancelled.
            return await asyncio.create_task(component.run())
        except Exception as error:
            recovery_timer.cancel()
            _record_error(component, "run", error)
            if (task := asyncio.current_task()) and task.cancelling():
                return None
        await asyncio.sleep(retry_delay_s)
        retry_delay_s = min(2 * retry_delay_s, _MAX_RETRY_DELAY_S)
