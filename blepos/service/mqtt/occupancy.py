"""Publishes the listed tags and the people that are in each zone."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from blepos.core.ids import normalize_anchor_id
from blepos.core.people import PersonState
from blepos.core.records import Availability, Event, ZoneChange
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.mqtt.session import MqttSession
from blepos.service.topics import Message, Occupancy


class OccupancyPublisher(Component):
    """Maintains and publishes `zones`, the occupancy by zone name.

    `people` is the current state of each person. `can_any_receive` returns whether any of the given
    anchors is able to detect a tag.
    """

    component_name = "occupancy"

    def __init__(
        self,
        installation: Installation,
        mqtt: MqttSession,
        people: Mapping[str, PersonState],
        can_any_receive: Callable[[Iterable[str]], bool],
    ) -> None:
        self.zones: dict[str, Occupancy] = {}
        self._installation, self._mqtt, self._people = installation, mqtt, people
        self._can_any_receive = can_any_receive
        self._zone_by_tag: dict[str, str] = {}
        self._unavailable_tags: set[str] = set()
        self._anchors_by_zone: dict[str, list[str]] = {}
        mqtt.subscribe(mqtt.topics.zone_pattern, self._restore_zone)
        mqtt.clear_stale_topics(mqtt.topics.occupancy_pattern)
        self.handle_reload()

    async def run(self) -> None:
        while True:  # an anchor's failure causes no event unless it affects a tag
            await asyncio.sleep(1)
            self._publish_changes()

    def handle_reload(self) -> None:
        installation = self._installation
        tags, site, model = installation.config.tags, installation.site, installation.model
        self._zone_by_tag = {tag: zone for tag, zone in self._zone_by_tag.items() if tag in tags}
        self._unavailable_tags &= tags.keys()
        self._anchors_by_zone = {info.zone: [] for info in model.list_zones()} if model else {}
        for id, anchor in site.anchors.items() if site else ():
            if anchor.zone in self._anchors_by_zone:
                self._anchors_by_zone[anchor.zone].append(normalize_anchor_id(id))
        for zone in self.zones.keys() - self._anchors_by_zone.keys():
            del self.zones[zone]
            topic = self._mqtt.topics.get_occupancy_topic(zone)
            self._mqtt.enqueue_messages([Message(topic, b"", 1, retain=True)])
        self._publish_changes()

    def handle_events(self, events: list[Event]) -> None:
        tags, has_changed = self._installation.config.tags, False
        for event in events:
            if type(event) is ZoneChange and event.tag in tags:
                self._zone_by_tag[event.tag], has_changed = event.zone, True
            elif type(event) is Availability and event.tag in tags:
                unavailable_tags, has_changed = self._unavailable_tags, True
                (unavailable_tags.discard if event.available else unavailable_tags.add)(event.tag)
        if has_changed:
            self._publish_changes()

    def handle_people(self, states: list[PersonState]) -> None:
        self._publish_changes()

    def _restore_zone(self, message: Message) -> None:
        """Adopt the zone that a previous run retained, unless the tag already has one."""
        if message.retain and (tag := self._mqtt.topics.get_listed_tag(message.topic)):
            self._zone_by_tag.setdefault(tag, message.payload.decode(errors="replace"))
            self._publish_changes()

    def _publish_changes(self) -> None:
        tags_by_zone, people_by_zone = defaultdict(list), defaultdict(list)
        for tag, zone in self._zone_by_tag.items():
            tags_by_zone[zone].append(tag)
        for name, state in self._people.items():
            people_by_zone[state.zone].append(name)
        can_receive = self._can_any_receive(self._installation.anchors)
        for zone, anchors in self._anchors_by_zone.items():
            if tags := tags_by_zone[zone]:
                is_available = not self._unavailable_tags.issuperset(tags)
            else:
                is_available = not anchors or self._can_any_receive(anchors)
            occupancy = Occupancy(
                len(tags), sorted(tags), sorted(people_by_zone[zone]), can_receive and is_available
            )
            if occupancy != self.zones.get(zone):
                self.zones[zone] = occupancy
                message = self._mqtt.topics.build_occupancy_message(zone, occupancy)
                self._mqtt.enqueue_messages([message])
