"""Publishes each person's zone."""

from collections.abc import Callable, Mapping

from blepos.core.people import PeopleTracker, PersonState
from blepos.core.records import Event
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.mqtt.session import MqttSession
from blepos.service.topics import Message


class PeoplePublisher(Component):
    """Runs `tracker` on the events, publishes its changes, and passes them to `on_change`."""

    component_name = "people"

    def __init__(
        self,
        installation: Installation,
        mqtt: MqttSession,
        tracker: PeopleTracker,
        on_change: Callable[[list[PersonState]], None],
    ) -> None:
        self._installation, self._mqtt, self._tracker = installation, mqtt, tracker
        self._on_change, self._tag_names = on_change, installation.config.settings.names
        mqtt.clear_stale_topics(mqtt.topics.person_pattern, self._has_tags)

    def handle_events(self, events: list[Event]) -> None:
        if states := self._tracker.handle_events(events):
            self._mqtt.enqueue_messages(map(self._mqtt.topics.build_person_message, states))
            self._on_change(states)

    def handle_reload(self) -> None:
        previous_names = set(self._tracker.states)
        old_names, self._tag_names = self._tag_names, self._installation.config.settings.names
        self._tracker.rename_tags(
            {old_names[id]: name for id, name in self._tag_names.items() if id in old_names}
        )
        self._tracker.reconfigure(self._installation.config.tags_by_person)
        self._clear_removed_people(previous_names)

    def forget_tags(self, names_by_id: Mapping[str, str]) -> None:
        previous_names = set(self._tracker.states)
        self._tracker.forget_tags(names_by_id.values())
        self._clear_removed_people(previous_names)

    def _clear_removed_people(self, previous_names: set[str]) -> None:
        self._mqtt.enqueue_messages(
            Message(self._mqtt.topics.get_person_topic(name), b"", 1, retain=True)
            for name in previous_names - self._tracker.states.keys()
        )

    def _has_tags(self, topic: str) -> bool:
        """Return whether `topic` is that of a configured person who has tags."""
        people = self._installation.config.tags_by_person.items()
        return any(self._mqtt.topics.get_person_topic(name) == topic for name, t in people if t)
